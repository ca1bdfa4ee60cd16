"""The definition of the op, in plain XLA. It is also the portable back end."""

import jax.numpy as jnp
from jax import Array, lax


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    """Norms the last axis. As in `transformers`, the weight is applied in its own dtype: `x`'s, or float32."""
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)
    return (normed.astype(weight.dtype) * weight).astype(x.dtype)


def reference_add_and_norm(residual: Array, update: Array, weight: Array, eps: float) -> tuple[Array, Array]:
    total = residual + update
    return total, rms_norm(total, weight, eps)
