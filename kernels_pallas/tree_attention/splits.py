"""Splitting a tile's context between programs, on a GPU.

A program for each tile and KV head would leave most of a GPU idle when the batch is small and the context long.
So each takes a share of the context, and the shares' softmax states are merged afterwards.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kernels_pallas.tree_attention.batch import Tiles

_MIN_SHARE_SLOTS = 256  # Below this, starting a program and merging its state cost more than splitting saves.
_MAX_SPLITS = 64
_BUSY_PROGRAMS = 528  # Two rounds, on 132 SMs that hold two programs each.


class Plan(NamedTuple):
    """Split `i` of a tile takes positions `i * share` to `(i + 1) * share`, if the tile has any there."""

    splits: int
    share: Array  # [N], a whole number of blocks


def plan(tiles: Tiles, kv_heads: int, page_size: int, block: int) -> Plan:
    """Splits the tiles. The grid is static and generous, and the step's real lengths decide how much has work."""
    longest = tiles.page_table.shape[1] * page_size
    splits = min(_MAX_SPLITS, -(-longest // _MIN_SHARE_SLOTS), -(-2 * _BUSY_PROGRAMS // (len(tiles.kv_len) * kv_heads)))
    even_share = jnp.maximum(tiles.kv_len.sum() // -(-_BUSY_PROGRAMS // kv_heads), _MIN_SHARE_SLOTS)
    share = jnp.maximum(even_share, -(-tiles.kv_len // splits))
    return Plan(splits, -(-share // block) * block)


def locate(tiles: Tiles, plan: Plan, group: int, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns, for each node and KV head, its first row in a split's states and how many splits have work for it.

    The states' `shape` is `[splits, N, K, rows]`. A kernel may leave all others unwritten.
    """
    _, num_tiles, kv_heads, rows = shape
    tile, place = jnp.divmod(tiles.places[:, None], tiles.nodes.shape[1])  # [T, 1]
    row = (tile * kv_heads + jnp.arange(kv_heads)) * rows + place * group
    counts = jnp.where(tile < num_tiles, -(-tiles.kv_len // plan.share)[tile], 0)
    return row.ravel(), jnp.broadcast_to(counts, row.shape).ravel()
