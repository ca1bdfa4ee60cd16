"""JAX's own attention, which our kernels are measured against."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.tree_attention.batch import RaggedBatch


def jax_attentions(platform: str) -> dict[str, tuple[Callable[..., Any], Callable[..., Array]]]:
    """Returns two functions for each name: one converts our cache and batch to its layout, and one attends to that.

    They take a decode step whose sequences are equally long and fill their pages.
    """
    rivals: dict[str, Any] = {
        f"jax.nn.dot_product_attention ({name}, unpaged)": (_unpaged, functools.partial(_dot_product, name))
        for name in (("xla", "cudnn") if platform == "gpu" else ("xla",))
    }
    if platform == "tpu":
        rivals["JAX's ragged_paged_attention"] = (_interleaved, _ragged_paged)
    return rivals


def _unpaged(cache: Array, batch: RaggedBatch) -> list[Array]:
    """Returns keys and values `[sequences, context, KV heads, head size]`."""
    rows = cache[batch.page_table].swapaxes(2, 3).reshape(len(batch.page_table), -1, cache.shape[1], cache.shape[3])
    return jnp.split(rows, 2, axis=-1)


def _dot_product(implementation: Any, queries: Array, keys: Array, values: Array) -> Array:
    return jax.nn.dot_product_attention(queries[:, None], keys, values, implementation=implementation)[:, 0]


def _interleaved(cache: Array, batch: RaggedBatch) -> list[Array]:
    """Returns pages `[pages, page size, 2 * KV heads, head size]`, the contexts' lengths, and the page table."""
    pages, kv_heads, page_size, _ = cache.shape
    return [cache.swapaxes(1, 2).reshape(pages, page_size, 2 * kv_heads, -1), batch.prefix, batch.page_table]


def _ragged_paged(queries: Array, pages: Array, lengths: Array, page_table: Array) -> Array:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    starts, count = jnp.arange(len(queries) + 1), jnp.array([len(queries)])
    return ragged_paged_attention(
        queries, pages, lengths, page_table, starts, count, sm_scale=queries.shape[-1] ** -0.5
    )
