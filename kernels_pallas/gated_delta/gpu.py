"""The GPU's back end: four kernels, which update the state in place and are the same on every card.

1. `prepare` runs each node's conv, norms and gates.
2. `walk` pulls each tail node's query back along its path, as `rule.pull_back` does, and moves the windows on.
3. `recur` reads each state once, folds the log and the chain, writes the state once, and answers the tail's queries.
4. `finish` norms and gates the outputs, and logs the tails. It comes last, since it overwrites cells that were folded.

`recur` is in `gpu_recurrence.py`, and a large step may leave its long chains to `gpu_prefill.py`. In the other kernels
a program takes one node, and each of its warps takes a key head.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.gated_delta.gpu_prefill import recur_in_chunks
from kernels_pallas.gated_delta.gpu_recurrence import Operands, prefetching_loop, recur
from kernels_pallas.gated_delta.gpu_tables import LOG, NODES, WINDOW, Node, Origin, Sequence, make_tables
from kernels_pallas.gated_delta.plan import Plan
from kernels_pallas.gated_delta.state import L2_EPS, Log, Sizes, State, Weights
from kernels_pallas.gpu.launch import launch
from kernels_pallas.gpu.layouts import Layout, store

_WARPS = 4


class _Program:
    """A program's node and key heads."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.count = sizes, math.gcd(sizes.key_heads, _WARPS)
        index, blocks = lax.axis_index("block"), sizes.key_heads // self.count
        self.node, self.first_head = lax.div(index, blocks), lax.rem(index, blocks) * self.count
        self.heads = pl.ds(self.first_head, self.count)
        self.keys, self.values = (Layout.by_rows(self.count, each) for each in (sizes.key_dim, sizes.value_dim))

    def load(self, ref: Any, start: int, width: int) -> Array:
        """Loads some columns of `ref [heads, any]`."""
        return Layout.by_rows(self.count, width).load(ref.at[:, pl.ds(start, width)])

    @property
    def channels(self) -> list[tuple[int, int]]:
        """Returns the first channel and the width of the query, the key and each value."""
        _, group, key_dim, value_dim, _ = self.sizes
        values = [(2 * key_dim + each * value_dim, value_dim) for each in range(group)]
        return [(0, key_dim), (key_dim, key_dim), *values]

    def conv_input(self, origin: Origin, qkvz: Any, log: Log, windows: Any, start: int, width: int) -> Array:
        """Loads from all three places and selects, since without branches the loads overlap."""
        new = self.load(qkvz.at[origin.node, self.heads], start, width)
        logged = self.load(log.values.at[origin.slot, self.heads, origin.cell], self.sizes.values + start, width)
        kept = self.load(windows.at[origin.source, self.heads, origin.tap], start, width)
        kept = jnp.where(origin.kind == WINDOW, kept, jnp.zeros((), kept.dtype))
        return jnp.where(origin.kind == NODES, new, jnp.where(origin.kind == LOG, logged, kept))


def _origins(table: Origin, row: Array) -> list[Origin]:
    return [Origin(*(field[row, tap] for field in table)) for tap in range(table.kind.shape[1])]


def _wide(values: Array) -> Array:
    return values.astype(jnp.float32)


def _sigmoid(values: Array) -> Array:
    return 1 / (1 + jnp.exp(-values))


