"""The ops' entry points and input checks. Shapes are named in `tree_attention/batch.py`.

A KV slot is `page * page_size + offset`. A slot past the cache's end is padding, and is skipped.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.kernel import Kernel, Unsupported
from kernels_pallas.kv_cache import xla
from kernels_pallas.kv_cache.rotation import Rotation, as_stored, with_finite_values
from kernels_pallas.tree_attention.batch import Tiles, pack_queries

_WARP = 32


def gpu_rotates(head_dim: int, pairs: int) -> bool:
    """Tells whether the GPU's kernel takes these sizes. It cuts a head into strips of `pairs`, a warp wide or more."""
    return head_dim % pairs == 0 and pairs % _WARP == 0


def rope_and_store(
    qkv: Array,
    cache: Array,
    slot_mapping: Array,
    rotation: Rotation,
    kernel: Kernel,
    tiles: Tiles | None,
    rows: int,
    gates: int = 0,
) -> tuple[Array, Array | None]:
    """Norms and rotates `qkv [T, K, G + 2, D]`: each KV head's queries, key and value. No two nodes share a slot.

    Returns the cache with the keys and values at `slot_mapping [T]`, and the queries as `pack_queries` lays them out
    in `rows`, with anything in rows without a node. With no `tiles`, G may be 0, and no queries come back. Only
    finite values are stored; see `with_finite_values`.

    So many `gates` may follow each value. They are skipped, since cutting them off first would take a GPU a launch.
    """
    nodes, kv_heads, _, head_dim = qkv.shape
    if (
        cache.shape[1::2] != (kv_heads, 2 * head_dim)
        or len(rotation.cos) != nodes
        or 2 * rotation.cos.shape[1] > head_dim
    ):
        raise ValueError(f"qkv {qkv.shape} does not fit a cache of {cache.shape} and angles of {rotation.cos.shape}")
    if kernel.name == "gpu":
        if not gpu_rotates(head_dim, rotation.cos.shape[1]):
            raise Unsupported(f"the gpu kernel cannot rotate {rotation.cos.shape[1]} pairs in a head of {head_dim}")
        from kernels_pallas.kv_cache import gpu

        return gpu.rope_and_store(qkv, cache, slot_mapping, rotation, tiles, rows, gates, kernel.interpret)
    qkv = qkv[:, :, : qkv.shape[2] - gates]
    keys = xla.rotate(qkv[:, :, -2:-1], rotation.k_norm, rotation)
    kv = jnp.concatenate(with_finite_values(keys, qkv[:, :, -1:]), axis=-1)[:, :, 0]
    cache = _write(cache, slot_mapping, as_stored(kv, cache.dtype), kernel)
    if tiles is None:
        return cache, None
    queries = xla.rotate(qkv[:, :, :-2], rotation.q_norm, rotation).reshape(nodes, -1, head_dim)
    return cache, pack_queries(queries, tiles, kv_heads, rows)


def move_kv(caches: list[Array], sources: Array, destinations: Array, kernel: Kernel) -> list[Array]:
    """Copies slots within each layer's cache. No move may read what an earlier one writes.

    If every move is padding, it skips the layers. Only XLA's back end on a GPU can't: the host would have to wait.
    """
    if kernel.name == "gpu":
        from kernels_pallas.kv_cache import gpu

        return gpu.move_kv(caches, sources, destinations, kernel.interpret)
    if len(sources) == 1:  # XLA would make slices of one move, fuse them, and copy the cache.
        sources, destinations = jnp.tile(sources, 2), jnp.tile(destinations, 2)
    move = functools.partial(_move, sources=sources, destinations=destinations, kernel=kernel)

    def move_if_any(caches: list[Array]) -> list[Array]:
        is_any_live = (destinations < caches[0].shape[0] * caches[0].shape[2]).any()
        # This loop has at most one trip. XLA updates a loop's caches in place, and may copy a conditional's.
        return lax.fori_loop(0, is_any_live.astype(jnp.int32), lambda _, caches: move(caches), caches)

    return lax.platform_dependent(caches, cpu=move_if_any, tpu=move_if_any, default=move)


@functools.partial(jax.jit, static_argnames="kernel")  # so that it is traced once for all platforms
def _move(caches: list[Array], sources: Array, destinations: Array, kernel: Kernel) -> list[Array]:
    return [_write(cache, destinations, xla.read_kv(cache, sources), kernel) for cache in caches]


def _write(cache: Array, slots: Array, kv: Array, kernel: Kernel) -> Array:
    if kernel.name == "xla":
        return xla.write_kv(cache, slots, kv)
    from kernels_pallas.kv_cache import tpu

    return tpu.write_kv(cache, slots, kv, kernel.interpret)
