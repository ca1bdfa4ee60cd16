"""Lays out a ragged step on the device, from the requests' state and the drafts that were chosen.

S  sequences in the step        T  tokens in the step        R  logit rows that a step can have
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.gated_delta.batch import Runs
from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.compile.options import SMALL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch, PrefillChunk
from spectre_jax.core.tree import MAX_DEPTH, ROOT
from spectre_jax.layers.batch import ForwardBatch, forward_batch, kv_slots, run_starts, unpack_counts
from spectre_jax.runner.buffers import Layout
from spectre_jax.runner.programs.merging import DraftNodes
from spectre_jax.runner.programs.program import Context, Register, program
from spectre_jax.runner.programs.requests import REQUESTS, RequestState
from spectre_jax.runner.programs.selection import DRAFTS, Drafts

PADDING = -1  # as a logit row's sequence
_DECODE = -1  # as a sequence's start: wherever the device has got to


class LogitRows(NamedTuple):
    """The tokens that are sampled after: each sequence's last one, and then its draft. Each field is int32 `[R]`.

    They travel as one array `[fields, R]`, which the host reads too.
    """

    sequence: Any  # an index into `Batch.sampled`, or PADDING
    request_index: Any
    source: Any  # of the node; a root has that of its `Drafts`
    rank: Any  # within the draft, or ROOT
    token: Any
    parent: Any  # a row; a root is its own parent
    depth: Any  # 0 for a root
    prob: Any  # as bits
    position: Any  # of the token that is sampled after it
    kv_slot: Any  # where the pass writes its KV
    accepted_kv_slot: Any  # where plain decoding would have


@functools.cache
def _inputs_layout(tokens: int, config: SchedulerConfig) -> Layout:
    sequences = min(tokens, config.max_running)
    per_token = dict.fromkeys(("tokens", "positions", "slot_mapping", "prefix"), (tokens,))
    per_sequence = {"counts": (sequences,), "page_table": (sequences, config.pages_per_sequence)}
    ancestors = (tokens, config.tree_slots // 32)
    runs = dict.fromkeys(Runs._fields, (sequences,)) | {"saves": (tokens,)} if config.is_hybrid else {}
    return Layout({**per_token, "ancestors": ancestors, **per_sequence, "sampled": (config.scored_rows,), **runs})


def pack_inputs(batch: ForwardBatch, sampled: Any, config: SchedulerConfig) -> Any:
    """Returns a value for `INPUTS`. `sampled` lists the tokens that get logit rows, by their place in the batch."""
    counts, page_table, prefix, ancestors, _ = batch.ragged
    parts = (*batch[:3], prefix, ancestors.reshape(len(prefix), -1), counts, page_table, sampled, *(batch.runs or ()))
    return _inputs_layout(len(prefix), config).join(parts)


def unpack_inputs(inputs: Array, tokens: int, config: SchedulerConfig) -> tuple[ForwardBatch, Array]:
    parts = _inputs_layout(tokens, config).split(inputs)
    ragged = RaggedBatch(parts["counts"], parts["page_table"], parts["prefix"], parts["ancestors"])
    runs = Runs._make(parts[name] for name in Runs._fields) if config.is_hybrid else None
    return ForwardBatch(parts["tokens"], parts["positions"], parts["slot_mapping"], ragged, runs), parts["sampled"]


INPUTS = Register(lambda context, bucket: context.array((_inputs_layout(bucket, context.config).size,)))
ROWS = Register(lambda context, _: context.array((len(LogitRows._fields), context.config.verified_rows)))


@functools.cache
def chunks_layout(tokens: int, config: SchedulerConfig) -> Layout:
    """Spans of running requests. What a span's flag means is up to the program."""
    per_sequence = dict.fromkeys(("indices", "starts", "counts", "flags"), (min(tokens, config.max_running),))
    # A snapshot's number is never 0, which stands for none.
    snapshots = {"sources": per_sequence["indices"], "saves": (tokens,)} if config.is_hybrid else {}
    return Layout({**per_sequence, "tokens": (tokens,), **snapshots})


def fill_chunks(parts: dict[str, np.ndarray], chunks: Sequence[PrefillChunk], first_row: int = 0) -> None:
    """Writes the chunks' spans from `first_row` on, and their tokens end to end."""
    tokens: list[int] = []
    for row, (request, start, end, _, run) in enumerate(chunks, first_row):
        parts["indices"][row] = request.index
        parts["starts"][row] = start
        parts["counts"][row] = end - start
        if run:
            parts["sources"][row] = 0 if run.source == run.slot else run.source
            for point, snapshot in run.saves:
                parts["saves"][len(tokens) + point - 1 - start] = snapshot
        tokens += request.sequence.tokens[start:end]
    parts["tokens"][: len(tokens)] = tokens


def chunk_runs(parts: dict[str, Array], folded: Array, settled: Array, start: Array, places: Array) -> Runs | None:
    """Returns a hybrid's runs. `places [T]` has each node's place among the chunks' tokens, or is out of range."""
    if "saves" not in parts:
        return None
    slots, saves = parts["indices"], parts["saves"].at[places].get(mode="fill", fill_value=0)
    sources = jnp.where(parts["sources"] > 0, parts["sources"], slots)
    return Runs(slots, sources, folded, settled, start, jnp.where(saves > 0, saves, -1))


