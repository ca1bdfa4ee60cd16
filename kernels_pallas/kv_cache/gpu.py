"""The GPU kernels. They update the cache in place."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import Layout, store
from kernels_pallas.grouped_matmul.fp8 import FP8, narrow_to_bits
from kernels_pallas.kv_cache.rotation import Rotation, with_finite_values
from kernels_pallas.tree_attention.batch import Tiles

_LAYERS_PER_LAUNCH = 8
_MOVES_AT_ONCE = 16


def _as_stored(values: Array, dtype: Any) -> Array:
    # An A100 has no instruction for FP8, and a step writes too little for it to matter elsewhere.
    return lax.bitcast_convert_type(narrow_to_bits(values), FP8) if dtype == FP8 else values


def _rope_kernel(
    tile_size: int,
    group: int,
    cache: Any,  # [pages, K, page_size, 2 * D]
    qkv: Any,  # [T, K, G + 2 + gates, D]
    slot_mapping: Any,  # [T]
    rotation: Any,
    places: Any,  # [T], or None
    packed: Any = None,  # [N, K, rows, D]
) -> None:
    """A program takes one node and one KV head. It stores only at its end, so that all its loads overlap."""
    node, head = lax.div(lax.axis_index("pair"), qkv.shape[1]), lax.rem(lax.axis_index("pair"), qkv.shape[1])
    head_dim, page_size, pairs = qkv.shape[3], cache.shape[2], rotation.cos.shape[1]
    starts = range(0, head_dim, pairs)
    strips = [pl.ds(start, pairs) for start in starts]  # Loaded apart, the two of a pair are in the same thread.

    def load(first: int, heads: int) -> list[Array]:
        return [Layout.by_rows(heads, pairs).load(qkv.at[node, head, pl.ds(first, heads), each]) for each in strips]

    def rotated(parts: list[Array], norm: Any) -> list[Array]:
        layout = Layout.by_rows(*parts[0].shape)
        cos, sin = (layout.down(layout.load_per_column(each.at[node])) for each in (rotation.cos, rotation.sin))
        wide = [part.astype(jnp.float32) for part in parts]
        if norm is not None:
            squares = functools.reduce(jnp.add, [part * part for part in wide])
            scale = layout.across(lax.rsqrt(squares.sum(axis=1) / head_dim + rotation.eps))
            weights = [layout.down(layout.load_per_column(norm.at[each])) for each in strips]
            wide = [
                ((part * scale).astype(norm.dtype) * weight).astype(qkv.dtype).astype(jnp.float32)
                for part, weight in zip(wide, weights, strict=True)
            ]
        first, second, *rest = wide
        return [part.astype(qkv.dtype) for part in (first * cos - second * sin, second * cos + first * sin, *rest)]

    slot, place = slot_mapping[node], None if packed is None else places[node]
    key, value, unrotated = load(group, 1), load(group + 1, 1), None if packed is None else load(0, group)
    key, queries = rotated(key, rotation.k_norm), unrotated and rotated(unrotated, rotation.q_norm)

    @pl.when(slot < cache.shape[0] * page_size)
    def store_kv() -> None:
        row = cache.at[lax.div(slot, page_size), head, pl.ds(lax.rem(slot, page_size), 1)]
        for start, *parts in zip(starts, key, value, strict=True):
            for column, part in zip((start, head_dim + start), with_finite_values(*parts), strict=True):
                store(row.at[:, pl.ds(column, pairs)], _as_stored(part, cache.dtype))

    if place is None or not queries:
        return

    @pl.when(place < packed.shape[0] * tile_size)
    def store_queries() -> None:
        for columns, part in zip(strips, queries, strict=True):
            store(
                packed.at[lax.div(place, tile_size), head, pl.ds(lax.rem(place, tile_size) * group, group), columns],
                part,
            )


def rope_and_store(
    qkv: Array,
    cache: Array,
    slot_mapping: Array,
    rotation: Rotation,
    tiles: Tiles | None,
    rows: int,
    gates: int,
    interpret: Any,
) -> tuple[Array, Array | None]:
    nodes, kv_heads, parts, head_dim = qkv.shape
    outs, tile_size = [], 0
    if tiles is not None:
        num_tiles, tile_size = tiles.nodes.shape
        outs.append(jax.ShapeDtypeStruct((num_tiles, kv_heads, rows, head_dim), qkv.dtype))
    updated, kernel = jax.new_ref(cache), functools.partial(_rope_kernel, tile_size, parts - 2 - gates)
    packed = launch("rope_and_store_gpu", kernel, outs, {"pair": nodes * kv_heads}, interpret)(
        updated, qkv, slot_mapping, rotation, None if tiles is None else tiles.places
    )
    return jax.freeze(updated), packed[0] if packed else None


def _move_kernel(caches: Any, count: Any, moves: Any) -> None:
    """A program takes one layer and one KV head, and makes the live `moves [2, R]` in order."""
    head, (page_size, width) = lax.axis_index("head"), caches[0].shape[2:]
    live, layout = count[0], Layout.by_rows(1, width)

    def move_some(cache: Any, turn: Array) -> None:
        def row(side: int, offset: int) -> Any:
            slot = moves[side, jnp.minimum(turn * _MOVES_AT_ONCE + offset, live - 1)]  # The last move is repeated.
            return cache.at[lax.div(slot, page_size), head, pl.ds(lax.rem(slot, page_size), 1)]

        # All are read before any is written, so that the loads overlap.
        for destination, values in [(row(1, each), layout.load(row(0, each))) for each in range(_MOVES_AT_ONCE)]:
            store(destination, values)

    for layer, cache in enumerate(caches):
        turns = jnp.where(lax.axis_index("layer") == layer, pl.cdiv(live, _MOVES_AT_ONCE), 0)
        pl.loop(0, turns)(functools.partial(move_some, cache))


@functools.partial(jax.jit, static_argnames="interpret")  # so that it is traced and lowered once for all launches
def _move_some(caches: list[Array], count: Array, moves: Array, interpret: Any) -> list[Array]:
    updated = [jax.new_ref(cache) for cache in caches]
    grid = {"layer": len(caches), "head": caches[0].shape[1]}
    launch("move_kv_gpu", _move_kernel, [], grid, interpret)(updated, count, moves)
    return [jax.freeze(each) for each in updated]


def move_kv(caches: list[Array], sources: Array, destinations: Array, interpret: Any) -> list[Array]:
    pages, _, page_size, _ = caches[0].shape
    live = destinations < pages * page_size
    places = jnp.where(live, jnp.cumsum(live) - 1, len(live))
    moves = jnp.zeros((2, len(live)), jnp.int32).at[:, places].set(jnp.stack([sources, destinations]), mode="drop")
    launches = (caches[first : first + _LAYERS_PER_LAUNCH] for first in range(0, len(caches), _LAYERS_PER_LAUNCH))
    return [cache for some in launches for cache in _move_some(some, live.sum(keepdims=True), moves, interpret)]
