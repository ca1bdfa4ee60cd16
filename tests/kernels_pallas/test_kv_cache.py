"""RoPE with the KV write, and moves of slots, against NumPy. The Pallas kernels run in their interpreters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.grouped_matmul.fp8 import FP8, narrow_to_bits
from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.kv_cache import tpu
from kernels_pallas.kv_cache.api import move_kv, rope_and_store
from kernels_pallas.kv_cache.reference import reference_move, reference_rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.batch import RaggedBatch, make_tiles, unpack_rows
from spectre_jax.tools.preflight import hlo
from tests.support.gpu import on_gpu
from tests.support.sweeps import first_and_slow, slow

KERNELS = {"reference": None, "xla": XLA, "tpu": Kernel("tpu", True), "gpu": Kernel("gpu", True)}
PAGES, TILE = 6, 4
SHAPES = [  # KV heads, group, head size, page size, dtype, the cache's dtype, whether q and k have norms
    (2, 3, 64, 16, "float32", "float32", True),
    (1, 8, 128, 64, "bfloat16", "bfloat16", False),
    (2, 1, 64, 32, "bfloat16", "float8_e4m3fn", True),
]
TOLERANCE = {"float32": 1e-5, "bfloat16": 2e-2, "float8_e4m3fn": 7e-2}  # of a value's size, and as much again of 1


@functools.partial(jax.jit, static_argnums=(0, 1))
def store(kernel, gates, qkv, cache, slots, rotation, counts):
    if kernel is None:
        return reference_rope_and_store(qkv[:, :, : qkv.shape[2] - gates], cache, slots, rotation)
    tiles, group = make_tiles(RaggedBatch(counts, counts[:, None], slots, 0 * slots), TILE), qkv.shape[2] - 2 - gates
    cache, packed = rope_and_store(qkv, cache, slots, rotation, kernel, tiles, TILE * group + 1, gates)
    return cache, unpack_rows(packed, tiles, qkv.shape[1] * group)


def check_store(kernel, shape, counts, nodes, seed, disorder=0.0, hybrid=False):
    """Each sequence's nodes go to consecutive slots, but for a share of `disorder` that swap places or are skipped.

    A `hybrid` turns a quarter of each head, has gates after its values, and has float32 norms.
    """
    kv_heads, group, head_dim, page_size, dtype, stored, has_norms = shape
    pairs, gates, norm_dtype = (head_dim // 8, group, "float32") if hybrid else (head_dim // 2, 0, dtype)
    rng, capacity, live = np.random.default_rng(seed), PAGES * page_size, sum(counts)
    gaps = np.repeat(np.sort(rng.integers(0, capacity - live + 1, len(counts))), counts)
    slots = np.full(nodes, capacity, np.int32)
    pages, offsets = np.divmod(np.arange(live) + gaps, page_size)
    slots[:live] = rng.permutation(PAGES)[pages] * page_size + offsets
    disturbed = np.flatnonzero(rng.random(live) < disorder)
    slots[disturbed] = np.where(rng.random(len(disturbed)) < 0.5, rng.permutation(slots[disturbed]), capacity + 3)

    qkv = rng.normal(size=(nodes, kv_heads, group + 2 + gates, head_dim)).astype(jnp.dtype(dtype))
    qkv[:, :, group + 1, 0] = 1000  # past FP8's largest
    cache = rng.normal(size=(PAGES, kv_heads, page_size, 2 * head_dim)).astype(jnp.dtype(stored))
    angles = rng.uniform(0, 7, (nodes, pairs))
    norms = rng.uniform(0.5, 1.5, (2, head_dim)).astype(jnp.dtype(norm_dtype)) if has_norms else (None, None)
    rotation = Rotation(np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32), *norms, 1e-6)
    inputs = jax.tree.map(jnp.asarray, (qkv, cache, slots, rotation, np.array(counts)))
    new_cache, queries = (np.array(each, float) for each in store(kernel, gates, *inputs))

    def rotated(heads, norm):
        heads = heads.astype(float)
        if norm is not None:
            heads *= norm.astype(float) / np.sqrt((heads**2).mean(axis=-1, keepdims=True) + 1e-6)
        turned = (heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag, heads[..., 2 * pairs :]], axis=-1)

    expected = rotated(qkv[:, :, :group].reshape(nodes, -1, head_dim), norms[0])
    np.testing.assert_allclose(queries[:live], expected[:live], rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])
    kv = np.concatenate([rotated(qkv[:, :, group], norms[1]), qkv[:, :, group + 1].astype(float)], axis=-1)
    kv = kv.clip(None, float(jnp.finfo(stored).max))
    for node in np.flatnonzero(slots < capacity):
        own = (slots[node] // page_size, slice(None), slots[node] % page_size)
        np.testing.assert_allclose(new_cache[own], kv[node], rtol=TOLERANCE[stored], atol=TOLERANCE[stored])
        new_cache[own] = cache[own]
    np.testing.assert_array_equal(new_cache, cache.astype(float))  # Every other slot is as it was.


@pytest.mark.parametrize("shape", first_and_slow(SHAPES), ids=str)
@pytest.mark.parametrize("name", ["reference", "xla", "tpu"])
@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    counts=st.lists(st.integers(0, 22), min_size=3, max_size=3),
    disorder=st.sampled_from([0, 0.2, 1]),
    seed=st.integers(0, 2**32),
)
def test_queries_and_stored_kv_match_numpy(name, shape, counts, disorder, seed):
    check_store(KERNELS[name], shape, counts, 70, seed, disorder)


@pytest.mark.parametrize("name", ["xla", slow("reference"), on_gpu("gpu")])
def test_a_quarter_of_a_head_turns_and_gates_are_skipped(name):
    check_store(KERNELS[name], (2, 6, 256, 16, "bfloat16", "bfloat16", True), [2, 0, 3], 8, 0, hybrid=True)


@pytest.mark.slow
@pytest.mark.parametrize("dma", ["eager", "on_wait"])
def test_tpu_kernel_has_no_race_when_a_blocks_runs_span_turns_and_calls(dma, monkeypatch, capfd):
    monkeypatch.setattr(tpu, "_MOST_RUNS_AT_ONCE", 3)
    monkeypatch.setattr(tpu, "_MOST_NODES", 32)
    monkeypatch.setattr(tpu, "_SMALL_STEP", 16)  # The first call writes whole pages, and the second small blocks.
    strict = Kernel("tpu", pltpu.InterpretParams(detect_races=True, dma_execution_mode=dma))
    check_store(strict, SHAPES[1], [30, 1, 6], 40, seed=0, disorder=0.2)
    assert "RACE" not in capfd.readouterr().out.upper()  # Older versions of JAX print a race, and go on.


def test_every_bfloat16_rounds_to_the_fp8_that_numpy_gives():
    values = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16).astype(np.float32)
    values = values[np.isfinite(values)]
    np.testing.assert_array_equal(narrow_to_bits(values), values.clip(-448, 448).astype(FP8).view(np.int8))


@pytest.mark.slow
@pytest.mark.gpu_kernel
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gpu_kernel_matches_numpy_without_a_race(shape):
    for seed, (counts, disorder) in enumerate([([5, 0, 9], 0.2), ([1, 12, 3], 1), ([0, 0, 0], 0)]):
        check_store(KERNELS["gpu"], shape, counts, 16, seed, disorder)


@pytest.mark.parametrize("dtype", ["bfloat16", slow("float8_e4m3fn")])
@pytest.mark.parametrize("name", ["xla", slow("reference"), slow("tpu"), on_gpu("gpu")])
def test_moves_that_overlap_read_before_they_write_and_touch_nothing_else(name, dtype):
    rng, kernel = np.random.default_rng(0), KERNELS[name]
    caches = list(rng.normal(size=(9 if name == "gpu" else 2, 3, 2, 32, 32)).astype(jnp.dtype(dtype)))
    path, moves = rng.permutation(96)[:41], np.full((2, 60), 96, np.int32)
    moves[:, np.sort(rng.permutation(60)[:40])] = path[1:], path[:-1]
    if kernel is None:
        moved = [reference_move(jnp.asarray(cache), *moves) for cache in caches]
    else:
        moved = jax.jit(move_kv, static_argnums=3)(caches, *moves, kernel)
    for before, after in zip(caches, moved, strict=True):
        expected = before.astype(float)
        expected[path[:-1] // 32, :, path[:-1] % 32] = expected[path[1:] // 32, :, path[1:] % 32]
        np.testing.assert_array_equal(np.asarray(after, float), expected)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_on_a_cpu_moves_are_in_place_and_padding_alone_touches_no_layer(kv_heads):
    before = np.random.default_rng(0).normal(size=(3, 64, kv_heads, 16, 32)).astype(np.float32)
    padding, cpu = np.full(8, 64 * 16, np.int32), jax.devices("cpu")[0]
    caches = jax.device_put(list(before), cpu)
    compiled = jax.jit(move_kv, static_argnums=3, donate_argnums=0).lower(caches, padding, padding, XLA).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < before[0].nbytes / 4
    entry = next(iter(hlo.computations(compiled.as_text()).values()))
    on_caches = {each.op for each in entry if before[0].size in each.sizes}
    assert on_caches - {"parameter", "tuple", "get-tuple-element"} in (
        {"while"},
        {"call"},
    )  # A newer XLA wraps the loop.
    np.testing.assert_array_equal(compiled(caches, padding, padding), before)


@pytest.mark.parametrize(
    ("platform", "kernel", "loops"), [("tpu", Kernel("tpu"), 1), ("tpu", XLA, 1), ("cuda", XLA, 0)]
)
def test_moves_are_skipped_only_where_the_device_decides_that_itself(platform, kernel, loops):
    caches, slots = [jax.ShapeDtypeStruct((4, 2, 128, 256), jnp.bfloat16)] * 2, jax.ShapeDtypeStruct((8,), jnp.int32)
    traced = jax.jit(move_kv, static_argnums=3).trace(caches, slots, slots, kernel)
    assert traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.while") == loops
