"""The indices that all layers of a step share. Shapes are named in `batch.py`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.gated_delta.batch import Runs
from kernels_pallas.tree_attention.batch import RaggedBatch


class Plan(NamedTuple):
    """A sequence's settled nodes are its *chain*, and the others its *tail*. All fields are int32."""

    runs: Runs
    first: Array  # [S], each sequence's first node
    tail: Array  # [S], the first node of its tail
    end: Array  # [S], one past its last node
    sequence: Array  # [T], or S for padding
    lineage: Array  # [T, 32 * W + 1], the highest positions that a node sees, downwards from its own
    depth: Array  # [T], how many of the positions that it sees are not settled; 0 in a chain, and for padding
    stop: Array  # [T], one past the next node of a chain after which the state is stored

    @property
    def live(self) -> Array:
        """`[S]`: whether each sequence has nodes."""
        return self.end > self.first

    @property
    def folds(self) -> Array:
        """`[S]`: how many tokens each sequence folds from its log."""
        return jnp.where(self.live, jnp.minimum(self.runs.settled, self.runs.start) - self.runs.folded, 0)

    def ancestor(self, nodes: Array, steps: Array) -> Array:
        """Returns the position that lies so many `steps` up each node's path."""
        listed = jnp.minimum(steps, self.lineage.shape[1] - 1)
        return self.lineage.at[nodes, listed].get(mode="clip") - (steps - listed)


def plan_step(ragged: RaggedBatch, runs: Runs) -> Plan:
    runs, counts, prefix = Runs(*map(jnp.asarray, runs)), jnp.asarray(ragged.node_counts), jnp.asarray(ragged.prefix)
    node, end = jnp.arange(len(prefix)), jnp.cumsum(counts)
    first = end - counts
    tail = first + jnp.clip(runs.settled - runs.start, 0, counts)
    sequence = (node[:, None] >= end).sum(axis=1)
    live, own = sequence < len(counts), jnp.minimum(sequence, len(counts) - 1)

    lineage = prefix[:, None] + _set_bits(jnp.asarray(ragged.ancestors).reshape(len(node), -1))
    above = lineage - runs.settled[own, None]
    in_chain = live & (node < tail[own])
    depth = jnp.where(live & ~in_chain, (above >= 0).sum(axis=1) + jnp.maximum(above[:, -1], 0), 0)

    saves = jnp.where(in_chain, runs.saves, -1)
    stop = lax.cummin(jnp.where((saves >= 0) | (node + 1 == tail[own]), node + 1, len(node)), reverse=True)
    source = jnp.where(runs.folded > 0, runs.source, runs.slot)  # Kernels read it even where they then take zeros.
    return Plan(runs._replace(source=source, saves=saves), first, tail, end, sequence, lineage, depth, stop)


def _set_bits(words: Array) -> Array:
    """Lists the set bits of `[T, W]` from the highest down, and goes on with -1, -2 and so on."""
    bits = ((words[:, :, None] >> jnp.arange(32)) & 1).reshape(len(words), -1)
    from_here, rank = lax.cumsum(bits, axis=1, reverse=True), jnp.arange(bits.shape[1] + 1)
    return (from_here[:, None] > rank[:, None]).sum(axis=2) - 1 - jnp.maximum(rank - from_here[:, :1], 0)
