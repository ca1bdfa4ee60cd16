"""Stands in for a model: its tokens come from a trace, and its steps take simulated time."""

from collections.abc import Callable, Iterable

from spectre_jax.core.batch import Expansion, Guesses, Move, RunnerOutput, ScheduledRequest
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.simulation.costs import Cost, Step
from spectre_jax.simulation.trace import Answer, Trace
from spectre_jax.simulation.world import World


class Replay:
    """Has `ModelRunner`'s methods. A request's seed says which of the trace's answers it gets."""

    def __init__(self, trace: Trace, unused_token: int, cost: Cost, world: World) -> None:
        """No answer has a token from `unused_token` up."""
        self.scheduler_config = cost.scheduler_config
        self.busy_seconds = 0.0
        self._answers = trace.answers
        self._unused_token = unused_token
        self._cost = cost
        self._world = world

    def run(self, segments: list[ScheduledRequest], meanwhile: Callable[[], None] = lambda: None) -> list[RunnerOutput]:
        meanwhile()
        sampled = sum(1 + len(segment.draft) for segment in segments if segment.sampling)
        kind = "prefill" if any(segment.count > 1 for segment in segments) else "decode"
        self._spend(kind, [each.sequence for each in segments], sum(each.nodes for each in segments), sampled)
        return [
            RunnerOutput(self._verify(segment, segment.sampling) if segment.sampling else []) for segment in segments
        ]

    def draft(self, jobs: list[tuple[PagedSequence, SamplingMetadata, int]]) -> list[list[int]]:
        self._spend("chain", [job[0] for job in jobs], len(jobs), len(jobs), times=max(job[2] for job in jobs))
        drafts = []
        for sequence, sampling, steps in jobs:
            tokens, first = sequence.tokens[-1:], len(sequence.tokens) + sampling.skipped
            for position in range(first, first + steps):
                tokens.append(self._guesses(sampling, position, tokens[-1])[0][0])
            drafts.append(tokens[1:])
        return drafts

    def grow(self, expansions: list[Expansion]) -> list[Guesses]:
        rows = sum(len(expansion.nodes) for expansion in expansions)
        self._spend("tree", [expansion.sequence for expansion in expansions], rows, rows)
        return [
            _sharpened(
                self._guesses(sampling, len(sequence.tokens) + sampling.skipped + node.depth, node.token), sharpness
            )
            for sequence, sampling, sharpness, nodes in expansions
            for node in nodes
        ]

    def move(self, moves: list[Move]) -> None:
        """There is no KV to move."""

    def _answer(self, sampling: SamplingMetadata) -> Answer:
        return self._answers[sampling.seed % len(self._answers)]

    def _verify(self, segment: ScheduledRequest, sampling: SamplingMetadata) -> list[int]:
        answer = self._answer(sampling)
        due = answer.output[segment.end - len(answer.prompt) :]
        return due[: len(segment.draft.follow(due)) + 1]

    def _guesses(self, sampling: SamplingMetadata, position: int, previous: int) -> Guesses:
        """Off the answer's path nothing was recorded. There the chances are another position's, and no guess holds."""
        answer = self._answer(sampling)
        index = position - len(answer.prompt)
        if index < len(answer.output) and previous == (answer.output[index - 1] if index else answer.prompt[-1]):
            return answer.guesses[index]
        borrowed = answer.guesses[(31 * position + previous) % len(answer.guesses)]
        return list(enumerate((chance for _, chance in borrowed), self._unused_token))

    def _spend(self, kind: str, sequences: Iterable[PagedSequence], rows: int, sampled: int, times: int = 1) -> None:
        contexts = [sequence.computed for sequence in sequences]
        step = Step(kind, self.scheduler_config.bucket(rows), sampled, len(contexts), sum(contexts) // len(contexts))
        seconds = times * self._cost.seconds(step)
        self.busy_seconds += seconds
        self._world.sleep(seconds)


def _sharpened(guesses: Guesses, sharpness: float) -> Guesses:
    """The chance that the guesses leave over is taken to lie on tokens half as likely as the last."""
    chances = [max(chance, 1e-9) for _, chance in guesses]
    others = max(0.0, 1 - sum(chances)) * (chances[-1] / 2) ** (sharpness - 1)
    total = sum(chance**sharpness for chance in chances) + others
    return [(token, chance**sharpness / total) for (token, _), chance in zip(guesses, chances, strict=True)]
