"""Penalties, biases and the ban on stopping early, as sparse edits to the logits.

Each row's edits follow from the tokens on its own path through the tree, so a verify sees what plain decoding
would have seen.
"""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.core.batch import ScheduledRequest
from spectre_jax.core.request import SamplingMetadata

EDITS_PER_CALL = 8192
_BANNED = -1e30


def pack_edits(table: np.ndarray) -> np.ndarray:
    """Pads a table of row, token, penalty and bias to one shape, and flattens it into int32 bits.

    No row and token may come twice. Padding has a row that is out of range.
    """
    columns = np.pad(table, ((0, EDITS_PER_CALL - len(table)), (0, 0)), constant_values=2**30).T
    return np.concatenate([columns[:2].ravel().astype(np.int32), columns[2:].ravel().astype(np.float32).view(np.int32)])


def apply_penalties(logits: Array, buffer: Array) -> Array:
    """A penalty divides a positive logit and multiplies a negative one. The bias is added afterwards."""
    (rows, tokens), values = buffer.reshape(2, 2, EDITS_PER_CALL)
    penalties, biases = lax.bitcast_convert_type(values, jnp.float32)
    cells = logits.at[rows, tokens]
    old = cells.get(mode="clip")
    return cells.set(jnp.where(old > 0, old / penalties, old * penalties) + biases, mode="drop")


def edits_for(segments: list[ScheduledRequest]) -> Iterator[np.ndarray]:
    """The edits for a step's sampled rows, in chunks of one shape. Most steps have none."""
    tables, row = [], 0
    for segment in segments:
        if segment.sampling is None:
            continue
        if _edits_logits(segment.sampling, len(segment.sequence.tokens)):
            committed = np.array(segment.sequence.tokens)
            for offset, path in enumerate([(), *segment.draft.paths()]):
                guessed = np.array([segment.draft.tokens[node] for node in path], int)
                tables.append(_row_edits(row + offset, segment.sampling, np.concatenate([committed, guessed])))
        row += 1 + len(segment.draft)
    if tables:
        table = np.concatenate(tables)
        for start in range(0, len(table), EDITS_PER_CALL):
            yield pack_edits(table[start : start + EDITS_PER_CALL])


def _edits_logits(sampling: SamplingMetadata, length: int) -> bool:
    params = sampling.params
    penalised = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    return bool(penalised or params.logit_bias) or length - sampling.prompt_len < params.min_new_tokens


def _row_edits(row: int, sampling: SamplingMetadata, history: np.ndarray) -> np.ndarray:
    params, output = sampling.params, history[sampling.prompt_len :]
    repeated = history if params.repetition_penalty != 1 else history[:0]
    biased = np.array(list(params.logit_bias), int)
    banned = np.array(list(sampling.stop_ids) if len(output) < params.min_new_tokens else [], int)
    tokens = np.unique(np.concatenate([repeated, output, biased, banned]))

    counts = np.bincount(np.searchsorted(tokens, output), minlength=len(tokens))
    biases = -float(params.frequency_penalty) * counts - params.presence_penalty * (counts > 0)
    biases[np.searchsorted(tokens, biased)] += list(params.logit_bias.values())
    biases[np.searchsorted(tokens, banned)] = _BANNED
    penalties = np.where(np.isin(tokens, repeated), params.repetition_penalty, 1.0)
    return np.stack([np.full(len(tokens), row), tokens, penalties, biases], axis=1)
