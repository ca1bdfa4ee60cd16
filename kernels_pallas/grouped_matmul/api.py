"""The op's entry points, its input checks and its XLA back end. Shapes are named in `groups.py`."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.backend import MatmulBackend
from kernels_pallas.grouped_matmul.fp8 import FP8
from kernels_pallas.grouped_matmul.groups import Groups
from kernels_pallas.grouped_matmul.reference import rounded_inputs
from kernels_pallas.products import matmul_transposed


def grouped_matmul(
    inputs: Array,
    weights: Array,
    groups: Groups,
    backend: MatmulBackend,
    scales: Array | None = None,
    *,
    share: float = 1.0,
    live_tokens: int | None = None,
    gather: bool = False,
    gated: bool = False,
) -> Array:
    """Multiplies each tile of `inputs [N * R, in]` by its expert in `weights [E, out, in]`, giving `[N * R, out]`.

    The rows of a dead tile may hold anything, going in and coming out. FP8 and int8 weights come with float32
    `scales [E, blocks, out]`, one for each block of `in / blocks` columns in each row.

    With `gather` the inputs are the tokens, `[T, in]`. `gated` weights are a gate's rows and then an up projection's,
    and give `silu(gate) * up`, `[N * R, out / 2]`.

    Two guesses only guide speed: the `share` of the tokens that an expert gets, and how many are `live_tokens` and not
    padding, which by default is all.
    """
    _check(inputs, len(groups.rows if gather else groups.tokens), weights, scales, backend)
    # Kernels are imported on use: each Pallas back end is slow to load, and a process needs few.
    if backend.name == "gpu":
        from kernels_pallas.grouped_matmul import gpu

        live = live_tokens or len(groups.rows)
        return gpu.multiply(
            inputs, weights, scales, groups, backend, share=share, live_tokens=live, gather=gather, gated=gated
        )
    tiles = inputs[groups.tokens] if gather else inputs
    if backend.name == "tpu":
        from kernels_pallas.grouped_matmul import tpu

        outputs = tpu.multiply(tiles, weights, scales, groups, backend.block, backend.interpret)
    else:
        outputs = _multiply_in_xla(tiles, weights, scales, groups, backend)
    return apply_gate(outputs) if gated else outputs


def apply_gate(outputs: Array) -> Array:
    """Returns `silu(gate) * up`, given the two side by side."""
    gate, up = jnp.split(outputs, 2, axis=1)
    return jax.nn.silu(gate) * up


def matmul(inputs: Array, weights: Array, scales: Array, backend: MatmulBackend) -> Array:
    """Multiplies `inputs [T, in]` by one quantized matrix `[out, in]` with `scales [blocks, out]`."""
    count, weights, scales = len(inputs), weights[None], scales[None]
    if backend.name == "gpu":
        from kernels_pallas.grouped_matmul import gpu

        _check(inputs, count, weights, scales, backend)
        return gpu.multiply_dense(inputs, weights, scales, backend)
    rows = count if backend.static else backend.tile_rows(count, 1)
    tiles = -(-count // rows)
    groups = Groups.of(jnp.int32(tiles), jnp.zeros(tiles, jnp.int32), jnp.arange(count)[:, None], rows)
    return grouped_matmul(jnp.pad(inputs, ((0, -count % rows), (0, 0))), weights, groups, backend, scales)[:count]


def _check(inputs: Array, rows: int, weights: Array, scales: Array | None, backend: MatmulBackend) -> None:
    experts, width, depth = weights.shape
    if inputs.shape != (rows, depth):
        raise ValueError(f"inputs {inputs.shape} do not fit {rows} rows and weights of {weights.shape}")
    allowed = (inputs.dtype,) if scales is None else (FP8, jnp.int8)
    if inputs.dtype not in (jnp.float32, jnp.bfloat16) or weights.dtype not in allowed:
        raise ValueError(f"cannot multiply {inputs.dtype} by {'un' * (scales is None)}scaled {weights.dtype}")
    if scales is not None and (scales.shape[::2] != (experts, width) or depth % scales.shape[1]):
        raise ValueError(f"scales {scales.shape} do not fit weights of {weights.shape}")
    backend.check(width, depth if scales is None else depth // scales.shape[1], inputs.dtype)


def _multiply_in_xla(
    inputs: Array, weights: Array, scales: Array | None, groups: Groups, backend: MatmulBackend
) -> Array:
    """Multiplies the live tiles one by one, on any platform. `lax.ragged_dot` would visit every expert."""
    if scales is not None and weights.dtype == FP8 and backend.fp8_products:
        inputs = rounded_inputs(inputs, inputs.shape[1] // scales.shape[1]).astype(inputs.dtype)
    tiles = inputs.reshape(-1, groups.tile_rows, inputs.shape[1])

    def multiply_tile(tile: Array) -> Array:
        matrix = weights[groups.experts[tile]]
        if scales is not None:
            per_block = scales[groups.experts[tile]].T[:, :, None]
            blocks = matrix.reshape(*per_block.shape[:2], -1).astype(jnp.float32)
            matrix = (blocks * per_block).reshape(matrix.shape).astype(inputs.dtype)
        # The weights stand on the left, since a CPU matmul repacks its right operand.
        return matmul_transposed(matrix, tiles[tile]).astype(inputs.dtype)

    def if_live(tile: Array) -> Array:
        return lax.cond(tile < groups.num_live, multiply_tile, lambda _: outputs[0], tile)

    outputs = jnp.zeros((len(tiles), weights.shape[1], groups.tile_rows), inputs.dtype)
    if backend.static:
        products = lax.map(if_live, jnp.arange(len(tiles)))
    else:
        products = lax.fori_loop(0, groups.num_live, lambda tile, out: out.at[tile].set(multiply_tile(tile)), outputs)
    return products.swapaxes(1, 2).reshape(len(inputs), -1)
