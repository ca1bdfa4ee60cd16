"""One property-based suite over every back end. The Pallas kernels run in their interpreters."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.kernel import Kernel, Unsupported
from kernels_pallas.tree_attention import cpu, splits, tpu_blocks, tpu_pages
from kernels_pallas.tree_attention.api import Backend, attend_packed, candidates, tree_attention
from kernels_pallas.tree_attention.batch import RaggedBatch, make_tiles, pack_queries, unpack_rows, windowed
from kernels_pallas.tree_attention.reference import reference_attention
from tests.support import cpu_kernels
from tests.support.gpu import CARDS, on_gpu
from tests.support.sweeps import slow

pytestmark = pytest.mark.optimized  # These programs run for longer than they compile.

NODES, SEQUENCES, LONGEST = 104, 4, 1216  # Shapes are fixed, so that each case compiles once.
BACKENDS = {
    "xla": Backend("xla"),
    "static xla": Backend("xla", static=True),
    "tpu": Backend("tpu", True),
    "serial tpu": Backend("tpu", True, serial=True),
}
# Their interpreter detects races, raises on a read out of bounds, and fills fresh memory with NaN.
GPUS = {name: Backend("gpu", True, card=card) for name, card in CARDS.items()}
EVERY = BACKENDS | GPUS | {"reference": None}
SHAPES = [  # heads, KV heads, head size, page size, tile size, dtype
    (9, 3, 64, 16, 8, "float32"),
    (2, 2, 64, 32, 1, "bfloat16"),
    (8, 1, 128, 64, 16, "bfloat16"),
    (4, 2, 128, 64, 4, "float32"),
]
GPU_SHAPES = [
    (1, 1, 128, 64, 8, "bfloat16"),  # 8 rows, as in decode
    (16, 1, 128, 256, 8, "bfloat16"),  # two warpgroups, and several blocks in a page
    (6, 2, 64, 32, 25, "bfloat16"),  # 75 rows, and several pages in a block
]
FP8_SHAPES = [(2, 2, 64, 32, 8, "bfloat16"), SHAPES[3]]
TOLERANCE = {"float32": 2e-5, "bfloat16": 2e-2}
# A long tree, an unused row, a short chain, and a part of a tree that crosses a page, a block and a split.
MIXED = [(1100, 1, [-1, -1, 0], 0), (0, 0, [], 0), (3, 18, [], 0), (510, 0, [-1, 0, 0, 2], 1)]

on_every_back_end = pytest.mark.parametrize("name", ["reference", *BACKENDS, *map(on_gpu, GPUS)])


@st.composite
def sequences(draw):
    """(slots already cached, length of a chain, parents of a tree below it, tree nodes already cached)."""
    cached = draw(st.integers(0, 70) | st.sampled_from([15, 16, 17, 255, 256, 511, 512]) | st.integers(0, 1150))
    parents = [draw(st.integers(-1, node - 1)) for node in range(draw(st.sampled_from([0, 1, 3, 7, 32])))]
    chain = draw(st.integers(0, 20))
    return cached, chain, parents, 0 if chain else draw(st.integers(0, len(parents)))


batches = st.lists(sequences(), max_size=SEQUENCES)


def build(specs, seed, heads, kv_heads, head_dim, page_size, dtype, words=1, window=None, fp8=False):
    """A batch on scattered pages, with NaN wherever it must not look, and its answer by a NumPy loop.

    With a `window`, a node sees only that many slots, up to its own.
    """
    rng = np.random.default_rng(seed)
    kv_dtype = jnp.dtype(jnp.float8_e4m3fn if fp8 else dtype)
    per_sequence = -(-LONGEST // page_size)
    free = list(rng.permutation(SEQUENCES * per_sequence))

    def normal(*shape):
        return rng.normal(size=shape).astype(jnp.dtype(dtype)).astype(np.float32)

    cache = np.full((len(free), kv_heads, page_size, 2 * head_dim), np.nan, np.float32)
    queries, expected = normal(NODES, heads, head_dim), np.zeros((NODES, heads, head_dim))
    table = np.full((SEQUENCES, per_sequence), 10**6, np.int32)  # Following one of these is out of bounds.
    counts, prefix, bits = np.zeros(SEQUENCES, np.int32), np.zeros(NODES, np.int32), np.zeros((NODES, 32 * words), bool)
    node, starts = 0, np.zeros(NODES, np.int32)
    for row, (cached, chain, parents, skipped) in enumerate(specs):
        base, paths = cached + chain, []
        for index, parent in enumerate(parents):
            paths.append([*(paths[parent] if parent >= 0 else []), index])
        views = [(cached + i + 1, []) for i in range(chain)] + [(base, path) for path in paths[skipped:]]
        views = views[: NODES - node]
        context = normal(base + len(parents), kv_heads, 2 * head_dim).astype(kv_dtype).astype(np.float32)
        for column, first in enumerate(range(0, len(context), page_size)):
            table[row, column] = free.pop()
            part = context[first : first + page_size]
            cache[table[row, column], :, : len(part)] = part.swapaxes(0, 1)
        counts[row] = len(views)
        for below, path in views:
            prefix[node], bits[node, path] = below, True
            slots = [*range(below), *(below + index for index in path)]
            starts[node] = slots[-1] + 1 - window if window else 0
            seen = context[[slot for slot in slots if slot >= starts[node]]].astype(np.float64)
            for head in range(heads):
                keys, values = np.split(seen[:, head * kv_heads // heads], 2, axis=1)
                weights = np.exp(keys @ queries[node, head] / np.sqrt(head_dim))
                expected[node, head] = weights @ values / weights.sum()
            node += 1
        if window and views:
            own = slice(node - len(views), node)
            cache[table[row, : max(0, min(*starts[own], *prefix[own])) // page_size]] = np.nan
    ancestors = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
    batch = RaggedBatch(counts, table, prefix, ancestors if words > 1 else ancestors[:, 0])
    batch = batch._replace(start=starts if window else None)
    return queries.astype(jnp.dtype(dtype)), cache.astype(kv_dtype), batch, expected


@functools.partial(jax.jit, static_argnums=(3, 4))
def run(queries, cache, batch, tile_size, backend):
    if batch.start is not None:
        batch = windowed(batch, batch.start, cache.shape[2])
    if backend is None:
        return reference_attention(queries, cache, batch)
    tiles, kv_heads = make_tiles(batch, tile_size), cache.shape[1]
    if backend.name != "gpu":
        return tree_attention(queries, cache, tiles, backend)
    # As the fused RoPE kernel leaves them, the rows of no node hold junk.
    group = queries.shape[1] // kv_heads
    packed = pack_queries(queries, tiles, kv_heads, backend.rows(tiles, group))
    is_node = jnp.arange(packed.shape[2]) < group * tiles.filled.sum(axis=1, keepdims=True)
    packed = jnp.where(is_node[:, None, :, None], packed, jnp.nan)
    return attend_packed(packed, group, cache, tiles, backend, Kernel("gpu", backend.interpret))


def trace(backend, shape, window=None, fp8=False):
    *sizes, tile_size, dtype = shape
    queries, cache, batch, _ = build([], 0, *sizes, dtype, window=window, fp8=fp8)
    return run.trace(queries, cache, batch, tile_size, backend)


def check(backend, shape, specs, seed, words=1, window=None, fp8=False):
    *sizes, tile_size, dtype = shape
    queries, cache, batch, expected = build(specs, seed, *sizes, dtype, words, window, fp8)
    actual = np.asarray(run(queries, cache, batch, tile_size, backend), np.float32)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE[dtype], rtol=0)


@pytest.mark.parametrize("name", BACKENDS)
def test_back_end_matches_a_numpy_loop_on_a_mixed_batch(name):
    check(BACKENDS[name], SHAPES[0], MIXED, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"), [("reference", SHAPES[0]), *((name, shape) for name in BACKENDS for shape in SHAPES)], ids=str
)
@settings(max_examples=12, deadline=None, derandomize=True)
@given(specs=batches, seed=st.integers(0, 2**32))
def test_back_end_matches_a_numpy_loop(name, shape, specs, seed):
    check(BACKENDS.get(name), shape, specs, seed)


@pytest.mark.slow
@on_every_back_end
def test_masks_of_four_words_reach_every_slot_of_a_drafters_tree(name):
    parents = [-1, *(max(0, node - 1 - node % 5) for node in range(1, 128))]
    specs = [(450, 0, parents, 120), (3, 0, parents[:66], 60), (9, 2, [], 0), (0, 0, parents[:34], 30)]
    check(EVERY[name], GPU_SHAPES[0] if name in GPUS else SHAPES[0], specs, 0, words=4)


@pytest.mark.slow
@on_every_back_end
def test_a_window_hides_earlier_slots_and_its_skipped_pages_are_not_read(name):
    for window in (2, 300):  # The first ends inside a tree. The second spans blocks, and is longer than one sequence.
        check(EVERY[name], GPU_SHAPES[0] if name in GPUS else SHAPES[0], MIXED, 0, window=window)


@pytest.mark.slow
@on_every_back_end
def test_a_cache_of_fp8_gives_the_attention_of_its_values(name):
    for shape in GPU_SHAPES[::2] if name in GPUS else FP8_SHAPES:
        check(EVERY[name], shape, MIXED, 0, fp8=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "heads", "fp8"),
    [
        ("tpu", 6, False),
        ("serial tpu", 16, True),
        on_gpu("wgmma", 16, False),
        on_gpu("wgmma", 6, True),
        on_gpu("tcgen05", 8, False),
        on_gpu("mma with cp.async", 16, False),
    ],
)
def test_heads_of_256(name, heads, fp8):
    check(EVERY[name], (2 * heads, 2, 256, 64, 8, "bfloat16"), [(270, 1, [-1, -1, 0], 0), (3, 2, [], 0)], 0, fp8=fp8)


@functools.partial(jax.jit, static_argnums=(3, 4))
def run_on_cpu(queries, cache, batch, tile_size, instructions):
    tiles = make_tiles(batch if batch.start is None else windowed(batch, batch.start, cache.shape[2]), tile_size)
    heads, kv_heads = queries.shape[1], cache.shape[1]
    packed = pack_queries(queries, tiles, kv_heads, tile_size * heads // kv_heads)
    return unpack_rows(cpu.attend(packed, cache, tiles, instructions), tiles, heads)


@pytest.mark.slow
@cpu_kernels.on_each_instruction_set
@pytest.mark.parametrize(
    ("shape", "words", "window"), [((9, 3, 64, 16, 16), 1, None), ((2, 2, 208, 5, 3), 2, 40)], ids=["usual", "odd"]
)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(specs=batches, seed=st.integers(0, 2**32))
@example(specs=MIXED, seed=0)
def test_cpu_kernel_matches_a_numpy_loop(instructions, shape, words, window, specs, seed):
    cpu_kernels.load(instructions)
    if words > 1:
        specs = [(20, 0, [-1, *(node // 2 for node in range(63))], 30), *specs[1:]]
    *arrays, expected = build(specs, seed, *shape[:4], "float32", words, window)
    np.testing.assert_allclose(run_on_cpu(*arrays, shape[4], instructions), expected, atol=TOLERANCE["float32"], rtol=0)


def test_cpu_kernel_gives_a_node_of_a_tree_the_bits_that_plain_decoding_would():
    cpu_kernels.load()
    queries, cache, tree, _ = build([(64, 0, [-1, -1, 1], 2)], 0, 9, 3, 64, 16, "float32")
    verified = run(queries, cache, tree, 8, Backend("cpu"))
    cache, page = cache.copy(), tree.page_table[0, 4]
    cache[page, :, :2] = cache[page, :, 1:3]  # The accepted path moves over its rejected sibling.
    plain = tree._replace(prefix=np.where(tree.prefix, 66, 0), ancestors=0 * tree.ancestors)
    np.testing.assert_array_equal(run(queries, cache, plain, 1, Backend("cpu")), verified)
    assert np.abs(verified[0]).min() > 0


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 1, 128, 16, 5, "float32"), (6, 3, 64, 32, 5, "float32")], ids=str)
def test_tpu_kernel_overlaps_several_chunks_in_a_turn(shape, monkeypatch):
    monkeypatch.setattr(tpu_blocks, "_CHUNK_SLOTS", 128)  # so that a context of 1,100 has whole turns, and a rest
    check(Backend("tpu", True, block_slots=1024), shape, MIXED, seed=0)


@pytest.mark.slow
def test_tpu_kernel_gives_the_same_on_whole_tiles():
    whole = Backend("tpu", True, serial=True, whole_tiles=True)
    check(whole, SHAPES[2], [*MIXED[:2], (40, 1, [], 0)], 0)
    assert str(trace(whole, SHAPES[2]).jaxpr) != str(trace(BACKENDS["serial tpu"], SHAPES[2]).jaxpr)


@pytest.mark.slow
@pytest.mark.parametrize("resident", [2, 16], ids=["no column in SMEM", "some columns in SMEM"])
def test_tpu_kernel_reads_a_page_table_that_is_too_large_for_scalar_memory(resident, monkeypatch, capfd):
    monkeypatch.setattr(tpu_pages, "RESIDENT_PAGES", resident)
    monkeypatch.setattr(tpu_pages, "_WINDOW_PAGES", 8)
    run.clear_cache()
    strict = Backend("tpu", pltpu.InterpretParams(detect_races=True), block_slots=128)
    assert "i32[8]" in str(trace(strict, SHAPES[2]).jaxpr)
    check(strict, SHAPES[2], MIXED, seed=0)
    run.clear_cache()
    assert "RACE" not in capfd.readouterr().out.upper()


@pytest.mark.parametrize("name", BACKENDS)
def test_a_sequence_that_sees_nothing_gives_zeros_and_disturbs_no_other(name):
    *sizes, tile_size, dtype = SHAPES[0]
    queries, cache, batch, expected = build([(20, 2, [], 0), (5, 3, [], 0), (40, 1, [], 0)], 0, *sizes, dtype)
    batch.prefix[2:5], expected[2:5] = 0, 0
    np.testing.assert_allclose(run(queries, cache, batch, tile_size, BACKENDS[name]), expected, atol=TOLERANCE[dtype])


@pytest.mark.parametrize("name", [*map(on_gpu, GPUS)])
@pytest.mark.parametrize("shape", GPU_SHAPES, ids=str)
@settings(max_examples=2, deadline=None, derandomize=True)
@given(specs=batches, seed=st.integers(0, 2**32))
@example(specs=[(300, 0, [-1, *range(30), 0], 28), (255, 2, [], 0), (0, 1, [], 0)], seed=0)  # uses bit 31
def test_gpu_kernel_matches_a_numpy_loop_without_a_race(name, shape, specs, seed):
    check(GPUS[name], shape, specs, seed)


@pytest.mark.parametrize("name", [*map(on_gpu, GPUS)])
@pytest.mark.parametrize("heads", [4, 12], ids=["one warpgroup", "two"])
def test_gpu_kernel_is_right_when_it_reuses_its_stages(name, heads, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_SPLITS", 1)  # As in a large batch: one program goes round the ring many times.
    check(GPUS[name], (heads, 1, 128, 64, 8, "bfloat16"), MIXED, seed=0)


@pytest.mark.parametrize("name", [on_gpu("mma with TMA"), on_gpu("mma with cp.async")])
def test_the_interpreter_finds_the_race_in_a_kernel_that_reads_a_stage_too_early(name, monkeypatch):
    from kernels_pallas.gpu.copies import Ring

    if jax.default_backend() == "gpu":
        pytest.skip("a card detects no races")
    wait = Ring.wait
    monkeypatch.setattr(Ring, "wait", lambda ring, step: (wait(ring, step) + 1) % ring.stages)
    with pytest.raises(Exception, match="RACE DETECTED"):
        check(GPUS[name], (3, 1, 128, 64, 8, "bfloat16"), [(250, 1, [], 0)], seed=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "block"),
    [
        ("serial tpu", SHAPES[2], 64),
        ("tpu", SHAPES[0], 128),
        ("tpu", SHAPES[2], 1024),
        on_gpu("mma with cp.async", SHAPES[2], 64),
        on_gpu("tcgen05", SHAPES[2], 128),
        on_gpu("wgmma", SHAPES[2], 128),
        on_gpu("wgmma", (4, 1, 64, 16, 8, "bfloat16"), 64),
    ],
    ids=str,
)
def test_block_size_changes_the_kernel_but_not_its_answer(name, shape, block):
    chosen = dataclasses.replace(EVERY[name], block_slots=block)
    check(chosen, shape, MIXED, seed=0)
    assert str(trace(chosen, shape).jaxpr) != str(trace(EVERY[name], shape).jaxpr)


@pytest.mark.parametrize("name", ["tpu", "serial tpu", *map(on_gpu, GPUS)])
@pytest.mark.parametrize("shape", [SHAPES[1], slow(SHAPES[2])], ids=str)
def test_candidates_are_distinct_and_start_with_the_default(name, shape):
    _, kv_heads, head_dim, page_size, _, dtype = shape
    found = candidates(EVERY[name], head_dim, page_size, kv_heads, dtype)
    assert 1 <= len(set(found)) == len(found) <= 3
    for backend in found:
        backend.check(head_dim, page_size, dtype)
    assert str(trace(found[0], shape).jaxpr) == str(trace(EVERY[name], shape).jaxpr)


@pytest.mark.slow
@pytest.mark.parametrize("dma", ["eager", "on_wait"])
@pytest.mark.parametrize(
    ("serial", "cores", "shape"),
    [(True, 1, SHAPES[2]), (False, 1, SHAPES[2]), (False, 2, (4, 2, 64, 64, 13, "float32"))],
    ids=["serial", "one core", "two cores"],
)
def test_tpu_kernel_has_no_race_and_reads_no_dead_page(serial, cores, shape, dma, capfd):
    strict = pltpu.InterpretParams(detect_races=True, dma_execution_mode=dma, num_cores_or_threads=cores)
    check(Backend("tpu", strict, block_slots=512, serial=serial), shape, MIXED, seed=0)
    assert "RACE" not in capfd.readouterr().out.upper()  # Older versions of JAX print a race, and go on.


@pytest.mark.parametrize(
    ("name", "head_dim", "page_size", "dtype", "message"),
    [
        ("tpu", 80, 16, "float32", "head sizes"),
        ("tpu", 64, 24, "float32", "page sizes"),
        ("tpu", 64, 16, "float16", "float16"),
        ("wgmma", 80, 64, "bfloat16", "head sizes"),
        ("wgmma", 64, 64, "float32", "bfloat16 only"),
    ],
)
def test_kernel_refuses_what_it_cannot_run(name, head_dim, page_size, dtype, message):
    with pytest.raises(Unsupported, match=message):
        trace(dataclasses.replace(EVERY[name], interpret=False), (2, 1, head_dim, page_size, 8, dtype))


@pytest.mark.parametrize(("name", "block"), [("tpu", 32), ("mma with TMA", 128), ("wgmma", 32), ("wgmma", 0)])
def test_kernel_refuses_a_block_size_it_cannot_use(name, block):
    with pytest.raises(Unsupported, match="takes blocks of"):
        dataclasses.replace(EVERY[name], block_slots=block).check(128, 64)


@pytest.mark.gpu_kernel
@pytest.mark.parametrize("group", [8, 16])
def test_a_gpus_tile_holds_a_whole_verify_and_no_more_than_fits(group):
    gpu = GPUS["mma with TMA"]
    assert gpu.tile_size(8 * 128, 128, group, 1) >= 8
    largest = gpu.tile_size(2048, 1, group, 1)
    trace(gpu, (group, 1, 128, 64, largest, "bfloat16"))
    with pytest.raises(ValueError, match="rows a tile"):
        trace(gpu, (group, 1, 128, 64, largest + 1, "bfloat16"))
