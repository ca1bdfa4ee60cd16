"""The Hopper kernel, on Pallas's Mosaic GPU back end.

One program handles a tile, a KV head and a share of the tile's context (see `splits.py`). TMA copies stream the
share's pages through a ring of shared-memory stages. Each warpgroup multiplies 64 of the tile's rows by every
stage, so a page is read once however many rows there are.

Two warpgroups take turns, as in FlashAttention-3: while one does a softmax, the other has the tensor cores.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import wgmma
from kernels_pallas.merge_splits.reference import States
from kernels_pallas.tree_attention import splits
from kernels_pallas.tree_attention.batch import MASKED, Tiles, row_masks, visible
from kernels_pallas.wgmma import ROWS, TILE_ROWS

_MAX_ROWS = 128  # More warpgroups would each get too few registers.
# Of the ring, for each warpgroup. An SM then holds two programs of one warpgroup or one program of two. Either way
# 64 KiB or more are in flight, about three times what it takes to cover the memory's latency.
_RING_BYTES = 64 << 10
_FP8_RING_BYTES = 48 << 10  # It leaves room for a widened block.

# The running maximum [64] (of scores in base 2), normaliser [64] and weighted values [64, D], in registers.
_Running = tuple[Array, Array, Array]


def _across(per_row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(per_row, like.shape, [0])


def _iota(shape: tuple[int, ...], axis: int) -> Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _softmax(running: _Running, scores: Array) -> tuple[_Running, Array]:
    """Does `softmax.absorb` up to its last product, and returns the weights. `scores` are unscaled, -inf if masked."""
    peak, total, weighted = running
    scale = weighted.shape[1] ** -0.5 * math.log2(math.e)  # In base 2, a weight is one multiply-add and one exp2.
    new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - _across(new_peak, scores))
    shrink = jnp.exp2(peak - new_peak)
    running = (new_peak, shrink * total + weights.sum(axis=1), weighted * _across(shrink, weighted))
    return running, weights.astype(jnp.bfloat16)


def _add_values(weighted: Array, weights: Array, values: Any) -> Array:
    def multiply(accumulator: Any) -> None:
        plgpu.wgmma(accumulator, weights, values)
        plgpu.wgmma_wait(0)  # The caller is about to refill `values`.

    return pl.run_state(multiply)(plgpu.ACC.init(weighted))


def _copy_live(source: Any, destination: Any, live_slots: Array | None = None) -> None:
    """Copies within shared memory, widening FP8. Values past `live_slots` become 0, since 0 * NaN is NaN."""
    block = plgpu.layout_cast(source[...], plgpu.Layout.WGMMA)
    if block.dtype != destination.dtype:  # No instruction goes straight from FP8 to bfloat16.
        block = block.astype(jnp.float32).astype(destination.dtype)
    destination[...] = block if live_slots is None else jnp.where(_iota(block.shape, 0) < live_slots, block, 0)
    plgpu.commit_smem()  # Without this fence, wgmma may not see the stores.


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
    # Barriers.
    tile_arrived: Any,
    stage_arrived: Any,  # [stages]
    rendezvous: Any,  # of all warpgroups
    *,
    block: int,
    stages: int,
    has_start: bool,
) -> None:
    split, tile, head, warpgroup = (lax.axis_index(name) for name in ("split", "tile", "head", "warpgroup"))
    page_size, head_dim = cache.shape[2], queries.shape[3]
    warpgroups = masks.shape[2] // ROWS
    piece = min(block, page_size)  # slots in one copy
    my_rows = pl.ds(warpgroup * ROWS, ROWS)
    kv_len, share, sequence, common_len = kv_lens[tile], shares[tile], sequences[tile], common_lens[tile]
    start = split * share
    num_blocks = pl.cdiv(jnp.minimum(share, kv_len - start), block)

    def meet() -> None:
        plgpu.barrier_arrive(rendezvous)
        plgpu.barrier_wait(rendezvous)

    def stream(tile_queries: Any, tile_masks: Any, keys: Any, values: Any, widened: Any = None) -> _Running:
        def fetch(index: Array) -> None:
            stage = lax.rem(index, stages)
            for offset in range(0, block, piece):
                # The barrier counts on every piece, so one past the end repeats the last live piece.
                first = jnp.minimum(start + index * block + offset, lax.div(kv_len - 1, piece) * piece)
                page = page_table[sequence, lax.div(first, page_size)]
                in_page = pl.ds(pl.multiple_of(lax.rem(first, page_size), piece), piece)
                for column, buffer in ((0, keys), (head_dim, values)):
                    source = cache.at[page, head, in_page, pl.ds(column, head_dim)]
                    plgpu.copy_gmem_to_smem(source, buffer.at[stage, pl.ds(offset, piece)], stage_arrived.at[stage])

        @pl.when(warpgroup == 0)
        def fill_pipeline() -> None:
            # Rows past these hold junk, which stays in its own rows of both products.
            plgpu.copy_gmem_to_smem(queries.at[tile, head], tile_queries.at[: queries.shape[2]], tile_arrived)
            plgpu.copy_gmem_to_smem(masks.at[tile], tile_masks, tile_arrived)
            pl.loop(0, jnp.minimum(num_blocks, stages))(fetch)

        per_row = functools.partial(plgpu.layout_cast, new_layout=plgpu.Layout.WGMMA.reduce(1))
        plgpu.barrier_wait(tile_arrived)
        prefix, *words = (per_row(tile_masks[line, my_rows]) for line in range(masks.shape[1]))

        def refill(index: Array) -> None:
            pl.when((index >= 0) & (index + stages < num_blocks))(lambda: fetch(index + stages))

        def absorb_block(index: Array, running: _Running) -> _Running:
            stage, first = lax.rem(index, stages), start + index * block
            plgpu.barrier_wait(stage_arrived.at[stage])

            own_keys, own_values = keys.at[stage], values.at[stage]
            if widened is not None:
                own_keys, own_values = widened.at[2 * warpgroup], widened.at[2 * warpgroup + 1]
                _copy_live(keys.at[stage], own_keys)
            else:  # The first warpgroup is ahead of the second.
                is_partial = (first + block > kv_len) & (warpgroup == 0)
                pl.when(is_partial)(lambda: _copy_live(own_values, own_values, kv_len - first))

            def mask(scores: Array) -> Array:
                positions = first + _iota(scores.shape, 1)
                row_words = [_across(word, scores) for word in words]
                seen = visible(positions, _across(prefix, scores), row_words, has_start=has_start)
                return jnp.where(seen, scores, -jnp.inf)

            scores = wgmma.product(tile_queries.at[my_rows], own_keys)
            meet()  # The second warpgroup gets here as the first ends its softmax, so both are past the last block.
            if warpgroups > 1:
                pl.when(warpgroup == 1)(lambda: refill(index - 1))
            if widened is not None:
                _copy_live(values.at[stage], own_values, kv_len - first)
            # The mask costs as much as the softmax, and only the last blocks need it.
            scores = lax.cond(first + block > common_len, mask, lambda scores: scores, scores)
            (peak, total, weighted), weights = _softmax(running, scores)
            meet()
            weighted = _add_values(weighted, weights, own_values)
            if warpgroups == 1:
                meet()  # Each of its warps is done with the stage.
                refill(index)
            return peak, total, weighted

        peak, total = (per_row(jnp.full(ROWS, value, jnp.float32)) for value in (MASKED, 0))
        weighted = plgpu.layout_cast(jnp.zeros((ROWS, head_dim), jnp.float32), plgpu.Layout.WGMMA)
        pl.when(warpgroup == 1)(meet)  # It falls half a block behind,
        running = lax.fori_loop(0, num_blocks, absorb_block, (peak, total, weighted))
        if warpgroups > 1:
            pl.when(warpgroup == 0)(meet)  # and catches up here.
            meet()
        return running

    def store(running: _Running, staging: Any) -> None:
        peak, total, weighted = running
        peaks[split, tile, head, my_rows] = peak * math.log(2)
        totals[split, tile, head, my_rows] = total
        staging[my_rows] = weighted
        plgpu.commit_smem()

        # Going through shared memory lets us write live rows only: in decode, as few as 8 of the 64.
        @pl.loop(0, pl.cdiv(jnp.clip(live_rows[tile] - warpgroup * ROWS, 0, ROWS), TILE_ROWS))
        def copy_rows(chunk: Array) -> None:
            rows = pl.ds(warpgroup * ROWS + chunk * TILE_ROWS, TILE_ROWS)
            plgpu.copy_smem_to_gmem(staging.at[rows], outs.at[split, tile, head, rows])

        plgpu.wait_smem_to_gmem(0)

    @pl.when(start < kv_len)  # Any other program ends here, having written nothing.
    def attend_share() -> None:
        # The second scope reuses the first's memory, which is free once the warpgroups have met after the last block.
        scoped = functools.partial(pl.run_scoped, collective_axes="warpgroup")
        ring = wgmma.shared((stages, block, head_dim), cache.dtype)
        buffers = [wgmma.shared(outs.shape[3:], queries.dtype), plgpu.SMEM(masks.shape[1:], jnp.int32), ring, ring]
        if cache.dtype != queries.dtype:  # wgmma takes its right operand from shared memory, and of the left's width.
            buffers.append(wgmma.shared((2 * warpgroups, block, head_dim), queries.dtype))
        running = scoped(stream, *buffers)
        scoped(functools.partial(store, running), wgmma.shared(outs.shape[3:], jnp.float32))


def attend(
    packed: Array, group: int, cache: Array, tiles: Tiles, plan: splits.Plan, block: int, interpret: Any
) -> States:
    num_tiles, kv_heads, rows, head_dim = packed.shape
    if rows > _MAX_ROWS:
        raise ValueError(f"the hopper kernel takes {_MAX_ROWS} rows a tile, not {rows}")
    warpgroups, page_size = pl.cdiv(rows, ROWS), cache.shape[2]
    ring_bytes = _RING_BYTES if cache.dtype == packed.dtype else _FP8_RING_BYTES
    stages = max(2, warpgroups * ring_bytes // (block * 2 * head_dim * cache.dtype.itemsize))
    prefix, words = row_masks(tiles, group, rows)
    unmasked = tiles.prefix if tiles.start is None else jnp.where(tiles.start > 0, 0, tiles.prefix)

    grid = (plan.splits, num_tiles, kv_heads)
    peaks, totals, weighted = plgpu.kernel(
        functools.partial(_kernel, block=block, stages=stages, has_start=tiles.start is not None),
        out_type=[jax.ShapeDtypeStruct((*grid, warpgroups * ROWS, *d), jnp.float32) for d in ((), (), (head_dim,))],
        scratch_types=[
            plgpu.Barrier(num_arrivals=2),
            plgpu.Barrier(num_arrivals=2 * pl.cdiv(block, page_size), num_barriers=stages),
            plgpu.Barrier(num_arrivals=warpgroups),
        ],
        grid=grid,
        grid_names=("split", "tile", "head"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,  # A row lies within one warp.
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # The default differs between versions of JAX.
        ),
        interpret=interpret,
        kernel_name="tree_attention_hopper",
    )(
        tiles.kv_len,
        plan.share,
        tiles.sequence,
        jnp.where(tiles.filled, unmasked, tiles.kv_len[:, None]).min(axis=1),
        tiles.filled.sum(axis=1) * group,
        tiles.page_table,
        packed,
        jnp.pad(jnp.concatenate([prefix[:, None], words], axis=1), ((0, 0), (0, 0), (0, -rows % ROWS))),
        cache,
    )
    return States(peaks, totals, weighted)
