"""Chooses, on the device, which draft nodes a step verifies.

The host offers trees of candidates before it knows what the last pass accepted. Each tree is followed down the
tokens committed since its root, and what hangs below competes for one budget across the batch. Sure requests get deep
drafts, and unsure ones none.

    B  trees on offer        C  nodes in a tree        M  slots        D  = MAX_DRAFT, nodes verified for a request
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import NO_SOURCE, Proposal
from spectre_jax.core.tree import MAX_DEPTH, MAX_DRAFT, ROOT
from spectre_jax.runner.buffers import Layout, as_bits, as_float
from spectre_jax.runner.device_state import RequestState

_PADDING = -2  # as a node's parent


class DraftNodes(NamedTuple):
    """Trees whose root is their request's last token. Parents come before their children."""

    tokens: Array
    parents: Array  # ROOT, or an earlier node
    depths: Array  # from 1
    masks: Array  # a bit for the node, and for each of its ancestors
    probs: Array  # as bits; they never rise from one node to the next


class Drafts(NamedTuple):
    """By slot. All int32."""

    counts: Array  # [M], of the leading nodes that are verified
    sources: Array  # [M]
    nodes: Array  # [5, M, D], the fields of `DraftNodes`


def no_drafts(slots: int) -> Drafts:
    nodes = jnp.zeros((len(DraftNodes._fields), slots, MAX_DRAFT), jnp.int32)
    return Drafts(jnp.zeros(slots, jnp.int32), jnp.full(slots, NO_SOURCE, jnp.int32), nodes)


@functools.cache
def proposal_layout(trees: int, config: SchedulerConfig) -> Layout:
    per_tree = dict.fromkeys(("slots", "sources", "bases", "max_nodes", "hit_rates"), (trees,))
    per_node = dict.fromkeys(("tokens", "parents", "probs"), (trees, config.candidate_shapes[trees]))
    return Layout({"bounds": (3,), **per_tree, **per_node})


def pack_proposal(proposal: Proposal, trees: int, config: SchedulerConfig) -> np.ndarray:
    """A tree that is too large loses its last nodes, which are its least likely."""
    buffer, parts = proposal_layout(trees, config).allocate()
    budget = trees * MAX_DRAFT if proposal.local else proposal.budget  # `local_draft` spends it then.
    parts["bounds"][:] = budget, proposal.max_depth, proposal.max_fan
    parts["slots"][:] = config.max_running
    parts["parents"][:] = _PADDING
    if not proposal.candidates:
        return buffer

    requests, sources, bases, offered, max_nodes, hit_rates = zip(*proposal.candidates, strict=True)
    count, width = len(requests), config.candidate_shapes[trees]
    parts["slots"][:count] = [request.index for request in requests]
    parts["sources"][:count] = sources
    parts["bases"][:count] = bases
    parts["max_nodes"][:count] = max_nodes
    rated = np.array([bool(tree.probs) for tree in offered])
    parts["hit_rates"].view(np.float32)[:count] = np.where(rated, -1, hit_rates)

    def flat(rows: Iterable[tuple[float, ...]], dtype: type) -> np.ndarray:
        return np.fromiter(itertools.chain.from_iterable(rows), dtype)

    filled = np.arange(width) < np.array([len(tree.tokens) for tree in offered])[:, None]
    # A token past 2**31 wraps to a negative one, which is outside the vocabulary too.
    parts["tokens"][:count][filled] = flat([tree.tokens[:width] for tree in offered], np.int64)
    parts["parents"][:count][filled] = flat([tree.parents[:width] for tree in offered], np.int32)
    probs = parts["probs"].view(np.float32)[:count]
    probs[filled & rated[:, None]] = flat([tree.probs[:width] for tree in offered], np.float32)
    return buffer


def select_drafts(trees: int, config: SchedulerConfig, state: RequestState, buffer: Array) -> Drafts:
    parts = proposal_layout(trees, config).split(buffer)
    budget, max_depth, max_fan = parts["bounds"]
    slots, bases = parts["slots"], parts["bases"]
    length = state.length.at[slots].get(mode="clip")
    room = state.max_length.at[slots].get(mode="clip") - length - 1  # The last token is the target's own.
    since_base = (bases[:, None] + jnp.arange(MAX_DEPTH)) % MAX_DEPTH
    committed = state.recent.at[slots[:, None], since_base].get(mode="clip")

    reroot = functools.partial(_reroot, max_fan=max_fan, vocab_size=config.vocab_size)
    nodes, sizes = jax.vmap(reroot)(
        parts["tokens"],
        parts["parents"],
        as_float(parts["probs"]),
        as_float(parts["hit_rates"]),
        committed,
        length - bases,
        jnp.minimum(max_depth, room),
    )
    holds = sizes > 0
    superseded = ((slots[:, None] == slots) & jnp.tri(trees, k=-1, dtype=bool) & holds).any(axis=1)
    holds &= ~superseded
    sizes = jnp.where(holds, jnp.minimum(sizes, parts["max_nodes"]), 0)
    counts = spend(budget, as_float(nodes.probs), sizes)

    slots = jnp.where(holds, slots, config.max_running)
    empty = no_drafts(config.max_running)
    return Drafts(
        empty.counts.at[slots].set(counts, mode="drop"),
        empty.sources.at[slots].set(parts["sources"], mode="drop"),
        empty.nodes.at[:, slots].set(jnp.stack(nodes), mode="drop"),
    )


