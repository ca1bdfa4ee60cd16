"""The definition of the op, in plain XLA. It multiplies by every expert, so it is for checks only."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.fp8 import FP8, scales_for


def reference_matmul(
    inputs: Array, weights: Array, chosen: Array, scales: Array | None = None, *, gated: bool = False
) -> Array:
    """Multiplies `inputs [T, in]` by their `chosen [T, C]` of `weights [E, out, in]`, giving float32 `[T, C, out]`.

    For a back end that multiplies in FP8, the inputs go through `rounded_inputs` first.
    """

    def add_expert(expert: Array, outputs: Array) -> Array:
        matrix = weights[expert].astype(jnp.float32).T
        if scales is not None:
            matrix *= jnp.repeat(scales[expert], len(matrix) // scales.shape[1], axis=0)
        product = jnp.dot(inputs.astype(jnp.float32), matrix, precision="highest")
        return jnp.where(chosen[:, :, None] == expert, product[:, None], outputs)

    outputs = lax.fori_loop(0, len(weights), add_expert, jnp.zeros((*chosen.shape, weights.shape[1])))
    if not gated:
        return outputs
    gate, up = jnp.split(outputs, 2, axis=2)
    return jax.nn.silu(gate) * up


def rounded_inputs(inputs: Array, block: int) -> Array:
    """Rounds `inputs [T, in]` to FP8 and back to float32, with a scale for each token and `block` of columns."""
    blocks = inputs.reshape(len(inputs), -1, block).astype(jnp.float32)
    scales = scales_for(blocks)
    values = (blocks / scales[..., None]).astype(FP8)
    # Without the barrier, a GPU's compiler may drop a narrowing that is widened again at once.
    return (lax.optimization_barrier(values).astype(jnp.float32) * scales[..., None]).reshape(inputs.shape)
