"""The programs of a drafter on the target's own devices. They know it only as a `LocalDrafter`.

One that reads the target's hidden states takes them in after every step, in `local_extend`. One that reads tokens does
so only when the scheduler says, in `local_catch_up`. To draft, the host queues `local_draft`, and then `local_deepen`
for each further pass that it wants. Where a loop costs the host no wait, `local_deepen_all` takes the place of those,
and stops by itself when the trees have become unlikely.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import CatchUp, LocalDraft, PrefillChunk, Proposal
from spectre_jax.core.grown_tree import LEAF, MIN_PROB_TO_KEEP
from spectre_jax.core.tree import MAX_DEPTH, ROOT
from spectre_jax.layers.batch import forward_batch, run_starts, unpack_counts
from spectre_jax.layers.state import commit_layers
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import Committed, LocalDrafter
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, Rows, attach, grown
from spectre_jax.runner.buffers import Layout, as_float
from spectre_jax.runner.programs.inputs import (
    INPUTS,
    PADDING,
    ROWS,
    LogitRows,
    chunk_runs,
    chunks_layout,
    fill_chunks,
    unpack_inputs,
)
from spectre_jax.runner.programs.passes import FEATURES, MOVES, TARGET
from spectre_jax.runner.programs.program import Context, Program, Register, fuse, program
from spectre_jax.runner.programs.requests import REQUESTS, RequestState
from spectre_jax.runner.programs.selection import LOCAL_TREES
from spectre_jax.sampling.acceptance import accepted_rows

_CHILD_SHARE = 0.6  # of a leaf's probability, that its first child is expected to add; fitted to SmolLM2 on GSM8K


class DrafterState(NamedTuple):
    layers: list[Any]
    latest: Any  # [M, hidden], what `extend` last returned for each request


def _state_spec(context: Context, _: int) -> DrafterState:
    drafter = context.drafter
    assert drafter is not None
    latest = context.array((context.config.max_running, drafter.as_model.hidden_size), drafter.runtime.dtype)
    return DrafterState(drafter.state_specs(context.pool), latest)


DRAFTER_STATE = Register(_state_spec, persistent=True)
_DRAFTER = Register(lambda context, _: context.drafter, weights=True)
_COMMON = (TARGET, _DRAFTER, DRAFTER_STATE, REQUESTS)  # XLA drops the weights that a program doesn't use.


def _extended(
    target: Decoder, drafter: LocalDrafter, state: DrafterState, committed: Committed, indices: Array, tips: Array
) -> DrafterState:
    """`tips` has the place in the batch of the last token of each of the requests `indices`."""
    states, layers = drafter.extend(target, committed, state.layers)
    if states is None:
        return state._replace(layers=layers)
    return DrafterState(layers, state.latest.at[indices].set(states.at[tips].get(mode="clip"), mode="drop"))


def pack_next_token(chunks: Sequence[PrefillChunk]) -> np.ndarray:
    """Packs the prompt's token after a step's last one, which the device has not seen."""
    unfinished = chunks and not chunks[-1].is_last
    return np.array([chunks[-1].request.sequence.tokens[chunks[-1].end] if unfinished else 0], np.int32)


@program(
    buckets=lambda config: [size for size in config.buckets if config.extends_every_step and not config.is_short(size)],
    reads=(*_COMMON, FEATURES, INPUTS, ROWS),
    writes=(DRAFTER_STATE,),
    donates=(DRAFTER_STATE,),
    idle=lambda *_: pack_next_token(()),
    sizes_pool=True,
)
def local_extend(
    context: Context,
    size: int,
    target: Decoder,
    drafter: LocalDrafter,
    state: DrafterState,
    requests: RequestState,
    features: Array,
    inputs: Array,
    table: Array,
    next_token: Array,
) -> DrafterState:
    """Takes in a step that has been sampled. Accepted tokens go where plain decoding would have put them."""
    config, rows = context.config, LogitRows(*table)
    batch, sampled = unpack_inputs(inputs, size, config)
    live, length = rows.sequence != PADDING, requests.length[rows.request_index]
    chosen = requests.recent[rows.request_index, rows.position % MAX_DEPTH]
    is_committed = (rows.position < length) | (rows.rank == ROOT)  # A root is, even if the row is unsettled.
    accepted = live & is_committed & accepted_rows(chosen, rows.token, rows.parent)
    places = jnp.where(live, sampled[: len(live)], size)
    kept_slots = jnp.where(accepted, rows.accepted_kv_slot, config.no_kv_slot)
    batch = batch._replace(slot_mapping=batch.slot_mapping.at[places].set(kept_slots, mode="drop"))
    is_last = jnp.arange(size) == batch.ragged.node_counts.sum() - 1
    next_tokens = jnp.where(is_last, next_token, jnp.roll(batch.tokens, -1)).at[places].set(chosen, mode="drop")
    indices = jnp.where(accepted & (rows.position + 1 == length), rows.request_index, config.max_running)
    return _extended(target, drafter, state, Committed(batch, features, next_tokens), indices, places)


def short_extend(commits: list[Program]) -> Program:
    """Returns the one program that follows a short step's sampler: it makes the target's moves too."""
    return fuse(
        "local_extend_short",
        [*commits, local_extend],
        buckets=lambda config: [size for size in config.buckets if config.extends_every_step and config.is_short(size)],
    )


def pack_chunks(chunks: Sequence[PrefillChunk], size: int, config: SchedulerConfig, *, to_end: bool = False) -> Any:
    """With `to_end`, the device goes on past the chunks, through the tokens that the host has yet to hear of."""
    buffer, parts = chunks_layout(size, config).allocate()
    fill_chunks(parts, chunks)
    parts["flags"][: len(chunks)] = to_end
    return buffer


def pack_catch_up(catch_up: CatchUp, size: int, config: SchedulerConfig) -> np.ndarray:
    spans = zip(catch_up.requests, catch_up.starts, strict=True)
    chunks = [PrefillChunk(request, start, len(request.sequence.tokens), False) for request, start in spans]
    return pack_chunks(chunks, size, config, to_end=True)


@program(
    name="local_extend",  # An engine has only one of the two.
    buckets=lambda config: config.coarse_buckets if config.catches_up else (),
    reads=_COMMON,
    writes=(DRAFTER_STATE,),
    donates=(DRAFTER_STATE,),
    idle=lambda config, size: pack_chunks((), size, config),
)
def local_catch_up(
    context: Context,
    size: int,
    target: Decoder,
    drafter: LocalDrafter,
    state: DrafterState,
    requests: RequestState,
    buffer: Array,
) -> DrafterState:
    config = context.config
    parts = chunks_layout(size, config).split(buffer)
    indices, starts, given = parts["indices"], parts["starts"], parts["counts"]
    counts = jnp.where(parts["flags"], jnp.maximum(requests.length[indices] - starts, 0), given)
    sequence, offset, _ = unpack_counts(counts, size)
    positions = starts[sequence] + offset
    places = jnp.where(offset < given[sequence], run_starts(given)[sequence] + offset, size)
    from_host = parts["tokens"].at[places].get(mode="clip")
    tokens = jnp.where(places < size, from_host, requests.recent[indices[sequence], positions % MAX_DEPTH])
    runs = chunk_runs(parts, starts, starts + counts, starts, places)
    batch = forward_batch(config, requests.page_table[indices], counts, tokens, positions, runs=runs)
    indices = jnp.where(counts > 0, indices, config.max_running)
    return _extended(target, drafter, state, Committed(batch), indices, jnp.cumsum(counts) - 1)


@program(
    buckets=lambda config: [config.most_moves] if config.local and not config.is_hybrid else [],
    reads=(DRAFTER_STATE, MOVES),
    writes=(DRAFTER_STATE,),
    donates=(DRAFTER_STATE,),
)
def local_compact(context: Context, _size: int, state: DrafterState, moves: Array) -> DrafterState:
    """Copies the drafter's KV where one request copies the target's from another."""
    assert context.drafter is not None
    return state._replace(layers=commit_layers(context.drafter.mixers, state.layers, moves.reshape(2, -1)))


@functools.cache
def _draft_layout(requests: int) -> Layout:
    return Layout({"bounds": (6,), "indices": (requests,)})


def pack_local_draft(proposal: Proposal, local: LocalDraft, requests: int, config: SchedulerConfig) -> np.ndarray:
    """Padding has a request index that is out of range."""
    buffer, parts = _draft_layout(requests).allocate()
    steps = min(proposal.max_depth, local.steps, config.local_depth(requests))
    parts["bounds"][:4] = steps, min(config.local_width(requests), local.width), proposal.max_fan, proposal.budget
    parts["bounds"].view(np.float32)[4:] = local.logit_scale, local.least_gain
    parts["indices"][:] = config.max_running
    parts["indices"][: len(local.requests)] = [request.index for request in local.requests]
    return buffer


def _kv_offsets(config: SchedulerConfig, count: int) -> int:
    return min(config.tree_nodes, 1 + (config.local_depth(count) - 1) * config.local_width(count))


def _carried_spec(context: Context, count: int) -> Any:
    drafter = context.drafter
    assert drafter is not None
    shape = (count, _kv_offsets(context.config, count), drafter.as_model.hidden_size)
    return context.array(shape, drafter.runtime.dtype) if drafter.carries else None


_PLAN = Register(lambda context, count: context.array((_draft_layout(count).size,)))  # so that it is sent only once
_CARRIED = Register(_carried_spec)  # a hidden state for each KV offset


def _draft_batch(context: Context, count: int, requests: RequestState, plan: Array) -> tuple[DraftBatch, Array]:
    """Also returns the request indices. A request that has no use for a draft gets a depth of 0."""
    config, parts = context.config, _draft_layout(count).split(plan)
    max_depth, _, max_fan, _, logit_scale, _ = parts["bounds"]
    indices = jnp.minimum(parts["indices"], config.max_running - 1)
    room = requests.max_length[indices] - requests.length[indices] - 1  # The last token is the target's own.
    live = (parts["indices"] < config.max_running) & (room > 0)
    lengths = jnp.where(live, requests.length[indices], 2)
    batch = DraftBatch(
        config,
        context.runtime.mesh,
        config.local_width(count),
        requests.page_table[indices],
        roots=lengths - 1,
        lengths=lengths,
        settings=requests.settings[indices],
        logit_scales=jnp.full(count, as_float(logit_scale)),
        max_depths=jnp.where(live, jnp.minimum(max_depth, room), 0),
        min_probs=jnp.full(count, MIN_PROB_TO_KEEP),
        max_fan=max_fan,
        states=jnp.stack([indices, indices, lengths, lengths]) if config.is_hybrid else None,
    )
    return batch, indices


def _deepening_buckets(config: SchedulerConfig) -> Sequence[int]:
    return config.local_buckets if config.local and not config.local.drafts_in_one_pass else ()


def _local_trees(parts: list[Nodes], config: SchedulerConfig) -> Array:
    table = attach(parts, config.tree_nodes).table()
    return jnp.pad(table, ((0, config.max_running - len(table)), (0, 0), (0, 0)))


@program(
    buckets=lambda config: config.local_buckets if config.local else (),
    reads=_COMMON,
    writes=(LOCAL_TREES, _PLAN, _CARRIED, DRAFTER_STATE),
    donates=(DRAFTER_STATE,),
    idle=lambda config, count: pack_local_draft(Proposal(), LocalDraft((), steps=1), count, config),
    result=LOCAL_TREES,
)
def local_draft(
    context: Context,
    count: int,
    target: Decoder,
    drafter: LocalDrafter,
    state: DrafterState,
    requests: RequestState,
    plan: Array,
) -> tuple[Any, ...]:
    batch, indices = _draft_batch(context, count, requests, plan)
    size, words = _kv_offsets(context.config, count), context.config.tree_nodes // 32
    roots = Nodes.roots(requests.recent[indices, batch.roots % MAX_DEPTH], batch.max_depths > 0, words)
    parts, hidden, layers = drafter.start(target, batch, roots, state.latest[indices], state.layers)
    carried = None if hidden is None else jnp.pad(hidden[:, None], ((0, 0), (0, size - 1), (0, 0)))
    return _local_trees(parts, context.config), plan, carried, state._replace(layers=layers)


@program(
    buckets=lambda config: () if config.drafts_in_a_loop else _deepening_buckets(config),
    reads=(*_COMMON, LOCAL_TREES, _PLAN, _CARRIED),
    writes=(LOCAL_TREES, _CARRIED, DRAFTER_STATE),
    donates=(DRAFTER_STATE, _CARRIED),
    result=LOCAL_TREES,
)
def local_deepen(
    context: Context,
    count: int,
    target: Decoder,
    drafter: LocalDrafter,
    state: DrafterState,
    requests: RequestState,
    trees: Array,
    plan: Array,
    carried: Array | None,
) -> tuple[Any, ...]:
    batch, nodes = _draft_batch(context, count, requests, plan)[0], Nodes.of(trees[:count])
    frontier, nodes = batch.choose(nodes, grown(nodes), _draft_layout(count).split(plan)["bounds"][1])
    rows = Rows.of(frontier)
    above = None if carried is None else carried[rows.sequence, rows.nodes.parents]
    top, hidden, layers = drafter.expand(target, batch, rows, above, state.layers)
    if carried is not None:
        offsets = jnp.where(rows.nodes.probs > 0, rows.nodes.kv_offsets, carried.shape[1])
        carried = carried.at[rows.sequence, offsets].set(hidden, mode="drop")
    return _local_trees([nodes, batch.children(frontier, top)], context.config), carried, state._replace(layers=layers)


_DEPTH = Register(lambda context, _: context.array(()))  # that the trees have reached


@program(
    buckets=lambda config: _deepening_buckets(config) if config.drafts_in_a_loop else (),
    reads=local_deepen.reads,
    writes=(*local_deepen.writes, _DEPTH),
    donates=local_deepen.donates,
    result=_DEPTH,
)
def local_deepen_all(context: Context, count: int, *args: Any) -> tuple[Any, ...]:
    target, drafter, state, requests, trees, plan, carried = args
    steps, _, _, budget, _, least_gain = _draft_layout(count).split(plan)["bounds"]

    def pays(carry: tuple[Any, ...]) -> Array:
        gain = _gain_of_deepening(Nodes.of(carry[0][:count, 1:]), context.config.local_width(count), budget)
        return (carry[-1] < steps) & (gain >= as_float(least_gain))

    def deepen(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        trees, carried, state, depth = carry
        assert local_deepen.function
        return *local_deepen.function(context, count, target, drafter, state, requests, trees, plan, carried), depth + 1

    return lax.while_loop(pays, deepen, (trees, carried, state, jnp.int32(1)))


def _gain_of_deepening(nodes: Nodes, width: int, budget: Array) -> Array:
    """Estimates the tokens that another pass would add. A new node is worth what it has over the one it pushes out."""
    least_kept = jnp.sort(nodes.probs.ravel(), descending=True).at[budget - 1].get(mode="fill", fill_value=0)
    leaves, _ = lax.top_k(jnp.where(nodes.kv_offsets == LEAF, nodes.probs, 0), width)
    return jnp.maximum(_CHILD_SHARE * leaves - least_kept, 0).sum()
