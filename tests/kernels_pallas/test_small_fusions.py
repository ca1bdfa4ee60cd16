"""The residual with its norm, and the merge of attention's splits, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.add_and_norm.api import add_and_norm
from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.merge_splits.api import merge_splits
from kernels_pallas.merge_splits.reference import States
from tests.support.gpu import on_gpu
from tests.support.sweeps import slow


@pytest.fixture(params=[XLA, on_gpu(Kernel("gpu", True))], ids=str)
def kernel(request):
    return request.param


@pytest.mark.parametrize(("size", "dtype", "tolerance"), [(96, "float32", 1e-5), (256, "bfloat16", 2e-2)])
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


def test_float32_weight_is_applied_before_the_only_rounding(kernel):
    rng = np.random.default_rng(0)
    update, weight = rng.normal(size=(3, 256)).astype(jnp.bfloat16), rng.uniform(0.5, 2, 256).astype(np.float32)
    inputs = map(jnp.asarray, (np.zeros_like(update), update, weight))
    _, normed = jax.jit(add_and_norm, static_argnums=(3, 4))(*inputs, 1e-6, kernel)
    wide = update.astype(float)
    expected = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 1e-6) * weight
    assert np.mean(normed == expected.astype(jnp.bfloat16)) > 0.99  # With two roundings, a quarter would differ.


@pytest.mark.parametrize(("splits", "runs", "run"), [slow(1, 6, 8), (5, 9, 3), slow(40, 4, 2)])
def test_merged_splits_give_the_softmax_over_all_their_slots_times_any_gate(kernel, splits, runs, run):
    rng = np.random.default_rng(0)
    rows, counts = rng.permutation(48 // run)[:runs] * run, np.linspace(0, splits, runs).round().astype(int)
    peaks, totals, weighted = (np.full((splits, 48, *last), np.nan, np.float32) for last in ((), (), (64,)))
    expected = np.zeros((runs, run, 64))
    for output, offset in np.ndindex(runs, run):
        row, count = rows[output] + offset, counts[output]
        scores, values = rng.normal(size=(count, 7)) * 5 + 100, rng.normal(size=(count, 7, 64))
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        peaks[:count, row], totals[:count, row] = scores.max(axis=1), weights.sum(axis=1)
        weighted[:count, row] = np.einsum("sk,skd->sd", weights, values)
        expected[output, offset] = np.einsum("sk,skd->d", np.exp(scores) / np.exp(scores).sum(), values)
    gates = None if run == 8 else rng.normal(size=(runs, 2 * run + 2, 64)).astype(np.float32) * 3
    if gates is not None:
        expected /= 1 + np.exp(-gates[:, -run:].astype(float))
    states = States(*map(jnp.asarray, (peaks, totals, weighted)))
    merged = jax.jit(merge_splits, static_argnums=(3, 4, 5))(
        states, jnp.asarray(rows), jnp.asarray(counts), run, jnp.float32, kernel, jax.tree.map(jnp.asarray, gates)
    )
    np.testing.assert_allclose(merged, expected, atol=1e-4)
