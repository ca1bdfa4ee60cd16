"""Chooses, on the device, which draft nodes a step verifies.

The host offers candidates before it knows what the last pass accepted. Each offer is followed down the tokens committed
since its root. What hangs below is merged with the request's other offers and the local drafter's tree, and competes
for one budget across the batch. A request whose drafts are likely gets a large tree, and a doubtful one may get none.

    B  requests with an offer        C  nodes in a remote tree        M  request indices        D  nodes in a draft
"""

import functools
import struct
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.compile.options import SMALL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import NO_SOURCE, Proposal, Source
from spectre_jax.core.tree import MAX_CHAIN, MAX_DEPTH, ROOT
from spectre_jax.models.drafters.trees import Nodes
from spectre_jax.runner.buffers import Layout, as_float
from spectre_jax.runner.programs.merging import DraftNodes, Offer, merge, sum_over_path
from spectre_jax.runner.programs.program import Context, Register, program
from spectre_jax.runner.programs.requests import REQUESTS, RequestState

_PADDING = -2  # as a node's parent
_HEADER = 4  # of an offer: its base, its size, the most nodes to verify, and its hit rate


class Drafts(NamedTuple):
    """What the next pass verifies, by request index. All are int32."""

    counts: Any  # [M], of the leading nodes that are verified
    sources: Any  # [M], the first `Source` whose offer has held
    nodes: Any  # [M, D, width], a table of `DraftNodes`


