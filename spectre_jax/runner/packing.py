"""The inputs of `forward`, and those that the host packs for a drafter, whose requests have no slot on the device."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Expansion, Move
from spectre_jax.core.request import PagedSequence, SamplingMetadata
from spectre_jax.layers.attention import ForwardBatch
from spectre_jax.runner.buffers import Layout
from spectre_jax.sampling.sampler import Settings

SETTINGS_WIDTH = len(Settings._fields)


@functools.cache
def forward_layout(nodes: int, config: SchedulerConfig) -> Layout:
    sequences = min(nodes, config.max_running)
    per_node = dict.fromkeys(("tokens", "positions", "slot_mapping", "prefix"), (nodes,))
    per_sequence = {"node_counts": (sequences,), "page_table": (sequences, config.pages_per_sequence)}
    ancestors = (nodes, config.tree_slots // 32)
    return Layout({**per_node, "ancestors": ancestors, **per_sequence, "sampled_nodes": (config.scored_rows,)})


def unpack_nodes(parts: dict[str, Array]) -> ForwardBatch:
    batch = RaggedBatch(parts["node_counts"], parts["page_table"], parts["prefix"], parts["ancestors"])
    return ForwardBatch(parts["tokens"], parts["positions"], parts["slot_mapping"], batch)


def _start_forward(
    sequences: Sequence[PagedSequence], counts: Sequence[int], slots: list[int], nodes: int, config: SchedulerConfig
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A buffer and its parts, with the pages filled in. `counts` has each sequence's nodes, `slots` each node's."""
    buffer, parts = forward_layout(nodes, config).allocate()
    table = parts["page_table"]
    for row, sequence in enumerate(sequences):
        table[row, : len(sequence.pages)] = sequence.pages
    parts["node_counts"][: len(counts)] = counts
    columns, offsets = np.divmod(np.array(slots, int), config.page_size)
    pages = table[np.arange(len(counts)).repeat(np.array(counts, int)), columns]
    parts["slot_mapping"][: len(slots)] = pages * config.page_size + offsets
    parts["slot_mapping"][len(slots) :] = config.no_kv_slot
    return buffer, parts


def pack_prefill(chunks: dict[PagedSequence, int], nodes: int, config: SchedulerConfig) -> np.ndarray:
    """For `forward`: each sequence's next uncomputed tokens, of which none is sampled from."""
    tokens: list[int] = []
    positions: list[int] = []
    for sequence, count in chunks.items():
        tokens += sequence.tokens[sequence.computed : sequence.computed + count]
        positions += range(sequence.computed, sequence.computed + count)
    buffer, parts = _start_forward(list(chunks), list(chunks.values()), positions, nodes, config)
    parts["tokens"][: len(tokens)] = tokens
    parts["positions"][: len(tokens)] = positions
    parts["prefix"][: len(tokens)] = parts["positions"][: len(tokens)] + 1
    return buffer


def pack_expansions(expansions: list[Expansion], nodes: int, config: SchedulerConfig) -> np.ndarray:
    """For `forward`. Every node is sampled from."""
    rooted = [(expansion.sequence.computed, node) for expansion in expansions for node in expansion.nodes]
    sequences = [expansion.sequence for expansion in expansions]
    counts = [len(expansion.nodes) for expansion in expansions]
    buffer, parts = _start_forward(sequences, counts, [root + node.slot for root, node in rooted], nodes, config)
    parts["tokens"][: len(rooted)] = [node.token for _, node in rooted]
    parts["positions"][: len(rooted)] = [root + node.depth for root, node in rooted]
    parts["prefix"][: len(rooted)] = [root for root, _ in rooted]
    masks = b"".join(node.mask.to_bytes(config.tree_slots // 8, "little") for _, node in rooted)
    parts["ancestors"][: len(rooted)] = np.frombuffer(masks, "<i4").reshape(len(rooted), -1)
    parts["sampled_nodes"][: len(rooted)] = range(len(rooted))
    return buffer


@functools.cache
def guess_layout(rows: int) -> Layout:
    return Layout({"positions": (rows,), "logit_scale": (rows,), "settings": (rows, SETTINGS_WIDTH)})


def pack_guess(expansions: list[Expansion], rows: int) -> np.ndarray:
    buffer, parts = guess_layout(rows).allocate()
    parts["settings"][:] = GREEDY
    first = 0
    for sequence, sampling, logit_scale, nodes in expansions:
        own = slice(first, first + len(nodes))
        parts["positions"][own] = [sequence.computed + node.depth + 1 + sampling.skipped for node in nodes]
        parts["logit_scale"].view(np.float32)[own] = logit_scale
        parts["settings"][own] = pack_settings(sampling)
        first = own.stop
    return buffer


def pack_moves(moves: list[Move], size: int, config: SchedulerConfig) -> np.ndarray:
    """All the sources, then all the destinations."""
    padded = np.full((2, size), config.no_kv_slot, np.int32)
    padded[:, : len(moves)] = list(zip(*moves, strict=True)) or 0
    return padded.ravel()


@functools.cache
def draft_layout(rows: int, config: SchedulerConfig) -> Layout:
    per_row = dict.fromkeys(("tokens", "positions", "skipped", "steps"), (rows,))
    return Layout({**per_row, "settings": (rows, SETTINGS_WIDTH), "page_table": (rows, config.pages_per_sequence)})


def pack_draft(
    jobs: list[tuple[PagedSequence, SamplingMetadata, int]], rows: int, config: SchedulerConfig
) -> np.ndarray:
    buffer, parts = draft_layout(rows, config).allocate()
    parts["settings"][:] = GREEDY
    for row, (sequence, sampling, steps) in enumerate(jobs):
        parts["tokens"][row] = sequence.tokens[-1]
        parts["positions"][row] = sequence.computed
        parts["skipped"][row] = sampling.skipped
        parts["steps"][row] = steps
        parts["settings"][row] = pack_settings(sampling)
        parts["page_table"][row, : len(sequence.pages)] = sequence.pages
    return buffer


def _settings_row(seed: int, top_k: int, temperature: float, top_p: float, min_p: float) -> np.ndarray:
    """The fields of `Settings`, each as the int32 with its bits."""
    integers = np.array([seed >> 32, seed & 0xFFFFFFFF, max(top_k, 0)], np.uint32)
    return np.concatenate([integers.view(np.int32), np.array([temperature, top_p, min_p], np.float32).view(np.int32)])


GREEDY = _settings_row(0, 0, 0.0, 1.0, 0.0)


def pack_settings(sampling: SamplingMetadata) -> np.ndarray:
    params = sampling.params
    if not params.temperature:  # Leaving out its filters spares the whole batch their cost.
        return GREEDY
    return _settings_row(sampling.seed, params.top_k, params.temperature, params.top_p, params.min_p)


def unpack_settings(packed: Array) -> Settings:
    dtypes = (jnp.uint32, jnp.uint32, jnp.int32, jnp.float32, jnp.float32, jnp.float32)
    return Settings(*(lax.bitcast_convert_type(packed[:, column], dtype) for column, dtype in enumerate(dtypes)))
