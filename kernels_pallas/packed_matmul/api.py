"""The op's entry points and input checks.

A matrix `[out, in]` is packed as uint32 `[panels, words, 16]`. A word holds two neighbouring bfloat16 of one row, or
four int8, the first in its low bits. A panel holds 16 rows side by side, so one cache line feeds 16 sums, and a kernel
reads memory in order. Zeros fill the last word, and make the panels a multiple of four.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from kernels_pallas.cpu.library import InstructionSet, kernel
from kernels_pallas.grouped_matmul.groups import Groups

PANEL = 16
INT8_PER_WORD = 4
_STRIP_PANELS = 4


def packed_shape(outputs: int, inputs: int, dtype: DTypeLike) -> tuple[int, int, int]:
    strips = -(-outputs // (_STRIP_PANELS * PANEL))
    return strips * _STRIP_PANELS, -(-inputs * jnp.dtype(dtype).itemsize // 4), PANEL


def packed_matmul(
    inputs: Array,
    weights: Array,
    width: int,
    scales: Array | None = None,
    groups: Groups | None = None,
    instructions: InstructionSet | None = None,
) -> Array:
    """Multiplies float32 `inputs [T, in]` by `weights [E, panels, words, 16]`, giving `[T, width]`.

    The weights are int8 if they come with float32 `scales [E, blocks, width]`, and otherwise bfloat16. Without `groups`
    E is 1. With them, each tile of rows has its expert's weights, and the rows of a dead tile come out as anything.
    """
    (rows, depth), experts = inputs.shape, len(weights)
    dtype = jnp.dtype(jnp.bfloat16 if scales is None else jnp.int8)
    if (inputs.dtype, weights.dtype) != (jnp.float32, jnp.uint32):
        raise ValueError(f"cannot multiply {inputs.dtype} by words of {weights.dtype}")
    if weights.shape[1:] != packed_shape(width, depth, dtype):
        raise ValueError(f"weights {weights.shape} are no packed {dtype} matrices of {(width, depth)}")
    if experts != 1 if groups is None else rows != len(groups.tokens):
        raise ValueError(f"inputs {inputs.shape} and their groups do not fit weights of {weights.shape}")
    if scales is None:
        scales = jnp.zeros((experts, 0, width), jnp.float32)
        inputs = jnp.pad(inputs, ((0, 0), (0, depth % 2)))
    elif scales.dtype != jnp.float32 or scales.shape[::2] != (experts, width):
        raise ValueError(f"{scales.dtype} scales {scales.shape} do not fit weights of {weights.shape}")
    elif depth % (scales.shape[1] * INT8_PER_WORD):
        raise ValueError(f"{scales.shape[1]} blocks of scales do not divide {depth} columns into whole words")
    routing = () if groups is None else (groups.experts.astype(jnp.int32), groups.num_live.astype(jnp.int32))
    multiply = kernel("packed_matmul", jax.ShapeDtypeStruct((rows, width), jnp.float32), instructions)
    return multiply(inputs, weights, scales, *routing)


def packed_rows(weights: Array, rows: Array, depth: int) -> Array:
    """Looks up `rows [T]` in one packed bfloat16 matrix, giving float32 `[T, depth]`."""
    panels, places = jnp.divmod(rows, PANEL)
    # Whole panels, since XLA would transpose all of the matrix to gather along its last axis.
    gathered = lax.optimization_barrier(weights.at[panels].get(mode="clip"))
    words = jnp.take_along_axis(gathered, places[:, None, None], axis=2, mode="clip")
    halves = jnp.concatenate([words << 16, words >> 16 << 16], axis=2)
    return lax.bitcast_convert_type(halves, jnp.float32).reshape(len(rows), -1)[:, :depth]
