"""The programs of a drafter on the target's own devices. They know it only as a `LocalDrafter`.

One that reads the target's hidden states takes them in after every step, in `local_extend`. One that reads tokens does
so only when the scheduler says, in `local_catch_up`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import CatchUp, LocalDraft, PrefillChunk, Proposal, Source
from spectre_jax.core.tree import MAX_DEPTH, MAX_DRAFT
from spectre_jax.layers.batch import forward_batch, run_starts, unpack_counts
from spectre_jax.layers.state import commit_layers
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import Committed, LocalDrafter
from spectre_jax.models.drafters.trees import DraftBatch, DraftNodes, Trees
from spectre_jax.runner.buffers import Layout, as_float
from spectre_jax.runner.programs.inputs import (
    INPUTS,
    PADDING,
    ROWS,
    LogitRows,
    chunks_layout,
    fill_chunks,
    unpack_inputs,
)
from spectre_jax.runner.programs.passes import FEATURES, MOVES, TARGET
from spectre_jax.runner.programs.program import Context, Register, program
from spectre_jax.runner.programs.requests import REQUESTS, RequestState
from spectre_jax.runner.programs.selection import DRAFTS, Drafts, promised_tokens, spend
from spectre_jax.sampling.acceptance import accepted_rows
from spectre_jax.sampling.sampler import GREEDY

_IDLE_DRAFT = LocalDraft((), steps=2, size=1)  # Two steps make the program's loop run too.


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
    buckets=lambda config: config.buckets if config.extends_every_step else (),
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
    accepted = live & (rows.position < length) & accepted_rows(chosen, rows.token, rows.parent)
    places = jnp.where(live, sampled[: len(live)], size)
    kept_slots = jnp.where(accepted, rows.accepted_kv_slot, config.no_kv_slot)
    batch = batch._replace(slot_mapping=batch.slot_mapping.at[places].set(kept_slots, mode="drop"))
    is_last = jnp.arange(size) == batch.ragged.node_counts.sum() - 1
    next_tokens = jnp.where(is_last, next_token, jnp.roll(batch.tokens, -1)).at[places].set(chosen, mode="drop")
    indices = jnp.where(accepted & (rows.position + 1 == length), rows.request_index, config.max_running)
    return _extended(target, drafter, state, Committed(batch, features, next_tokens), indices, places)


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
    counts = jnp.where(parts["flags"], requests.length[indices] - starts, given)
    sequence, offset, _ = unpack_counts(counts, size)
    positions = starts[sequence] + offset
    from_host = parts["tokens"].at[run_starts(given)[sequence] + offset].get(mode="clip")
    tokens = jnp.where(offset < given[sequence], from_host, requests.recent[indices[sequence], positions % MAX_DEPTH])
    batch = forward_batch(config, requests.page_table[indices], counts, tokens, positions)
    indices = jnp.where(counts > 0, indices, config.max_running)
    return _extended(target, drafter, state, Committed(batch), indices, jnp.cumsum(counts) - 1)


@program(
    buckets=lambda config: [config.most_moves] if config.local else [],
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
    return Layout({"bounds": (6,), "floats": (2,), "indices": (requests,)})


def pack_local_draft(proposal: Proposal, local: LocalDraft, requests: int, config: SchedulerConfig) -> np.ndarray:
    """Padding has a request index that is out of range."""
    buffer, parts = _draft_layout(requests).allocate()
    parts["bounds"][:] = proposal.budget, proposal.max_depth, proposal.max_fan, local.steps, local.size, local.max_nodes
    parts["floats"].view(np.float32)[:] = local.enough, local.logit_scale
    parts["indices"][:] = config.max_running
    parts["indices"][: len(local.requests)] = [request.index for request in local.requests]
    return buffer


@program(
    buckets=lambda config: config.local_buckets if config.local else (),
    reads=(*_COMMON, DRAFTS),
    writes=(DRAFTS, DRAFTER_STATE),
    donates=(DRAFTER_STATE,),
    idle=lambda config, count: pack_local_draft(Proposal(), _IDLE_DRAFT, count, config),
    result=DRAFTS,
)
def local_draft(
    context: Context,
    count: int,
    target: Decoder,
    drafter: LocalDrafter,
    state: DrafterState,
    requests: RequestState,
    held: Drafts,
    buffer: Array,
) -> tuple[Drafts, DrafterState]:
    """Gives each request the better of its `held` draft and a new one, and then spends the batch's budget."""
    config, parts = context.config, _draft_layout(count).split(buffer)
    budget, max_depth, max_fan, steps, size, max_nodes = parts["bounds"]
    enough, logit_scale = as_float(parts["floats"])
    listed = parts["indices"] < config.max_running
    indices = jnp.minimum(parts["indices"], config.max_running - 1)
    length = requests.length[indices]
    room = requests.max_length[indices] - length - 1  # The last token is the target's own.
    live = listed & (room > 0) & (held.sources[indices] != Source.REMOTE.value)
    promised = promised_tokens(DraftNodes(*held.nodes[:, indices]), jnp.minimum(held.counts[indices], size))
    is_needed = (live & (promised < enough)).any() | ~listed.any()  # A warm-up lists nobody.
    batch = DraftBatch(
        config,
        context.runtime.mesh,
        live,
        length=jnp.where(live, length, 2),
        last_tokens=requests.recent[indices, (length - 1) % MAX_DEPTH],
        page_table=requests.page_table[indices],
        settings=jnp.where(live[:, None], requests.settings[indices], GREEDY),
        logit_scale=logit_scale,
        steps=steps,
        max_depths=jnp.where(live, jnp.minimum(max_depth, room), 0),
        max_fan=max_fan,
    )

    def draft(_: Array, so_far: tuple[Trees, list[Any]]) -> tuple[Trees, list[Any]]:
        return drafter.draft(target, batch, state.latest[indices], so_far[1])

    # This loop has at most one trip. XLA updates a loop's caches in place, and may copy a conditional's.
    no_nodes = DraftNodes(*jnp.zeros((len(DraftNodes._fields), count, MAX_DRAFT), jnp.int32))
    nothing = (Trees(no_nodes, jnp.zeros(count, jnp.int32)), state.layers)
    (nodes, sizes), layers = lax.fori_loop(0, is_needed.astype(jnp.int32), draft, nothing)

    sizes = jnp.minimum(sizes, max_nodes)
    winners = jnp.where(promised_tokens(nodes, jnp.minimum(sizes, size)) > promised, indices, config.max_running)
    merged = held.nodes.at[:, winners].set(jnp.stack(nodes), mode="drop")
    offered = held.counts.at[winners].set(sizes, mode="drop")
    counts = spend(budget, as_float(DraftNodes(*merged).probs), offered)
    sources = held.sources.at[winners].set(Source.LOCAL.value, mode="drop")
    return Drafts(counts, sources, merged), state._replace(layers=layers)