def _prepare(
    sizes: Sizes, windows: Any, log: Log, qkvz: Any, ba: Any, weights: Weights, nodes: Node, q: Any, new: Log
) -> None:
    """Fills `q [T, K, Dk]`, and `new`, which has the fields of a log but for the conv's inputs."""
    own, key_dim = _Program(sizes), sizes.key_dim
    node, heads, origins = own.node, own.heads, _origins(nodes.taps, own.node)

    def inputs(start: int, width: int) -> list[Array]:
        earlier = [own.conv_input(each, qkvz, log, windows, start, width) for each in origins]
        return [*earlier, own.load(qkvz.at[node, heads], start, width)]

    def convolved(start: int, width: int) -> Array:
        taps = enumerate(inputs(start, width))
        terms = [_wide(each) * _wide(own.load(weights.conv.at[heads, tap], start, width)) for tap, each in taps]
        mixed = _wide(functools.reduce(jnp.add, terms).astype(qkvz.dtype))
        return (mixed * _sigmoid(mixed)).astype(qkvz.dtype)

    def normed(values: Array) -> Array:
        return values * own.keys.across(lax.rsqrt((values * values).sum(axis=1) + L2_EPS))

    @pl.when(nodes.is_live[node] > 0)
    def prepare_node() -> None:
        query, key, *values = (convolved(*each) for each in own.channels)
        gates = _gates(own, ba.at[node], weights)
        store(q.at[node, heads], normed(_wide(query)) * key_dim**-0.5)
        store(new.keys.at[node, heads, pl.ds(0, key_dim)], normed(_wide(key)))
        store(new.keys.at[node, heads, pl.ds(key_dim, sizes.gates)], gates)
        for index, each in enumerate(values):
            store(new.values.at[node, heads, pl.ds(index * sizes.value_dim, sizes.value_dim)], each)

    @pl.when(nodes.save[node] >= 0)
    def save_window() -> None:
        for start, width in own.channels:
            for tap, each in enumerate(inputs(start, width)[1:]):
                store(windows.at[nodes.save[node], heads, tap, pl.ds(start, width)], each)


def _gates(own: _Program, ba: Any, weights: Weights) -> Array:
    """Returns the program's `[heads, gates]`, as a log holds them."""
    group, layout = own.sizes.group, Layout.by_rows(own.count, own.sizes.gates)
    column, b = layout.iota(1), 0 if ba.shape[1] == 2 * group else own.sizes.projected

    def spread(ref: Any, first: int, to: int) -> Array:
        """Puts R columns of `ref [K, any]`, from the `first`, in as many of a row of zeros."""
        row = layout.full(0)
        for index in range(group):
            each = _wide(layout.load_per_row(ref.at[own.heads, first + index]))
            row = jnp.where(column == to + index, layout.across(each), row)
        return row

    a = spread(ba, b + group, 0) + spread(weights.dt_bias, 0, 0)
    g = -jnp.exp(spread(weights.a_log, 0, 0)) * (jnp.maximum(a, 0) + _log1p(jnp.exp(-jnp.abs(a))))
    return jnp.where(column < group, g, _wide(_sigmoid(spread(ba, b, group)).astype(ba.dtype)))


def _log1p(values: Array) -> Array:
    """Mosaic GPU has only `log`. The quotient undoes the rounding of the sum."""
    total = 1 + values
    return jnp.where(total == 1, values, jnp.log(total) * values / (total - 1))


def _walk(
    sizes: Sizes,
    windows: Any,
    log: Log,
    qkvz: Any,
    q: Any,
    new: Log,
    nodes: Node,
    sequences: Sequence,
    queries: Any,  # [tail nodes, K, R, Dk]
    shares: Any,  # [tail nodes, K, R, Dv]
) -> None:
    own, (_, group, key_dim, value_dim, _) = _Program(sizes), sizes
    node, heads = own.node, own.heads
    place, opens, slot = nodes.place[node], nodes.opens[node], nodes.slot[node]

    def load(values: Any, keys: Any) -> Any:
        gates = [own.keys.load_per_row(keys.at[:, key_dim + each]) for each in range(2 * group)]
        return (
            own.load(keys, 0, key_dim),
            [own.load(values, each * value_dim, value_dim) for each in range(group)],
            gates,
        )

    def pull_back(_: Array, token: Any, carry: Any) -> Any:
        (k, values, gates), pulled = token, []
        for (query, share), v, g, beta in zip(carry, values, gates[:group], gates[group:], strict=True):
            weight = beta * (query * k).sum(axis=1)
            earlier = own.keys.across(jnp.exp(g)) * (query - own.keys.across(weight) * k)
            pulled.append((earlier, share + own.values.across(weight) * _wide(v)))
        return pulled

    @pl.when(place >= 0)
    def walk_path() -> None:
        def from_nodes(step: Array) -> Any:
            return load(*(each.at[nodes.path[node, step], heads] for each in new))

        def from_log(step: Array) -> Any:
            return load(*(each.at[slot, heads, nodes.path[node, step]] for each in log))

        turn, carry = nodes.from_nodes[node], [(own.load(q.at[node, heads], 0, key_dim), own.values.full(0))] * group
        carry = prefetching_loop(0, turn, from_nodes, pull_back, carry)
        carry = prefetching_loop(turn, turn + nodes.from_log[node], from_log, pull_back, carry)
        for index, (query, share) in enumerate(carry):
            store(queries.at[place, heads, index], query)
            store(shares.at[place, heads, index], share)

    @pl.when(opens >= 0)
    def move_window() -> None:
        origins = _origins(sequences.window, opens)
        # The new window may overlap the old, so all of it is read before any is written.
        kept = [[own.conv_input(each, qkvz, log, windows, *part) for each in origins] for part in own.channels]
        for part, taps in zip(own.channels, kept, strict=True):
            for tap, each in enumerate(taps):
                store(windows.at[slot, heads, tap, pl.ds(*part)], each)


