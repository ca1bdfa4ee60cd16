"""The definition of the op, in plain XLA. It takes the experts one at a time, so it is for checks only."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.routing.sizes import RoutingSizes


def reference_routing(scores: Array, live: Array, first: Array, sizes: RoutingSizes) -> tuple[Groups, Array]:
    chosen = jnp.argsort(-scores, axis=1, stable=True)[:, : sizes.per_token]
    shares = jnp.take_along_axis(jax.nn.softmax(scores), chosen, axis=1)
    if sizes.normalise:
        shares /= shares.sum(axis=1, keepdims=True)
    tiles = sizes.tiles(len(scores))
    nowhere = tiles * sizes.tile_rows

    def append_expert(expert: Array, groups: Groups) -> Groups:
        picks = live[:, None] & (chosen == first + expert)
        joins = picks.any(axis=1)
        places = jnp.arange(len(scores)) if len(scores) <= sizes.tile_rows else jnp.cumsum(joins) - 1
        rows = jnp.where(joins, groups.num_live * sizes.tile_rows + places, nowhere)
        return Groups(
            num_live=groups.num_live + -(-joins.sum() // sizes.tile_rows),
            experts=jnp.where(jnp.arange(tiles) >= groups.num_live, expert, groups.experts),
            tokens=groups.tokens.at[rows].set(jnp.arange(len(scores)), mode="drop"),
            rows=jnp.where(picks, rows[:, None], groups.rows),
        )

    zeros = jnp.zeros(nowhere, jnp.int32)
    empty = Groups(jnp.int32(0), zeros[:tiles], zeros, jnp.full_like(chosen, nowhere))
    return lax.fori_loop(0, sizes.experts_here, append_expert, empty), shares
