"""The portable GPU kernel, on Pallas's Triton back end.

One program handles a tile, a KV head and a share of the tile's context (see `splits.py`).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.grouped_matmul.fp8 import LARGEST, widen_bits
from kernels_pallas.merge_splits.reference import States
from kernels_pallas.tree_attention import softmax, splits
from kernels_pallas.tree_attention.batch import Tiles, row_masks, visible
from kernels_pallas.triton_offsets import check_reachable


def _kernel(
    kv_lens: Any,  # [N]
    shares: Any,  # [N]
    sequences: Any,  # [N]
    page_table: Any,  # [S, P]
    queries: Any,  # [rows, D]
    prefix: Any,  # [rows]
    words: Any,  # [W, rows]
    cache: Any,  # [pages, K, page_size, 2 * D]
    *outs: Any,  # this share's softmax state
    block: int,
    has_start: bool,
    as_bits: bool,
) -> None:
    split, tile, head = pl.program_id(0), pl.program_id(1), pl.program_id(2)
    page_size, head_dim = cache.shape[2], queries.shape[1]
    kv_len, share, sequence = kv_lens[tile], shares[tile], sequences[tile]
    start = split * share
    tile_queries, row_prefix = queries[...], prefix[...][:, None]
    row_words = [words[word, :][:, None] for word in range(words.shape[0])]

    def absorb_block(index: Array, running: softmax.Running) -> softmax.Running:
        first = start + index * block
        page = page_table[sequence, lax.div(first, page_size)]
        in_page = pl.ds(lax.rem(first, page_size), block)
        positions = first + jnp.arange(block)
        keys = cache[page, head, in_page, pl.ds(0, head_dim)]
        values, live = cache.at[page, head, in_page, pl.ds(head_dim, head_dim)], positions[:, None] < kv_len
        if as_bits:  # Every code widens to a finite number, so dead positions need no mask.
            keys, values = (widen_bits(lax.bitcast_convert_type(each, jnp.int8)) for each in (keys, values[...]))
            keys = jnp.where(jnp.abs(keys) > LARGEST, jnp.nan, keys)  # A NaN key must spoil the rows that see it.
        else:
            values = pltriton.load(values, mask=live, other=0.0)
        mask = visible(positions[None, :], row_prefix, row_words, has_start=has_start)
        return softmax.absorb(running, tile_queries, keys.astype(queries.dtype), values.astype(queries.dtype), mask)

    @pl.when(start < kv_len)
    def attend_share() -> None:
        num_blocks = pl.cdiv(jnp.minimum(share, kv_len - start), block)
        running = lax.fori_loop(0, num_blocks, absorb_block, softmax.start(queries.shape))
        for ref, value in zip(outs, running, strict=True):
            ref[...] = value


def attend(
    packed: Array, group: int, cache: Array, tiles: Tiles, plan: splits.Plan, block: int, interpret: Any, as_bits: bool
) -> States:
    """Returns each share's softmax state. `as_bits` widens a cache of FP8 without the instruction for it."""
    check_reachable(cache)
    num_tiles, kv_heads, rows, head_dim = packed.shape
    prefix, words = row_masks(tiles, group, rows)

    whole = pl.BlockSpec()
    per_head = pl.BlockSpec((None, None, rows, head_dim), lambda _, tile, head: (tile, head, 0, 0))
    per_row = pl.BlockSpec((None, rows), lambda _, tile, head: (tile, 0))
    per_word = pl.BlockSpec((None, words.shape[1], rows), lambda _, tile, head: (tile, 0, 0))
    grid, widths = (plan.splits, num_tiles, kv_heads), (1, 1, head_dim)
    peaks, totals, weighted = pl.pallas_call(
        functools.partial(_kernel, block=block, has_start=tiles.start is not None, as_bits=as_bits),
        out_shape=[jax.ShapeDtypeStruct((*grid, rows, w), jnp.float32) for w in widths],
        grid=grid,
        in_specs=[whole, whole, whole, whole, per_head, per_row, per_word, whole],
        out_specs=[pl.BlockSpec((None, None, None, rows, w), lambda *at: (*at, 0, 0)) for w in widths],
        compiler_params=pltriton.CompilerParams(num_warps=8 if rows > 64 else 4, num_stages=2),
        interpret=interpret,
        name="tree_attention_triton",
    )(tiles.kv_len, plan.share, tiles.sequence, tiles.page_table, packed, prefix, words, cache)
    return States(peaks[..., 0], totals[..., 0], weighted)
