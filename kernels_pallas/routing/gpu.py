"""The GPU kernels. A program takes a block of tokens, and a warp holds all the scores of a token.

A choice's row is its expert's first row, plus the earlier tokens that chose the same expert. So a first launch counts
each block's tokens for each expert, and a second one adds up the counts and places the tokens. Nothing is atomic, so
the order is fixed. A step of one block needs only the second launch.

Mosaic GPU has no sort, gather or cumulative sum, so all of this is masks and reductions.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import LANES, Layout, store
from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.routing.sizes import RoutingSizes

_FEWEST_TOKENS = 8
_MOST_TOKENS = 16  # in a block; more would spill registers
_MOST_SCORES = 2048


def _choose(layout: Layout, scores: Any, per_token: int, experts: int) -> tuple[list[Array], list[Array], Array, Array]:
    """Returns each choice's expert and unnormalised weight, and the sum of all weights, each with a value per token.

    Last comes a matrix that is true where a token chose an expert.
    """
    logits, numbers = layout.load(scores), layout.iota(1)
    weights = jnp.exp(logits - layout.across(logits.max(axis=1)))
    # The bits of a float without its sign are in the same order as its value. NaN then has a rank too, so that no
    # token chooses an expert twice, which would overflow the tiles.
    ranks = jnp.where(numbers < experts, lax.bitcast_convert_type(weights, jnp.int32) & 0x7FFFFFFF, -1)
    chosen, shares = [], []
    for _ in range(per_token):
        best = ranks.max(axis=1)
        expert = -jnp.where(ranks == layout.across(best), -numbers, -experts).max(axis=1)  # A warp's max is one step.
        ranks = jnp.where(numbers == layout.across(expert), -1, ranks)
        chosen.append(expert)
        shares.append(lax.bitcast_convert_type(best, jnp.float32))
    return chosen, shares, weights.sum(axis=1), (ranks < 0) & (numbers < experts)


def _picks(layout: Layout, is_chosen: Array, live: Any) -> Array:
    """Returns a matrix with 1 where a live token chose an expert, and 0 elsewhere."""
    return jnp.where(is_chosen, layout.across(layout.load_per_row(live)), 0)


def _count_bits(words: Array) -> Array:
    words -= (words >> 1) & 0x55555555
    words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
    return (((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


def _count_kernel(layout: Layout, per_token: int, experts: int, scores: Any, live: Any, counts: Any) -> None:
    block, height = lax.axis_index("block"), layout.shape[0]
    tokens = pl.ds(block * height, height)
    *_, is_chosen = _choose(layout, scores.at[tokens], per_token, experts)
    store(counts.at[block], _picks(layout, is_chosen, live.at[tokens]).sum(axis=0))


def _add_counts(layout: Layout, counts: Any, block: Array, blocks: int) -> tuple[Array, Array]:
    """Returns each expert's tokens in all blocks, and in those up to this one."""
    if blocks > layout.shape[0]:  # XLA has added them up.
        return layout.load_per_column(counts.at[blocks - 1]), layout.load_per_column(counts.at[block])
    each = layout.load(counts)
    everywhere, so_far = (jnp.where(layout.iota(0) <= last, each, 0).sum(axis=0) for last in (blocks - 1, block))
    return everywhere, so_far


def _list_tiles(layout: Layout, tiles: Array, first: Array, here: int, experts: Any) -> None:
    """Writes each tile's expert: the number of this device's experts that end before it. `tiles` is a count of each."""
    height, numbers = layout.shape[0], layout.iota(1)

    def add_some(turn: Array, sums: Array) -> Array:
        """Each row takes one expert's count, and adds it to that expert's column and those after it."""
        own = first + turn * height + layout.iota(0)
        return sums + jnp.where(numbers >= own, layout.across(jnp.where(numbers == own, tiles, 0).sum(axis=1)), 0)

    ends = layout.down(lax.fori_loop(0, pl.cdiv(here, height), add_some, layout.full(0, jnp.int32)).sum(axis=0))

    @pl.loop(0, pl.cdiv(experts.shape[0], height))
    def list_some(turn: Array) -> None:
        start = jnp.minimum(turn * height, experts.shape[0] - height)  # The last turn may repeat a few.
        has_ended = (numbers >= first) & (numbers < first + here - 1) & (ends <= start + layout.iota(0))
        store(experts.at[pl.ds(start, height)], jnp.where(has_ended, 1, 0).sum(axis=1))


