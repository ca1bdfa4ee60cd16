"""Turns step plans into calls of the compiled programs, and their results into tokens."""

import time
from collections.abc import Callable

import numpy as np

from spectre_jax.core.batch import Call, Expansion, Guesses, Move, RunnerOutput, ScheduledRequest
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.runtime import packing
from spectre_jax.runtime.model_worker import ModelWorker
from spectre_jax.sampling.logprobs import read_logprob
from spectre_jax.sampling.masks import masks_for
from spectre_jax.sampling.penalties import edits_for

_SLOW_STEP_SECONDS = 1.0


class ModelRunner:
    """The caller has reserved the pages."""

    def __init__(self, worker: ModelWorker, announce: Callable[[Call], None] = lambda _: None) -> None:
        """`announce` passes each call on to the other hosts."""
        self.worker = worker
        self.scheduler_config = worker.scheduler_config
        self._announce = announce

    def run(self, segments: list[ScheduledRequest], meanwhile: Callable[[], None] = lambda: None) -> list[RunnerOutput]:
        """`meanwhile` is called once the device has its work."""
        self._forward(segments, self.scheduler_config.bucket(sum([segment.nodes for segment in segments])))
        meanwhile()
        rows = sum(1 + len(segment.draft) for segment in segments if segment.sampling)
        if not rows:
            self.worker.wait()
            return [RunnerOutput([]) for _ in segments]
        chosen, table = self._verify(segments, self.scheduler_config.bucket(rows))

        outcomes, moves, root = [], [], 0
        for segment in segments:
            if not (sampling := segment.sampling):
                outcomes.append(RunnerOutput([]))
                continue
            own = chosen[root : root + 1 + len(segment.draft.tokens)]
            outcome = RunnerOutput([token for token in own if token >= 0])
            if -1 in own[: len(outcome.tokens)]:  # Else they are in place already.
                path = [node for node, token in enumerate(own[1:]) if token >= 0]
                moves += self.scheduler_config.moves(segment.sequence, path, segment.end)
            if (top := sampling.params.logprobs) is not None:
                outcome.logprobs = [read_logprob(table[row], top) for row, t in enumerate(own, root) if t >= 0]
            if sampling.grammar:
                outcome.error = sampling.grammar.failure(outcome.tokens)
            outcomes.append(outcome)
            root += len(own)
        self.move(moves)
        return outcomes

    def grow(self, expansions: list[Expansion]) -> list[Guesses]:
        """What may follow each node."""
        count = sum(len(expansion.nodes) for expansion in expansions)
        rows = self.scheduler_config.bucket(count)
        self._call(Call("forward", rows, packing.pack_expansions(expansions, rows, self.scheduler_config)))
        self._call(Call("logits", rows))
        self._call(Call("guess", rows, packing.pack_guess(expansions, rows)))
        tokens, chances = self.worker.result()[:, :count]
        pairs = zip(tokens.tolist(), chances.view(np.float32).tolist(), strict=True)
        return [list(zip(*pair, strict=True)) for pair in pairs]

    def move(self, moves: list[Move]) -> None:
        """No move may read what an earlier one writes."""
        size = packing.moves_per_call(self.scheduler_config)
        for start in range(0, len(moves), size):
            self._call(Call("compact", size, packing.pack_moves(moves[start : start + size], self.scheduler_config)))

    def draft(self, jobs: list[tuple[PagedSequence, SamplingMetadata, int]]) -> list[list[int]]:
        """Continues each sequence, which has one uncomputed token, by its number of steps."""
        order = sorted(range(len(jobs)), key=lambda index: -jobs[index][2])
        rows = self.scheduler_config.bucket(len(jobs))
        self._call(
            Call("draft", rows, packing.pack_draft([jobs[index] for index in order], rows, self.scheduler_config))
        )
        by_job = self.worker.result().T[np.argsort(order)]
        return [tokens[:steps].tolist() for tokens, (_, _, steps) in zip(by_job, jobs, strict=True)]

    def warm_up(self) -> dict[int, float]:
        """Runs each bucket with no live node, so that a lack of memory shows now. Returns their seconds."""
        seconds, most_rows = {}, self.scheduler_config.verified_rows
        for bucket in self.scheduler_config.buckets:
            for _ in range(2):  # A first call has set-up costs of its own.
                start = time.perf_counter()
                self._forward([], bucket)
                self._verify([], min(bucket, most_rows))
                seconds[bucket] = time.perf_counter() - start
                if seconds[bucket] > _SLOW_STEP_SECONDS:
                    break
        return seconds

    def _forward(self, segments: list[ScheduledRequest], nodes: int) -> None:
        self._call(Call("forward", nodes, packing.pack_forward(segments, nodes, self.scheduler_config)))

    def _verify(self, segments: list[ScheduledRequest], rows: int) -> tuple[list[int], np.ndarray]:
        """Each row's token, or -1 off the accepted paths; and the rows' logprobs, if anyone asked for them."""
        self._call(Call("logits", rows))
        # The host works these out while the device runs the pass.
        edits = (Call("edit", rows, buffer) for buffer in edits_for(segments))
        masks = (Call("mask", rows, buffer) for buffer in masks_for(segments, rows, self.scheduler_config.vocab_size))
        changes = [*edits, *masks]
        for call in (*changes, Call("verify", rows, packing.pack_sample(segments, rows))):
            self._call(call)
        chosen = self.worker.result().tolist()
        if not any(segment.sampling and segment.sampling.params.logprobs is not None for segment in segments):
            return chosen, np.zeros(0)
        if changes:  # They were made in place.
            self._call(Call("logits", rows))
        self._call(Call("logprobs", rows))
        return chosen, self.worker.result()

    def _call(self, call: Call) -> None:
        self._announce(call)
        self.worker.call(call)
