"""Sorts tokens by the experts that they chose.

Shapes throughout this op:

    T  tokens        C  experts that a token chooses        E  experts on this device
    N  tiles         R  rows in a tile

Each expert's rows are padded to whole tiles, so a tile needs one expert's weights and no mask. There are tiles
enough for the worst routing, so no token is ever dropped; only the live ones are multiplied.

An expert's tokens fill its tiles in order. But if all T fit one tile, token `t` takes row `t` of it, whichever others
are there. A GPU then multiplies the tokens where they lie.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Groups(NamedTuple):
    """Tokens sorted into tiles. Live tiles come first, in the order of their experts. Every field is int32."""

    num_live: Array  # []
    experts: Array  # [N]
    tokens: Array  # [N * R], the token in each row; 0 in padding
    rows: Array  # [T, C], where each choice went; out of range if its expert is not here

    @classmethod
    def of(cls, num_live: Array, experts: Array, rows: Array, tile_rows: int) -> "Groups":
        """Finds each row's token. A GPU's kernels don't read those, so XLA then drops the work."""
        padding, tokens = jnp.zeros(len(experts) * tile_rows, jnp.int32), jnp.arange(len(rows))[:, None]
        return cls(num_live, experts, padding.at[rows].set(tokens, mode="drop"), rows)

    @property
    def tile_rows(self) -> int:
        return len(self.tokens) // len(self.experts)


def most_tiles(tokens: int, choices: int, experts: int, tile_rows: int) -> int:
    """Returns the most tiles that any routing can fill."""
    most_rows = tokens * min(choices, experts)
    spread_thin = (most_rows + experts * (tile_rows - 1)) // tile_rows
    return min(most_rows, spread_thin, experts * -(-tokens // tile_rows))


def likely_tiles(tokens: int, share: float, experts: int, tile_rows: int) -> float:
    """Estimates the live tiles, if a token chooses each expert with probability `share`."""
    return experts * max(1 - (1 - share) ** tokens, tokens * share / tile_rows)


def make_groups(chosen: Array, num_experts: int, tile_rows: int) -> Groups:
    """Sorts tokens by their distinct `chosen [T, C]` experts. One outside `range(num_experts)` is on another device."""
    num_tokens, choices = chosen.shape
    max_tiles = most_tiles(num_tokens, choices, num_experts, tile_rows)

    picks = chosen[:, :, None] == jnp.arange(num_experts)  # [T, C, E]
    so_far = jnp.cumsum(picks.any(axis=1), axis=0, dtype=jnp.int32)  # [T, E]
    tile_counts = -(-so_far[-1] // tile_rows)
    tile_ends = jnp.cumsum(tile_counts)
    places = jnp.arange(num_tokens)[:, None] if num_tokens <= tile_rows else so_far - 1
    row_in_each_expert = (tile_ends - tile_counts) * tile_rows + places
    rows = jnp.where(picks, row_in_each_expert[:, None], max_tiles * tile_rows).min(axis=2)

    experts = jnp.minimum((jnp.arange(max_tiles)[:, None] >= tile_ends).sum(axis=1), num_experts - 1)
    return Groups.of(tile_ends[-1], experts, rows, tile_rows)


def ungroup(outputs: Array, groups: Groups) -> Array:
    """Gathers `[N * R, out]` into `[T, C, out]`, with zeros for a choice whose expert is on another device."""
    # With `mode="fill"`, a newer XLA launches a kernel just to check the bounds.
    return jnp.where(groups.rows[..., None] < len(outputs), outputs.at[groups.rows].get(mode="clip"), 0)
