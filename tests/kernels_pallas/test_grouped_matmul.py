"""One property-based suite over every back end. The Pallas kernels run in their interpreters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.grouped_matmul.api import MatmulBackend, grouped_matmul, matmul
from kernels_pallas.grouped_matmul.groups import make_groups, ungroup
from kernels_pallas.grouped_matmul.reference import reference_matmul
from tests.support.gpu import CARDS, exact_dtype, on_gpu
from tests.support.sweeps import slow

BACKENDS = {
    "reference": None,
    "xla": MatmulBackend("xla"),
    "static xla": MatmulBackend("xla", static=True),
    "tpu": MatmulBackend("tpu", True, 128),
}
SHAPES = [  # tokens, choices, experts here, outputs, inputs, rows in a tile, dtype
    (40, 3, 5, 384, 96, 16, "float32"),
    (1, 4, 8, 96, 64, 16, "float32"),
    (70, 8, 2, 256, 768, 32, "bfloat16"),
]
GPUS = {name: MatmulBackend("gpu", True, card=card) for name, card in CARDS.items()}
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}


def build(shape, elsewhere, skew, seed):
    """Experts that nobody chose hold NaN. `elsewhere` more are on other devices; `skew` favours a few."""
    tokens, choices, experts, outputs, depth, _, dtype = shape
    rng = np.random.default_rng(seed)
    everyone = max(experts + elsewhere, choices)
    scores = rng.normal(size=(tokens, everyone)) + skew * rng.normal(size=everyone)
    chosen = (np.argsort(scores)[:, :choices] - elsewhere // 2).astype(np.int32)
    inputs = rng.normal(size=(tokens, depth)).astype(jnp.dtype(dtype))
    weights = (rng.normal(size=(experts, outputs, depth)) / np.sqrt(depth)).astype(jnp.dtype(dtype))
    weights[np.setdiff1d(range(experts), chosen)] = np.nan
    expected = np.zeros((tokens, choices, outputs))
    for (token, choice), expert in np.ndenumerate(chosen):
        if 0 <= expert < experts:
            expected[token, choice] = weights[expert].astype(np.float64) @ inputs[token].astype(np.float64)
    return inputs, weights, chosen, expected


@functools.partial(jax.jit, static_argnums=(3, 4))
def run(inputs, weights, chosen, tile_rows, backend, scales=None):
    if backend is None:
        return reference_matmul(inputs, weights, chosen, scales)
    groups = make_groups(chosen, len(weights), tile_rows)
    return ungroup(grouped_matmul(inputs[groups.tokens], weights, groups, backend, scales), groups)


def check(backend, shape, *routing):
    *arguments, expected = build(shape, *routing)
    actual = np.asarray(run(*arguments, shape[-2], backend), np.float32)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE[shape[-1]], rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", BACKENDS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(elsewhere=st.sampled_from([0, 3, 20, 500]), skew=st.sampled_from([0, 1, 100]), seed=st.integers(0, 2**32))
def test_back_end_matches_a_numpy_loop_and_drops_no_token(name, shape, elsewhere, skew, seed):
    check(BACKENDS[name], shape, elsewhere, skew, seed)


@pytest.mark.parametrize("shape", [(40, 3, 5, 192, 96, 16), (1, 4, 8, 64, 64, 16), (70, 8, 2, 128, 768, 64)], ids=str)
@pytest.mark.parametrize("name", [*map(on_gpu, GPUS)])
@settings(max_examples=3, deadline=None, derandomize=True)
@given(elsewhere=st.sampled_from([0, 3, 20, 500]), skew=st.sampled_from([0, 1, 100]), seed=st.integers(0, 2**32))
def test_gpu_kernel_matches_a_numpy_loop_and_drops_no_token(name, shape, elsewhere, skew, seed):
    check(GPUS[name], (*shape, "bfloat16" if shape[0] > 64 else exact_dtype()), elsewhere, skew, seed)


@pytest.mark.parametrize(("stored", "shape", "block"), [slow("float8_e4m3fn", SHAPES[2], 128), ("int8", SHAPES[0], 32)])
@pytest.mark.parametrize("name", [*BACKENDS, *map(on_gpu, GPUS)])
def test_scaled_weights_match_a_numpy_product(name, stored, shape, block):
    backend = (BACKENDS | GPUS)[name]
    if name in GPUS:
        shape = (*shape[:3], 128, shape[4], 64, "bfloat16")
    inputs, weights, chosen, _ = build(shape, 3, 0, 0)
    (experts, outputs, depth), rng = weights.shape, np.random.default_rng(1)
    values = np.clip(rng.normal(size=weights.shape) * 30, -127, 127).astype(jnp.dtype(stored))
    scales = (rng.uniform(0.2, 1, (experts, depth // block, outputs)) / 30 / np.sqrt(depth)).astype(np.float32)
    every = inputs.astype(np.float64) @ (values.astype(np.float64).swapaxes(1, 2) * scales.repeat(block, axis=1))
    here = (chosen >= 0) & (chosen < experts)
    expected = every[chosen.clip(0, experts - 1), np.arange(len(inputs))[:, None]] * here[..., None]
    close = functools.partial(np.testing.assert_allclose, atol=TOLERANCE[shape[-1]], rtol=0)
    close(np.asarray(run(inputs, values, chosen, shape[-2], backend, scales), np.float32), expected)
    if backend:
        dense = jax.jit(matmul, static_argnums=3)(inputs, values[1], scales[1], backend)
        close(np.asarray(dense, np.float32), every[1])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(elsewhere=st.sampled_from([0, 3, 500]), skew=st.sampled_from([0, 1, 100]), seed=st.integers(0, 2**32))
def test_only_chosen_experts_get_a_live_tile(elsewhere, skew, seed):
    chosen = build(SHAPES[0], elsewhere, skew, seed)[2]
    groups = jax.jit(make_groups, static_argnums=(1, 2))(chosen, 5, 4)
    expected = [expert for expert in range(5) for _ in range(0, (chosen == expert).sum(), 4)]
    assert np.asarray(groups.experts)[: int(groups.num_live)].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("elsewhere", [0, 5000], ids=["busy", "no token for this device"])
def test_tpu_kernel_has_no_race_and_stays_in_bounds(elsewhere, capfd):
    check(MatmulBackend("tpu", pltpu.InterpretParams(detect_races=True), 128), SHAPES[0], elsewhere, 1, 0)
    assert "RACE" not in capfd.readouterr().out.upper()  # Older versions of JAX print a race, and go on.


@pytest.mark.parametrize(
    ("depth", "dtype", "message"),
    [(48, "bfloat16", "32 inputs"), (32, "float16", "float16"), (32, "float32", "bfloat16 only")],
)
def test_gpu_kernel_refuses_what_it_cannot_run(depth, dtype, message):
    with pytest.raises(ValueError, match=message):
        run(*build((4, 1, 2, 64, depth, 16, dtype), 0, 0, 0)[:3], 16, MatmulBackend("gpu", card=CARDS["wgmma"]))
