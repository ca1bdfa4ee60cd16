"""The TPU kernel. A step of its grid takes a tile: `tpu_pages.py` brings the KV, and `tpu_blocks.py` attends to it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import MASKED, Tiles, row_masks
from kernels_pallas.tree_attention.tpu_blocks import LANES, Block, absorb_in_series, absorb_overlapped
from kernels_pallas.tree_attention.tpu_pages import Stream

_SUBLANES = 16  # of a bfloat16 tile, and a multiple of float32's 8


def _tile_at(cores: int, *indices: Any) -> Any:
    """Takes the grid's indices. It has an axis for the cores only if there are several."""
    return indices[0] if cores == 1 else indices[1] * cores + indices[0]


def _kernel(
    # Prefetched into SMEM.
    scalars: Any,  # the stream's
    common_lens: Any,  # [N]
    live_rows: Any,  # [N]
    # Operands.
    queries: Any,  # [K, rows, D]
    prefix: Any,  # [rows, 1]
    words: Any,  # [W, rows, 1]
    cache: Any,  # [pages, K, page_size, 2 * D], in HBM
    far_table: Any,  # the stream's, in HBM
    out: Any,  # [K, rows, D]
    # Scratch.
    scratch: Any,  # the stream's
    running: Any,
    *,
    stream: Stream,
    absorb: Callable[[Block, int], None],
    few_rows: int,
    has_start: bool,
) -> None:
    tile = _tile_at(stream.cores, *map(pl.program_id, range(min(stream.cores, 2))))
    (peaks, totals, weighted), (_, rows, width) = running, queries.shape
    for ref, value in zip(running, (MASKED, 0, 0), strict=True):
        ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def absorb_block(first: Array, buffer: Array) -> None:
        lengths = scalars[0][tile], common_lens[tile]
        block = Block(scratch[0], buffer, first, *lengths, queries, prefix, words, has_start, running)
        if few_rows == rows:
            absorb(block, rows)
        else:  # The softmax's cost follows the rows, and a decode fills few of those that a verify or prefill needs.
            lax.cond(live_rows[tile] <= few_rows, lambda: absorb(block, few_rows), lambda: absorb(block, rows))

    stream.for_each_block(tile, scalars, cache, far_table, scratch, absorb_block)
    total = totals[...] if peaks.shape[2] == 1 else jnp.concatenate([totals[...]] * (width // LANES), axis=2)
    out[...] = softmax.finish(total, weighted[...]).astype(out.dtype)


def _chip(interpret: Any) -> tuple[int, int | None]:
    """Returns the device's cores, and the VMEM of each."""
    if interpret:
        return getattr(interpret, "num_cores_or_threads", 1), None
    info = pltpu.get_tpu_info()
    return info.num_cores, info.vmem_capacity_bytes


def attend(
    packed: Array,
    group: int,
    cache: Array,
    tiles: Tiles,
    block: int,
    *,
    serial: bool,
    whole_tiles: bool,
    interpret: Any,
) -> Array:
    """Leaves the dead tiles' rows unwritten, unless it is `serial`."""
    num_tiles, kv_heads, rows, head_dim = packed.shape
    page_size, columns = cache.shape[2], tiles.page_table.shape[1]
    cores, vmem_bytes = (1, None) if serial else _chip(interpret)
    lanes, width = (1, head_dim) if serial else (LANES, max(head_dim, LANES))
    stream = Stream.of(
        tiles.page_table, page_size, min(block, max(LANES, pl.next_power_of_2(columns * page_size))), cores
    )
    steps = num_tiles if serial else jnp.maximum(pl.cdiv(tiles.num_live, cores), 1)
    grid: dict[Any, Any] = {"parallel": cores, "arbitrary": steps} if cores > 1 else {"arbitrary": steps}
    kernel = functools.partial(
        _kernel,
        stream=stream,
        absorb=absorb_in_series if serial else absorb_overlapped,
        few_rows=rows if whole_tiles else pl.cdiv(group, _SUBLANES) * _SUBLANES,
        has_start=tiles.start is not None,
    )

    def for_all_cores(per_tile: Array) -> Array:
        return jnp.pad(per_tile, [(0, -num_tiles % cores), *[(0, 0)] * (per_tile.ndim - 1)])

    def one_tile(array: Array) -> pl.BlockSpec:
        return pl.BlockSpec((None, *array.shape[1:]), lambda *at: (_tile_at(cores, *at), *[0] * (array.ndim - 1)))

    queries = for_all_cores(jnp.pad(packed, [*[(0, 0)] * 3, (0, width - head_dim)]))
    masks = [for_all_cores(each)[..., None] for each in row_masks(tiles, group, rows)]
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    attended = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(queries.shape, queries.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=3,
            grid=tuple(grid.values()),
            in_specs=[*map(one_tile, (queries, *masks)), in_hbm, in_hbm if stream.far else None],
            out_specs=one_tile(queries),
            scratch_shapes=[
                stream.scratch(cache),
                tuple(pltpu.VMEM((kv_heads, rows, each), jnp.float32) for each in (lanes, lanes, width)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=tuple(grid), vmem_limit_bytes=vmem_bytes, disable_bounds_checks=not serial
        ),
        interpret=interpret,
        name="tree_attention_tpu" + "_serial" * serial,
    )(
        stream.scalars(tiles),
        for_all_cores(tiles.common_len),
        for_all_cores(tiles.filled.sum(axis=1) * group),
        queries,
        *masks,
        cache,
        stream.far_table(tiles),
    )
    return attended[:num_tiles, :, :, -head_dim:]
