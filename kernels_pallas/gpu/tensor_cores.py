"""One warpgroup's matrix product, by each generation's instruction.

| Instruction | Cards        | Left operand               | Right operand | Result        |
|-------------|--------------|----------------------------|---------------|---------------|
| `mma`       | Ampere on    | registers                  | registers     | registers     |
| `wgmma`     | Hopper       | registers or shared memory | shared memory | registers     |
| `tcgen05`   | Blackwell    | shared memory              | shared memory | tensor memory |
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.gpu.card import Card
from kernels_pallas.gpu.copies import shared
from kernels_pallas.gpu.launch import WARPGROUP
from kernels_pallas.gpu.layouts import Layout
from kernels_pallas.grouped_matmul.fp8 import FP8, LARGEST, widen_bits

ROWS = 64  # of a product


def widen(values: Array, dtype: Any, card: Card, *, keep_nan: bool = False) -> Array:
    """Converts FP8 or int8 exactly. On a card without FP8, NaN becomes a finite number unless we `keep_nan`."""
    if values.dtype == FP8 and not card.has_fp8:
        wide = widen_bits(lax.bitcast_convert_type(values, jnp.int8))
        values = jnp.where(jnp.abs(wide) > LARGEST, jnp.nan, wide) if keep_nan else wide
    elif values.dtype == FP8:  # No instruction goes straight to bfloat16.
        values = values.astype(jnp.float32)
    elif values.dtype == jnp.int8 and not card.has_tma:
        # Mosaic GPU's conversion needs Hopper, and Ampere's own is slow. From 1.5 * 2 ** 23 on, float32 counts in ones.
        values = lax.bitcast_convert_type(values.astype(jnp.int32) + 0x4B400000, jnp.float32) - 1.5 * 2**23
    return values.astype(dtype)


def tensor_core_scratch(
    card: Card, warpgroups: int, columns: set[int], staged: tuple[int, Any] | None
) -> tuple[Any, ...]:
    """Declares the `scratch` for products with these numbers of `columns`.

    `staged` is the depth and the dtype of a left operand that must pass through shared memory, if there is one.
    """
    staging = staged and shared((warpgroups, ROWS, staged[0]), staged[1], card, columns=min(columns))
    if card.product != "tcgen05":
        return (staging,)
    done = plgpu.Barrier(num_arrivals=1, num_barriers=warpgroups, orders_tensor_core=True)
    return staging, {each: [plgpu.TMEM((ROWS, each), jnp.float32)] * warpgroups for each in columns}, done


@dataclasses.dataclass(frozen=True)
class TensorCores:
    card: Card
    scratch: tuple[Any, ...]

    def multiply(self, left: Any, right: Any, total: Array | None = None) -> Array:
        """Returns `total + left [64, K] @ right [K, N]` in float32, and is then done with both operands.

        `right` is in shared memory. `left` is there too, and is widened if it has 8 bits and `right` has more. Or it is
        an array in `Layout.of_product`, which all but `wgmma` stage.
        """
        return {"mma": self._mma, "wgmma": self._wgmma, "tcgen05": self._tcgen05}[self.card.product](left, right, total)

    def _mma(self, left: Any, right: Any, total: Array | None) -> Array:
        left = self._stage(left) if isinstance(left, Array) else left
        left = plgpu.load(left, layout=plgpu.Layout.MMA_LHS(right.dtype), optimized=False)
        left = left if left.dtype == right.dtype else widen(left, right.dtype, self.card)
        total = Layout.of_product(ROWS, right.shape[1]).full(0) if total is None else total
        return plgpu.mma(total, left, plgpu.load(right, layout=plgpu.Layout.MMA_RHS(right.dtype), optimized=False))

    def _wgmma(self, left: Any, right: Any, total: Array | None) -> Array:
        left = self._widened(left, right.dtype)

        def multiply(accumulator: Any) -> Array:
            plgpu.wgmma(accumulator, left, right)
            return accumulator[...]  # Reading it waits for the wgmma.

        def add(accumulator: Any) -> None:
            plgpu.wgmma(accumulator, left, right)
            plgpu.wgmma_wait(0)

        if total is None:
            return pl.run_scoped(multiply, plgpu.ACC((ROWS, right.shape[1]), jnp.float32))
        return pl.run_state(add)(plgpu.ACC.init(total))

    def _tcgen05(self, left: Any, right: Any, total: Array | None) -> Array:
        _, results, done = self.scratch
        warpgroup, left = lax.axis_index(WARPGROUP), self._widened(left, right.dtype)
        left = self._stage(left) if isinstance(left, Array) else left

        def multiply(result: Any) -> Array:
            plgpu.tcgen05_mma(result, left, right, done.at[warpgroup], accumulate=False)
            plgpu.barrier_wait(done.at[warpgroup])
            product = plgpu.async_load_tmem(result, layout=plgpu.Layout.WGMMA)
            plgpu.wait_load_tmem()  # The next product overwrites it.
            return product

        # Tensor memory of 64 rows can't be sliced, so each warpgroup has its own.
        product = lax.switch(warpgroup, [functools.partial(multiply, each) for each in results[right.shape[1]]])
        return product if total is None else total + product

    def _widened(self, left: Any, dtype: Any) -> Any:
        return left if left.dtype == dtype else widen(Layout.of_product(*left.shape).load(left), dtype, self.card)

    def _stage(self, left: Array) -> Any:
        own = self.scratch[0].at[lax.axis_index(WARPGROUP)]
        own[...] = left
        publish(self.card)
        return own


def publish(card: Card) -> None:
    """Orders this warpgroup's accesses to shared memory before those of later asynchronous copies and products."""
    if card.has_tma:  # On Ampere they take the same path as any other access.
        plgpu.commit_smem()
