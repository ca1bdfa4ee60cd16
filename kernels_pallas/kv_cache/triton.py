"""The GPU kernels, on Pallas's Triton back end."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.grouped_matmul.fp8 import FP8, narrow_to_bits
from kernels_pallas.kv_cache.rotation import Rotation, with_finite_values
from kernels_pallas.tree_attention.batch import Tiles
from kernels_pallas.triton_offsets import check_reachable

_LAYERS_PER_LAUNCH = 8
_MOVES_AT_ONCE = 32


def _rope_kernel(
    tile_size: int,
    _: Any,  # the cache, as an input
    qkv: Any,  # [T, K, G + 2, D]
    slot_mapping: Any,  # [T]
    rotation: Any,
    places: Any,  # [T], or None
    cache: Any,  # [pages, K, page_size, 2 * D]
    packed: Any = None,  # [N, K, rows, D]
) -> None:
    """A program takes one node and one KV head."""
    node, head = pl.program_id(0), pl.program_id(1)
    group, head_dim, page_size = qkv.shape[2] - 2, qkv.shape[3], cache.shape[2]
    # Triton can't cut a vector in two, so each half is loaded apart.
    halves = [pl.ds(start, head_dim // 2) for start in (0, head_dim // 2)]
    cos, sin = rotation.cos[node, :], rotation.sin[node, :]

    def rotated(parts: list[Array], norm: Any) -> list[Array]:
        first, second = (part.astype(jnp.float32) for part in parts)
        if norm is not None:
            scale = lax.rsqrt(jnp.sum(first * first + second * second, axis=1) / head_dim + rotation.eps)[:, None]
            first, second = (
                ((part * scale).astype(qkv.dtype) * norm[half]).astype(jnp.float32)
                for part, half in zip((first, second), halves, strict=True)
            )
        return [part.astype(qkv.dtype) for part in (first * cos - second * sin, second * cos + first * sin)]

    def stored(values: Array) -> Array:
        # An A100 has no instruction for FP8, and a step writes too little for it to matter elsewhere.
        return lax.bitcast_convert_type(narrow_to_bits(values), FP8) if cache.dtype == FP8 else values

    slot = slot_mapping[node]

    @pl.when(slot < cache.shape[0] * page_size)
    def store_kv() -> None:
        page, offset = lax.div(slot, page_size), pl.ds(lax.rem(slot, page_size), 1)
        key = rotated([qkv[node, head, pl.ds(group, 1), half] for half in halves], rotation.k_norm)
        for start, half, part in zip((0, head_dim // 2), halves, key, strict=True):
            keys, values = with_finite_values(part, qkv[node, head, pl.ds(group + 1, 1), half])
            cache[page, head, offset, half] = stored(keys)
            cache[page, head, offset, pl.ds(head_dim + start, head_dim // 2)] = stored(values)

    if packed is None:
        return
    place = places[node]

    @pl.when(place < packed.shape[0] * tile_size)
    def store_queries() -> None:
        heads = jnp.arange(pl.next_power_of_2(group))[:, None]
        live, rows = heads < group, lax.rem(place, tile_size) * group + heads
        columns = [start + jnp.arange(head_dim // 2)[None, :] for start in (0, head_dim // 2)]
        parts = [pltriton.load(qkv.at[node, head, heads, own], mask=live, other=0.0) for own in columns]
        for own, part in zip(columns, rotated(parts, rotation.q_norm), strict=True):
            pltriton.store(packed.at[lax.div(place, tile_size), head, rows, own], part, mask=live)


def rope_and_store(
    qkv: Array, cache: Array, slot_mapping: Array, rotation: Rotation, tiles: Tiles | None, rows: int, interpret: Any
) -> tuple[Array, Array | None]:
    nodes, kv_heads, group, head_dim = qkv.shape
    if head_dim != pl.next_power_of_2(head_dim):
        raise ValueError(f"the triton kernel takes head sizes that are powers of two, not {head_dim}")
    check_reachable(cache)
    outs, tile_size = [jax.ShapeDtypeStruct(cache.shape, cache.dtype)], 0
    if tiles is not None:
        num_tiles, tile_size = tiles.nodes.shape
        outs.append(jax.ShapeDtypeStruct((num_tiles, kv_heads, rows, head_dim), qkv.dtype))
    cache, *packed = pl.pallas_call(
        functools.partial(_rope_kernel, tile_size),
        out_shape=outs,
        grid=(nodes, kv_heads),
        input_output_aliases={0: 0},
        compiler_params=pltriton.CompilerParams(num_warps=2 if group > 6 else 1, num_stages=1),
        interpret=interpret,
        name="rope_and_store_triton",
    )(cache, qkv, slot_mapping, rotation, None if tiles is None else tiles.places)
    return cache, packed[0] if packed else None


def _move_kernel(synchronize: bool, _: Any, count: Any, moves: Any, *caches: Any) -> None:
    """A program takes one layer and one KV head, and makes the live `moves [2, R]` in order."""
    head, page_size = pl.program_id(1), caches[0].shape[2]
    no_slot = caches[0].shape[0] * page_size

    def move_all(cache: Any) -> None:
        def move_some(index: Array, _: None) -> None:
            own = index * _MOVES_AT_ONCE + jnp.arange(_MOVES_AT_ONCE)
            live = own < count[0]
            source, destination = (
                cache.at[lax.div(slots, page_size)[:, None], head, lax.rem(slots, page_size)[:, None], columns]
                for slots in (pltriton.load(moves.at[side, own], mask=live, other=no_slot) for side in (0, 1))
            )
            rows = pltriton.load(source, mask=live[:, None])
            if synchronize:
                pltriton.debug_barrier()  # One move's source may be another's destination.
            pltriton.store(destination, rows, mask=live[:, None])

        columns = jnp.arange(cache.shape[3])[None, :]
        lax.fori_loop(0, pl.cdiv(count[0], _MOVES_AT_ONCE), move_some, None)

    for layer, cache in enumerate(caches):
        pl.when(pl.program_id(0) == layer)(functools.partial(move_all, cache))


def move_kv(caches: list[Array], sources: Array, destinations: Array, interpret: Any) -> list[Array]:
    check_reachable(*caches)
    pages, kv_heads, page_size, _ = caches[0].shape
    live = destinations < pages * page_size
    places = jnp.where(live, jnp.cumsum(live) - 1, len(live))
    moves = jnp.zeros((2, len(live)), jnp.int32).at[:, places].set(jnp.stack([sources, destinations]), mode="drop")
    moved: list[Array] = []
    for first in range(0, len(caches), _LAYERS_PER_LAUNCH):
        some = caches[first : first + _LAYERS_PER_LAUNCH]
        moved += pl.pallas_call(
            functools.partial(_move_kernel, not interpret),  # JAX's interpreter has no barrier, and needs none.
            out_shape=[jax.ShapeDtypeStruct(cache.shape, cache.dtype) for cache in some],
            grid=(len(some), kv_heads),
            input_output_aliases={layer: layer for layer in range(len(some))},
            compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
            interpret=interpret,
            name="move_kv_triton",
        )(some, live.sum(keepdims=True), moves)
    return moved
