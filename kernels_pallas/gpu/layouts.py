"""How a matrix is spread over a warpgroup's registers. Arrays can be combined only if they have the same layout."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

LANES = 32  # threads in a warp
_WARPS = 4


def store(ref: Any, values: Array) -> None:
    """Stores in any layout. From jax 0.12.2 a plain assignment refuses one whose accesses don't fully coalesce."""
    if unchecked := getattr(plgpu, "store", None):
        unchecked(ref, values, optimized=False)
    else:
        ref[...] = values


@dataclasses.dataclass(frozen=True)
class Layout:
    """The layout of a matrix of this `shape`, and of vectors with a value for each of its rows or columns."""

    shape: tuple[int, int]
    tiled: Any

    @classmethod
    def of_product(cls, rows: int, columns: int) -> Self:
        """Returns the layout of a tensor core's result. It is the same for every matrix instruction."""
        return cls((rows, columns), plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=math.gcd(rows // 16, _WARPS)))

    @classmethod
    def by_rows(cls, rows: int, columns: int, vector: int = 4) -> Self:
        """Gives each warp its own rows, and each lane up to `vector` neighbouring columns, so that accesses coalesce.

        If the rows don't divide among the warps, the columns do. Failing that, warps repeat each other's work.
        """
        if columns % LANES:
            raise ValueError(f"the gpu kernel takes rows that are multiples of {LANES} long, not {columns}")
        down = math.gcd(rows, _WARPS)
        across = math.gcd(columns // LANES, _WARPS // down)
        vector, copies = math.gcd(columns // LANES // across, vector), _WARPS // down // across
        # The tiles cut the matrix into [down, across, LANES, vector]. Mosaic GPU wants no axis of length 1 among warps.
        tiles = [(down, across * LANES * vector), *[(LANES * vector,)] * (across > 1), (vector,)]
        warps = [*[-len(tiles) - 1] * (down > 1), *[-3] * (across > 1), *[plgpu.Replicated(copies)] * (copies > 1)]
        tiled = plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), warp_dims=tuple(warps), lane_dims=(-2,), vector_dim=-1)
        return cls((rows, columns), tiled)

    def load(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.tiled, optimized=False)

    def load_per_row(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.tiled.reduce(1), optimized=False)

    def load_per_column(self, ref: Any) -> Array:
        return plgpu.load(ref, layout=self.tiled.reduce(0), optimized=False)

    def full(self, value: float, dtype: Any = jnp.float32) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, dtype), self.tiled)

    def full_per_row(self, value: float, dtype: Any = jnp.float32) -> Array:
        return plgpu.layout_cast(jnp.full(self.shape[0], value, dtype), self.tiled.reduce(1))

    def iota(self, axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.tiled)

    def across(self, per_row: Array) -> Array:
        """Repeats each row's value in every column."""
        return plgpu.layout_cast(lax.broadcast_in_dim(per_row, self.shape, [0]), self.tiled)

    def down(self, per_column: Array) -> Array:
        """Repeats each column's value in every row."""
        return plgpu.layout_cast(lax.broadcast_in_dim(per_column, self.shape, [1]), self.tiled)
