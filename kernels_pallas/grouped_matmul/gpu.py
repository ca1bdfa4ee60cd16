"""The GPU's product, with the launches around it: before it to lay out or round inputs, and after it to add splits.

The weights stand on the left, 64 of their rows to a warpgroup, and the tokens on the right. So a decode's few tokens
waste none of a product's 64 rows, and 8-bit weights are widened in registers. Widening is exact, and each step's
product is scaled and added in float32. That also keeps FP8 products' short accumulator from losing precision.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.gpu.card import Card
from kernels_pallas.gpu.copies import Copy, Ring, ring_barriers, shared
from kernels_pallas.gpu.launch import WARPGROUP, launch, meet, with_buffers
from kernels_pallas.gpu.layouts import Layout, store
from kernels_pallas.gpu.tensor_cores import ROWS, TensorCores, publish, tensor_core_scratch
from kernels_pallas.grouped_matmul import gpu_tiles
from kernels_pallas.grouped_matmul.backend import MatmulBackend
from kernels_pallas.grouped_matmul.fp8 import FP8
from kernels_pallas.grouped_matmul.groups import Groups, likely_tiles
from kernels_pallas.grouped_matmul.plan import Plan

_STORED_ROWS = 8  # at a time
_FEWEST_FOR_TCGEN05 = 64  # rows of a tile. It has no narrower product, and a shorter tile waits for memory anyway.


def _kernel(
    card: Card,
    plan: Plan,
    # In global memory.
    num_live: Any,  # [1], or None for a dense matrix
    experts: Any,  # [N], or None
    inputs: Any,  # [N * R, in], or one tile that serves every expert
    input_scales: Any,  # [blocks, rows of the inputs], or None
    weights: Any,  # [E, out, in]
    scales: Any,  # [E, blocks, out], or None
    outputs: Any,  # [splits, N * R, out], or half as wide if gated
    # Scratch.
    barriers: Any,
    for_products: Any,
) -> None:
    tile, column, split = plan.locate(*map(lax.axis_index, ("band", "part", "in_band")))
    warpgroup, warpgroups, is_gated = lax.axis_index(WARPGROUP), plan.block // ROWS, outputs.shape[2] < plan.width
    tokens = pl.ds(tile * plan.rows if inputs.shape[0] > plan.rows else 0, plan.rows)
    first = plan.first_step(split)
    steps = plan.first_step(split + 1) - first
    expert = 0 if experts is None else experts[jnp.minimum(tile, plan.tiles - 1)]
    cores, layout = TensorCores(card, for_products), Layout.of_product(ROWS, plan.rows)

    def weight_rows(warpgroup: Array | int) -> Any:
        """If gated, the first warpgroup has rows of the gate, and the second the same rows of the up projection."""
        start = column * ROWS + warpgroup * (plan.width // 2) if is_gated else column * plan.block + warpgroup * ROWS
        return pl.ds(start, ROWS)

    def scale_block(index: Array | int) -> Array:
        return lax.div(jnp.minimum(first + index, plan.steps - 1), plan.steps // scales.shape[1])

    def scales_of(index: Array | int) -> Array | None:
        if scales is None:
            return None
        return layout.load_per_row(scales.at[expert, scale_block(index), weight_rows(warpgroup)])

    def input_scales_of(index: Array) -> Any:
        return None if input_scales is None else layout.load_per_column(input_scales.at[scale_block(index), tokens])

    def stream(input_ring: Any, weight_ring: Any) -> Array:
        def copies_of(index: Array, stage: Array) -> list[Copy]:
            depths = pl.ds((first + index) * plan.step, plan.step)
            own = [
                (weights.at[expert, weight_rows(each), depths], weight_ring.at[stage, each])
                for each in range(warpgroups)
            ]
            return [*own, (inputs.at[tokens, depths], input_ring.at[stage])]

        ring = Ring(card, barriers, warpgroups, plan.stages, steps, warpgroups + 1, copies_of)

        def accumulate(index: Array, carried: tuple[Array, Array | None]) -> tuple[Array, Array | None]:
            (total, by_output), next_scales = carried, scales_of(index + 1)  # They arrive during this step.
            by_token = None if card.product == "mma" else input_scales_of(index)  # mma has no registers to spare.
            stage = ring.wait(index)
            operands = weight_ring.at[stage, warpgroup], input_ring.at[stage].transpose((1, 0))
            product = cores.multiply(*operands, total if by_output is None else None)
            if card.product == "mma" or weights.dtype != inputs.dtype:
                publish(card)  # It read the stage as any load does.
            ring.meet()
            ring.release(index)
            if input_scales is not None:
                product *= layout.down(input_scales_of(index) if by_token is None else by_token)
            return product if by_output is None else total + product * layout.across(by_output), next_scales

        ring.start()
        return lax.fori_loop(0, steps, accumulate, (layout.full(0), scales_of(0)))[0]

    def write(total: Array, staging: Any) -> None:
        """Transposes the sums in shared memory, where a gate also meets its up projection."""
        staging.at[warpgroup].transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)
        if is_gated:
            meet(barriers[2])
        by_rows, first_row = Layout.by_rows(_STORED_ROWS, ROWS), tile * (outputs.shape[1] // plan.tiles)
        turns = plan.rows // _STORED_ROWS

        @pl.loop(warpgroup if is_gated else 0, turns, step=warpgroups if is_gated else 1)
        def store_rows(turn: Array) -> None:
            some = pl.ds(turn * _STORED_ROWS, _STORED_ROWS)
            if is_gated:
                values = gpu_tiles.gate(*(by_rows.load(staging.at[half, some]) for half in (0, 1)))
            else:
                values = by_rows.load(staging.at[warpgroup, some])
            own_rows = pl.ds(first_row + turn * _STORED_ROWS, _STORED_ROWS)
            store(outputs.at[split, own_rows, weight_rows(0 if is_gated else warpgroup)], values.astype(outputs.dtype))

    @pl.when(tile < (plan.tiles if num_live is None else num_live[0]))
    def multiply_tile() -> None:
        columns = plan.rows if weights.dtype == inputs.dtype else 0  # Weights that are widened are no operand yet.
        total = with_buffers(
            stream,
            shared((plan.stages, plan.rows, plan.step), inputs.dtype, card, plan.rows, columns=plan.rows),
            shared((plan.stages, warpgroups, ROWS, plan.step), weights.dtype, card, ROWS, columns),
        )
        # Their memory is free once the warpgroups have met after the last step.
        with_buffers(functools.partial(write, total), shared((warpgroups, plan.rows, ROWS), jnp.float32))


def _sums(
    inputs: Array,
    weights: Array,
    scales: Array | None,
    groups: Groups | None,
    backend: MatmulBackend,
    *,
    rows: int,
    live_tiles: float,
    gated: bool,
) -> Array:
    """Returns each split's sum, `[splits, N * R, out]`. If it can apply the gate itself, they are half as wide."""
    card, dtype, input_scales = backend.card, inputs.dtype, None
    assert card
    if card.product == "tcgen05" and (rows < _FEWEST_FOR_TCGEN05 or rows % 16):
        card = dataclasses.replace(card, product="mma")
    all_rows = len(inputs) if groups is None else len(groups.tokens)
    tiles = all_rows // (rows if groups is None else groups.tile_rows)
    if scales is not None and weights.dtype == FP8 and backend.fp8_products:
        live = groups if len(inputs) > rows else None
        inputs, input_scales = gpu_tiles.round_inputs(inputs, rows, scales.shape[1], live, backend.interpret)
    is_staged = card.product == "tcgen05" and weights.dtype != inputs.dtype
    plan = Plan.of(
        weights.shape,
        backend,
        tiles=tiles,
        rows=rows,
        live_tiles=live_tiles,
        gated=gated,
        unbroken=weights.shape[2] // (1 if scales is None else scales.shape[1]),
        itemsizes=(inputs.dtype.itemsize, weights.dtype.itemsize),
        is_staged=is_staged,
    )
    warpgroups = plan.block // ROWS
    width = plan.width // 2 if gated and warpgroups == 2 and plan.splits == 1 else plan.width
    return launch(
        f"grouped_matmul_{card.product}",
        functools.partial(_kernel, card, plan),
        jax.ShapeDtypeStruct((plan.splits, all_rows, width), dtype if plan.splits == 1 else jnp.float32),
        dict(zip(("band", "part", "in_band"), plan.grid, strict=True)),
        backend.interpret,
        warpgroups=warpgroups,
        scratch=[
            ring_barriers(plan.stages, warpgroups + 1, warpgroups),
            tensor_core_scratch(card, warpgroups, {rows}, (plan.step, inputs.dtype) if is_staged else None),
        ],
        reduction_scratch_bytes=0,
    )(groups and groups.num_live[None], groups and groups.experts, inputs, input_scales, weights, scales)


