"""The delta rule in three forms, for one value head. Its products are in full float32.

A token takes a state S to `exp(g) (I - beta k k') S + beta k v'`, and its output is `S' q` from the new state.

- `fold` does just that.
- `chunk` takes many tokens of a chain at once, with matrix products and a triangular solve.
- `pull_back` moves a query from after a token to before it. Repeated up a node's path, that leaves one product with
  the settled state. So a tree needs no state for each node and no solve, and a node never touches another branch.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.products import matmul_transposed


def matmul(left: Array, right: Array) -> Array:
    return jnp.dot(left, right, precision=lax.Precision.HIGHEST, preferred_element_type=jnp.float32)


def fold(matrix: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
    """Advances `matrix [Dk, Dv]` by a token with `k [Dk]`, `v [Dv]` and scalar gates."""
    decay = jnp.exp(g)
    return decay * matrix + k[:, None] * (beta * (v - decay * matmul(k, matrix)))


def pull_back(q: Array, k: Array, v: Array, g: Array, beta: Array) -> tuple[Array, Array]:
    """Returns the query to ask of the state before a token, and the token's own share of the answer to `q`."""
    weight = beta * (q * k).sum(axis=-1, keepdims=True)
    return jnp.exp(g) * (q - weight * k), weight * v


def chunk(
    matrix: Array,
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    live: Array,
    solve: Callable[[Array, Array], Array],
) -> tuple[Array, Array]:
    """Returns the outputs `[N, Dv]` of a chain's `live [N, 1]` tokens, and the state after them. Gates are `[N, 1]`."""
    size = len(k)
    row, column = (lax.broadcasted_iota(jnp.int32, (size, size), axis) for axis in (0, 1))
    # A product would spread a token's NaN to those before it. So it counts as padding, and NaN is put back at the end.
    finite = jnp.abs(k.sum(axis=1, keepdims=True) + v.sum(axis=1, keepdims=True) + g + beta) < jnp.inf
    place = row[:, :1].astype(jnp.float32)  # A TPU reduces floats.
    first_bad = jnp.where(live & ~finite, place, size).min(axis=0, keepdims=True)
    k, v, g, beta = (jnp.where(live & finite, each, 0) for each in (k, v, g, beta))

    # Each span of g is summed by itself. A difference of running sums would lose a small g that follows a large one.
    spans = matmul((row >= column).astype(jnp.float32), jnp.where(row > column, g, 0))
    to_end = matmul((row < column).astype(jnp.float32), jnp.broadcast_to(g, (size, size)))[:, :1]
    decays, from_start = jnp.where(row >= column, jnp.exp(spans), 0), jnp.exp(spans[:, :1] + g[:1])

    recalled = matmul(jnp.concatenate([k, q]), matrix)
    overlaps = jnp.where(row > column, beta * matmul_transposed(k, k) * decays, 0)
    u = solve(overlaps, beta * (v - from_start * recalled[:size]))
    out = from_start * recalled[size:] + matmul(matmul_transposed(q, k) * decays, u)
    kept = jnp.where(first_bad < size, jnp.nan, jnp.broadcast_to(from_start[-1:], (1, matrix.shape[1])))
    return jnp.where(place < first_bad, out, jnp.nan), kept * matrix + matmul((k * jnp.exp(to_end)).T, u)


def substitute(lower: Array, right: Array, *, unroll: bool) -> Array:
    """Solves `(I + lower) u = right`. A series in powers of `lower` would blow up on repeated keys."""

    def eliminate(index: Array, u: Array) -> Array:
        return u - lax.dynamic_slice_in_dim(lower, index, 1, axis=1) * lax.dynamic_slice_in_dim(u, index, 1)

    return jnp.asarray(lax.fori_loop(0, len(lower) - 1, eliminate, right, unroll=unroll))
