"""The GPU kernel. A program holds one row in registers, and so reads it once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import Layout, store

_WIDEST_EARLY = 8192  # A wider row and its weights would not fit the registers together.


def _kernel(eps: float, residual: Any, update: Any, weight: Any, total_out: Any, normed_out: Any) -> None:
    row, size = pl.ds(lax.axis_index("row"), 1), weight.shape[1]
    layout = Layout.by_rows(1, size, vector=16 // residual.dtype.itemsize)
    early = layout.load(weight) if size <= _WIDEST_EARLY else None  # It arrives during the reduction.
    total = layout.load(residual.at[row]) + layout.load(update.at[row])
    wide = total.astype(jnp.float32)
    normed = wide * layout.across(lax.rsqrt((wide * wide).sum(axis=1) / size + eps))
    store(total_out.at[row], total)
    weighted = normed.astype(weight.dtype) * (layout.load(weight) if early is None else early)
    store(normed_out.at[row], weighted.astype(total.dtype))


def add_and_norm(residual: Array, update: Array, weight: Array, eps: float, interpret: Any) -> tuple[Array, Array]:
    like, kernel = jax.ShapeDtypeStruct(residual.shape, residual.dtype), functools.partial(_kernel, eps)
    return launch("add_and_norm_gpu", kernel, (like, like), {"row": len(residual)}, interpret)(
        residual, update, weight[None]
    )
