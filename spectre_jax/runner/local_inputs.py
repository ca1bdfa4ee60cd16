"""What the host sends to the local source's programs: `local_draft`, and `local_extend`, which keeps its KV current."""

import functools
from collections.abc import Sequence

import numpy as np

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import CatchUp, LocalDraft, PrefillChunk, Proposal
from spectre_jax.runner.buffers import Layout


@functools.cache
def local_draft_layout(requests: int) -> Layout:
    return Layout({"bounds": (6,), "floats": (2,), "slots": (requests,)})


def pack_local_draft(proposal: Proposal, local: LocalDraft, requests: int, config: SchedulerConfig) -> np.ndarray:
    """Padding has a slot that is out of range."""
    buffer, parts = local_draft_layout(requests).allocate()
    parts["bounds"][:] = proposal.budget, proposal.max_depth, proposal.max_fan, local.steps, local.size, local.max_nodes
    parts["floats"].view(np.float32)[:] = local.enough, local.logit_scale
    parts["slots"][:] = config.max_running
    parts["slots"][: len(local.requests)] = [request.index for request in local.requests]
    return buffer


@functools.cache
def extend_layout(nodes: int, config: SchedulerConfig) -> Layout:
    """For a draft model. The host gives the tokens that it knows, and the device may go on `to_the_end`."""
    sequences = min(nodes, config.max_running)
    return Layout({**dict.fromkeys(("slots", "starts", "counts", "to_the_end"), (sequences,)), "tokens": (nodes,)})


def pack_catch_up(catch_up: CatchUp, nodes: int, config: SchedulerConfig) -> np.ndarray:
    spans = zip(catch_up.requests, catch_up.starts, strict=True)
    chunks = [PrefillChunk(request, start, len(request.sequence.tokens), False) for request, start in spans]
    return pack_chunks(chunks, nodes, config, to_the_end=True)


def pack_chunks(
    chunks: Sequence[PrefillChunk], nodes: int, config: SchedulerConfig, *, to_the_end: bool = False
) -> np.ndarray:
    buffer, parts = extend_layout(nodes, config).allocate()
    tokens = [token for request, start, end, _ in chunks for token in request.sequence.tokens[start:end]]
    parts["slots"][: len(chunks)] = [chunk.request.index for chunk in chunks]
    parts["starts"][: len(chunks)] = [chunk.start for chunk in chunks]
    parts["counts"][: len(chunks)] = [chunk.end - chunk.start for chunk in chunks]
    parts["to_the_end"][: len(chunks)] = to_the_end
    parts["tokens"][: len(tokens)] = tokens
    return buffer


def pack_next_token(chunks: Sequence[PrefillChunk]) -> np.ndarray:
    """For a head: the prompt's token after a step's last node, which the device has not seen."""
    unfinished = chunks and not chunks[-1].is_last
    return np.array([chunks[-1].request.sequence.tokens[chunks[-1].end] if unfinished else 0], np.int32)
