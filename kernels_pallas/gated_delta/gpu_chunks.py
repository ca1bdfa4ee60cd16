"""The part of a GPU's chunked prefill that needs no state, and so runs for all chunks at once.

A *chunk* is 64 nodes from a multiple of 64. The terms are those of `rule.chunk`. XLA computes all but the solve.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gated_delta.gpu_recurrence import ask, by_columns, prefetching_loop
from kernels_pallas.gated_delta.gpu_tables import Sequence
from kernels_pallas.gated_delta.state import Log, Sizes
from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import store
from kernels_pallas.gpu.tensor_cores import ROWS as CHUNK
from kernels_pallas.products import einsum

_LARGEST = 1e18  # Below this, a chunk's sums can't overflow.
_LEAST_G = -128  # whose exponential is 0 in float32


class Chunks(NamedTuple):
    """There are N chunks. Each matrix is bfloat16, with the rows of its high part above those of its low part."""

    usable: Any  # [N, K], or else the chunk takes the plain recurrence
    from_start: Any  # [N, K, R, 64], the decay from the chunk's start to after each node
    to_end: Any  # [N, K, R, 64], and from there to its end
    k: Any  # [N, K, 2 * 64, Dk]
    q: Any  # [N, K, 2 * 64, Dk]
    k_transposed: Any  # [N, K, 2 * Dk, 64]
    solved: Any  # [N, K, R, 2 * 64, 64], the inverse of `I + overlaps`, times beta
    scores: Any  # [N, K, R, 2 * 64, 64], each query's decayed product with the keys up to its own


def make_chunks(sizes: Sizes, q: Array, new: Log, saves: Array, long: Sequence, interpret: Any) -> Chunks:
    """Returns the terms of the chunks that lie within the chains of the `long` sequences, and anything for others."""
    count, starts = len(q) // CHUNK, CHUNK * jnp.arange(len(q) // CHUNK)[:, None]

    def cut(values: Array) -> Array:
        return values[: count * CHUNK].reshape(count, CHUNK, *values.shape[1:])

    # A product would spread a NaN to earlier nodes, and a chunk has no state to save before its last node.
    in_chain = ((long.first <= starts) & (starts + CHUNK <= long.tail)).any(axis=1)
    is_whole = in_chain & (cut(saves)[:, :-1] < 0).all(axis=1)
    is_tame = jnp.concatenate([jnp.abs(cut(each)) < _LARGEST for each in new], axis=3).all(axis=3)
    usable = (is_tame & is_whole[:, None, None]).astype(jnp.int32).min(axis=1)

    k, g, beta, _ = jnp.split(cut(new.keys), [sizes.key_dim + each * sizes.group for each in range(3)], axis=-1)
    q, k, g, beta = cut(q).swapaxes(1, 2), k.swapaxes(1, 2), jnp.moveaxis(g, 1, 3), jnp.moveaxis(beta, 1, 3)
    decays, from_start, to_end = _decays(g)
    key_products, query_products = (einsum("nhik,nhjk->nhij", each, k)[:, :, None] for each in (k, q))
    overlaps = jnp.tril(beta[..., None] * key_products * decays, -1)
    solved = jax.ShapeDtypeStruct((*g.shape[:3], 2 * CHUNK, CHUNK), jnp.bfloat16)
    grid = {"head": sizes.key_heads, "member": sizes.group, "chunk": count}
    solved = launch("gated_delta_solve_gpu", _solve, solved, grid, interpret)(
        is_whole.astype(jnp.int32), overlaps, beta
    )
    scores = _stacked_parts(jnp.tril(query_products * decays))
    return Chunks(
        usable, from_start, to_end, _stacked_parts(k), _stacked_parts(q), _stacked_parts(k.mT), solved, scores
    )


def _decays(g: Array) -> tuple[Array, Array, Array]:
    """Returns the decays from each column's node to each later row's, from the start, and to the end."""
    # A difference of running sums would lose a small g that follows a large one. The coarse part's sums are exact.
    g = jnp.maximum(g, _LEAST_G)
    coarse = jnp.round(g * 1024) / 1024
    up_to = jnp.tri(CHUNK, dtype=bool)  # `cumsum` would take several launches.
    high, low = (jnp.where(up_to, each[..., None, :], 0).sum(axis=-1) for each in (coarse, g - coarse))
    spans = (high[..., None] - high[..., None, :]) + (low[..., None] - low[..., None, :])
    return jnp.exp(spans), jnp.exp(high + low), jnp.exp((high[..., -1:] - high) + (low[..., -1:] - low))


def _stacked_parts(values: Array) -> Array:
    """Does what `store_parts` does, in XLA, which may drop a pair of conversions."""
    high = lax.reduce_precision(values, exponent_bits=8, mantissa_bits=7)
    return jnp.concatenate([high, values - high], axis=-2).astype(jnp.bfloat16)


def parts(ref: Any) -> list[Any]:
    rows = ref.shape[0] // 2
    return [ref.at[pl.ds(start, rows)] for start in (0, rows)]


def store_parts(ref: Any, values: Array) -> None:
    """Fills a bfloat16 matrix with two parts, whose sum keeps 16 bits of the float32 `values`."""
    (upper, lower), high = parts(ref), values.astype(jnp.bfloat16)
    store(upper, high)
    store(lower, (values - high.astype(jnp.float32)).astype(jnp.bfloat16))


def _solve(is_whole: Any, overlaps: Any, beta: Any, solved: Any) -> None:
    """Solves `(I + overlaps) solved = diag(beta)` by substitution, a row at a time."""
    own, layout = tuple(lax.axis_index(each) for each in ("chunk", "head", "member")), by_columns(CHUNK, CHUNK)

    def load_row(index: Array) -> Array:
        return layout.load_per_row(overlaps.at[*own, index])

    def substitute(index: Array, row: Array, matrix: Array) -> Array:
        return jnp.where(layout.iota(0) == index, matrix - layout.down(ask(layout, matrix, row)), matrix)

    @pl.when(is_whole[own[0]] > 0)
    def solve_chunk() -> None:
        right = jnp.where(layout.iota(0) == layout.iota(1), layout.across(layout.load_per_row(beta.at[own])), 0.0)
        store_parts(solved.at[own], prefetching_loop(1, jnp.int32(CHUNK), load_row, substitute, right))