def pack_step(batch: Batch, tokens: int, config: SchedulerConfig) -> np.ndarray:
    """Decodes come first. A flag marks each sequence that is sampled after."""
    buffer, parts = chunks_layout(tokens, config).allocate()
    decodes = len(batch.decodes)
    parts["indices"][:decodes] = [request.index for request in batch.decodes]
    parts["starts"][:decodes] = _DECODE
    parts["counts"][:decodes] = 1
    parts["flags"][: len(batch.sampled)] = True
    fill_chunks(parts, batch.prefills, decodes)
    return buffer


@program(
    buckets=lambda config: [size for size in config.buckets if config.serves and not config.prepares_in_pass(size)],
    reads=(REQUESTS, DRAFTS),
    writes=(INPUTS, ROWS),
    clears=(DRAFTS,),
    idle=lambda config, bucket: pack_step(Batch(), bucket, config),
    result=ROWS,
    cpu_options=SMALL_KERNELS,
)
def prepare(context: Context, bucket: int, state: RequestState, drafts: Drafts, buffer: Array) -> tuple[Array, Array]:
    config = context.config
    parts = chunks_layout(bucket, config).split(buffer)
    indices = parts["indices"]
    decodes = parts["starts"] == _DECODE
    length = state.length[indices]
    # The host may not know yet that the last pass took a request to its length limit.
    ended = decodes & (length >= state.max_length[indices])
    known = jnp.where(ended, 0, parts["counts"])  # [S], the tokens that are not drafts
    start = jnp.where(decodes, length - 1, parts["starts"])
    end = start + known
    drafted = jnp.where(decodes & ~ended, drafts.counts[indices], 0)
    page_table = state.page_table[indices]

    def draft_nodes(sequence: Array, rank: Array) -> DraftNodes:
        """Gives zeros where `rank` is negative."""
        return DraftNodes.of(jnp.where(rank[:, None] < 0, 0, drafts.nodes.at[indices[sequence], rank].get(mode="clip")))

    counts = known + drafted
    sequence, offset, live = unpack_counts(counts, bucket)
    rank = jnp.where(live, offset - known[sequence], ROOT)
    draft = draft_nodes(sequence, rank)
    last_token = state.recent[indices, start % MAX_DEPTH]
    chunk_starts = run_starts(jnp.where(decodes, 0, known))
    places = jnp.where(live & ~decodes[sequence], chunk_starts[sequence] + offset, bucket)
    prompt_token = parts["tokens"].at[places].get(mode="clip")
    # A recurrent state leaves out the root, which runs again if its row is unsettled.
    folded, settled = jnp.where(decodes, state.folded[indices], start), jnp.maximum(end - parts["flags"], start)
    known_token = jnp.where(decodes[sequence], last_token[sequence], prompt_token)
    prefix = jnp.minimum(start[sequence] + offset + 1, end[sequence])
    batch = forward_batch(
        config,
        page_table,
        counts,
        jnp.where(rank < 0, known_token, draft.tokens),
        start[sequence] + offset,
        positions=prefix - 1 + draft.depths,
        prefix=prefix,
        ancestors=draft.masks,
        runs=chunk_runs(parts, folded, settled, start, places),
    )

    row = jnp.arange(config.verified_rows)
    sequence, offset, live = unpack_counts(jnp.where(ended, 0, parts["flags"] * (1 + drafted)), len(row))
    rank = jnp.where(live, offset - 1, ROOT)
    draft = draft_nodes(sequence, rank)
    position = end[sequence] + draft.depths
    rows = LogitRows(
        sequence=jnp.where(live, sequence, PADDING),
        request_index=indices[sequence],
        source=jnp.where(rank < 0, drafts.sources[indices[sequence]], draft.sources),
        rank=rank,
        token=draft.tokens,
        parent=jnp.where(rank < 0, row, row - rank + draft.parents),
        depth=draft.depths,
        prob=draft.probs,
        position=position,
        kv_slot=kv_slots(config, page_table, sequence, end[sequence] + rank, live),
        accepted_kv_slot=kv_slots(config, page_table, sequence, position - 1, live),
    )
    sampled = jnp.where(live, (run_starts(counts) + known)[sequence] + rank, 0)
    return pack_inputs(batch, sampled, config), jnp.stack(rows)


@program(
    buckets=lambda config: [size for size in config.buckets if config.prepares_in_pass(size)][-1:],
    reads=(REQUESTS, DRAFTS),
    writes=(ROWS,),
    idle=prepare.idle,
    result=ROWS,
    cpu_options=SMALL_KERNELS,
)
def logit_rows(context: Context, bucket: int, state: RequestState, drafts: Drafts, buffer: Array) -> Array:
    """Tells the host the rows of a short step before its pass starts, so that grammars make their masks meanwhile."""
    assert prepare.function
    return prepare.function(context, bucket, state, drafts, buffer)[1]
