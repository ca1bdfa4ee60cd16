"""One step of online softmax, shared by the back ends: they differ only in how KV reaches them."""

import jax.numpy as jnp
from jax import Array

from kernels_pallas.products import einsum
from kernels_pallas.tree_attention.batch import MASKED

# The running maximum [..., rows, 1], normaliser [..., rows, 1] and weighted values [..., rows, D], in float32.
Running = tuple[Array, Array, Array]


def start(shape: tuple[int, ...]) -> Running:
    """Returns the state before any key, for queries of this shape."""
    column = (*shape[:-1], 1)
    return (jnp.full(column, MASKED, jnp.float32), jnp.zeros(column, jnp.float32), jnp.zeros(shape, jnp.float32))


def absorb(running: Running, queries: Array, keys: Array, values: Array, mask: Array) -> Running:
    """Folds in a block of keys and values `[..., block, D]`, under `mask [rows, block]`.

    Masked keys may hold anything. Masked values must be finite, since 0 * NaN is NaN.
    """
    peak, total, weighted = running
    scores = einsum("...rd,...sd->...rs", queries, keys) * queries.shape[-1] ** -0.5
    scores = jnp.where(mask, scores, MASKED)
    new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
    weights = jnp.where(mask, jnp.exp(scores - new_peak), 0.0)
    shrink = jnp.exp(peak - new_peak)
    return (
        new_peak,
        shrink * total + weights.sum(axis=-1, keepdims=True),
        shrink * weighted + einsum("...rs,...sd->...rd", weights.astype(values.dtype), values),
    )


def finish(total: Array, weighted: Array) -> Array:
    """Divides by the normaliser. A row that saw nothing gives zeros."""
    return weighted / jnp.where(total == 0.0, 1.0, total)
