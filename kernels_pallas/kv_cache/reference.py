"""The definition of the ops, in plain XLA. They may copy the whole cache, so they are for checks only."""

import jax.numpy as jnp
from jax import Array

from kernels_pallas.add_and_norm.reference import rms_norm
from kernels_pallas.kv_cache.rotation import Rotation, as_stored, with_finite_values


def reference_rope_and_store(qkv: Array, cache: Array, slot_mapping: Array, rotation: Rotation) -> tuple[Array, Array]:
    """Returns the cache, and the queries as `[T, H, D]`."""
    cos, sin = (jnp.tile(each, 2)[:, None] for each in (rotation.cos, rotation.sin))

    def rotated(heads: Array, norm: Array | None) -> Array:
        normed = heads if norm is None else rms_norm(heads, norm, rotation.eps)
        wide = normed[..., : cos.shape[-1]].astype(jnp.float32)
        first, second = jnp.split(wide, 2, axis=-1)
        turned = wide * cos + jnp.concatenate([-second, first], axis=-1) * sin
        return normed.at[..., : cos.shape[-1]].set(turned.astype(heads.dtype))

    kv = jnp.concatenate(with_finite_values(rotated(qkv[:, :, -2], rotation.k_norm), qkv[:, :, -1]), axis=-1)
    pages, offsets = jnp.divmod(slot_mapping, cache.shape[2])
    cache = cache.at[pages, :, offsets].set(as_stored(kv, cache.dtype), mode="drop")
    return cache, rotated(qkv[:, :, :-2].reshape(len(qkv), -1, qkv.shape[3]), rotation.q_norm)


def reference_move(cache: Array, sources: Array, destinations: Array) -> Array:
    pages, offsets = jnp.divmod(jnp.stack([sources, destinations]), cache.shape[2])
    return cache.at[pages[1], :, offsets[1]].set(cache.at[pages[0], :, offsets[0]].get(mode="clip"), mode="drop")
