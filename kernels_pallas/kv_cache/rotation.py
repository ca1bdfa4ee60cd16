"""What is done to queries and keys before attention. Shapes are named in `tree_attention/batch.py`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotation:
    """An RMSNorm of each head, if the model has one, and then RoPE.

    RoPE turns a head's first 2 * P elements, and pairs element i with i + P. In most models that is the whole head.
    """

    cos: Array  # [T, P], float32
    sin: Array
    q_norm: Array | None  # [D]
    k_norm: Array | None
    eps: float = dataclasses.field(metadata={"static": True})


def with_finite_values(keys: Array, values: Array) -> tuple[Array, Array]:
    """Wherever a key or its value isn't finite, the key becomes NaN and the value 0.

    Attention multiplies a masked value by a weight of 0, and 0 * NaN would spoil nodes that can't even see the slot.
    A masked key's score is replaced instead. So this way exactly the nodes that see the slot get NaN, at no cost to
    attention.
    """
    finite = (jnp.abs(keys.astype(jnp.float32)) < jnp.inf) & (jnp.abs(values.astype(jnp.float32)) < jnp.inf)
    return jnp.where(finite, keys, jnp.nan), jnp.where(finite, values, 0.0)


def as_stored(values: Array, dtype: DTypeLike) -> Array:
    """Converts to the cache's type. FP8 has a scale of 1, as in SGLang, and is clipped since it has no infinity."""
    if dtype != jnp.float8_e4m3fn:
        return values.astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(values.astype(jnp.float32), -largest, largest).astype(dtype)
