"""The TPU kernel. The grid ends at the last live tile, and a prefetched table says whose weights to copy.

Tiles are the inner axis of the grid. The pipeline keeps a block that the next step needs again, so an expert's
weights leave HBM once, however many tiles it has.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.products import matmul_transposed

_LANES = 128
_BLOCK_BYTES = 4 << 20
_VMEM_BYTES = 48 << 20  # For two blocks of weights and two tiles of inputs. Every TPU since v5 has 64 MiB or more.


def _kernel(
    _: Any,
    inputs: Any,  # [R, in]
    weights: Any,  # [block, in]
    scales: Any,  # [blocks, block], or None
    outputs: Any,  # [R, block]
) -> None:
    if scales is None:
        outputs[...] = matmul_transposed(inputs[...], weights[...]).astype(outputs.dtype)
        return
    step, total = inputs.shape[1] // scales.shape[0], jnp.zeros(outputs.shape, jnp.float32)
    for index in range(scales.shape[0]):
        depths = pl.ds(index * step, step)
        # Widening is exact, and scaling the product is less work than scaling the weights.
        total += matmul_transposed(inputs[:, depths], weights[:, depths].astype(inputs.dtype)) * scales[pl.ds(index, 1)]
    outputs[...] = total.astype(outputs.dtype)


def _block_size(weights: Array, wanted: int) -> int:
    """Returns the outputs in a block: whole lanes that divide the width, or else the whole width."""
    _, width, depth = weights.shape
    most = max(_LANES, min(wanted, _BLOCK_BYTES // (depth * weights.dtype.itemsize)))
    return max((size for size in range(_LANES, most + 1, _LANES) if width % size == 0), default=width)


def multiply(
    inputs: Array, weights: Array, scales: Array | None, groups: Groups, block_outputs: int, interpret: Any
) -> Array:
    _, width, depth = weights.shape
    rows, block = groups.tile_rows, _block_size(weights, block_outputs)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(inputs), width), inputs.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(width // block, jnp.maximum(groups.num_live, 1)),
            in_specs=[
                pl.BlockSpec((rows, depth), lambda _, tile, __: (tile, 0)),
                pl.BlockSpec((None, block, depth), lambda column, tile, experts: (experts[tile], column, 0)),
                None
                if scales is None
                else pl.BlockSpec(
                    (None, scales.shape[1], block), lambda column, tile, experts: (experts[tile], 0, column)
                ),
            ],
            out_specs=pl.BlockSpec((rows, block), lambda column, tile, _: (tile, column)),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        interpret=interpret,
        name="grouped_matmul_tpu",
    )(groups.experts, inputs, weights, scales)
