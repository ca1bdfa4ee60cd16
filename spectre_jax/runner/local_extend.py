"""Brings the local source's KV up to date. It has the target's page numbers, so a prefix is reused in both or neither.

A head reads the target's hidden states after every step. A draft model reads tokens, and only when the scheduler says.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.tree import MAX_DEPTH
from spectre_jax.layers.attention import ForwardBatch, move_slots
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_weights import BlockHead, Head
from spectre_jax.models.drafters.loading import LocalModel
from spectre_jax.parallel.mesh import sharding
from spectre_jax.runner.device_state import RequestState, cache_specs
from spectre_jax.runner.local_inputs import extend_layout
from spectre_jax.runner.packing import forward_layout
from spectre_jax.runner.step_inputs import PADDING, LogitRows, kv_slots, ragged
from spectre_jax.sampling.acceptance import accepted_rows


class LocalState(NamedTuple):
    caches: list[Array]
    # [M, hidden], where drafting starts: a draft model's state after the last token, or EAGLE's feature before it
    latest: Any


def local_state_spec(local: LocalModel, config: SchedulerConfig) -> LocalState:
    runtime, shape = local.runtime, (config.max_running, local.sharded.config.hidden_size)
    latest = jax.ShapeDtypeStruct(shape, runtime.dtype, sharding=sharding(runtime.mesh))
    return LocalState(cache_specs(local.sharded, runtime, config), latest)


def compact_local(runtime: RuntimeConfig, caches: list[Array], moves: Array) -> list[Array]:
    """As `Programs.compact`, for the KV that one request copies from another."""
    return move_slots(caches, moves.reshape(2, -1), runtime)


def extend_model(
    nodes: int,
    config: SchedulerConfig,
    _target: Decoder,
    model: Decoder,
    state: LocalState,
    requests: RequestState,
    buffer: Array,
) -> LocalState:
    parts = extend_layout(nodes, config).split(buffer)
    slots, starts, given = parts["slots"], parts["starts"], parts["counts"]
    counts = jnp.where(parts["to_the_end"], requests.length[slots] - starts, given)
    sequence, offset, live = ragged(counts, nodes)
    positions = jnp.where(live, starts[sequence] + offset, 0)
    from_host = parts["tokens"].at[(jnp.cumsum(given) - given)[sequence] + offset].get(mode="clip")
    tokens = jnp.where(offset < given[sequence], from_host, requests.recent[slots[sequence], positions % MAX_DEPTH])

    page_table = requests.page_table[slots]
    batch = RaggedBatch(counts, page_table, jnp.where(live, positions + 1, 0), jnp.zeros_like(positions))
    slot_mapping = kv_slots(page_table, sequence, positions, live, config)
    hidden, caches = model(ForwardBatch(tokens, positions, slot_mapping, batch), state.caches)
    slots = jnp.where(counts > 0, slots, config.max_running)
    return LocalState(caches, state.latest.at[slots].set(hidden[jnp.cumsum(counts) - 1], mode="drop"))


def extend_head(
    config: SchedulerConfig,
    target: Decoder,
    head: Head,
    state: LocalState,
    requests: RequestState,
    step: tuple[Array, Array, Array],
    next_token: Array,
) -> LocalState:
    """`step` has the features `[T, ...]`, the input of `forward` and the `LogitRows` of a step that has been sampled.

    Accepted nodes are written where plain decoding would have put them, and the others nowhere.
    """
    features, inputs, table = step
    count, rows = len(features), LogitRows(*table)
    parts = forward_layout(count, config).split(inputs)
    live = rows.sequence != PADDING
    committed = requests.recent[rows.slot, rows.position % MAX_DEPTH]
    accepted = live & (rows.position < requests.length[rows.slot]) & accepted_rows(committed, rows.token, rows.parent)
    node = jnp.where(live, parts["sampled_nodes"][: len(live)], count)
    kept_slots = jnp.where(accepted, rows.accepted_kv_slot, config.no_kv_slot)
    slot_mapping = parts["slot_mapping"].at[node].set(kept_slots, mode="drop")
    if isinstance(head, BlockHead):
        return state._replace(caches=head.write_context(features, parts["positions"], slot_mapping, state.caches))

    is_last = jnp.arange(count) == parts["node_counts"].sum() - 1
    next_tokens = jnp.where(is_last, next_token, jnp.roll(parts["tokens"], -1)).at[node].set(committed, mode="drop")
    fused = head.fuse(features)
    caches = head.write_context(target, fused, next_tokens, parts["positions"], slot_mapping, state.caches)
    is_tip = accepted & (rows.position + 1 == requests.length[rows.slot])
    slots = jnp.where(is_tip, rows.slot, config.max_running)
    return LocalState(caches, state.latest.at[slots].set(fused.at[node].get(mode="clip"), mode="drop"))
