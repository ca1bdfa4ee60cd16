"""Lays a step's metadata out in flat int32 buffers, so that each program needs one transfer."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.core.batch import Expansion, Move, ScheduledRequest, SchedulerConfig
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.core.tree import depths_and_masks
from spectre_jax.models.decoder import Nodes
from spectre_jax.sampling.sampler import Settings


@dataclasses.dataclass(frozen=True)
class Layout:
    """Named arrays, end to end. The host fills views of a buffer, and the device cuts it the same way."""

    shapes: dict[str, tuple[int, ...]]

    @functools.cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))

    def empty(self) -> np.ndarray:
        return np.zeros(self._ends[-1], np.int32)

    def split(self, buffer: Any) -> dict[str, Any]:
        spans = zip(self.shapes.items(), itertools.pairwise(self._ends), strict=True)
        return {name: buffer[start:end].reshape(shape) for (name, shape), (start, end) in spans}


def nowhere(config: SchedulerConfig) -> int:
    """A cache address past the end, where writes are skipped."""
    return config.num_pages * config.page_size


@functools.cache
def forward_layout(nodes: int, config: SchedulerConfig) -> Layout:
    sequences = min(nodes, config.max_running)
    per_node = dict.fromkeys(("tokens", "positions", "slot_mapping", "prefix"), (nodes,))
    per_sequence = {"node_counts": (sequences,), "page_table": (sequences, config.pages_per_sequence)}
    ancestors = (nodes, config.tree_slots // 32)
    return Layout({**per_node, "ancestors": ancestors, **per_sequence, "sampled_nodes": (config.scored_rows,)})


def _start_forward(
    sequences: list[PagedSequence], counts: list[int], slots: list[int], nodes: int, config: SchedulerConfig
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A buffer and its parts, with the pages filled in. `counts` has each sequence's nodes, `slots` each node's."""
    layout = forward_layout(nodes, config)
    buffer = layout.empty()
    parts = layout.split(buffer)
    table = parts["page_table"]
    for row, sequence in enumerate(sequences):
        table[row, : len(sequence.pages)] = sequence.pages
    parts["node_counts"][: len(counts)] = counts
    columns, offsets = np.divmod(np.array(slots, int), config.page_size)
    parts["slot_mapping"][: len(slots)] = (
        table[np.arange(len(counts)).repeat(counts), columns] * config.page_size + offsets
    )
    parts["slot_mapping"][len(slots) :] = nowhere(config)
    return buffer, parts


def pack_forward(segments: list[ScheduledRequest], nodes: int, config: SchedulerConfig) -> np.ndarray:
    """The device is idle while this runs. So it gathers plain lists, and calls NumPy once for each."""
    counts, ends = [], []
    tokens: list[int] = []
    slots: list[int] = []
    depths: list[int] = []
    masks: list[int] = []
    sampled: list[int] = []
    for segment in segments:
        sequence, count, draft = segment.sequence, segment.count, segment.draft
        end, size = sequence.computed + count, len(draft.tokens)
        counts.append(count + size)
        ends.append(end)
        tokens += sequence.tokens[end - count : end]
        if segment.sampling:
            sampled += range(len(tokens) - 1, len(tokens) + size)
        slots += range(end - count, end + size)
        depths += (zeros := [0] * count)
        masks += zeros
        if size:
            tree_depths, tree_masks = depths_and_masks(draft.parents)
            tokens += draft.tokens
            depths += tree_depths
            masks += tree_masks
    buffer, parts = _start_forward([segment.sequence for segment in segments], counts, slots, nodes, config)
    live, prefix = len(tokens), np.minimum(np.array(slots, int) + 1, np.array(ends, int).repeat(counts))
    parts["tokens"][:live], parts["prefix"][:live], parts["positions"][:live] = tokens, prefix, prefix - 1 + depths
    parts["ancestors"].view(np.uint32)[:live, 0] = masks
    parts["sampled_nodes"][: len(sampled)] = sampled
    return buffer


