"""The GPU kernels, on Pallas's Triton back end.

Choosing is parallel over tokens, and grouping over experts: a program finds its expert's first tile from the counts
of those before it, and then fills its tiles in the order of the tokens. Nothing is atomic, so that order is fixed.
A decode step has so few tokens that each program chooses for all of them itself, which saves a launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.routing.sizes import RoutingSizes

_ONE_LAUNCH_TOKENS = 64
_CHOOSE_TOKENS = 32  # for a program, when there are more than that
_GROUP_TOKENS = 512  # in a step of an expert's scan
_COUNT_ROWS = 64  # added up at once


def _window(ref: Any, start: Array | int, rows: int) -> tuple[Any, Array]:
    """Returns `rows` of a matrix from `start` on, as wide as a power of two, and a mask of what is in bounds."""
    # Indices, since newer versions of JAX refuse a slice that they can see is out of bounds, even with a mask.
    lines, columns = start + jnp.arange(rows)[:, None], jnp.arange(pl.next_power_of_2(ref.shape[1]))[None, :]
    return ref.at[lines, columns], (lines < ref.shape[0]) & (columns < ref.shape[1])


def _load(ref: Any, start: Array | int, rows: int, other: float) -> Array:
    window, inside = _window(ref, start, rows)
    return pltriton.load(window, mask=inside, other=other)


def _store(ref: Any, start: Array | int, values: Array, where: Array | bool = True) -> None:
    window, inside = _window(ref, start, len(values))
    pltriton.store(window, values, mask=inside & where)


def _choose(sizes: RoutingSizes, scores: Any, live: Any, start: Array | int, tokens: int) -> tuple[Array, Array, Array]:
    """Returns the experts of `tokens` from `start` on (-1 for none), their shares, and each expert's count."""
    logits = _load(scores, start, tokens, -jnp.inf)
    is_live = _load(live, start, tokens, 0) != 0
    weights = jnp.exp(logits - logits.max(axis=1, keepdims=True))
    experts = jnp.arange(logits.shape[1])[None, :]
    exists = experts < scores.shape[1]
    # The bits of a float without its sign are in the same order as its value. NaN then has a rank too, so that no
    # token chooses an expert twice, which would overflow the tiles.
    ranks = jnp.where(exists, lax.bitcast_convert_type(weights, jnp.int32) & 0x7FFFFFFF, -1)

    choices = jnp.arange(pl.next_power_of_2(sizes.per_token))[None, :]
    chosen = jnp.full((tokens, choices.size), -1, jnp.int32)
    share_bits = jnp.zeros_like(chosen)
    for choice in range(sizes.per_token):
        best = ranks.max(axis=1, keepdims=True)
        expert = jnp.where(ranks == best, experts, experts.size).min(axis=1, keepdims=True)
        ranks = jnp.where(experts == expert, -1, ranks)
        chosen = jnp.where(choices == choice, expert, chosen)
        share_bits = jnp.where(choices == choice, best, share_bits)

    shares = lax.bitcast_convert_type(share_bits, jnp.float32)
    shares /= (shares if sizes.normalise else weights).sum(axis=1, keepdims=True)
    counts = ((ranks < 0) & exists & is_live).astype(jnp.int32).sum(axis=0, keepdims=True)
    return jnp.where(is_live, chosen, -1), shares, counts