def _drafts_spec(context: Context, _: int) -> Drafts:
    requests, size = context.config.max_running, context.config.tree_nodes
    nodes = context.array((requests, size - 1, DraftNodes.width(size // 32)))
    return Drafts(context.array((requests,)), context.array((requests,)), nodes)


def _local_trees_spec(context: Context, _: int) -> Any:
    requests, size = context.config.max_running, context.config.tree_nodes
    return context.array((requests, size, Nodes.width(size // 32))) if context.config.local else None


LOCAL_TREES = Register(_local_trees_spec, persistent=True)  # in the order of `LocalDraft.requests`
DRAFTS = Register(_drafts_spec, persistent=True, fill=Drafts(0, NO_SOURCE, 0))


@functools.cache
def _layout(requests: int, config: SchedulerConfig) -> Layout:
    """An offer is a row: its header, its tokens, their probabilities and, unless it is a chain, their parents."""
    offers = {Source.LOOKUP.name: (requests, _HEADER + 2 * MAX_DEPTH)}
    if config.has_remote:
        offers[Source.REMOTE.name] = (requests, _HEADER + 3 * config.candidate_shapes[requests])
    return Layout({"bounds": (5,), "indices": (requests,), **offers})


def pack_proposal(proposal: Proposal, config: SchedulerConfig) -> tuple[int, np.ndarray]:
    """Returns the bucket and the buffer. A tree that is too large loses its last nodes, which are its least likely."""
    local, offered = proposal.local, proposal.offered
    bucket = config.candidate_bucket(len(offered))
    buffer, parts = _layout(bucket, config).allocate()
    local_requests = len(local.requests) if local else 0
    parts["bounds"][:] = proposal.budget, proposal.max_depth, proposal.max_fan, proposal.max_nodes, local_requests
    parts["indices"][:] = [request.index for request in offered] + [config.max_running] * (bucket - len(offered))

    # `struct` reads a tuple several times as fast as NumPy does. A token past 2**31 is outside the vocabulary anyway.
    lanes = {Source[name]: (part.data, part.strides[0]) for name, part in list(parts.items())[2:]}
    rows, remote_width = dict(zip(offered, range(bucket), strict=False)), config.candidate_shapes[bucket]
    for request, source, base, tree, max_nodes, hit_rate in proposal.candidates:
        (lane, stride), width = lanes[source], remote_width if source is Source.REMOTE else MAX_DEPTH
        size, start = min(len(tree.tokens), width), rows[request] * stride
        header = (base, size, max_nodes, -1 if tree.probs else hit_rate)
        struct.pack_into(f"3if{size}I", lane, start, *header, *tree.tokens[:size])
        if tree.probs:
            struct.pack_into(f"{size}f", lane, start + 4 * (_HEADER + width), *tree.probs[:size])
        if source is Source.REMOTE:
            struct.pack_into(f"{size}i", lane, start + 4 * (_HEADER + 2 * width), *tree.parents[:size])
    return bucket, buffer


def _idle(config: SchedulerConfig, bucket: int) -> np.ndarray:
    buffer, parts = _layout(bucket, config).allocate()
    parts["indices"][:] = config.max_running
    return buffer


@program(
    buckets=lambda config: list(config.candidate_shapes) if config.serves and config.draft_tokens > 1 else [],
    reads=(REQUESTS, LOCAL_TREES),
    writes=(DRAFTS,),
    idle=_idle,
    cpu_options=SMALL_KERNELS,
)
def select(context: Context, bucket: int, state: RequestState, local: Array | None, buffer: Array) -> Drafts:
    return select_drafts(bucket, context.config, state, local, buffer)


def select_drafts(
    bucket: int, config: SchedulerConfig, state: RequestState, local: Array | None, buffer: Array
) -> Drafts:
    parts, size = _layout(bucket, config).split(buffer), config.most_nodes(bucket) - 1
    budget, max_depth, max_fan, max_nodes, local_requests = parts["bounds"]
    indices = parts["indices"]

    def draft(row: Array, index: Array, sent: dict[str, Array]) -> tuple[DraftNodes, Array, Array]:
        length, max_length, recent = (each[index] for each in (state.length, state.max_length, state.recent))
        limits = _Limits(length, recent, jnp.minimum(max_depth, max_length - length - 1), config.vocab_size)
        offers = {}
        if config.has_remote:
            offers[Source.REMOTE] = _reroot_tree(sent[Source.REMOTE.name], limits, max_fan, size)
        if local is not None:
            nodes = Nodes.of(local.at[row, : 1 + size].get(mode="clip"))
            offers[Source.LOCAL] = _from_grown(nodes, row < local_requests)
        offers[Source.LOOKUP] = _reroot_chain(sent[Source.LOOKUP.name], limits)
        source = jnp.select([offer.live[0] for offer in offers.values()], [*map(int, offers)], NO_SOURCE)
        return *merge(offers, max_fan, size), source

    sent = {source.name: parts[source.name] for source in Source if source.name in parts}
    nodes, sizes, sources = jax.vmap(draft)(jnp.arange(bucket), jnp.minimum(indices, config.max_running - 1), sent)
    counts = _spend(budget, as_float(nodes.probs), jnp.minimum(sizes, max_nodes))
    empty, table = jnp.zeros(config.max_running, jnp.int32), nodes.table()
    whole = jnp.zeros((len(empty), config.tree_nodes - 1, DraftNodes.width(config.tree_nodes // 32)), jnp.int32)
    return Drafts(
        empty.at[indices].set(counts, mode="drop"),
        (empty + NO_SOURCE).at[indices].set(sources, mode="drop"),
        whole.at[indices, : table.shape[1], : table.shape[2]].set(table, mode="drop"),
    )


def _spend(budget: Array, probs: Array, sizes: Array) -> Array:
    """Returns how many of each tree's first `sizes [B]` nodes are among the `budget` likeliest, by `probs [B, D]`.

    A tie goes to the earlier rank. So each tree keeps leading nodes, and those form a tree.
    """
    offered = jnp.arange(probs.shape[1])[:, None] < sizes
    costs = jnp.where(offered, -probs.T, jnp.inf).ravel()
    _, order = lax.sort_key_val(costs, jnp.arange(costs.size))
    kept = jnp.arange(costs.size) < jnp.minimum(budget, sizes.sum())
    return jnp.zeros_like(sizes).at[order % len(sizes)].add(kept.astype(jnp.int32))


class _Limits(NamedTuple):
    """What an offer is held against, for one request."""

    length: Array
    recent: Array  # [MAX_DEPTH], as in `RequestState`
    max_depth: Array  # It leaves the request's last token to the target.
    vocab_size: int

    def allow(self, tokens: Array, depths: Array, base: Array) -> Array:
        """Tells, for nodes at `depths` below the length `base`, which were committed or else may be verified."""
        foreseen = tokens == self.recent[(base + depths - 1) % MAX_DEPTH]
        is_sound = (tokens >= 0) & (tokens < self.vocab_size) & (depths <= MAX_DEPTH)
        ahead = base + depths - self.length
        return is_sound & jnp.where(ahead <= 0, foreseen, ahead <= self.max_depth)


def _from_grown(tree: Nodes, is_drafted: Array) -> Offer:
    """Offers the nodes below the root of a local drafter's tree `[1 + D]`."""
    places = jnp.arange(len(tree.tokens))
    parents = jnp.where(tree.parents[1:, None] == tree.kv_offsets, places, len(places)).min(axis=1) + ROOT
    return Offer(tree.tokens[1:], parents, tree.depths[1:], tree.probs[1:], (tree.probs[1:] > 0) & is_drafted)


def _reroot_chain(sent: Array, limits: _Limits) -> Offer:
    """Offers the part of lookup's chain that follows the committed tokens."""
    (base, count, most, hit_rate), (tokens, probs) = sent[:_HEADER], sent[_HEADER:].reshape(2, -1)
    place, rank, lag = jnp.arange(len(tokens)), jnp.arange(MAX_CHAIN), limits.length - base
    end = jnp.where(limits.allow(tokens, place + 1, base), count, jnp.minimum(place, count)).min()
    probs = as_float(probs).at[lag + rank].get(mode="clip") / jnp.where(lag > 0, as_float(probs[lag - 1]), 1)
    live = (lag + rank < end) & (rank < most)
    return Offer(tokens.at[lag + rank].get(mode="clip"), rank - 1, rank + 1, _falling(probs, hit_rate), live)


def _reroot_tree(sent: Array, limits: _Limits, max_fan: Array, size: int) -> Offer:
    """Offers the first `size` nodes of a remote tree that hang below the committed tokens.

    A drafter is not trusted. `TokenTree` has checked the shape, a token outside the vocabulary is dropped with all
    below it, and probabilities only decide the order in which nodes are served.
    """
    (base, count, most, hit_rate), (tokens, probs, parents) = sent[:_HEADER], sent[_HEADER:].reshape(3, -1)
    index, lag, probs = jnp.arange(len(tokens)), limits.length - base, as_float(probs)
    elder_siblings = _elder_siblings(jnp.where(index < count, parents, _PADDING))
    parents = jnp.where(index < count, parents, ROOT)
    depths = sum_over_path(jnp.ones_like(parents), parents, MAX_DEPTH + 1)
    allowed = (index < count) & limits.allow(tokens, depths, base) & ((depths <= lag) | (elder_siblings < max_fan))
    sound = sum_over_path((~allowed).astype(jnp.int32), parents, MAX_DEPTH) == 0
    below = sound & (depths > lag)

    numbers, rank = jnp.cumsum(below) - 1, jnp.arange(size)
    first = jnp.zeros_like(rank).at[jnp.where(below, numbers, size)].set(index, mode="drop")
    new_depths = depths[first] - lag
    new_parents = jnp.where(new_depths > 1, numbers[parents[first]], ROOT)
    root_prob = jnp.where(lag > 0, jnp.where(sound & (depths == lag), probs, 0).max(), 1)
    live = rank < jnp.minimum(below.sum(), most)
    return Offer(tokens[first], new_parents, new_depths, _falling(probs[first] / root_prob, hit_rate), live)


def _falling(probs: Array, hit_rate: Array) -> Array:
    """Makes an offer's probabilities fall. Without any, the n-th node gets the `hit_rate` to the n-th power."""
    hit_rate = as_float(hit_rate)
    probs = jnp.where(hit_rate < 0, probs, hit_rate ** (jnp.arange(len(probs)) + 1.0))
    return lax.cummin(jnp.clip(jnp.nan_to_num(probs), 0, 1))


def _elder_siblings(parents: Array) -> Array:
    """Returns, for each node, how many earlier ones have its parent."""
    index = jnp.arange(len(parents))
    families, order = lax.sort_key_val(parents, index)
    eldest = lax.cummax(jnp.where(families != jnp.roll(families, 1), index, 0))
    return jnp.zeros_like(index).at[order].set(index - eldest)
