"""The GPU's small kernels around the product. Unlike XLA they skip dead tiles, which in a decode are most."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import Layout, store
from kernels_pallas.grouped_matmul.fp8 import FP8, scales_for
from kernels_pallas.grouped_matmul.groups import Groups

_FINISH_VALUES = 8192  # of all splits, for a program: 64 registers in each thread
_MOST_ROUNDED_ROWS = 32  # for a program


def gate(gates: Array, ups: Array) -> Array:
    return gates / (1 + jnp.exp(-gates)) * ups


def _scatter_kernel(inputs: Any, rows: Any, tiles: Any) -> None:
    token = lax.axis_index("token")
    destinations = [rows[token, choice] for choice in range(rows.shape[1])]
    layout = Layout.by_rows(1, inputs.shape[1], vector=16 // inputs.dtype.itemsize)
    values = layout.load(inputs.at[pl.ds(token, 1)])

    for row in destinations:
        pl.when(row < tiles.shape[0])(functools.partial(store, tiles.at[pl.ds(row, 1)], values))


def scatter(inputs: Array, groups: Groups, interpret: Any) -> Array:
    """Copies each of `inputs [T, in]` to its rows of `[N * R, in]`. The other rows may hold anything."""
    tiles = jax.ShapeDtypeStruct((len(groups.tokens), inputs.shape[1]), inputs.dtype)
    return launch("scatter_tokens_gpu", _scatter_kernel, tiles, {"token": len(inputs)}, interpret)(inputs, groups.rows)


def _round_kernel(
    rows: int,  # for a program
    tile_rows: int,
    num_live: Any,  # [1], or None if every tile is live
    inputs: Any,  # [N * R, in]
    values: Any,  # [N * R, in]
    scales: Any,  # [blocks, N * R]
) -> None:
    index, first, block = lax.axis_index("block"), lax.axis_index("part") * rows, inputs.shape[1] // scales.shape[0]
    own_rows, depths, layout = pl.ds(first, rows), pl.ds(index * block, block), Layout.by_rows(rows, block)

    @pl.when(first < (inputs.shape[0] if num_live is None else num_live[0] * tile_rows))
    def round_rows() -> None:
        wide = layout.load(inputs.at[own_rows, depths]).astype(jnp.float32)
        own_scales = scales_for(wide)
        store(values.at[own_rows, depths], (wide / layout.across(own_scales)).astype(FP8))
        store(scales.at[index, own_rows], own_scales)


def round_inputs(
    inputs: Array, tile_rows: int, blocks: int, groups: Groups | None, interpret: Any
) -> tuple[Array, Array]:
    """Returns the live tiles' inputs as FP8 `[N * R, in]`, and their scales `[blocks, N * R]`."""
    rows = math.gcd(tile_rows, _MOST_ROUNDED_ROWS)
    outputs = jax.ShapeDtypeStruct(inputs.shape, FP8), jax.ShapeDtypeStruct((blocks, len(inputs)), jnp.float32)
    kernel, grid = functools.partial(_round_kernel, rows, tile_rows), {"block": blocks, "part": len(inputs) // rows}
    return launch("round_inputs_gpu", kernel, outputs, grid, interpret)(groups and groups.num_live[None], inputs)


def _finish_kernel(
    layout: Layout,
    tile_rows: int,
    num_live: Any,  # [1]
    sums: Any,  # [splits, N * R, out]
    outputs: Any,  # [N * R, out], or half as wide if gated
) -> None:
    (rows, block), width = layout.shape, outputs.shape[1]
    first_row, first = lax.axis_index("part") * rows, lax.axis_index("block") * block
    own_rows = pl.ds(first_row, rows)

    def total(column: Array) -> Array:
        # Unrolled, so that all the loads are in flight together.
        parts = [layout.load(sums.at[split, own_rows, pl.ds(column, block)]) for split in range(sums.shape[0])]
        return functools.reduce(jnp.add, (part.astype(jnp.float32) for part in parts))

    @pl.when(first_row < num_live[0] * tile_rows)
    def finish_rows() -> None:
        result = total(first) if width == sums.shape[2] else gate(total(first), total(width + first))
        store(outputs.at[own_rows, pl.ds(first, block)], result.astype(outputs.dtype))


def finish(sums: Array, groups: Groups, dtype: Any, *, gated: bool, interpret: Any) -> Array:
    """Adds the splits, and applies the gate."""
    splits, all_rows, width = *sums.shape[:2], sums.shape[2] // (1 + gated)
    block = math.gcd(width, 128)
    rows = math.gcd(groups.tile_rows, pl.next_power_of_2(max(1, _FINISH_VALUES // (splits * (1 + gated) * block))))
    kernel = functools.partial(_finish_kernel, Layout.by_rows(rows, block), groups.tile_rows)
    outputs, grid = jax.ShapeDtypeStruct((all_rows, width), dtype), {"block": width // block, "part": all_rows // rows}
    return launch("finish_tiles_gpu", kernel, outputs, grid, interpret)(groups.num_live[None], sums)