def _padded(inputs: Array, weights: Array, scales: Array | None) -> Array:
    """Pads the tokens to the fewest that a copy moves. No step of a real model needs that, and it costs a launch."""
    unbroken = weights.shape[2] // (1 if scales is None else scales.shape[1])
    return jnp.pad(inputs, ((0, -len(inputs) % (16 if unbroken % 64 else 8)), (0, 0)))


def multiply(
    inputs: Array,
    weights: Array,
    scales: Array | None,
    groups: Groups,
    backend: MatmulBackend,
    *,
    share: float,
    live_tokens: int,
    gather: bool,
    gated: bool,
) -> Array:
    rows = groups.tile_rows
    live_tiles = likely_tiles(live_tokens, share, len(weights), rows)
    if gather and len(inputs) <= rows:  # Each token has the same row in every tile, so they are laid out already.
        inputs = _padded(inputs, weights, scales)
        rows = len(inputs)
    elif gather:
        inputs = gpu_tiles.scatter(inputs, groups, backend.interpret)
    sums = _sums(inputs, weights, scales, groups, backend, rows=rows, live_tiles=live_tiles, gated=gated)
    needs_gate = gated and sums.shape[2] == weights.shape[1]
    if needs_gate or len(sums) > 1:
        return gpu_tiles.finish(sums, groups, inputs.dtype, gated=needs_gate, interpret=backend.interpret)
    return sums[0]


def multiply_dense(inputs: Array, weights: Array, scales: Array, backend: MatmulBackend) -> Array:
    """Takes the weights and scales of one expert, which every token chose."""
    count, inputs = len(inputs), _padded(inputs, weights, scales)
    unit = 8 if len(inputs) % 16 else 16
    rows = max(rows for rows in range(unit, 129, unit) if len(inputs) % rows == 0)
    if rows < min(len(inputs), 64):  # Such short tiles would cost more than padding does.
        rows, inputs = 128, jnp.pad(inputs, ((0, -len(inputs) % 128), (0, 0)))
    sums = _sums(inputs, weights, scales, None, backend, rows=rows, live_tiles=len(inputs) // rows, gated=False)
    # No tile is dead, and XLA can fuse this sum with what follows.
    return (sums[0] if len(sums) == 1 else sums.sum(axis=0).astype(inputs.dtype))[:count]
