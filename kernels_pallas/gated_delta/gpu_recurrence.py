"""The GPU kernel that holds the state.

A state's columns don't interact, so a program takes some columns of one value head of one sequence, and keeps them in
registers. Each token takes the plain recurrence in float32, except in the long chains that `gpu_prefill.py` takes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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


def by_columns(rows: int, columns: int) -> Layout:
    """Gives each warp its own columns, and spreads them over 8 lanes, so that a column's sum takes three shuffles."""
    tiling = plgpu.Tiling(((8, columns), (columns // 4,), (columns // 16,)))
    return Layout((rows, columns), plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-4, -2), vector_dim=-1))


def ask(layout: Layout, matrix: Array, query: Array) -> Array:
    """Returns `query @ matrix`."""
    return (matrix * layout.across(query)).sum(axis=0)


class Operands(NamedTuple):
    matrices: Any  # a reference, which is updated
    log: Log
    q: Any  # [T, K, Dk]
    new: Log  # [T, K, any]
    queries: Any  # [tail nodes, K, R, Dk]
    shares: Any  # [tail nodes, K, R, Dv]
    saves: Any  # [T]


class Chain(NamedTuple):
    """A program's part of a sequence's chain, which is the nodes from `first` to `tail`."""

    first: Array
    tail: Array
    head: Array
    member: Array  # among the key head's value heads
    layout: Layout  # of the state
    values: Any  # [T, the program's columns]
    o: Any  # [T, the program's columns]
    fold: Callable[[Array, Array, Array], Array]  # takes a state through a range of nodes, with their outputs and saves
    save_after: Callable[[Array, Array], None]  # takes a node and the state after it


def program_width(sizes: Sizes) -> int:
    return 64 if sizes.key_heads * sizes.group >= _MANY_HEADS and sizes.value_dim % 64 == 0 else 32


def _kernel(
    sizes: Sizes, run_chain: Callable[..., Array], operands: Operands, sequences: Sequence, o: Any, *others: Any
) -> None:
    """Fills `o [T, K, R, Dv]`. `run_chain` takes a `Chain`, the state before it and the `others`."""
    (matrices, log, q, new, queries, shares, saves), width = operands, program_width(sizes)
    sequence, head, part = (lax.axis_index(each) for each in ("sequence", "head", "part"))
    member, first_column = lax.div(part, sizes.value_dim // width), lax.rem(part, sizes.value_dim // width) * width
    columns, channels, layout = pl.ds(first_column, width), pl.ds(part * width, width), by_columns(sizes.key_dim, width)
    source, slot, changes, folded, folds, first, tail, end, place = (each[sequence] for each in sequences[:-1])

    def state_in(index: Array) -> Any:
        return matrices.at[index, head, member, :, columns]

    def save(index: Array, matrix: Array) -> None:
        pl.when(index >= 0)(lambda: store(state_in(index), matrix))

    def load(values: Any, keys: Any) -> tuple[Array, ...]:
        k, v = layout.load_per_row(keys.at[pl.ds(0, sizes.key_dim)]), layout.load_per_column(values.at[channels])
        return k, v, keys[sizes.key_dim + member], keys[sizes.key_dim + sizes.group + member]

    def fold(_: Array, token: tuple[Array, ...], matrix: Array) -> Array:
        k, v, g, beta = token
        matrix = matrix * jnp.exp(g)
        return matrix + layout.across(k) * layout.down(beta * (v.astype(jnp.float32) - ask(layout, matrix, k)))

    def load_cell(position: Array) -> tuple[Array, ...]:
        return load(*(each.at[slot, head, lax.rem(position, log.keys.shape[2])] for each in log))

    def load_node(node: Array) -> Any:
        return load(*(each.at[node, head] for each in new)), layout.load_per_row(q.at[node, head]), saves[node]

    def fold_node(node: Array, loaded: Any, matrix: Array) -> Array:
        token, query, snapshot = loaded
        matrix = fold(node, token, matrix)
        store(o.at[node, head, member, columns], ask(layout, matrix, query).astype(o.dtype))
        save(snapshot, matrix)
        return matrix

    def load_query(node: Array) -> tuple[Array, Array]:
        own = place + node - tail, head, member
        return layout.load_per_row(queries.at[own]), layout.load_per_column(shares.at[*own, columns])

    @pl.when(end > first)
    def run_sequence() -> None:
        chain = Chain(
            first,
            tail,
            head,
            member,
            layout,
            new.values.at[:, head, channels],
            o.at[:, head, member, columns],
            lambda start, stop, matrix: prefetching_loop(start, stop, load_node, fold_node, matrix),
            lambda node, matrix: save(saves[node], matrix),
        )
        matrix = jnp.where(folded > 0, layout.load(state_in(source)), 0.0)
        matrix = run_chain(chain, prefetching_loop(folded, folded + folds, load_cell, fold, matrix), *others)
        pl.when(changes > 0)(lambda: store(state_in(slot), matrix))

        def answer(node: Array, loaded: tuple[Array, Array], _: None) -> None:
            store(o.at[node, head, member, columns], (ask(layout, matrix, loaded[0]) + loaded[1]).astype(o.dtype))

        prefetching_loop(tail, end, load_query, answer, None)


def launch_recurrence(
    name: str,
    sizes: Sizes,
    run_chain: Callable[..., Array],
    sequences: Sequence,
    outputs: Any,
    interpret: Any,
    scratch: Any = (),
) -> Callable[..., Any]:
    grid = {"sequence": len(sequences.slot), "head": sizes.key_heads, "part": sizes.values // program_width(sizes)}
    kernel = functools.partial(_kernel, sizes, run_chain)
    return launch(f"gated_delta_{name}_gpu", kernel, outputs, grid, interpret, scratch=scratch)


def recur(sizes: Sizes, operands: Operands, sequences: Sequence, interpret: Any) -> Array:
    """Updates the states. Returns the outputs before their norm, with anything for padding nodes."""

    def by_token(chain: Chain, matrix: Array) -> Array:
        return chain.fold(chain.first, chain.tail, matrix)

    o = jax.ShapeDtypeStruct((len(operands.q), *sizes[:2], sizes.value_dim), operands.new.values.dtype)
    return jnp.asarray(launch_recurrence("recur", sizes, by_token, sequences, o, interpret)(operands, sequences))