def pack_expansions(expansions: list[Expansion], nodes: int, config: SchedulerConfig) -> np.ndarray:
    """For `forward`. Every node is sampled from."""
    draft_nodes = [
        (expansion.sequence.computed, draft_node) for expansion in expansions for draft_node in expansion.nodes
    ]
    sequences, counts = (
        [expansion.sequence for expansion in expansions],
        [len(expansion.nodes) for expansion in expansions],
    )
    buffer, parts = _start_forward(
        sequences, counts, [root + draft_node.slot for root, draft_node in draft_nodes], nodes, config
    )
    parts["tokens"][: len(draft_nodes)] = [draft_node.token for _, draft_node in draft_nodes]
    parts["positions"][: len(draft_nodes)] = [root + draft_node.depth for root, draft_node in draft_nodes]
    parts["prefix"][: len(draft_nodes)] = [root for root, _ in draft_nodes]
    masks = b"".join(draft_node.mask.to_bytes(config.tree_slots // 8, "little") for _, draft_node in draft_nodes)
    parts["ancestors"][: len(draft_nodes)] = np.frombuffer(masks, "<i4").reshape(len(draft_nodes), -1)
    parts["sampled_nodes"][: len(draft_nodes)] = range(len(draft_nodes))
    return buffer


def unpack_nodes(parts: dict[str, Array]) -> Nodes:
    batch = RaggedBatch(parts["node_counts"], parts["page_table"], parts["prefix"], parts["ancestors"])
    return Nodes(parts["tokens"], parts["positions"], parts["slot_mapping"], batch)


@functools.cache
def sample_layout(rows: int) -> Layout:
    return Layout({"tokens": (rows,), "positions": (rows,), "parents": (rows,), "settings": (rows, 6)})


def pack_sample(segments: list[ScheduledRequest], rows: int) -> np.ndarray:
    """A row for each sampled segment's last token, then one for each node of its tree."""
    layout = sample_layout(rows)
    buffer = layout.empty()
    parts = layout.split(buffer)
    parts["settings"][:] = _GREEDY
    table: list[tuple[int, int, int]] = []
    for segment in segments:
        if segment.sampling:
            draft, root, end = segment.draft, len(table), segment.end
            nodes = zip(draft.tokens, depths_and_masks(draft.parents)[0], draft.parents, strict=True)
            table += [(0, end, root), *((token, end + depth, root + 1 + parent) for token, depth, parent in nodes)]
            if segment.sampling.params.temperature:
                parts["settings"][root : len(table)] = _pack_settings(segment.sampling)
    for name, column in zip(("tokens", "positions", "parents"), zip(*table, strict=True), strict=False):
        parts[name][: len(table)] = column
    return buffer


@functools.cache
def guess_layout(rows: int) -> Layout:
    return Layout({"positions": (rows,), "sharpness": (rows,), "settings": (rows, 6)})


def pack_guess(expansions: list[Expansion], rows: int) -> np.ndarray:
    layout = guess_layout(rows)
    buffer = layout.empty()
    parts = layout.split(buffer)
    parts["settings"][:] = _GREEDY
    first = 0
    for sequence, sampling, sharpness, draft_nodes in expansions:
        own = slice(first, first := first + len(draft_nodes))
        parts["positions"][own] = [
            sequence.computed + draft_node.depth + 1 + sampling.skipped for draft_node in draft_nodes
        ]
        parts["sharpness"].view(np.float32)[own], parts["settings"][own] = sharpness, _pack_settings(sampling)
    return buffer


def moves_per_call(config: SchedulerConfig) -> int:
    return max(config.scored_rows, config.tree_slots)


def pack_moves(moves: list[Move], config: SchedulerConfig) -> np.ndarray:
    """All the sources, then all the destinations."""
    padded = np.full((2, moves_per_call(config)), nowhere(config), np.int32)
    padded[:, : len(moves)] = list(zip(*moves, strict=True)) or 0
    return padded.ravel()


@functools.cache
def draft_layout(rows: int, config: SchedulerConfig) -> Layout:
    per_row = dict.fromkeys(("tokens", "positions", "skipped", "steps"), (rows,))
    return Layout({**per_row, "settings": (rows, 6), "page_table": (rows, config.pages_per_sequence)})


def pack_draft(
    jobs: list[tuple[PagedSequence, SamplingMetadata, int]], rows: int, config: SchedulerConfig
) -> np.ndarray:
    layout = draft_layout(rows, config)
    buffer = layout.empty()
    parts = layout.split(buffer)
    parts["settings"][:] = _GREEDY
    for row, (sequence, sampling, steps) in enumerate(jobs):
        parts["tokens"][row], parts["positions"][row] = sequence.tokens[-1], sequence.computed
        parts["skipped"][row] = sampling.skipped
        parts["steps"][row], parts["settings"][row] = steps, _pack_settings(sampling)
        parts["page_table"][row, : len(sequence.pages)] = sequence.pages
    return buffer


def _settings_row(seed: int, top_k: int, temperature: float, top_p: float, min_p: float) -> np.ndarray:
    """The fields of `Settings`, each as the int32 with its bits."""
    integers = np.array([seed >> 32, seed & 0xFFFFFFFF, max(top_k, 0)], np.uint32)
    return np.concatenate([integers.view(np.int32), np.array([temperature, top_p, min_p], np.float32).view(np.int32)])


_GREEDY = _settings_row(0, 0, 0.0, 1.0, 0.0)


def _pack_settings(sampling: SamplingMetadata) -> np.ndarray:
    params = sampling.params
    if not params.temperature:  # Leaving out its filters spares the whole batch their cost.
        return _GREEDY
    return _settings_row(sampling.seed, params.top_k, params.temperature, params.top_p, params.min_p)


def unpack_settings(packed: Array) -> Settings:
    dtypes = (jnp.uint32, jnp.uint32, jnp.int32, jnp.float32, jnp.float32, jnp.float32)
    return Settings(*(lax.bitcast_convert_type(packed[:, column], dtype) for column, dtype in enumerate(dtypes)))
