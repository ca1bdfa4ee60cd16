"""The TPU kernel. The cache stays in HBM; live pages stream through two VMEM buffers.

The grid runs the tiles in order. While one block of pages is being multiplied the next is in flight, also
across the boundary between two tiles, so only the first copy of a step is waited for in full.

The page table is read from scalar memory (SMEM), which holds 1 MiB. Columns that don't fit there stay in HBM, and
come in through a window as a long context reaches them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import Tiles, row_masks, visible

_SUBLANES = 16  # of a bfloat16 tile, and a multiple of float32's 8
_RESIDENT_PAGES = 1 << 16  # entries of the page table: a quarter of SMEM
_WINDOW_PAGES = 1024  # a tile of a vector in HBM, and a multiple of any block's pages


def _kernel(
    # Scalars, prefetched into SMEM.
    kv_lens: Any,  # [N + 1], ending in 0
    sequences: Any,  # [N + 1]
    blocks_before: Any,  # [N], blocks of all earlier tiles: its parity says which buffer comes next
    live_rows: Any,  # [N]
    page_table: Any,  # [S * resident], the first columns
    # Operands.
    queries: Any,  # [K, rows, D]
    prefix: Any,  # [rows, 1]
    words: Any,  # [W, rows, 1]
    cache: Any,  # [pages, K, page_size, 2 * D], in HBM
    far_table: Any,  # [S * far], the other columns, in HBM; None if there are none
    out: Any,  # [K, rows, D]
    # Scratch.
    buffers: Any,  # [2, K, block, 2 * D]
    semaphores: Any,  # [2]
    window: Any,  # [_WINDOW_PAGES] of `far_table`, in SMEM
    *running: Any,  # the softmax state of every head
    resident: int,
    far: int,
    few_rows: int,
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
        first, sequence = index * block_pages, sequences[tile]
        in_window = lax.rem(jnp.maximum(first - resident, 0), _WINDOW_PAGES)

        if far and not wait:  # Blocks are started in order, so the window only ever moves on.

            @pl.when((first >= resident) & (in_window == 0) & (kv_lens[tile] > 0))
            def move_window() -> None:
                start = pl.multiple_of(sequence * far + first - resident, _WINDOW_PAGES)
                pltpu.sync_copy(far_table.at[pl.ds(start, _WINDOW_PAGES)], window)

        def page_at(offset: Array) -> Array | int:
            if wait:
                return 0  # A wait needs only the copy's size.
            if not far:
                return page_table[sequence * resident + first + offset]
            near = page_table[jnp.where(first < resident, sequence * resident + first + offset, 0)]
            return jnp.where(first < resident, near, window[in_window + offset])

        @pl.loop(0, jnp.minimum(block_pages, pl.cdiv(kv_lens[tile], page_size) - first))
        def copy_page(page: Array) -> None:
            copy = pltpu.make_async_copy(
                cache.at[page_at(page)],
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

        positions = index * block + lax.broadcasted_iota(jnp.int32, (1, block), 1)
        live = index * block + lax.broadcasted_iota(jnp.int32, (block, head_dim), 0) < kv_len

        def absorb_rows(count: int) -> None:
            rows = pl.ds(0, count)

            @pl.loop(0, kv_heads)
            def absorb_head(head: Array) -> None:
                kv = buffers[buffer, head]
                if kv.dtype != queries.dtype:
                    kv = kv.astype(jnp.float32).astype(queries.dtype)
                # Selecting in float32 works on the generations whose vector unit has no bfloat16.
                values = jnp.where(live, kv[:, head_dim:].astype(jnp.float32), 0.0).astype(kv.dtype)
                row_words = [words[word, rows] for word in range(words.shape[0])]
                mask = visible(positions, prefix[rows], row_words, has_start=has_start)
                before = (running[0][head, rows], running[1][head, rows], running[2][head, rows])
                after = softmax.absorb(before, queries[head, rows], kv[:, :head_dim], values, mask)
                for ref, value in zip(running, after, strict=True):
                    ref[head, rows] = value

        if few_rows == queries.shape[1]:
            absorb_rows(few_rows)
        else:  # The softmax's cost follows the rows, and a decode fills few of those that a verify or prefill needs.
            lax.cond(live_rows[tile] <= few_rows, lambda: absorb_rows(few_rows), lambda: absorb_rows(queries.shape[1]))

    out[...] = softmax.finish(running[1][...], running[2][...]).astype(out.dtype)


def _divide_table(page_table: Array, block_pages: int) -> tuple[Array, Array]:
    """Returns the columns for SMEM, and the others, which start at a block and are padded to whole windows."""
    sequences, columns = page_table.shape
    if page_table.size <= _RESIDENT_PAGES:
        return page_table, page_table[:, :0]
    resident = _RESIDENT_PAGES // sequences // block_pages * block_pages
    padding = ((0, 0), (0, -(columns - resident) % _WINDOW_PAGES))
    return page_table[:, :resident], jnp.pad(page_table[:, resident:], padding)


def attend(
    packed: Array, group: int, cache: Array, tiles: Tiles, block: int, whole_tiles: bool, interpret: Any
) -> Array:
    num_tiles, kv_heads, rows, head_dim = packed.shape
    prefix, words = row_masks(tiles, group, rows)
    blocks = -(-tiles.kv_len // block)
    near, far = _divide_table(tiles.page_table, block // cache.shape[2])
    kernel = functools.partial(
        _kernel,
        resident=near.shape[1],
        far=far.shape[1],
        few_rows=rows if whole_tiles else pl.cdiv(group, _SUBLANES) * _SUBLANES,
        has_start=tiles.start is not None,
    )

    per_head = pl.BlockSpec((None, kv_heads, rows, head_dim), lambda tile, *_: (tile, 0, 0, 0))
    per_row = pl.BlockSpec((None, rows, 1), lambda tile, *_: (tile, 0, 0))
    per_word = pl.BlockSpec((None, words.shape[1], rows, 1), lambda tile, *_: (tile, 0, 0, 0))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(packed.shape, packed.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=5,
            grid=(num_tiles,),
            in_specs=[per_head, per_row, per_word, in_hbm, in_hbm if far.size else None],
            out_specs=per_head,
            scratch_shapes=[
                pltpu.VMEM((2, kv_heads, block, 2 * head_dim), cache.dtype),
                pltpu.SemaphoreType.DMA((2,)),
                pltpu.SMEM((_WINDOW_PAGES,), jnp.int32),
                *(pltpu.VMEM((kv_heads, rows, columns), jnp.float32) for columns in (1, 1, head_dim)),
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=interpret,
        name="tree_attention_tpu",
    )(
        jnp.pad(tiles.kv_len, (0, 1)),
        jnp.pad(tiles.sequence, (0, 1)),
        jnp.cumsum(blocks) - blocks,
        tiles.filled.sum(axis=1) * group,
        jnp.pad(near.ravel(), (0, 1)),  # An operand can't be empty.
        packed,
        prefix[..., None],
        words[..., None],
        cache,
        far.ravel() if far.size else None,
    )
