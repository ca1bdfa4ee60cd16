"""The GPU kernel.

One program handles a tile, a KV head and a share of the tile's context (see `splits.py`). The share's pages stream
through a ring of shared-memory stages. Each warpgroup multiplies 64 of the tile's rows by every stage, so a page is
read once however many rows there are.

With TMA, two warpgroups take turns, as in FlashAttention-3: while one does a softmax, the other has the tensor cores.

The weighted values of a head of 256 take half of the registers, which most forms of the kernel can't spare. Two
neighbouring programs then take half of the values' columns each, and both read the keys.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gpu.card import Card
from kernels_pallas.gpu.copies import TILE_ROWS, Copy, Ring, ring_barriers, shared
from kernels_pallas.gpu.launch import WARPGROUP, launch, with_buffers
from kernels_pallas.gpu.layouts import Layout, store
from kernels_pallas.gpu.tensor_cores import ROWS, TensorCores, publish, tensor_core_scratch, widen
from kernels_pallas.merge_splits.reference import States
from kernels_pallas.tree_attention import splits
from kernels_pallas.tree_attention.batch import MASKED, Tiles, row_masks, visible

# Of the ring, for each warpgroup. An SM holds two programs of one warpgroup or one program of two. Either way
# 64 KiB or more are in flight, about three times what it takes to cover an H100's latency.
_RING_BYTES = 64 << 10
_MOST_VALUES = 128  # columns of a program, unless `wgmma` reads both of its operands where they lie

# The running maximum [64] (of scores in base 2), normaliser [64] and weighted values [64, D], in registers.
_Running = tuple[Array, Array, Array]


def _softmax(running: _Running, scores: Array, head_dim: int) -> tuple[_Running, Array]:
    """Does `softmax.absorb` up to its last product, and returns the weights. `scores` are unscaled, -inf if masked."""
    peak, total, weighted = running
    scale = head_dim**-0.5 * math.log2(math.e)  # In base 2, a weight is one multiply-add and one exp2.
    new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - Layout.of_product(*scores.shape).across(new_peak))
    shrink = jnp.exp2(peak - new_peak)
    weighted *= Layout.of_product(*weighted.shape).across(shrink)
    return (new_peak, shrink * total + weights.sum(axis=1), weighted), weights


def _copy_live(card: Card, source: Any, destination: Any, live_slots: Array | None = None) -> None:
    """Copies within shared memory, widening FP8. Values past `live_slots` become 0, since 0 * NaN is NaN."""
    layout = Layout.of_product(source.shape[0], min(source.shape[1], _MOST_VALUES))
    width = layout.shape[1]

    def copy_part(part: Array | int) -> None:
        columns = pl.ds(part * width, width)
        block = widen(layout.load(source.at[:, columns]), destination.dtype, card, keep_nan=live_slots is None)
        destination[:, columns] = block if live_slots is None else jnp.where(layout.iota(0) < live_slots, block, 0)

    if source.shape[1] == width:
        copy_part(0)
    else:  # Unrolled, the parts would all be in registers at once.
        pl.loop(0, source.shape[1] // width)(copy_part)
    publish(card)


def _kernel(
    # Inputs, in global memory.
    kv_lens: Any,  # [N]
    shares: Any,  # [N]
    sequences: Any,  # [N]
    common_lens: Any,  # [N], positions from 0 on that every node of the tile sees
    live_rows: Any,  # [N]
    page_table: Any,  # [S, P]
    queries: Any,  # [N, K, rows, D]
    masks: Any,  # [N, 1 + W, warpgroups * 64], each row's prefix and words
    cache: Any,  # [pages, K, page_size, 2 * D]
    # Outputs, in global memory: each share's softmax state.
    peaks: Any,  # [splits, N, K, warpgroups * 64]
    totals: Any,  # [splits, N, K, warpgroups * 64]
    outs: Any,  # [splits, N, K, warpgroups * 64, D]
    # Scratch.
    barriers: Any,
    for_products: Any,
    *,
    card: Card,
    block: int,
    stages: int,
    width: int,  # of the values that a program takes
    has_start: bool,
) -> None:
    split, tile, head, warpgroup = map(lax.axis_index, ("split", "tile", "head", WARPGROUP))
    page_size, (rows, head_dim) = cache.shape[2], queries.shape[2:]
    first_value: Any = 0
    if (parts := head_dim // width) > 1:
        head, first_value = lax.div(head, parts), pl.multiple_of(lax.rem(head, parts) * width, width)
    warpgroups = masks.shape[2] // ROWS
    piece = min(block, page_size)  # slots in one copy
    my_rows = pl.ds(warpgroup * ROWS, ROWS)
    kv_len, share, sequence, common_len = kv_lens[tile], shares[tile], sequences[tile], common_lens[tile]
    start = split * share
    num_blocks = pl.cdiv(jnp.minimum(share, kv_len - start), block)
    cores, of_scores = TensorCores(card, for_products), Layout.of_product(ROWS, block)

    def stream(tile_queries: Any, keys: Any, values: Any, *widened: Any) -> _Running:
        def copies_of(index: Array, stage: Array) -> list[Copy]:
            copies = []
            for offset in range(0, block, piece):
                # Every step has as many copies, so a piece past the end repeats the last live one.
                first = jnp.minimum(start + index * block + offset, lax.div(kv_len - 1, piece) * piece)
                page = page_table[sequence, lax.div(first, page_size)]
                in_page = pl.ds(pl.multiple_of(lax.rem(first, page_size), piece), piece)
                for column, buffer in ((0, keys), (head_dim + first_value, values)):
                    source = cache.at[page, head, in_page, pl.ds(column, buffer.shape[2])]
                    copies.append((source, buffer.at[stage, pl.ds(offset, piece)]))
            return copies

        ring = Ring(card, barriers, warpgroups, stages, num_blocks, 2 * block // piece, copies_of, lag=warpgroups - 1)
        prefix, *words = (of_scores.load_per_row(masks.at[tile, line, my_rows]) for line in range(masks.shape[1]))
        # Rows past these hold junk, which stays in its own rows of both products.
        ring.start(once=(queries.at[tile, head], tile_queries.at[:rows]))

        def absorb_block(index: Array, running: _Running) -> _Running:
            stage, first = ring.wait(index), start + index * block
            own_keys, own_values = keys.at[stage], values.at[stage]
            if widened:
                own_keys, own_values = (each.at[warpgroup] for each in widened)
                _copy_live(card, keys.at[stage], own_keys)
            else:  # The first warpgroup is never behind the second.
                is_partial = (first + block > kv_len) & (warpgroup == 0)
                pl.when(is_partial)(lambda: _copy_live(card, own_values, own_values, kv_len - first))

            def mask(scores: Array) -> Array:
                row_words = [of_scores.across(word) for word in words]
                seen = visible(first + of_scores.iota(1), of_scores.across(prefix), row_words, has_start=has_start)
                return jnp.where(seen, scores, -jnp.inf)

            scores = cores.multiply(tile_queries.at[my_rows], own_keys.transpose((1, 0)))
            ring.meet()  # When the second warpgroup gets past this, both are done with the last block.
            if warpgroups > 1:
                ring.release(index - 1)
            if widened:
                _copy_live(card, values.at[stage], own_values, kv_len - first)
            # The mask costs as much as the softmax, and only the last blocks need it.
            scores = lax.cond(first + block > common_len, mask, lambda scores: scores, scores)
            (peak, total, weighted), weights = _softmax(running, scores, head_dim)
            ring.meet()
            weighted = cores.multiply(weights.astype(queries.dtype), own_values, weighted)
            if card.product == "mma":
                publish(card)  # It read the stage as any load does.
            if warpgroups == 1:
                ring.meet()  # Each of its warps is done with the stage.
                ring.release(index)
            return peak, total, weighted

        running = of_scores.full_per_row(MASKED), of_scores.full_per_row(0), Layout.of_product(ROWS, width).full(0)
        takes_turns = warpgroups > 1 and card.has_tma  # Otherwise they must meet to wait for each stage.
        if takes_turns:
            pl.when(warpgroup == 1)(ring.meet)  # It falls half a block behind,
        running = lax.fori_loop(0, num_blocks, absorb_block, running)
        if takes_turns:
            pl.when(warpgroup == 0)(ring.meet)  # and catches up here.
        if warpgroups > 1:
            ring.meet()
        return running

    def write(running: _Running, staging: Any) -> None:
        peak, total, weighted = running

        @pl.when(first_value == 0)
        def write_normalisers() -> None:
            store(peaks.at[split, tile, head, my_rows], peak * math.log(2))
            store(totals.at[split, tile, head, my_rows], total)

        staging[my_rows] = weighted

        # Going through shared memory lets us write live rows only: in decode, as few as 8 of the 64.
        @pl.loop(0, pl.cdiv(jnp.clip(live_rows[tile] - warpgroup * ROWS, 0, ROWS), TILE_ROWS))
        def copy_rows(chunk: Array) -> None:
            some = pl.ds(warpgroup * ROWS + chunk * TILE_ROWS, TILE_ROWS)
            own = outs.at[split, tile, head, some, pl.ds(first_value, width)]
            store(own, Layout.by_rows(TILE_ROWS, width).load(staging.at[some]))

    @pl.when(start < kv_len)  # Any other program ends here, having written nothing.
    def attend_share() -> None:
        operand = functools.partial(shared, card=card, columns=min(block, head_dim))
        buffers, widths = [operand(outs.shape[3:], queries.dtype, copied_rows=rows)], (head_dim, width)
        if cache.dtype == queries.dtype:
            buffers += [operand((stages, block, each), cache.dtype, copied_rows=piece) for each in widths]
        else:  # A product's right operand must be as wide as its left.
            buffers += [shared((stages, block, each), cache.dtype, card, piece) for each in widths]
            buffers += [operand((warpgroups, block, each), queries.dtype) for each in widths]
        running = with_buffers(stream, *buffers)
        # Their memory is free once the warpgroups have met after the last block.
        with_buffers(functools.partial(write, running), shared((outs.shape[3], width), jnp.float32))


def _stages(card: Card, warpgroups: int, block: int, width: int, queries: Array, cache: Array) -> int:
    """Returns the stages that fit beside the queries, a widened block and the staged weights."""
    head_dim, is_widened = queries.shape[3], cache.dtype != queries.dtype
    others = ROWS * head_dim + is_widened * block * (head_dim + width) + (card.product != "wgmma") * ROWS * block
    room = card.room(2 // warpgroups) - warpgroups * others * queries.dtype.itemsize
    return max(2, min(room, warpgroups * _RING_BYTES) // (block * (head_dim + width) * cache.dtype.itemsize))


def attend(
    packed: Array, group: int, cache: Array, tiles: Tiles, plan: splits.Plan, block: int, card: Card, interpret: Any
) -> States:
    """Returns each share's softmax state."""
    num_tiles, kv_heads, rows, head_dim = packed.shape
    warpgroups = pl.cdiv(rows, ROWS)
    width = head_dim if card.product == "wgmma" and cache.dtype == packed.dtype else min(head_dim, _MOST_VALUES)
    stages = _stages(card, warpgroups, block, width, packed, cache)
    prefix, words = row_masks(tiles, group, rows)

    grid = {"split": plan.splits, "tile": num_tiles, "head": kv_heads}
    staged = None if card.product == "wgmma" else (block, packed.dtype)
    peaks, totals, weighted = launch(
        f"tree_attention_{card.product}",
        functools.partial(
            _kernel, card=card, block=block, stages=stages, width=width, has_start=tiles.start is not None
        ),
        [jax.ShapeDtypeStruct((*grid.values(), warpgroups * ROWS, *d), jnp.float32) for d in ((), (), (head_dim,))],
        grid | {"head": kv_heads * head_dim // width},
        interpret,
        warpgroups=warpgroups,
        scratch=[
            ring_barriers(stages, 2 * pl.cdiv(block, cache.shape[2]), warpgroups),
            tensor_core_scratch(card, warpgroups, {block, width}, staged),
        ],
        approx_math=True,
        reduction_scratch_bytes=0,  # A row lies within one warp.
    )(
        tiles.kv_len,
        plan.share,
        tiles.sequence,
        tiles.common_len,
        tiles.filled.sum(axis=1) * group,
        tiles.page_table,
        packed,
        jnp.pad(jnp.concatenate([prefix[:, None], words], axis=1), ((0, 0), (0, 0), (0, -rows % ROWS))),
        cache,
    )
    return States(peaks, totals, weighted)
