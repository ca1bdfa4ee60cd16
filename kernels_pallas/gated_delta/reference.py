"""The op's definition: one token at a time, in float32, rounding where `transformers` does.

A node's output is that of `step`, run from the start of its sequence along its path.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.gated_delta.state import L2_EPS, Sizes, Weights


class Past(NamedTuple):
    """All that a layer remembers of a sequence."""

    matrices: Array  # [K, R, Dk, Dv]
    window: Array  # [K, taps - 1, C]


def empty(sizes: Sizes) -> Past:
    return Past(jnp.zeros(sizes[:4]), jnp.zeros((sizes.key_heads, sizes.taps - 1, sizes.channels)))


@jax.jit
def step(past: Past, qkvz: Array, ba: Array, weights: Weights, eps: float) -> tuple[Array, Past]:
    """Takes a token's `qkvz [K, C + R * Dv]` and `ba [K, 2 * R]`. Returns its output `[K, R * Dv]`, in float32."""
    heads, group, key_dim, value_dim = past.matrices.shape
    conv, a_log, dt_bias, norm = (each.astype(jnp.float32) for each in weights)

    def rounded(values: Array) -> Array:
        return jnp.asarray(lax.reduce_precision(values, jnp.finfo(qkvz.dtype).nexp, jnp.finfo(qkvz.dtype).nmant))

    def recall(matrices: Array, key: Array) -> Array:
        return (matrices * key[:, None, :, None]).sum(axis=2)

    inputs, z = jnp.split(qkvz.astype(jnp.float32), [conv.shape[2]], axis=1)
    window = jnp.concatenate([past.window, inputs[:, None]], axis=1)
    q, k, v = jnp.split(rounded(jax.nn.silu(rounded((window * conv).sum(axis=1)))), [key_dim, 2 * key_dim], axis=1)
    q, k = (each / jnp.sqrt((each * each).sum(axis=1, keepdims=True) + L2_EPS) for each in (q, k))
    b, a = jnp.split(ba.astype(jnp.float32), 2, axis=1)
    beta, g = rounded(jax.nn.sigmoid(b)), -jnp.exp(a_log) * jax.nn.softplus(a + dt_bias)

    matrices = past.matrices * jnp.exp(g)[..., None, None]
    u = beta[..., None] * (v.reshape(heads, group, value_dim) - recall(matrices, k))
    matrices += k[:, None, :, None] * u[:, :, None]
    o = rounded(recall(matrices, q / key_dim**0.5))

    normed = rounded(norm * rounded(o / jnp.sqrt((o * o).mean(axis=2, keepdims=True) + eps)))
    return rounded(normed.reshape(z.shape) * jax.nn.silu(z)), Past(matrices, window[:, 1:])
