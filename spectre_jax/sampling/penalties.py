"""Penalties, `logit_bias` and the ban on stopping early, from counts that stay on the device.

A request's counts are loaded once, when it is admitted, so a step's cost does not follow the context. A draft node
also counts the tokens on its own path, so a verify sees what plain decoding would have seen.

The functions on arrays run inside a `shard_map` whose `axis` splits the vocabulary.

    M  request indices        V  tokens in a shard of the vocabulary        R  logit rows
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.core.request import Request

_ENTRIES_PER_CALL = 4096
_NO_TOKEN = 1 << 30  # pads a list of tokens
_IN_PROMPT = 1 << 30  # A cell of `counts` has two flags above its count.
_STOPS = 1 << 29
_BANNED = -1e30

PENALTY_SETTINGS_WIDTH = 4
_HEADER = 3 + PENALTY_SETTINGS_WIDTH
LOAD_SIZE = _HEADER + 3 * _ENTRIES_PER_CALL


class PenaltyState(NamedTuple):
    counts: Array  # int32 [M, V], of each token in the output
    biases: Array  # float32 [M, V]
    counted: Array  # int32 [M], the length up to which tokens are in `counts`
    # int32 [M, 4]: the first position at which it may stop; then the bits of the repetition, frequency and
    # presence penalties.
    settings: Array


def pack_loads(request: Request) -> Iterator[np.ndarray]:
    """Packs a request's row of the state into buffers of one shape. The first clears the row."""
    sampling, params = request.sampling, request.sampling.params
    history = np.array(request.sequence.tokens)
    prompt, output = history[: sampling.prompt_len], history[sampling.prompt_len :]
    biased = np.array(list(params.logit_bias), int)
    stops = np.array(list(sampling.stop_ids), int)
    tokens = np.unique(np.concatenate([history, biased, stops]))

    counts = np.bincount(np.searchsorted(tokens, output), minlength=len(tokens))
    counts |= _IN_PROMPT * np.isin(tokens, prompt) | _STOPS * np.isin(tokens, stops)
    biases = np.zeros(len(tokens), np.float32)
    biases[np.searchsorted(tokens, biased)] = list(params.logit_bias.values())
    entries = np.stack([tokens, counts, biases.view(np.int32)])

    first_stop = min(sampling.prompt_len + params.min_new_tokens, request.max_len)
    penalties = np.array([params.repetition_penalty, params.frequency_penalty, params.presence_penalty], np.float32)
    for start in range(0, len(tokens), _ENTRIES_PER_CALL):
        buffer = np.full(LOAD_SIZE, _NO_TOKEN, np.int32)
        buffer[:_HEADER] = np.array([request.index, start == 0, len(history), first_stop, *penalties.view(np.int32)])
        chunk = entries[:, start : start + _ENTRIES_PER_CALL]
        buffer[_HEADER:].reshape(3, -1)[:, : chunk.shape[1]] = chunk
        yield buffer


def load_penalties(state: PenaltyState, buffer: Array, axis: str) -> PenaltyState:
    index, clears, length = buffer[:3]
    tokens, counts, biases = buffer[_HEADER:].reshape(3, -1)
    columns = _columns(tokens, state.counts.shape[1], axis)

    def load(table: Array, values: Array) -> Array:
        row = jnp.where(clears, 0, table[index]).at[columns].set(values, mode="drop")
        return lax.dynamic_update_index_in_dim(table, row, index, 0)

    return PenaltyState(
        load(state.counts, counts),
        load(state.biases, lax.bitcast_convert_type(biases, jnp.float32)),
        state.counted.at[index].set(length),
        state.settings.at[index].set(buffer[3:_HEADER]),
    )


def count_tokens(state: PenaltyState, length: Array, recent: Array, axis: str) -> PenaltyState:
    """Adds the tokens that were committed since the last call, from the ring buffer `recent [M, N]`."""
    indices = jnp.arange(len(length))[:, None]
    positions = state.counted[:, None] + jnp.arange(recent.shape[1])
    tokens = jnp.where(positions < length[:, None], recent[indices, positions % recent.shape[1]], _NO_TOKEN)
    counts = state.counts.at[indices, _columns(tokens, state.counts.shape[1], axis)].add(1, mode="drop")
    return state._replace(counts=counts, counted=jnp.maximum(state.counted, length))


def apply_penalties(
    logits: Array, state: PenaltyState, indices: Array, applies: Array, positions: Array, paths: Array, axis: str
) -> Array:
    """Changes the rows of `logits [R, V]` for which `applies [R]` holds.

    `paths [R, N]` has the draft tokens that lead to each row, among -1s.
    """
    settings = state.settings[indices]
    may_stop = (positions >= settings[:, 0])[:, None]
    repetition, frequency, presence = lax.bitcast_convert_type(settings[:, 1:], jnp.float32).T[..., None]

    def penalized(logits: Array, cells: Array, biases: Array) -> Array:
        counts = cells & (_STOPS - 1)
        factor = jnp.where(cells & ~_STOPS, repetition, 1)
        biases = biases - (frequency * counts + presence * (counts > 0))
        biases = jnp.where(may_stop | (cells & _STOPS == 0), biases, _BANNED)
        changed = jnp.where(logits > 0, logits / factor, logits * factor) + biases
        return jnp.where(applies[:, None], changed, logits)

    rows = jnp.arange(len(logits))[:, None]
    columns = _columns(paths, logits.shape[1], axis)
    repeats = (paths[:, :, None] == paths[:, None, :]).sum(axis=2)
    on_paths = penalized(
        logits.at[rows, columns].get(mode="clip"),
        state.counts.at[indices[:, None], columns].get(mode="clip") + repeats,
        state.biases.at[indices[:, None], columns].get(mode="clip"),
    )
    # The logits are overwritten in place, so the cells above must have been read by then.
    on_paths, logits = lax.optimization_barrier((on_paths, logits))
    return penalized(logits, state.counts[indices], state.biases[indices]).at[rows, columns].set(on_paths, mode="drop")


def _columns(tokens: Array, width: int, axis: str) -> Array:
    """Returns where the tokens lie in this shard. The others get a column that is out of range."""
    columns = tokens - lax.axis_index(axis) * width
    return jnp.where(columns < 0, width, columns)
