"""All that stays on the device between steps. A running request has a slot, which is its row in each table.

Programs take the parts that they change as donated arguments, so nothing here is ever copied.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.request import Request
from spectre_jax.core.tree import MAX_DEPTH
from spectre_jax.layers.attention import CACHE_AXES
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import sharding
from spectre_jax.parallel.sharded_sizes import ShardedSizes
from spectre_jax.runner.buffers import Layout
from spectre_jax.runner.packing import SETTINGS_WIDTH, pack_settings
from spectre_jax.sampling.penalties import PENALTY_SETTINGS_WIDTH, PenaltyState

_REQUESTS_PER_CALL = 16
_PAGES_PER_CALL = 512


class RequestState(NamedTuple):
    """For M slots. All int32."""

    length: Array  # [M], of prompt and output; 0 until the first token is sampled
    max_length: Array  # [M]
    penalized: Array  # [M], whether the slot's row of `PenaltyState` applies
    scales_logprobs: Array  # [M], whether they are reported at the sampling temperature
    settings: Array  # [M, SETTINGS_WIDTH], for the sampler
    recent: Array  # [M, MAX_DEPTH], the latest sampled tokens, each at its position modulo MAX_DEPTH
    page_table: Array  # [M, pages]


class DeviceState(NamedTuple):
    requests: RequestState
    penalties: PenaltyState
    caches: list[Any]  # one for each layer, with the shape and dtype that its spec gives


def state_spec(model: Decoder, config: SchedulerConfig) -> DeviceState:
    """The shape, dtype and sharding of every array. Each starts as zeros."""
    mesh, slots = model.runtime.mesh, config.max_running

    def table(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((slots, *shape), jnp.int32, sharding=sharding(mesh))

    def by_vocab(dtype: type) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((slots, model.sharded.vocab_size), dtype, sharding=sharding(mesh, None, "vocab"))

    requests = (*[table()] * 4, table(SETTINGS_WIDTH), table(MAX_DEPTH), table(config.pages_per_sequence))
    penalties = (by_vocab(jnp.int32), by_vocab(jnp.float32), table(), table(PENALTY_SETTINGS_WIDTH))
    caches = cache_specs(model.sharded, model.runtime, config)
    return DeviceState(RequestState._make(requests), PenaltyState._make(penalties), caches)


def cache_specs(sharded: ShardedSizes, runtime: RuntimeConfig, config: SchedulerConfig) -> list[Any]:
    shape = (config.num_pages, sharded.kv_heads, config.page_size, 2 * sharded.config.head_dim)
    cache = jax.ShapeDtypeStruct(shape, runtime.kv_dtype, sharding=sharding(runtime.mesh, *CACHE_AXES))
    return [cache] * sharded.config.num_layers


@functools.cache
def update_layout() -> Layout:
    per_request = dict.fromkeys(("slots", "max_length", "penalized", "scales_logprobs"), (_REQUESTS_PER_CALL,))
    return Layout({**per_request, "settings": (_REQUESTS_PER_CALL, SETTINGS_WIDTH), "pages": (_PAGES_PER_CALL, 3)})


def no_updates(config: SchedulerConfig) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A buffer and its parts, all padding: the slots are out of range."""
    buffer, parts = update_layout().allocate()
    parts["slots"][:] = config.max_running
    parts["pages"][:] = config.max_running
    return buffer, parts


def pack_updates(
    admitted: Sequence[Request], new_pages: Sequence[tuple[int, int, int]], config: SchedulerConfig
) -> Iterator[np.ndarray]:
    """A step's changes, in chunks of one shape."""
    while admitted or new_pages:
        buffer, parts = no_updates(config)
        for row, request in enumerate(admitted[:_REQUESTS_PER_CALL]):
            parts["slots"][row] = request.index
            parts["max_length"][row] = request.max_len
            parts["penalized"][row] = request.sampling.penalized
            parts["scales_logprobs"][row] = request.sampling.params.logprobs_mode == "scaled"
            parts["settings"][row] = pack_settings(request.sampling)
        if pages := new_pages[:_PAGES_PER_CALL]:
            parts["pages"][: len(pages)] = pages
        yield buffer
        admitted = admitted[_REQUESTS_PER_CALL:]
        new_pages = new_pages[_PAGES_PER_CALL:]


def apply_updates(state: RequestState, buffer: Array) -> RequestState:
    parts = update_layout().split(buffer)
    slots = parts["slots"]
    page_slots, columns, pages = parts["pages"].T
    return state._replace(
        length=state.length.at[slots].set(0, mode="drop"),
        max_length=state.max_length.at[slots].set(parts["max_length"], mode="drop"),
        penalized=state.penalized.at[slots].set(parts["penalized"], mode="drop"),
        scales_logprobs=state.scales_logprobs.at[slots].set(parts["scales_logprobs"], mode="drop"),
        settings=state.settings.at[slots].set(parts["settings"], mode="drop"),
        page_table=state.page_table.at[page_slots, columns].set(pages, mode="drop"),
    )


def commit(state: RequestState, slots: Array, positions: Array, tokens: Array) -> RequestState:
    """Appends `tokens [R]` at `positions [R]`. A token of -1 is skipped."""
    slots = jnp.where(tokens < 0, len(state.length), slots)
    return state._replace(
        length=state.length.at[slots].max(positions + 1, mode="drop"),
        recent=state.recent.at[slots, positions % MAX_DEPTH].set(tokens, mode="drop"),
    )
