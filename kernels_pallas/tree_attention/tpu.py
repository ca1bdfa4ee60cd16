"""The TPU kernel. The cache stays in HBM; live pages stream through two VMEM buffers.

The grid runs the tiles in order. While one block of pages is being multiplied the next is in flight, also
across the boundary between two tiles, so only the first copy of a step is waited for in full.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import Tiles, pack_rows, unpack_rows, visible

_SUBLANES = 16  # of a bfloat16 tile, and a multiple of float32's 8


def _kernel(
    # Scalars, prefetched into SMEM.
    kv_lens: Any,  # [N + 1], ending in 0
    table_starts: Any,  # [N + 1], where the tile's row starts in `page_table`
    blocks_before: Any,  # [N], blocks of all earlier tiles: its parity says which buffer comes next
    page_table: Any,  # [S * P]
    # Operands.
    queries: Any,  # [K, rows, D]
    prefix: Any,  # [rows, 1]
    words: Any,  # [W, rows, 1]
    cache: Any,  # [pages, K, page_size, 2 * D], in HBM
    out: Any,  # [K, rows, D]
    # Scratch.
    buffers: Any,  # [2, K, block, 2 * D]
    semaphores: Any,  # [2]
    *running: Any,  # the softmax state of every head
    has_start: bool,
) -> None:
    _, kv_heads, block, _ = buffers.shape
    page_size, head_dim = cache.shape[2], queries.shape[2]
    block_pages = block // page_size
    tile = pl.program_id(0)
    kv_len = kv_lens[tile]
    num_blocks = pl.cdiv(kv_len, block)

    def transfer(tile: Array, index: Array | int, buffer: Array | int, *, wait: bool) -> None:
        """Starts, or waits for, the copies of one block's live pages. A dead tile has none."""
        first = index * block_pages

        @pl.loop(0, jnp.minimum(block_pages, pl.cdiv(kv_lens[tile], page_size) - first))
        def copy_page(page: Array) -> None:
            copy = pltpu.make_async_copy(
                cache.at[page_table[table_starts[tile] + first + page]],
                buffers.at[buffer, :, pl.ds(pl.multiple_of(page * page_size, page_size), page_size)],
                semaphores.at[buffer],
            )
            if wait:
                copy.wait()
            else:
                copy.start()

    pl.when(tile == 0)(functools.partial(transfer, tile, 0, 0, wait=False))
    # A tile that sees nothing has no last block, during which the next tile's first would be fetched.
    pl.when(num_blocks == 0)(lambda: transfer(tile + 1, 0, lax.rem(blocks_before[tile], 2), wait=False))
    for ref, value in zip(running, softmax.start(queries.shape), strict=True):
        ref[...] = value

    @pl.loop(0, num_blocks)
    def absorb_block(index: Array) -> None:
        buffer = lax.rem(blocks_before[tile] + index, 2)
        last = index == num_blocks - 1
        transfer(jnp.where(last, tile + 1, tile), jnp.where(last, 0, index + 1), 1 - buffer, wait=False)
        transfer(tile, index, buffer, wait=True)

        slots = index * block + lax.broadcasted_iota(jnp.int32, (1, block), 1)
        live = index * block + lax.broadcasted_iota(jnp.int32, (block, head_dim), 0) < kv_len

        @pl.loop(0, kv_heads)
        def absorb_head(head: Array) -> None:
            kv = buffers[buffer, head]
            # Selecting in float32 works on the generations whose vector unit has no bfloat16.
            values = jnp.where(live, kv[:, head_dim:].astype(jnp.float32), 0.0).astype(kv.dtype)
            mask = visible(slots, prefix[...], [words[word] for word in range(words.shape[0])], has_start=has_start)
            before = (running[0][head], running[1][head], running[2][head])
            after = softmax.absorb(before, queries[head], kv[:, :head_dim], values, mask)
            for ref, value in zip(running, after, strict=True):
                ref[head] = value

    out[...] = softmax.finish(running[1][...], running[2][...]).astype(out.dtype)


def attend(queries: Array, cache: Array, tiles: Tiles, block: int, interpret: Any = False) -> Array:
    _, heads, head_dim = queries.shape
    _, kv_heads, _, width = cache.shape
    num_tiles, tile_size = tiles.nodes.shape
    rows = pl.cdiv(tile_size * heads // kv_heads, _SUBLANES) * _SUBLANES
    packed, prefix, words = pack_rows(queries, tiles, kv_heads, rows)
    blocks = -(-tiles.kv_len // block)

    per_head = pl.BlockSpec((None, kv_heads, rows, head_dim), lambda tile, *_: (tile, 0, 0, 0))
    per_row = pl.BlockSpec((None, rows, 1), lambda tile, *_: (tile, 0, 0))
    per_word = pl.BlockSpec((None, words.shape[1], rows, 1), lambda tile, *_: (tile, 0, 0, 0))
    out = pl.pallas_call(
        functools.partial(_kernel, has_start=tiles.start is not None),
        out_shape=jax.ShapeDtypeStruct(packed.shape, packed.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=4,
            grid=(num_tiles,),
            in_specs=[per_head, per_row, per_word, pl.BlockSpec(memory_space=pl.ANY)],
            out_specs=per_head,
            scratch_shapes=[
                pltpu.VMEM((2, kv_heads, block, width), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                *(pltpu.VMEM((kv_heads, rows, columns), jnp.float32) for columns in (1, 1, head_dim)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=interpret,
        name="tree_attention_tpu",
    )(
        jnp.pad(tiles.kv_len, (0, 1)),
        jnp.pad(tiles.sequence * tiles.page_table.shape[1], (0, 1)),
        jnp.cumsum(blocks) - blocks,
        tiles.page_table.ravel(),
        packed,
        prefix[..., None],
        words[..., None],
        cache,
    )
    return unpack_rows(out, tiles, heads)
