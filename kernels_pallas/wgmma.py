"""What the Hopper kernels share: wgmma's layout of shared memory, and its product."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

ROWS = 64  # of one warpgroup: the height of a wgmma
TILE_ROWS = 8  # in a tile of shared memory, and so the fewest that a copy can move


def shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """Declares shared memory as wgmma reads it: tiles up to 128 bytes wide, swizzled against bank conflicts."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(128, shape[-1] * itemsize)
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle // itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))


def product(left: Any, right: Any) -> Array:
    """Multiplies `left [64, K]` by the transpose of `right [N, K]`, both in shared memory."""

    def multiply(accumulator: Any) -> Array:
        plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
        return accumulator[...]  # Reading it waits for the wgmma.

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[0]), jnp.float32))
