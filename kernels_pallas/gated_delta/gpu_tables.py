"""The indices that the GPU's kernels look up. They are the same in every layer, so XLA computes them once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.gated_delta.plan import Plan
from kernels_pallas.gated_delta.state import State
from kernels_pallas.gated_delta.tokens import rows

NODES, LOG, WINDOW, NOWHERE = range(4)


class Origin(NamedTuple):
    """Where an input to the conv is kept. The indices into the other places stay within its sequence's own."""

    kind: Any  # NODES, LOG, WINDOW, or NOWHERE before the sequence's start
    node: Any
    slot: Any
    cell: Any
    source: Any
    tap: Any


class Node(NamedTuple):
    """Each field is `[T]`, or has more axes after that."""

    is_live: Any
    slot: Any
    cell: Any
    save: Any
    place: Any  # among the step's tail nodes, or -1
    from_nodes: Any  # how many tokens of its unsettled path are nodes, itself included
    from_log: Any  # how many are in the log
    path: Any  # [T, L], those tokens' nodes and then their cells
    taps: Origin  # [T, taps - 1]
    opens: Any  # its sequence, if it is the first node of one, or -1


class Sequence(NamedTuple):
    """Each field is `[S]`, or has more axes after that."""

    source: Any
    slot: Any
    changes: Any  # whether the slot's state does
    folded: Any
    folds: Any
    first: Any
    tail: Any
    end: Any
    place: Any  # of its first tail node
    window: Origin  # [S, taps - 1], the inputs before `settled`


def make_tables(plan: Plan, state: State) -> tuple[Node, Sequence]:
    runs, size, node = plan.runs, state.log_size, jnp.arange(len(plan.sequence))
    kept, is_live, in_tail = state.sizes.taps - 1, plan.sequence < len(plan.first), plan.depth > 0
    slot, start, first = (rows(each, plan.sequence) for each in (runs.slot, runs.start, plan.first))

    def origin(sequence: Array, position: Array) -> Origin:
        slot, source, folded, start, first = (
            rows(each, sequence)[:, None] for each in (runs.slot, runs.source, runs.folded, runs.start, plan.first)
        )
        places = [position >= start, position >= folded, position >= 0]
        kind = jnp.select(places, [NODES, LOG, WINDOW], NOWHERE)
        node, tap = jnp.maximum(first + position - start, first), jnp.clip(position - folded + kept, 0, kept - 1)
        return Origin(*jnp.broadcast_arrays(kind, node, slot, position % size, source, tap))

    steps = jnp.arange(size)
    path = plan.ancestor(node[:, None], steps)
    is_node = path >= start[:, None]
    from_nodes, places = (is_node & (steps < plan.depth[:, None])).sum(axis=1), jnp.cumsum(in_tail) - 1
    nodes = Node(
        is_live.astype(jnp.int32),
        slot,
        path[:, 0] % size,
        runs.saves,
        jnp.where(in_tail, places, -1),
        from_nodes,
        plan.depth - from_nodes,
        jnp.where(is_node, path + (first - start)[:, None], path % size),
        origin(plan.sequence, plan.lineage[:, kept:0:-1]),
        jnp.where(is_live & (node == first), plan.sequence, -1),
    )
    changes = (runs.settled > runs.folded) | (runs.source != runs.slot) | (runs.folded == 0)
    return nodes, Sequence(
        runs.source,
        runs.slot,
        changes.astype(jnp.int32),
        runs.folded,
        plan.folds,
        plan.first,
        plan.tail,
        plan.end,
        rows(places, plan.tail),
        origin(jnp.arange(len(plan.first)), runs.settled[:, None] + jnp.arange(-kept, 0)),
    )


def split_long(sequences: Sequence, shortest: int, nodes: int) -> tuple[Sequence, Sequence]:
    """Returns the table with its chains of `shortest` nodes or more left idle, and a shorter table of only those."""
    is_long = sequences.tail - sequences.first >= shortest
    chosen = (jnp.cumsum(is_long) <= jnp.arange(min(len(is_long), nodes // shortest))[:, None]).sum(axis=1)
    long = jax.tree.map(lambda field: field.at[chosen].get(mode="fill", fill_value=0), sequences)
    return sequences._replace(end=jnp.where(is_long, sequences.first, sequences.end)), long