def promised_tokens(nodes: DraftNodes, sizes: Array) -> Array:
    """How many of each tree's first `sizes [B]` nodes should be accepted."""
    return jnp.where(jnp.arange(MAX_DRAFT) < sizes[:, None], as_float(nodes.probs), 0).sum(axis=1)


def spend(budget: Array, probs: Array, sizes: Array) -> Array:
    """How many of each tree's first `sizes [B]` nodes are among the batch's `budget` likeliest, by `probs [B, D]`.

    A tie goes to the earlier rank. So each tree keeps leading nodes, and those form a tree.
    """
    offered = jnp.arange(MAX_DRAFT)[:, None] < sizes
    costs = jnp.where(offered, -probs.T, jnp.inf).ravel()
    _, order = lax.sort_key_val(costs, jnp.arange(costs.size))
    kept = jnp.arange(costs.size) < jnp.minimum(budget, sizes.sum())
    return jnp.zeros_like(sizes).at[order % len(sizes)].add(kept.astype(jnp.int32))


def _reroot(
    tokens: Array,
    parents: Array,
    probs: Array,
    hit_rate: Array,
    committed: Array,
    lag: Array,
    max_depth: Array,
    *,
    max_fan: Array,
    vocab_size: int,
) -> tuple[DraftNodes, Array]:
    """The first D nodes of one tree `[C]` that hang below the first `lag` tokens of `committed`, and their count.

    A drafter is not trusted. `TokenTree` has checked the shape, a token outside the vocabulary is dropped with all
    below it, and chances only decide the order in which requests are served.
    """
    index = jnp.arange(len(tokens))
    valid = (parents != _PADDING) & (tokens >= 0) & (tokens < vocab_size)
    elder_siblings = _elder_siblings(parents)
    parents = jnp.maximum(parents, ROOT)
    depths = sum_over_path(jnp.ones_like(parents), parents, MAX_DEPTH + 1)

    foreseen = tokens == committed.at[depths - 1].get(mode="clip")
    allowed = (depths - lag <= max_depth) & (elder_siblings < max_fan)
    faults = ~(valid & (depths <= MAX_DEPTH) & jnp.where(depths <= lag, foreseen, allowed))
    sound = sum_over_path(faults.astype(jnp.int32), parents, MAX_DEPTH) == 0
    below = sound & (depths > lag)

    numbers = jnp.cumsum(below) - 1
    rank = jnp.arange(MAX_DRAFT)
    first = jnp.zeros_like(rank).at[jnp.where(below, numbers, MAX_DRAFT)].set(index, mode="drop")
    new_depths = depths[first] - lag
    new_parents = jnp.where(new_depths > 1, numbers[parents[first]], ROOT)
    masks = sum_over_path(1 << rank, new_parents, MAX_DRAFT)

    root_prob = jnp.where(lag > 0, jnp.where(sound & (depths == lag), probs, 0).max(), 1)
    new_probs = jnp.where(hit_rate < 0, probs[first] / root_prob, hit_rate ** (rank + 1.0))
    new_probs = lax.cummin(jnp.clip(jnp.nan_to_num(new_probs), 0, 1))
    nodes = DraftNodes(tokens[first], new_parents, new_depths, masks, as_bits(new_probs))
    return nodes, jnp.minimum(below.sum(), MAX_DRAFT)


def _elder_siblings(parents: Array) -> Array:
    """For each node, how many earlier ones have its parent."""
    index = jnp.arange(len(parents))
    families, order = lax.sort_key_val(parents, index)
    eldest = lax.cummax(jnp.where(families != jnp.roll(families, 1), index, 0))
    return jnp.zeros_like(index).at[order].set(index - eldest)


def sum_over_path(values: Array, parents: Array, longest: int) -> Array:
    """For each node, the sum over itself and its ancestors, on paths of up to `longest` nodes."""

    def double_the_reach(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, above = carry
        return sums + jnp.where(above == ROOT, 0, sums[above]), jnp.where(above == ROOT, ROOT, above[above])

    return lax.fori_loop(0, (longest - 1).bit_length(), double_the_reach, (values, parents))[0]
