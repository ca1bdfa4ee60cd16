"""Stands in for the model runner and its device: steps take simulated time, and tokens come from a `Model`."""

import dataclasses
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from spectre_jax.core.batch import NO_SOURCE, Batch, Expansion, Guesses, Move, RunnerOutput, VerifiedNodes
from spectre_jax.core.request import Request, SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.core.tree import NO_DRAFT, TokenTree
from spectre_jax.simulation.costs import Cost, Step
from spectre_jax.simulation.selection import select_drafts
from spectre_jax.simulation.world import World


class Model(Protocol):
    """What stands at `position`, after the token `previous`."""

    def next_token(self, sampling: SamplingMetadata, position: int, previous: int) -> int: ...

    def guesses(self, sampling: SamplingMetadata, position: int, previous: int, sharpness: float) -> Guesses: ...


@dataclasses.dataclass
class SimulatedStep:
    """Has what the engine reads of a `PendingStep`."""

    batch: Batch
    output: RunnerOutput
    ends_at: float
    world: World
    awaits_masks: bool = False

    @property
    def ready(self) -> bool:
        return self.world.now >= self.ends_at


class SimulatedRunner:
    """Has `ModelRunner`'s methods. Like a device, it runs ahead of what the host has committed."""

    def __init__(self, model: Model, cost: Cost, world: World) -> None:
        self.scheduler_config = cost.scheduler_config
        self.model = model
        self.cost = cost
        self.busy_seconds = 0.0
        self._world = world
        self._free_at = 0.0
        self._tokens: dict[int | None, list[int]] = {}  # by slot

    def dispatch(self, batch: Batch) -> SimulatedStep:
        if self.cost.host_seconds:
            self._world.sleep(self.cost.host_seconds)
        self._tokens |= {request.slot: list(request.sequence.tokens) for request in batch.admitted}
        tokens = {request: self._tokens[request.slot] for request in batch.sampled}
        contexts = [len(tokens[request]) - 1 for request in batch.decodes] + [chunk.start for chunk in batch.prefills]
        kind = "prefill" if any(chunk.end - chunk.start > 1 for chunk in batch.prefills) else "decode"
        self._queue(kind, contexts, batch.num_nodes, batch.num_rows)

        drafts = select_drafts(batch.proposal, tokens, self.scheduler_config)
        output, nodes = RunnerOutput([], [], []), []
        for request in batch.sampled:
            source, draft = drafts.get(request, (NO_SOURCE, NO_DRAFT))
            new = self.verify(request, tokens[request], draft) if len(tokens[request]) < request.max_len else []
            tokens[request] += new
            output.tokens.append(new)
            output.drafted.append(len(draft))
            output.sources.append(source)
            path = draft.follow(new[:-1])
            nodes += [(source, rank, chance, rank in path) for rank, chance in enumerate(draft.chances)]
        if nodes:
            output.nodes = VerifiedNodes(*map(np.array, zip(*nodes, strict=True)))
        return SimulatedStep(batch, output, self._free_at, self._world)

    def verify(self, request: Request, tokens: list[int], draft: TokenTree) -> list[int]:
        """The draft's tokens that hold, and then the target's own."""
        new = [self.model.next_token(request.sampling, len(tokens), tokens[-1])]
        while len(draft.follow(new)) == len(new):
            new.append(self.model.next_token(request.sampling, len(tokens) + len(new), new[-1]))
        return new

    def wait(self, step: SimulatedStep) -> None:
        if not step.ready:
            self._world.sleep_until(step.ends_at)

    def collect(self, step: SimulatedStep) -> RunnerOutput:
        return step.output

    def prefill(self, chunks: dict[PagedSequence, int]) -> None:
        self._run("prefill" if max(chunks.values()) > 1 else "decode", chunks, sum(chunks.values()), 0)

    def draft(self, jobs: list[tuple[PagedSequence, SamplingMetadata, int]]) -> list[list[int]]:
        self._run("chain", [job[0] for job in jobs], len(jobs), len(jobs), times=max(job[2] for job in jobs))
        drafts = []
        for sequence, sampling, steps in jobs:
            tokens, first = sequence.tokens[-1:], len(sequence.tokens) + sampling.skipped
            for position in range(first, first + steps):
                tokens.append(self.model.guesses(sampling, position, tokens[-1], 1.0)[0][0])
            drafts.append(tokens[1:])
        return drafts

    def grow(self, expansions: list[Expansion]) -> list[Guesses]:
        rows = sum(len(expansion.nodes) for expansion in expansions)
        self._run("tree", [expansion.sequence for expansion in expansions], rows, rows)
        return [
            self.model.guesses(sampling, len(sequence.tokens) + sampling.skipped + node.depth, node.token, sharpness)
            for sequence, sampling, sharpness, nodes in expansions
            for node in nodes
        ]

    def move(self, moves: list[Move]) -> None:
        """There is no KV to move."""

    def _run(self, kind: str, sequences: Iterable[PagedSequence], rows: int, sampled: int, times: int = 1) -> None:
        self._queue(kind, [sequence.computed for sequence in sequences], rows, sampled, times)
        self._world.sleep_until(self._free_at)

    def _queue(self, kind: str, contexts: list[int], rows: int, sampled: int, times: int = 1) -> None:
        step = Step(kind, self.scheduler_config.bucket(rows), sampled, len(contexts), sum(contexts) // len(contexts))
        seconds = times * self.cost.seconds(step)
        self.busy_seconds += seconds
        self._free_at = max(self._free_at, self._world.now) + seconds
