"""Chooses, on the device, which draft nodes a step verifies.

The host offers trees of candidates before it knows what the last pass accepted. Each tree is followed down the
tokens committed since its root, and what hangs below competes for one budget across the batch. A request whose drafts
are likely gets a deep one, and a doubtful request may get none.

    B  trees on offer        C  nodes in a tree        M  request indices        D  = MAX_DRAFT
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.compile.options import SMALL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import NO_SOURCE, Proposal
from spectre_jax.core.tree import MAX_DEPTH, MAX_DRAFT, ROOT
from spectre_jax.models.drafters.trees import DraftNodes, sum_over_path
from spectre_jax.runner.buffers import Layout, as_bits, as_float
from spectre_jax.runner.programs.program import Context, Register, program
from spectre_jax.runner.programs.requests import REQUESTS, RequestState

_PADDING = -2  # as a node's parent


class Drafts(NamedTuple):
    """What the next pass verifies, by request index. All are int32."""

    counts: Any  # [M], of the leading nodes that are verified
    sources: Any  # [M]
    nodes: Any  # [5, M, D], the fields of `DraftNodes`


def _drafts_spec(context: Context, _: int) -> Drafts:
    requests = context.config.max_running
    nodes = context.array((len(DraftNodes._fields), requests, MAX_DRAFT))
    return Drafts(context.array((requests,)), context.array((requests,)), nodes)


DRAFTS = Register(_drafts_spec, persistent=True, fill=Drafts(0, NO_SOURCE, 0))


@functools.cache
def _layout(trees: int, config: SchedulerConfig) -> Layout:
    per_tree = dict.fromkeys(("indices", "sources", "bases", "max_nodes", "hit_rates"), (trees,))
    per_node = dict.fromkeys(("tokens", "parents", "probs"), (trees, config.candidate_shapes[trees]))
    return Layout({"bounds": (3,), **per_tree, **per_node})


def pack_proposal(proposal: Proposal, trees: int, config: SchedulerConfig) -> np.ndarray:
    """A tree that is too large loses its last nodes, which are its least likely."""
    buffer, parts = _layout(trees, config).allocate()
    budget = trees * MAX_DRAFT if proposal.local else proposal.budget  # `local_draft` spends it then.
    parts["bounds"][:] = budget, proposal.max_depth, proposal.max_fan
    parts["indices"][:] = config.max_running
    parts["parents"][:] = _PADDING
    if not proposal.candidates:
        return buffer

    requests, sources, bases, offered, max_nodes, hit_rates = zip(*proposal.candidates, strict=True)
    count, width = len(requests), config.candidate_shapes[trees]
    parts["indices"][:count] = [request.index for request in requests]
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


@program(
    buckets=lambda config: list(config.candidate_shapes) if config.serves and config.draft_tokens > 1 else [],
    reads=(REQUESTS,),
    writes=(DRAFTS,),
    idle=lambda config, trees: pack_proposal(Proposal(), trees, config),
    cpu_options=SMALL_KERNELS,
)
def select(context: Context, trees: int, state: RequestState, buffer: Array) -> Drafts:
    return select_drafts(trees, context.config, state, buffer)


def select_drafts(trees: int, config: SchedulerConfig, state: RequestState, buffer: Array) -> Drafts:
    parts = _layout(trees, config).split(buffer)
    budget, max_depth, max_fan = parts["bounds"]
    indices, bases = parts["indices"], parts["bases"]
    length = state.length.at[indices].get(mode="clip")
    room = state.max_length.at[indices].get(mode="clip") - length - 1  # The last token is the target's own.
    since_base = (bases[:, None] + jnp.arange(MAX_DEPTH)) % MAX_DEPTH
    committed = state.recent.at[indices[:, None], since_base].get(mode="clip")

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
    superseded = ((indices[:, None] == indices) & jnp.tri(trees, k=-1, dtype=bool) & holds).any(axis=1)
    holds &= ~superseded
    sizes = jnp.where(holds, jnp.minimum(sizes, parts["max_nodes"]), 0)
    counts = spend(budget, as_float(nodes.probs), sizes)

    indices = jnp.where(holds, indices, config.max_running)
    empty = jnp.zeros(config.max_running, jnp.int32)
    return Drafts(
        empty.at[indices].set(counts, mode="drop"),
        (empty + NO_SOURCE).at[indices].set(parts["sources"], mode="drop"),
        jnp.zeros((len(nodes), len(empty), MAX_DRAFT), jnp.int32).at[:, indices].set(jnp.stack(nodes), mode="drop"),
    )


def promised_tokens(nodes: DraftNodes, sizes: Array) -> Array:
    """Returns how many of each tree's first `sizes [B]` nodes are expected to be accepted."""
    return jnp.where(jnp.arange(MAX_DRAFT) < sizes[:, None], as_float(nodes.probs), 0).sum(axis=1)


def spend(budget: Array, probs: Array, sizes: Array) -> Array:
    """Returns how many of each tree's first `sizes [B]` nodes are among the `budget` likeliest, by `probs [B, D]`.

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
    """Returns the first D nodes of a tree `[C]` that hang below the first `lag` of `committed`, and their count.

    A drafter is not trusted. `TokenTree` has checked the shape, a token outside the vocabulary is dropped with all
    below it, and probabilities only decide the order in which requests are served.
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
    """Returns, for each node, how many earlier ones have its parent."""
    index = jnp.arange(len(parents))
    families, order = lax.sort_key_val(parents, index)
    eldest = lax.cummax(jnp.where(families != jnp.roll(families, 1), index, 0))
    return jnp.zeros_like(index).at[order].set(index - eldest)