def _group(
    sizes: RoutingSizes,
    first: Array,
    counts: Array,  # [1, all experts]
    chosen_from: Callable[[Array], Array],  # the choices of `step` tokens
    step: int,
    groups: Any,  # `Groups` of references
) -> None:
    """Writes this program's expert's tiles, and its share of the dead ones."""
    expert, here, height = pl.program_id(0), sizes.experts_here, sizes.tile_rows
    (all_tiles,), (nowhere,) = groups.experts.shape, groups.tokens.shape
    others = jnp.arange(counts.shape[1])[None, :] - first
    tiles = jnp.where((others >= 0) & (others < here), lax.div(counts + height - 1, height), 0)
    first_tile = jnp.where(others < expert, tiles, 0).sum()
    end_tile = jnp.where(others <= expert, tiles, 0).sum()
    num_live = tiles.sum()

    def place_tokens(index: Array, next_row: Array) -> Array:
        chosen = chosen_from(index * step) - first
        picks = chosen == expert
        joins = picks.astype(jnp.int32).sum(axis=1)
        rows = jnp.where(joins > 0, next_row + jnp.cumsum(joins) - 1, nowhere)
        pltriton.store(groups.tokens.at[rows], index * step + jnp.arange(step), mask=joins > 0)
        # The first program also answers for the choices that are no program's.
        strays = ((chosen < 0) | (chosen >= here)) & (expert == 0)
        _store(groups.rows, index * step, jnp.where(picks, rows[:, None], nowhere), picks | strays)
        return next_row + joins.sum()

    end_row = lax.fori_loop(0, pl.cdiv(groups.rows.shape[0], step), place_tokens, first_tile * height)

    def finish_tile(tile: Array, owner: Array) -> None:
        groups.experts[tile] = owner
        is_padding = tile * height + jnp.arange(height) >= end_row
        pltriton.store(groups.tokens.at[pl.ds(tile * height, height)], jnp.zeros(height, jnp.int32), mask=is_padding)

    lax.fori_loop(first_tile, end_tile, lambda tile, _: finish_tile(tile, expert), None)
    first_dead = num_live + expert
    turns = lax.div(all_tiles - first_dead + here - 1, here)
    lax.fori_loop(0, turns, lambda turn, _: finish_tile(first_dead + turn * here, jnp.int32(here - 1)), None)

    @pl.when(expert == 0)
    def count_tiles() -> None:
        groups.num_live[0] = num_live


def _choose_kernel(sizes: RoutingSizes, scores: Any, live: Any, chosen: Any, shares: Any, counts: Any) -> None:
    start = pl.program_id(0) * _CHOOSE_TOKENS
    own_chosen, own_shares, own_counts = _choose(sizes, scores, live, start, _CHOOSE_TOKENS)
    _store(chosen, start, own_chosen)
    _store(shares, start, own_shares)
    _store(counts, pl.program_id(0), own_counts)


def _group_kernel(sizes: RoutingSizes, first: Any, chosen: Any, counts: Any, *groups: Any) -> None:
    def add_counts(index: Array, total: Array) -> Array:
        return total + _load(counts, index * _COUNT_ROWS, _COUNT_ROWS, 0).sum(axis=0, keepdims=True)

    zeros = jnp.zeros((1, pl.next_power_of_2(counts.shape[1])), jnp.int32)
    total = lax.fori_loop(0, pl.cdiv(counts.shape[0], _COUNT_ROWS), add_counts, zeros)
    step = min(_GROUP_TOKENS, pl.next_power_of_2(chosen.shape[0]))
    _group(sizes, first[0], total, lambda start: _load(chosen, start, step, -1), step, Groups(*groups))


def _one_kernel(sizes: RoutingSizes, scores: Any, live: Any, first: Any, shares: Any, *groups: Any) -> None:
    tokens = pl.next_power_of_2(scores.shape[0])
    chosen, all_shares, counts = _choose(sizes, scores, live, 0, tokens)
    _store(shares, 0, all_shares, pl.program_id(0) == 0)
    _group(sizes, first[0], counts, lambda _: chosen, tokens, Groups(*groups))


def route(scores: Array, live: Array, first: Array, sizes: RoutingSizes, interpret: Any) -> tuple[Groups, Array]:
    def launch(name: str, kernel: Any, programs: int, warps: int, outputs: list[Any], *inputs: Array) -> Any:
        return pl.pallas_call(
            functools.partial(kernel, sizes),
            out_shape=outputs,
            grid=(programs,),
            compiler_params=pltriton.CompilerParams(num_warps=warps, num_stages=1),
            interpret=interpret,
            name=f"routing_triton{name}",
        )(*inputs)

    def integers(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    (tokens, experts), here = scores.shape, sizes.experts_here
    tiles, choices = sizes.tiles(tokens), integers(tokens, sizes.per_token)
    shares_like = jax.ShapeDtypeStruct(choices.shape, jnp.float32)
    groups_like = [integers(1), integers(tiles), integers(tiles * sizes.tile_rows), choices]
    live, first = live[:, None].astype(jnp.int32), first[None]
    if tokens <= _ONE_LAUNCH_TOKENS:
        warps = 16 if tokens > 16 else 4
        shares, num_live, *rest = launch("", _one_kernel, here, warps, [shares_like, *groups_like], scores, live, first)
    else:
        blocks = pl.cdiv(tokens, _CHOOSE_TOKENS)
        outputs = [choices, shares_like, integers(blocks, experts)]
        chosen, shares, counts = launch("_choose", _choose_kernel, blocks, 8, outputs, scores, live)
        num_live, *rest = launch("_group", _group_kernel, here, 8, groups_like, first, chosen, counts)
    return Groups(num_live[0], *rest), shares
