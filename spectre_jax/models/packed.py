"""Weights in the layout of the CPU's matmul kernel. `weights` packs them as they load."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from kernels_pallas.packed_matmul.api import packed_shape
from spectre_jax.models.placement import Placement
from spectre_jax.parallel.mesh import TENSOR, sharding, spec


class Packed(nnx.Param):
    """uint32 `[matrices, panels, words, 16]`. Each device packs its own shard of `unpacked` into whole matrices."""

    unpacked: jax.ShapeDtypeStruct  # the parameter that it stands for


def packed_param(
    shape: tuple[int, ...], axes: tuple[str | None, ...], placement: Placement, dtype: str, *, stacked: bool = False
) -> Packed:
    """For `[*out, in]`, of which a shard is one matrix; or if `stacked` for `[matrices, out, in]`."""
    unpacked = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(placement.mesh, *axes))
    *outputs, inputs = unpacked.sharding.shard_shape(shape)
    split_axis = next((axis for axis in axes if spec(axis)[0] == TENSOR), None)
    if stacked:
        matrices, rows = shape[:2]
    else:
        matrices, rows = placement.mesh.size if split_axis else 1, math.prod(outputs)
    words = (matrices, *packed_shape(rows, inputs, dtype))
    value = jax.ShapeDtypeStruct(words, jnp.uint32, sharding=sharding(placement.mesh, split_axis))
    return Packed(value, unpacked=unpacked)
