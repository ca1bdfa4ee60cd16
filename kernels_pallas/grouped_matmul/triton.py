"""The GPU kernels, on Pallas's Triton back end. In each, a program whose tile is dead returns at once."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from kernels_pallas.grouped_matmul.fp8 import FP8, round_blocks, widen_bits
from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.grouped_matmul.plan import Plan
from kernels_pallas.products import matmul_transposed
from kernels_pallas.triton_offsets import check_reachable

_FINISH_ELEMENTS = 1024  # for a program: few, since it reads every split in turn
_FEWEST_SCALES = 32  # that a tile has room for: the Hopper kernel copies multiples of 128 bytes


def _multiply_kernel(
    plan: Plan,
    gated: bool,
    as_bits: bool,
    num_live: Any,  # [1]
    experts: Any,  # [N]
    tokens: Any,  # [N * R], or None if the inputs are in their tiles
    inputs: Any,  # [T or N * R, in]
    input_scales: Any,  # [blocks, N, R or more], or None
    weights: Any,  # [E, out, in]
    scales: Any,  # [E, blocks, out], or None
    outputs: Any,  # [splits, N * R, out], or half as wide if gated
) -> None:
    tile, column, split = plan.locate(*map(pl.program_id, range(3)))
    own_rows, half = pl.ds(tile * plan.rows, plan.rows), plan.block // 2

    @pl.when(tile < num_live[0])
    def multiply_tile() -> None:
        expert = experts[tile]
        sources = own_rows if tokens is None else tokens[own_rows]
        own_weights: Any = pl.ds(column * plan.block, plan.block)
        if gated:  # Half a block of the gate's rows, then the same rows of up's.
            lanes = jnp.arange(plan.block)
            own_weights = column * half + jnp.where(lanes < half, lanes, lanes - half + plan.width // 2)

        def accumulate(index: Array, total: Array) -> Array:
            depths = pl.ds(index * plan.step, plan.step)
            matrix = weights[expert, own_weights, depths]
            # Widening is exact, and scaling the product is less work than scaling the weights.
            matrix = (widen_bits(matrix) if as_bits else matrix).astype(inputs.dtype)
            # The weights stand on the left: Hopper's wgmma needs 64 rows there, and a decode's tile has 16.
            product = matmul_transposed(matrix, inputs[sources, depths])
            if scales is None:
                return total + product
            scale_block = lax.div(index, plan.steps // scales.shape[1])
            if input_scales is not None:
                product *= input_scales[scale_block, tile, pl.ds(0, plan.rows)][None, :]
            return total + product * scales[expert, scale_block, own_weights][:, None]

        zeros = jnp.zeros((plan.block, plan.rows), jnp.float32)
        total = lax.fori_loop(plan.first_step(split), plan.first_step(split + 1), accumulate, zeros).T
        if gated:
            gate, up = jnp.split(total, 2, axis=1)
            total = jax.nn.silu(gate) * up
        outputs[split, own_rows, pl.ds(column * total.shape[1], total.shape[1])] = total.astype(outputs.dtype)


def multiply(
    inputs: Array,
    input_scales: Array | None,
    weights: Array,
    scales: Array | None,
    groups: Groups,
    plan: Plan,
    dtype: Any,
    *,
    gather: bool,
    gated: bool,
    converts_fp8: bool,
    interpret: Any,
) -> Array:
    """Returns each split's sum, `[splits, N * R, out]`. Only a depth that isn't split can be `gated`."""
    check_reachable(inputs, weights)
    as_bits = weights.dtype == FP8 and not converts_fp8
    return pl.pallas_call(
        functools.partial(_multiply_kernel, plan, gated, as_bits),
        out_shape=jax.ShapeDtypeStruct((plan.splits, len(groups.tokens), plan.width // (1 + gated)), dtype),
        grid=plan.grid,
        compiler_params=pltriton.CompilerParams(num_warps=8 if plan.rows * plan.block > 8192 else 4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul_triton",
    )(
        groups.num_live[None],
        groups.experts,
        groups.tokens if gather else None,
        inputs,
        input_scales,
        lax.bitcast_convert_type(weights, jnp.int8) if as_bits else weights,
        scales,
    )


def _finish_kernel(
    rows: int,
    block: int,
    num_live: Any,  # [1]
    sums: Any,  # [splits, N * R, out]
    outputs: Any,  # [N * R, out], or half as wide if gated
) -> None:
    tile, first, width = pl.program_id(0), pl.program_id(1) * block, outputs.shape[1]
    own_rows = pl.ds(tile * rows, rows)

    def total(column: Array) -> Array:
        # Unrolled, so that all the loads are in flight together.
        parts = [sums[split, own_rows, pl.ds(column, block)].astype(jnp.float32) for split in range(sums.shape[0])]
        return functools.reduce(jnp.add, parts)

    @pl.when(tile < num_live[0])
    def finish_tile() -> None:
        result = total(first) if width == sums.shape[2] else jax.nn.silu(total(first)) * total(width + first)
        outputs[own_rows, pl.ds(first, block)] = result.astype(outputs.dtype)


def finish(sums: Array, groups: Groups, dtype: Any, *, gated: bool, interpret: Any) -> Array:
    """Adds the splits, and applies the gate. XLA would read the dead tiles too, which in a decode are most."""
    rows, width = groups.tile_rows, sums.shape[2] // (1 + gated)
    block = math.gcd(width, max(64, _FINISH_ELEMENTS // rows))
    return pl.pallas_call(
        functools.partial(_finish_kernel, rows, block),
        out_shape=jax.ShapeDtypeStruct((len(groups.tokens), width), dtype),
        grid=(len(groups.experts), width // block),
        compiler_params=pltriton.CompilerParams(num_warps=4, num_stages=1),
        interpret=interpret,
        name="finish_tiles_triton",
    )(groups.num_live[None], sums)


def _round_kernel(
    rows: int,
    num_live: Any,  # [1]
    tokens: Any,  # [N * R], or None if the inputs are in their tiles
    inputs: Any,  # [T or N * R, in]
    values: Any,  # [N * R, in]
    scales: Any,  # [blocks, N, R or more]
) -> None:
    index, tile, block = pl.program_id(0), pl.program_id(1), values.shape[1] // scales.shape[0]
    own_rows, depths = pl.ds(tile * rows, rows), pl.ds(index * block, block)

    @pl.when(tile < num_live[0])
    def round_tile() -> None:
        sources = own_rows if tokens is None else tokens[own_rows]
        values[own_rows, depths], scales[index, tile, pl.ds(0, rows)] = round_blocks(inputs[sources, depths])


def round_inputs(inputs: Array, groups: Groups, blocks: int, *, gather: bool, interpret: Any) -> tuple[Array, Array]:
    """Returns the live tiles' inputs as FP8 `[N * R, in]`, and their scales `[blocks, N, R or more]`."""
    tiles, rows = len(groups.experts), groups.tile_rows
    values = jax.ShapeDtypeStruct((tiles * rows, inputs.shape[1]), FP8)
    check_reachable(values)
    return pl.pallas_call(
        functools.partial(_round_kernel, rows),
        out_shape=(values, jax.ShapeDtypeStruct((blocks, tiles, max(rows, _FEWEST_SCALES)), jnp.float32)),
        grid=(blocks, tiles),
        compiler_params=pltriton.CompilerParams(num_warps=8 if rows >= 64 else 4, num_stages=1),
        interpret=interpret,
        name="round_inputs_triton",
    )(groups.num_live[None], groups.tokens if gather else None, inputs)
