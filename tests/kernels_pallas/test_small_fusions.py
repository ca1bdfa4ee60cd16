"""The residual with its norm, and the merge of attention's splits, against NumPy."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.add_and_norm.api import add_and_norm
from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.merge_splits.api import merge_splits
from kernels_pallas.merge_splits.reference import States
from tests.support.sweeps import slow
from tests.support.triton_races import detecting_races


@pytest.fixture(params=[XLA, Kernel("triton", True), slow(Kernel("triton"))], ids=["xla", "triton", "detecting races"])
def kernel(request):
    with detecting_races() if request.param == Kernel("triton") else contextlib.nullcontext():
        yield request.param


@pytest.mark.parametrize(("size", "dtype", "tolerance"), [(80, "float32", 1e-5), (256, "bfloat16", 2e-2)])
def test_sum_and_norm_match_numpy(kernel, size, dtype, tolerance):
    rng = np.random.default_rng(0)
    residual, update = (rng.normal(size=(2, 3, size)) * [[1e-3], [1], [30]]).astype(jnp.dtype(dtype))
    weight = rng.normal(size=size).astype(jnp.dtype(dtype))
    total, normed = jax.jit(add_and_norm, static_argnums=(3, 4))(
        *map(jnp.asarray, (residual, update, weight)), 1e-5, kernel
    )
    np.testing.assert_array_equal(total, residual + update)
    wide = (residual + update).astype(float)
    expected = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 1e-5) * weight.astype(float)
    np.testing.assert_allclose(np.asarray(normed, float), expected, rtol=tolerance)


@pytest.mark.parametrize(("splits", "outputs"), [slow(1, 40), (5, 9), slow(40, 3)])
def test_merged_splits_give_the_softmax_over_all_their_slots(kernel, splits, outputs):
    rng = np.random.default_rng(0)
    rows, counts = rng.permutation(48)[:outputs], np.linspace(0, splits, outputs).round().astype(int)
    peaks, totals, weighted = (np.full((splits, 48, *last), np.nan, np.float32) for last in ((), (), (16,)))
    expected = np.zeros((outputs, 16))
    for output, (row, count) in enumerate(zip(rows, counts, strict=True)):
        scores, values = rng.normal(size=(count, 7)) * 5 + 100, rng.normal(size=(count, 7, 16))
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        peaks[:count, row], totals[:count, row] = scores.max(axis=1), weights.sum(axis=1)
        weighted[:count, row] = np.einsum("sk,skd->sd", weights, values)
        expected[output] = np.einsum("sk,skd->d", np.exp(scores) / np.exp(scores).sum(), values)
    states = States(*map(jnp.asarray, (peaks, totals, weighted)))
    merged = jax.jit(merge_splits, static_argnums=(3, 4))(
        states, jnp.asarray(rows), jnp.asarray(counts), jnp.float32, kernel
    )
    np.testing.assert_allclose(merged, expected, atol=1e-4)
