"""Matrix products that keep their operands' precision on every platform."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def precision_for(dtype: jax.typing.DTypeLike) -> lax.Precision:
    """Returns the precision that keeps an accelerator from rounding float32 operands to fewer bits."""
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def einsum(spec: str, left: Array, right: Array) -> Array:
    """Multiplies two arrays as `spec` says, giving float32."""
    return jnp.einsum(spec, left, right, precision=precision_for(right.dtype), preferred_element_type=jnp.float32)


def matmul_transposed(left: Array, right: Array) -> Array:
    """Multiplies `[M, K]` by the transpose of `[N, K]`, giving float32 `[M, N]`."""
    precision = precision_for(left.dtype)
    return lax.dot_general(left, right, (((1,), (1,)), ((), ())), precision, preferred_element_type=jnp.float32)