def _place_kernel(
    layout: Layout,
    sizes: RoutingSizes,
    all_experts: int,
    nowhere: int,
    fits_a_tile: bool,
    # Inputs.
    scores: Any,  # [T, all experts]
    live: Any,  # [T]
    first_expert: Any,  # [1]
    counts: Any,  # [blocks or more, all experts], or None if there is one block
    # Outputs.
    shares: Any,  # [T, C]
    rows: Any,  # [T, C]
    num_live: Any,  # [1]
    experts: Any,  # [N or more]
) -> None:
    """One more program than there are blocks lists the tiles meanwhile. It repeats the last block's choices."""
    height, here, first = layout.shape[0], sizes.experts_here, first_expert[0]
    program, blocks = lax.axis_index("block"), scores.shape[0] // height
    block = jnp.minimum(program, blocks - 1)
    tokens, numbers, places = pl.ds(block * height, height), layout.iota(1), layout.iota(0)

    chosen, weights, total, is_chosen = _choose(layout, scores.at[tokens], sizes.per_token, all_experts)
    picks = _picks(layout, is_chosen, live.at[tokens])
    choosers = (picks << places).sum(axis=0)  # for each expert, a bit for each token of the block
    everywhere, so_far = (_count_bits(choosers),) * 2 if counts is None else _add_counts(layout, counts, block, blocks)
    is_here = (numbers >= first) & (numbers < first + here)
    tiles = jnp.where(is_here, layout.down(lax.div(everywhere + sizes.tile_rows - 1, sizes.tile_rows)), 0)

    @pl.when(program < blocks)
    def place_tokens() -> None:
        from_here_on = _count_bits(layout.down(choosers) >> places)
        offsets = block * height + places if fits_a_tile else layout.down(so_far) - from_here_on
        offsets = jnp.where(is_here & (picks > 0), offsets, nowhere)
        rows_less_offsets = tiles * sizes.tile_rows - offsets
        scale = functools.reduce(jnp.add, weights) if sizes.normalise else total
        for choice, (expert, weight) in enumerate(zip(chosen, weights, strict=True)):
            own = layout.across(expert)
            # Written with `numbers == own`, this sum would spill registers at 512 experts.
            row = (jnp.where(numbers < own, rows_less_offsets, 0) + jnp.where(numbers <= own, offsets, 0)).sum(axis=1)
            store(rows.at[tokens, choice], jnp.minimum(row, nowhere))
            store(shares.at[tokens, choice], weight / scale)

    @pl.when(program == blocks)
    def list_tiles() -> None:
        num_live[0] = tiles.sum(axis=1).max()
        _list_tiles(layout, tiles, first, here, experts)


def route(scores: Array, live: Array, first: Array, sizes: RoutingSizes, interpret: Any) -> tuple[Groups, Array]:
    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    (tokens, experts), tiles = scores.shape, sizes.tiles(len(scores))
    # A real model's steps need no padding, which would cost a launch.
    scores = jnp.pad(scores, ((0, -tokens % _FEWEST_TOKENS), (0, -experts % LANES)), constant_values=-jnp.inf)
    live = jnp.pad(live.astype(jnp.int32), (0, -tokens % _FEWEST_TOKENS))
    padded, width = scores.shape
    fits = max(4, _MOST_SCORES // pl.next_power_of_2(width))
    height = padded if padded == _FEWEST_TOKENS else math.gcd(padded, _MOST_TOKENS, fits)
    layout, blocks, counts = Layout.by_rows(height, width), padded // height, None
    if blocks > 1:
        count = functools.partial(_count_kernel, layout, sizes.per_token, experts)
        counts_like = integers(max(blocks, height), width)
        counts = launch("routing_gpu_count", count, counts_like, {"block": blocks}, interpret)(scores, live)
    if counts is not None and blocks > height:  # Otherwise each program would read them all. A prefill has time for it.
        counts = jnp.cumsum(counts, axis=0)

    place = functools.partial(_place_kernel, layout, sizes, experts, tiles * sizes.tile_rows, tokens <= sizes.tile_rows)
    choices = integers(padded, sizes.per_token)
    outputs = [jax.ShapeDtypeStruct(choices.shape, jnp.float32), choices, integers(1), integers(max(tiles, height))]
    shares, rows, num_live, owners = launch("routing_gpu", place, outputs, {"block": blocks + 1}, interpret)(
        scores, live, first[None], counts
    )
    return Groups.of(num_live[0], owners[:tiles], rows[:tokens], sizes.tile_rows), shares[:tokens]
