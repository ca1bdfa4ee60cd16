"""The portable back end. The TPU's shares all of it but the write."""

import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.add_and_norm.reference import rms_norm
from kernels_pallas.kv_cache.rotation import Rotation


def rotate(heads: Array, norm: Array | None, rotation: Rotation) -> Array:
    """Norms `heads [T, K, any, D]` by the weights `norm`, if there are any, and applies RoPE."""
    if norm is not None:
        heads = rms_norm(heads, norm, rotation.eps)
    cos, sin = rotation.cos[:, None, None], rotation.sin[:, None, None]
    pairs = cos.shape[-1]
    first, second, rest = jnp.split(heads.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1).astype(heads.dtype)


def read_kv(cache: Array, slots: Array) -> Array:
    """Reads `[T, K, 2 * D]` from `slots [T]`."""
    kv = _flat(cache).at[_rows(cache, slots)].get(mode="clip")
    # Fused with a read, a write could not be in place, and XLA would copy the whole cache on a GPU.
    return _typed(lax.optimization_barrier(kv), cache)


def write_kv(cache: Array, slots: Array, kv: Array) -> Array:
    if cache.shape[1] == 1:
        return lax.platform_dependent(cache, slots, kv, cpu=_write_one_head, default=_write_rows)
    return _write_rows(cache, slots, kv)


def _write_one_head(cache: Array, slots: Array, kv: Array) -> Array:
    """Writes without flattening. Restoring an axis of length 1 changes its layout, which a CPU undoes with a copy."""
    pages, offsets = jnp.divmod(slots, cache.shape[2])
    return _typed(_bits(cache).at[pages, jnp.zeros_like(pages), offsets].set(_bits(kv[:, 0]), mode="drop"), cache)


def _write_rows(cache: Array, slots: Array, kv: Array) -> Array:
    # Scattering whole rows keeps the cache's layout. Indexing page and offset makes XLA transpose all of it.
    return _typed(_flat(cache).at[_rows(cache, slots)].set(_bits(kv), mode="drop"), cache).reshape(cache.shape)


def _rows(cache: Array, slots: Array) -> Array:
    """Returns each head's row `[T, K]` in the flattened cache."""
    _, kv_heads, page_size, _ = cache.shape
    page, offset = slots[:, None] // page_size, slots[:, None] % page_size
    return (page * kv_heads + jnp.arange(kv_heads)) * page_size + offset


def _flat(cache: Array) -> Array:
    return _bits(cache).reshape(-1, cache.shape[-1])


def _bits(values: Array) -> Array:
    """Views FP8 as bytes. To gather or scatter FP8 itself, XLA may first widen the whole cache."""
    return values.view(jnp.uint8) if values.dtype.itemsize == 1 else values


def _typed(bits: Array, like: Array) -> Array:
    return bits.view(like.dtype)
