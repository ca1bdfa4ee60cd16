"""The GPU kernel. A program takes one run of outputs, and has the loads of many splits in flight at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import Layout, store
from kernels_pallas.merge_splits.reference import States
from kernels_pallas.tree_attention.batch import MASKED

_MOST_SPLITS_AT_ONCE = 16
_VALUES_AT_ONCE = 8192  # 64 registers in each thread


def _kernel(
    peaks: Any,  # [splits, rows]
    totals: Any,  # [splits, rows]
    weighted: Any,  # [splits, rows, D]
    rows: Any,  # [R]
    counts: Any,  # [R]
    gates: Any,  # [R, any, D], or None
    out: Any,  # [R, run, D]
) -> None:
    own, (run, head_dim) = lax.axis_index("run"), out.shape[1:]
    layout, own_rows, count = Layout.by_rows(run, head_dim), pl.ds(rows[own], run), counts[own]
    at_once = max(1, min(peaks.shape[0], _MOST_SPLITS_AT_ONCE, _VALUES_AT_ONCE // (run * head_dim)))

    def absorb_some(turn: Array, running: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        states = []
        for split in (turn * at_once + offset for offset in range(at_once)):
            written = jnp.minimum(split, count - 1)  # A split past the last repeats it, with a weight of 0.
            peak, total = (layout.load_per_row(ref.at[written, own_rows]) for ref in (peaks, totals))
            states.append(
                (peak + jnp.where(split < count, 0, -jnp.inf), total, layout.load(weighted.at[written, own_rows]))
            )
        new_peak = functools.reduce(jnp.maximum, [peak for peak, _, _ in states], running[0])
        new_total, new_weighted = layout.full_per_row(0), layout.full(0)
        for peak, total, values in (running, *states):
            shrink = jnp.exp(peak - new_peak)
            new_total += shrink * total
            new_weighted += layout.across(shrink) * values
        return new_peak, new_total, new_weighted

    gate = None if gates is None else layout.load(gates.at[own, pl.ds(gates.shape[1] - run, run)])
    nothing = layout.full_per_row(MASKED), layout.full_per_row(0), layout.full(0)
    _, total, values = lax.fori_loop(0, pl.cdiv(count, at_once), absorb_some, nothing)
    values *= layout.across(1 / jnp.where(total == 0, 1, total))
    if gate is not None:
        values /= 1 + jnp.exp(-gate.astype(jnp.float32))
    store(out.at[own], values.astype(out.dtype))


def merge(
    states: States, rows: Array, counts: Array, run: int, dtype: DTypeLike, gates: Array | None, interpret: Any
) -> Array:
    splits, head_dim = len(states.peaks), states.weighted.shape[-1]
    out = jax.ShapeDtypeStruct((len(rows), run, head_dim), dtype)
    peaks, totals = (each.reshape(splits, -1) for each in (states.peaks, states.totals))
    return launch("merge_splits_gpu", _kernel, out, {"run": len(rows)}, interpret, approx_math=True)(
        peaks, totals, states.weighted.reshape(splits, -1, head_dim), rows, counts, gates
    )
