"""Zeros that take memory only where they are later written, so that a KV pool grows with its use."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from kernels_pallas.cpu.library import kernel


@functools.partial(jax.jit, static_argnums=(0, 1))
def lazy_zeros(shape: tuple[int, ...], sharding: NamedSharding) -> Array:
    """Returns float32 zeros whose pages are not backed by memory until they are written."""
    shard = kernel("zeros", jax.ShapeDtypeStruct(sharding.shard_shape(shape), jnp.float32), None)
    return jax.shard_map(shard, mesh=sharding.mesh, in_specs=(), out_specs=sharding.spec, check_vma=False)()
