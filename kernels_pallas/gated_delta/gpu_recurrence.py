"""The GPU kernel that holds the state.

A state's columns don't interact, so a program takes some columns of one value head of one sequence, and keeps them in
registers. Every token, even in a prefill, takes the plain recurrence in float32. Tensor cores would round it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.gated_delta.gpu_tables import Sequence
from kernels_pallas.gated_delta.state import Log, Sizes
from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import Layout, store

_MANY_HEADS = 32  # With fewer value heads, a lone prefill's programs are narrower, so that more SMs have one.


def prefetching_loop(
    start: Array | int, stop: Array, load: Callable[[Array], Any], body: Callable[[Array, Any, Any], Any], carry: Any
) -> Any:
    """Runs `body(index, load(index), carry)` over a range, loading for the next turn before it works on this one."""

    def turn(index: Array, both: tuple[Any, Any]) -> tuple[Any, Any]:
        return load(jnp.minimum(index + 1, stop - 1)), body(index, *both)

    def run() -> Any:
        return lax.fori_loop(start, stop, turn, (load(jnp.int32(start)), carry))[1]

    return lax.cond(start < stop, run, lambda: carry)


def _by_columns(rows: int, columns: int) -> Layout:
    """Gives each warp its own columns, and spreads them over 8 lanes, so that a column's sum takes three shuffles."""
    tiling = plgpu.Tiling(((8, columns), (columns // 4,), (columns // 16,)))
    return Layout((rows, columns), plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1))


def _kernel(
    sizes: Sizes,
    width: int,
    matrices: Any,
    log: Log,
    q: Any,  # [T, K, Dk]
    new: Log,  # [T, K, any]
    queries: Any,  # [tail nodes, K, R, Dk]
    shares: Any,  # [tail nodes, K, R, Dv]
    saves: Any,  # [T]
    sequences: Sequence,
    o: Any,  # [T, K, R, Dv]
) -> None:
    sequence, head, part = (lax.axis_index(each) for each in ("sequence", "head", "part"))
    member, first_column = lax.div(part, sizes.value_dim // width), lax.rem(part, sizes.value_dim // width) * width
    columns, layout = pl.ds(first_column, width), _by_columns(sizes.key_dim, width)
    source, slot, changes, folded, folds, first, tail, end, place = (each[sequence] for each in sequences[:-1])

    def state_in(index: Array) -> Any:
        return matrices.at[index, head, member, :, columns]

    def load(values: Any, keys: Any) -> tuple[Array, ...]:
        k = layout.load_per_row(keys.at[pl.ds(0, sizes.key_dim)])
        v = layout.load_per_column(values.at[pl.ds(member * sizes.value_dim + first_column, width)])
        return k, v, keys[sizes.key_dim + member], keys[sizes.key_dim + sizes.group + member]

    def ask(matrix: Array, query: Array) -> Array:
        return (matrix * layout.across(query)).sum(axis=0)

    def fold(_: Array, token: tuple[Array, ...], matrix: Array) -> Array:
        k, v, g, beta = token
        matrix = matrix * jnp.exp(g)
        return matrix + layout.across(k) * layout.down(beta * (v.astype(jnp.float32) - ask(matrix, k)))

    def load_cell(position: Array) -> tuple[Array, ...]:
        return load(*(each.at[slot, head, lax.rem(position, log.keys.shape[2])] for each in log))

    def load_node(node: Array) -> Any:
        return load(*(each.at[node, head] for each in new)), layout.load_per_row(q.at[node, head]), saves[node]

    def fold_node(node: Array, loaded: Any, matrix: Array) -> Array:
        token, query, save = loaded
        matrix = fold(node, token, matrix)
        store(o.at[node, head, member, columns], ask(matrix, query).astype(o.dtype))
        pl.when(save >= 0)(lambda: store(state_in(save), matrix))
        return matrix

    def load_query(node: Array) -> tuple[Array, Array]:
        own = place + node - tail, head, member
        return layout.load_per_row(queries.at[own]), layout.load_per_column(shares.at[*own, columns])

    @pl.when(end > first)
    def run_sequence() -> None:
        matrix = jnp.where(folded > 0, layout.load(state_in(source)), 0.0)
        matrix = prefetching_loop(folded, folded + folds, load_cell, fold, matrix)
        matrix = prefetching_loop(first, tail, load_node, fold_node, matrix)
        pl.when(changes > 0)(lambda: store(state_in(slot), matrix))

        def answer(node: Array, loaded: tuple[Array, Array], _: None) -> None:
            store(o.at[node, head, member, columns], (ask(matrix, loaded[0]) + loaded[1]).astype(o.dtype))

        prefetching_loop(tail, end, load_query, answer, None)


def recur(
    sizes: Sizes,
    matrices: Any,
    log: Log,
    q: Array,
    new: Log,
    queries: Array,
    shares: Array,
    saves: Array,
    sequences: Sequence,
    interpret: Any,
) -> Array:
    """Updates the reference `matrices`. Returns the outputs before their norm, with anything for padding nodes."""
    width = 64 if sizes.key_heads * sizes.group >= _MANY_HEADS and sizes.value_dim % 64 == 0 else 32
    grid = {"sequence": len(sequences.slot), "head": sizes.key_heads, "part": sizes.values // width}
    o = jax.ShapeDtypeStruct((len(q), sizes.key_heads, sizes.group, sizes.value_dim), new.values.dtype)
    kernel = launch("gated_delta_recur_gpu", functools.partial(_kernel, sizes, width), o, grid, interpret)
    return jnp.asarray(kernel(matrices, log, q, new, queries, shares, saves, sequences))
