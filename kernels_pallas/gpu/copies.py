"""Asynchronous copies from global to shared memory: by TMA from Hopper on, and by `cp.async` on Ampere."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.gpu.card import Card
from kernels_pallas.gpu.launch import WARPGROUP, meet

TILE_ROWS = 8  # in a tile of shared memory, and so the fewest that a copy can move
_CP_ASYNC_TILES = 4  # Each warp copies whole tiles.

Copy = tuple[Any, Any]  # a source and a destination


def shared(
    shape: tuple[int, ...],
    dtype: Any,
    card: Card | None = None,
    copied_rows: int = 0,
    columns: int = 0,
    widest: int = 128,
) -> Any:
    """Declares shared memory as tensor cores read it: tiles up to `widest` bytes, swizzled against bank conflicts.

    The tiles are narrower if `card` needs that: to fill it in copies of `copied_rows`, or for a product with so
    many `columns`, which `tcgen05` makes in two halves. Both operands of a product must have the same tiles.
    """
    itemsize = jnp.dtype(dtype).itemsize
    row_bytes = shape[-1] * itemsize
    unit = _CP_ASYNC_TILES if card and not card.has_tma else 1
    widest = columns // 2 * itemsize if card and card.product == "tcgen05" and columns else widest
    for swizzle in (size for size in (128, 64, 32) if size <= widest):
        if row_bytes % swizzle == 0 and (copied_rows // TILE_ROWS) * (row_bytes // swizzle) % unit == 0:
            tiling = plgpu.TilingTransform((TILE_ROWS, swizzle // itemsize))
            return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(swizzle)))
    raise ValueError(f"this card has no tiles for copies of {copied_rows} rows of {row_bytes} bytes")


def ring_barriers(stages: int, copies: int, warpgroups: int) -> tuple[Any, Any, Any]:
    """Declares the `barriers` of a ring that has so many `copies` in each step."""
    stage_arrived = plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
    return stage_arrived, plgpu.Barrier(num_arrivals=1), plgpu.Barrier(num_arrivals=warpgroups)


@dataclasses.dataclass(frozen=True)
class Ring:
    """Streams a loop's operands through a few stages of shared memory, so that later steps' arrive during this one.

    All warpgroups read every stage, and the last of them starts the copies.
    """

    card: Card
    barriers: tuple[Any, Any, Any]
    warpgroups: int
    stages: int
    steps: Array
    copies: int  # in each step
    copies_of: Callable[[Array, Array], Sequence[Copy]]  # takes a step and its stage
    lag: int = 0  # 1 if a step is released only after the wait for the next

    def start(self, once: Copy | None = None) -> None:
        """Fills the stages. A copy that is made only `once` has arrived by the time the first step has."""

        @pl.when(self._is_producer)
        def fill() -> None:
            if once:
                self._copy(*once, self.barriers[1])
            pl.loop(0, jnp.minimum(self.steps, self.stages))(self._fetch)

        if once and self.card.has_tma:
            plgpu.barrier_wait(self.barriers[1])

    def wait(self, step: Array) -> Array:
        """Returns the stage that holds a step's operands, once they have arrived."""
        stage = lax.rem(step, self.stages)
        if self.card.has_tma:
            plgpu.barrier_wait(self.barriers[0].at[stage])
            return stage

        # Only the threads that started a cp.async can wait for it, and only until so many later ones are left.
        @pl.when(self._is_producer)
        def wait_for_copies() -> None:
            ahead = self.stages - 1 - self.lag
            pl.when(step + ahead < self.steps)(lambda: plgpu.wait_gmem_to_smem(ahead * self.copies))
            pl.when(step + ahead >= self.steps)(lambda: plgpu.wait_gmem_to_smem(0))

        if self.warpgroups > 1:
            self.meet()
        return stage

    def release(self, step: Array) -> None:
        """Refills a step's stage. Every warpgroup must be done with it, as a `meet` shows."""
        later = step + self.stages
        pl.when(self._is_producer & (step >= 0) & (later < self.steps))(lambda: self._fetch(later))

    def meet(self) -> None:
        meet(self.barriers[2])

    @property
    def _is_producer(self) -> Array:
        return lax.axis_index(WARPGROUP) == self.warpgroups - 1

    def _fetch(self, step: Array) -> None:
        stage = lax.rem(step, self.stages)
        copies = self.copies_of(step, stage)
        assert len(copies) == self.copies
        for source, destination in copies:
            self._copy(source, destination, self.barriers[0].at[stage])

    def _copy(self, source: Any, destination: Any, barrier: Any) -> None:
        if self.card.has_tma:
            plgpu.copy_gmem_to_smem(source, destination, barrier)
        else:
            plgpu.copy_gmem_to_smem(source, destination, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)
