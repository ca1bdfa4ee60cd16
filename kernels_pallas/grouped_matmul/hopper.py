"""FP8 products on Hopper, by Pallas's Mosaic GPU back end.

Triton can't make them there: it keeps to wgmma's shorter FP8 accumulator only when told that it may, and Pallas has
no way to tell it, so it widens both sides to float16. Here each block of the depth has an accumulator of its own,
which is scaled and added in float32. TMA copies stream the blocks through a ring of shared-memory stages.

A decode's tile has fewer rows than a wgmma. The rest are never copied in or out, and what they hold affects no other.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas import wgmma
from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.grouped_matmul.plan import Plan
from kernels_pallas.wgmma import ROWS

_STAGES = 4


def _kernel(
    plan: Plan,
    # In global memory.
    num_live: Any,  # [1]
    experts: Any,  # [N]
    inputs: Any,  # [N * R, in]
    input_scales: Any,  # [blocks, N, R or more]
    weights: Any,  # [E, out, in]
    scales: Any,  # [E, blocks, out]
    outputs: Any,  # [splits, N * R, out]
    # Barriers.
    arrived: Any,  # [stages]
    rendezvous: Any,  # of all warpgroups
) -> None:
    tile, column, split = plan.locate(*map(lax.axis_index, ("in_band", "part", "band")))
    warpgroup = lax.axis_index("warpgroup")
    tile_rows, my_rows = pl.ds(tile * plan.rows, plan.rows), pl.ds(warpgroup * ROWS, ROWS)
    own_weights = pl.ds(column * plan.block, plan.block)
    first = plan.first_step(split)
    steps = plan.first_step(split + 1) - first

    def stream(input_ring: Any, input_scale_ring: Any, weight_ring: Any, scale_ring: Any) -> Array:
        expert = experts[tile]

        def fetch(index: Array) -> None:
            stage, depths = lax.rem(index, _STAGES), pl.ds((first + index) * plan.step, plan.step)
            for source, target in (
                (inputs.at[tile_rows, depths], input_ring.at[stage, pl.ds(0, plan.rows)]),
                (input_scales.at[first + index, tile], input_scale_ring.at[stage, pl.ds(0, input_scales.shape[2])]),
                (weights.at[expert, own_weights, depths], weight_ring.at[stage]),
                (scales.at[expert, first + index, own_weights], scale_ring.at[stage]),
            ):
                plgpu.copy_gmem_to_smem(source, target, arrived.at[stage])

        def accumulate(index: Array, total: Array) -> Array:
            stage = lax.rem(index, _STAGES)
            plgpu.barrier_wait(arrived.at[stage])
            by_row = plgpu.layout_cast(input_scale_ring[stage, my_rows], plgpu.Layout.WGMMA.reduce(1))
            by_column = plgpu.layout_cast(scale_ring[stage], plgpu.Layout.WGMMA.reduce(0))
            product = wgmma.product(input_ring.at[stage, my_rows], weight_ring.at[stage])
            plgpu.commit_smem()  # Orders our reads of the scales before the copy that replaces them.
            plgpu.barrier_arrive(rendezvous)
            product *= lax.broadcast_in_dim(by_row, total.shape, [0])
            total += product * lax.broadcast_in_dim(by_column, total.shape, [1])
            plgpu.barrier_wait(rendezvous)  # Every warpgroup is done with the stage.
            pl.when((warpgroup == 0) & (index + _STAGES < steps))(lambda: fetch(index + _STAGES))
            return total

        pl.when(warpgroup == 0)(lambda: pl.loop(0, jnp.minimum(steps, _STAGES))(fetch))
        zeros = plgpu.layout_cast(jnp.zeros((ROWS, plan.block), jnp.float32), plgpu.Layout.WGMMA)
        return lax.fori_loop(0, steps, accumulate, zeros)

    def store(total: Array, staging: Any) -> None:
        staging[my_rows] = total.astype(outputs.dtype)
        plgpu.commit_smem()
        start, count = warpgroup * ROWS, min(plan.rows, ROWS)
        target = outputs.at[split, pl.ds(tile * plan.rows + start, count), own_weights]
        plgpu.copy_smem_to_gmem(staging.at[pl.ds(start, count)], target)
        plgpu.wait_smem_to_gmem(0)

    @pl.when(tile < num_live[0])
    def multiply_tile() -> None:
        # The second scope reuses the first's memory, which is free once the warpgroups have met after the last step.
        scoped = functools.partial(pl.run_scoped, collective_axes="warpgroup")
        height = max(plan.rows, ROWS)
        total = scoped(
            stream,
            wgmma.shared((_STAGES, height, plan.step), inputs.dtype),
            plgpu.SMEM((_STAGES, height), jnp.float32),
            wgmma.shared((_STAGES, plan.block, plan.step), weights.dtype),
            plgpu.SMEM((_STAGES, plan.block), jnp.float32),
        )
        scoped(functools.partial(store, total), wgmma.shared((height, plan.block), outputs.dtype))


def multiply(
    inputs: Array,
    input_scales: Array,
    weights: Array,
    scales: Array,
    groups: Groups,
    plan: Plan,
    dtype: Any,
    interpret: Any,
) -> Array:
    """Returns each split's sum, `[splits, N * R, out]`."""
    if plan.block % 64 or (plan.step, plan.steps) != (128, scales.shape[1]):
        raise ValueError(f"the hopper kernel takes blocks of 64 or 128 outputs, and scales for 128 inputs, not {plan}")
    warpgroups = pl.cdiv(plan.rows, ROWS)
    return plgpu.kernel(
        functools.partial(_kernel, plan),
        out_type=jax.ShapeDtypeStruct((plan.splits, len(inputs), plan.width), dtype),
        scratch_types=[plgpu.Barrier(num_arrivals=4, num_barriers=_STAGES), plgpu.Barrier(num_arrivals=warpgroups)],
        grid=plan.grid[::-1],  # Here it is the last axis that runs fastest.
        grid_names=("band", "part", "in_band"),
        num_threads=warpgroups,
        thread_name="warpgroup",
        # The default semantics differ between versions of JAX.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=interpret,
        kernel_name="grouped_matmul_hopper",
    )(groups.num_live[None], groups.experts, inputs, input_scales, weights, scales)
