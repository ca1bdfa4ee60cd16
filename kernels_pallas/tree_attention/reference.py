"""The definition of the op, in plain XLA. It gathers every page for every node, so it is for checks only."""

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.tree_attention.batch import RaggedBatch


def reference_attention(queries: Array, cache: Array, batch: RaggedBatch) -> Array:
    """Attends `queries [T, H, D]` to `cache [pages, K, page_size, 2 * D]`, wholly in float32."""
    num_nodes, heads, head_dim = queries.shape
    kv_heads = cache.shape[1]
    node_ends = jnp.cumsum(batch.node_counts)

    def attend(node: Array) -> Array:
        pages = batch.page_table[jnp.searchsorted(node_ends, node, side="right")]
        context = cache[pages].swapaxes(1, 2).reshape(-1, kv_heads, 2 * head_dim).astype(jnp.float32)
        bits = (batch.ancestors[node].reshape(-1, 1) >> jnp.arange(32)).ravel() & 1
        seen = jnp.arange(len(context)) < batch.prefix[node]
        seen = seen.at[batch.prefix[node] + jnp.arange(len(bits))].set(bits == 1, mode="drop")
        if batch.start is not None:
            seen &= jnp.arange(len(context)) >= batch.start[node]
        context = jnp.repeat(jnp.where(seen[:, None, None], context, 0.0), heads // kv_heads, axis=1)
        keys, values = context[..., :head_dim], context[..., head_dim:]
        scores = (keys * queries[node].astype(jnp.float32)).sum(axis=-1) / head_dim**0.5
        weights = jax.nn.softmax(scores, axis=0, where=seen[:, None])
        return jnp.where(node < node_ends[-1], (weights[..., None] * values).sum(axis=0), 0.0)

    return jax.lax.map(attend, jnp.arange(num_nodes))
