"""Calls that run the programs for no request. They write no KV, and change no request's state."""

from collections.abc import Collection, Iterator

import numpy as np

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch, Call, LocalDraft, Proposal
from spectre_jax.runner import local_inputs, packing
from spectre_jax.runner.device_state import no_updates
from spectre_jax.runner.draft_selection import pack_proposal
from spectre_jax.runner.lowerings import Key
from spectre_jax.runner.step_inputs import pack_step
from spectre_jax.sampling.masks import pack_masks
from spectre_jax.sampling.penalties import LOAD_SIZE

NO_BUFFER = np.zeros(0, np.int32)
_LOOP_STEPS = 2  # so that a program's loop runs too


def every_program(config: SchedulerConfig, compiled: Collection[Key]) -> Iterator[Call]:
    """Each program, after those that give it its inputs.

    A program runs while the last step's logits and features are still held. So sizes ascend, and the largest pass
    comes between two sets of the largest logits. For a head it comes again, whole, beside the largest features.
    """
    for nodes in config.buckets:
        yield from idle_pass(nodes, config, "brief_forward")
        if ("pick", nodes) in compiled:
            yield Call("pick", nodes, np.zeros(config.scored_rows, np.int32))
        if nodes in config.coarse_buckets and nodes <= config.scored_rows:
            yield from (call for call in _after_pass(nodes, config) if call[:2] in compiled)
    if config.extends_every_step:
        yield from idle_pass(config.step_nodes, config)
    yield Call("logits", config.scored_rows, NO_BUFFER)
    yield from (call for call in _between_steps(config) if call[:2] in compiled)


def idle_pass(nodes: int, config: SchedulerConfig, forward: str = "forward") -> Iterator[Call]:
    if config.serves:
        yield Call("prepare", nodes, pack_step(Batch(), nodes, config))
    yield Call(forward, nodes, NO_BUFFER if config.serves else packing.pack_prefill({}, nodes, config))
    if config.extends_every_step:
        yield Call("local_extend", nodes, local_inputs.pack_next_token(()))


def _after_pass(rows: int, config: SchedulerConfig) -> Iterator[Call]:
    yield Call("logits", rows, NO_BUFFER)
    yield Call("penalize", rows, NO_BUFFER)
    yield Call("mask", rows, pack_masks([], rows, config.vocab_size))
    yield Call("sample", rows, NO_BUFFER)
    yield Call("logprobs", rows, NO_BUFFER)
    yield Call("guess", rows, packing.pack_guess([], rows))
    yield Call("compact", rows, packing.pack_moves([], rows, config))
    yield Call("draft", rows, packing.pack_draft([], rows, config))


def _between_steps(config: SchedulerConfig) -> Iterator[Call]:
    yield Call("update", 0, no_updates(config)[0])
    yield Call("load_penalties", 0, np.zeros(LOAD_SIZE, np.int32))  # Admitting a request clears the row again.
    for program in ("compact", "local_compact"):
        yield Call(program, config.most_moves, packing.pack_moves([], config.most_moves, config))
    for trees in config.candidate_shapes:
        yield Call("select", trees, pack_proposal(Proposal(), trees, config))
    for nodes in config.coarse_buckets if config.catches_up else ():
        yield Call("local_extend", nodes, local_inputs.pack_chunks((), nodes, config))
    for count in config.local_buckets:
        local = LocalDraft((), _LOOP_STEPS, 1)
        yield Call("local_draft", count, local_inputs.pack_local_draft(Proposal(), local, count, config))
