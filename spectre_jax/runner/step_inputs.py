"""Lays out a ragged step on the device, from the requests' state and the drafts that were chosen.

S  sequences in the step        T  nodes in the step        R  rows that a step can sample
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch
from spectre_jax.core.tree import MAX_DEPTH, ROOT
from spectre_jax.runner.buffers import Layout
from spectre_jax.runner.device_state import RequestState
from spectre_jax.runner.draft_selection import DraftNodes, Drafts
from spectre_jax.runner.packing import forward_layout

PADDING = -1  # as a row's sequence
NOT_FINITE = 2**31 - 1  # as a sampled token
_DECODE = -1  # as a sequence's start: wherever the device has got to


class LogitRows(NamedTuple):
    """The nodes that are sampled from: each sequence's last token, and then its draft. Each field is int32 `[R]`.

    They travel as one array `[fields, R]`, which the host reads too.
    """

    sequence: Any  # an index into `Batch.sampled`, or PADDING
    slot: Any
    source: Any  # of the sequence's draft
    rank: Any  # within the draft, or ROOT
    token: Any
    parent: Any  # a row; a root is its own parent
    mask: Any  # as in `DraftNodes`
    prob: Any  # as bits
    position: Any  # of the token that is sampled after it
    kv_slot: Any  # where the pass writes its KV
    accepted_kv_slot: Any  # where plain decoding would have


@functools.cache
def step_layout(nodes: int, config: SchedulerConfig) -> Layout:
    sequences = min(nodes, config.max_running)
    return Layout({**dict.fromkeys(("slots", "starts", "counts", "sampled"), (sequences,)), "tokens": (nodes,)})


def pack_step(batch: Batch, nodes: int, config: SchedulerConfig) -> np.ndarray:
    """Decodes come first. `tokens` has those of the prefill chunks, end to end."""
    buffer, parts = step_layout(nodes, config).allocate()
    decodes = len(batch.decodes)
    parts["slots"][:decodes] = [request.index for request in batch.decodes]
    parts["starts"][:decodes] = _DECODE
    parts["counts"][:decodes] = 1
    parts["sampled"][: len(batch.sampled)] = True
    tokens: list[int] = []
    for row, (request, start, end, _) in enumerate(batch.prefills, decodes):
        parts["slots"][row] = request.index
        parts["starts"][row] = start
        parts["counts"][row] = end - start
        tokens += request.sequence.tokens[start:end]
    parts["tokens"][: len(tokens)] = tokens
    return buffer


def prepare_step(
    nodes: int, config: SchedulerConfig, state: RequestState, drafts: Drafts, buffer: Array
) -> tuple[Array, Array]:
    """Returns the input of `forward`, and the step's `LogitRows`."""
    parts = step_layout(nodes, config).split(buffer)
    slots = parts["slots"]
    decodes = parts["starts"] == _DECODE
    length = state.length[slots]
    # The host may not know yet that the last pass took a request to its length limit.
    ended = decodes & (length >= state.max_length[slots])
    known = jnp.where(ended, 0, parts["counts"])  # [S], the tokens that are not guesses
    start = jnp.where(decodes, length - 1, parts["starts"])
    end = start + known
    drafted = jnp.where(decodes & ~ended, drafts.counts[slots], 0)
    page_table = state.page_table[slots]

    kv_slot = functools.partial(kv_slots, page_table, config=config)

    def draft_nodes(sequence: Array, rank: Array) -> DraftNodes:
        """Zeros where `rank` is negative."""
        return DraftNodes(*jnp.where(rank < 0, 0, drafts.nodes.at[:, slots[sequence], rank].get(mode="clip")))

    node_counts = known + drafted
    sequence, offset, live = ragged(node_counts, nodes)
    rank = jnp.where(live, offset - known[sequence], ROOT)
    draft = draft_nodes(sequence, rank)
    last_token = state.recent[slots, start % MAX_DEPTH]
    chunk_starts = _starts(jnp.where(decodes, 0, known))
    prompt_token = parts["tokens"].at[chunk_starts[sequence] + offset].get(mode="clip")
    known_token = jnp.where(decodes[sequence], last_token[sequence], prompt_token)
    prefix = jnp.where(live, jnp.minimum(start[sequence] + offset + 1, end[sequence]), 0)
    forward = {
        "tokens": jnp.where(live, jnp.where(rank < 0, known_token, draft.tokens), 0),
        "positions": jnp.maximum(prefix - 1 + draft.depths, 0),
        "slot_mapping": kv_slot(sequence, start[sequence] + offset, live),
        "prefix": prefix,
        "ancestors": jnp.pad(draft.masks[:, None], ((0, 0), (0, config.tree_slots // 32 - 1))),
        "node_counts": node_counts,
        "page_table": page_table,
    }

    row = jnp.arange(config.verified_rows)
    sequence, offset, live = ragged(jnp.where(ended, 0, parts["sampled"] * (1 + drafted)), len(row))
    rank = jnp.where(live, offset - 1, ROOT)
    draft = draft_nodes(sequence, rank)
    position = end[sequence] + draft.depths
    rows = LogitRows(
        sequence=jnp.where(live, sequence, PADDING),
        slot=slots[sequence],
        source=drafts.sources[slots[sequence]],
        rank=rank,
        token=draft.tokens,
        parent=jnp.where(rank < 0, row, row - rank + draft.parents),
        mask=draft.masks,
        prob=draft.probs,
        position=position,
        kv_slot=kv_slot(sequence, end[sequence] + rank, live),
        accepted_kv_slot=kv_slot(sequence, position - 1, live),
    )
    sampled_nodes = jnp.where(live, (_starts(node_counts) + known)[sequence] + rank, 0)
    forward["sampled_nodes"] = jnp.pad(sampled_nodes, (0, config.scored_rows - len(row)))
    return forward_layout(nodes, config).join(forward), jnp.stack(rows)


def kv_slots(page_table: Array, sequence: Array, index: Array, live: Array, config: SchedulerConfig) -> Array:
    """Where in the cache each node's KV lies, given its row of `page_table` and its index within that sequence."""
    page = page_table.at[sequence, index // config.page_size].get(mode="clip")
    return jnp.where(live, page * config.page_size + index % config.page_size, config.no_kv_slot)


def _starts(counts: Array) -> Array:
    return jnp.cumsum(counts) - counts


def ragged(counts: Array, size: int) -> tuple[Array, Array, Array]:
    """Packs runs of `counts [S]` into `size` places. For each place: its run, its offset, and whether it is used."""
    place, starts = jnp.arange(size), _starts(counts)
    run = (place[:, None] >= starts).sum(axis=1) - 1
    return run, place - starts[run], place < counts.sum()