def _finish(sizes: Sizes, eps: float, log: Log, qkvz: Any, o: Any, new: Log, norm: Any, nodes: Node, out: Any) -> None:
    own, width = _Program(sizes), sizes.value_dim
    node, heads, layout = own.node, own.heads, own.values
    weight, is_live, gated = layout.down(_wide(layout.load_per_column(norm))), nodes.is_live[node] > 0, []
    for index in range(sizes.group):
        mixed = _wide(layout.load(o.at[node, heads, index]))
        z = _wide(own.load(qkvz.at[node, heads], sizes.channels + index * width, width))
        normed = (mixed * layout.across(lax.rsqrt((mixed * mixed).sum(axis=1) / width + eps))).astype(out.dtype)
        gated.append(_wide((_wide(normed) * weight).astype(out.dtype)) * z * _sigmoid(z))
    for index, each in enumerate(gated):
        store(out.at[node, heads, pl.ds(index * width, width)], jnp.where(is_live, each, 0.0).astype(out.dtype))

    @pl.when(nodes.place[node] >= 0)
    def log_node() -> None:
        values, keys = (each.at[nodes.slot[node], heads, nodes.cell[node]] for each in log)
        copies = [(new.keys, keys, 0, keys.shape[1]), (new.values, values, 0, sizes.values)]
        copies.append((qkvz, values, sizes.values, sizes.channels))
        loaded = [own.load(source.at[node, heads], 0, count) for source, _, _, count in copies]
        for (_, cell, start, count), each in zip(copies, loaded, strict=True):
            store(cell.at[:, pl.ds(start, count)], each)


def gated_delta(
    qkvz: Array, ba: Array, weights: Weights, state: State, plan: Plan, eps: float, long_chain: int, interpret: Any
) -> tuple[Array, State]:
    """`ba` may be the same array as `qkvz`, with b and a in the columns after z."""
    sizes, (nodes, sequences) = state.sizes, make_tables(plan, state)
    grid = {"block": len(qkvz) * sizes.key_heads // math.gcd(sizes.key_heads, _WARPS)}
    tails = min(len(qkvz), len(plan.first) * state.log_size)
    matrices, windows, log = jax.tree.map(jax.new_ref, state)

    def shape(rows: int, *widths: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, sizes.key_heads, *widths), dtype)

    def run(kernel: Any, outputs: list[Any], *inputs: Any, **static: Any) -> Any:
        body = functools.partial(kernel, sizes, *static.values())
        return launch(f"gated_delta{kernel.__name__}_gpu", body, outputs, grid, interpret)(*inputs)

    values = shape(len(qkvz), sizes.values, dtype=qkvz.dtype)
    prepared = [shape(len(qkvz), sizes.key_dim), Log(values, shape(len(qkvz), log.keys.shape[3]))]
    q, new = run(_prepare, prepared, windows, log, qkvz, ba, weights, nodes)
    pulled = [shape(tails, sizes.group, each) for each in (sizes.key_dim, sizes.value_dim)]
    queries, shares = run(_walk, pulled, windows, log, qkvz, q, new, nodes, sequences)
    operands = Operands(matrices, log, q, new, queries, shares, nodes.save)
    if 0 < 2 * long_chain < len(qkvz):
        o = recur_in_chunks(sizes, operands, sequences, long_chain, interpret)
    else:
        o = recur(sizes, operands, sequences, interpret)
    (out,) = run(_finish, [values], log, qkvz, o, new, weights.norm, nodes, eps=eps)
    return out, jax.tree.map(jax.freeze, State(matrices, windows, log))
