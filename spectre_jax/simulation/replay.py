"""Stands in for a model: its tokens come from a trace, and its steps take simulated time."""

from collections.abc import Callable, Iterable

from spectre_jax.core.batch import Guesses, Move, Outcome, Segment, Shoot
from spectre_jax.core.request import Sampler
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.simulation.costs import Cost, Step
from spectre_jax.simulation.trace import Answer, Trace
from spectre_jax.simulation.world import World


class Replay:
    """Has `Runner`'s methods. A request's seed says which of the trace's answers it gets."""

    def __init__(self, trace: Trace, unused_token: int, cost: Cost, world: World) -> None:
        """No answer has a token from `unused_token` up."""
        self.limits = cost.limits
        self.busy_seconds = 0.0
        self._answers = trace.answers
        self._unused_token = unused_token
        self._cost = cost
        self._world = world

    def run(self, segments: list[Segment], meanwhile: Callable[[], None] = lambda: None) -> list[Outcome]:
        meanwhile()
        sampled = sum(1 + len(segment.draft) for segment in segments if segment.sampler)
        kind = "prefill" if any(segment.count > 1 for segment in segments) else "decode"
        self._spend(kind, [each.sequence for each in segments], sum(each.nodes for each in segments), sampled)
        return [Outcome(self._verify(segment, segment.sampler) if segment.sampler else []) for segment in segments]

    def draft(self, jobs: list[tuple[PagedSequence, Sampler, int]]) -> list[list[int]]:
        self._spend("chain", [job[0] for job in jobs], len(jobs), len(jobs), times=max(job[2] for job in jobs))
        drafts = []
        for sequence, sampler, steps in jobs:
            tokens, first = sequence.tokens[-1:], len(sequence.tokens) + sampler.skipped
            for position in range(first, first + steps):
                tokens.append(self._guesses(sampler, position, tokens[-1])[0][0])
            drafts.append(tokens[1:])
        return drafts

    def grow(self, shoots: list[Shoot]) -> list[Guesses]:
        rows = sum(len(shoot.buds) for shoot in shoots)
        self._spend("tree", [shoot.sequence for shoot in shoots], rows, rows)
        return [
            _sharpened(self._guesses(sampler, len(sequence.tokens) + sampler.skipped + bud.depth, bud.token), sharpness)
            for sequence, sampler, sharpness, buds in shoots
            for bud in buds
        ]

    def move(self, moves: list[Move]) -> None:
        """There is no KV to move."""

    def _answer(self, sampler: Sampler) -> Answer:
        return self._answers[sampler.seed % len(self._answers)]

    def _verify(self, segment: Segment, sampler: Sampler) -> list[int]:
        answer = self._answer(sampler)
        due = answer.output[segment.end - len(answer.prompt) :]
        return due[: len(segment.draft.follow(due)) + 1]

    def _guesses(self, sampler: Sampler, position: int, previous: int) -> Guesses:
        """Off the answer's path nothing was recorded. There the chances are another position's, and no guess holds."""
        answer = self._answer(sampler)
        index = position - len(answer.prompt)
        if index < len(answer.output) and previous == (answer.output[index - 1] if index else answer.prompt[-1]):
            return answer.guesses[index]
        borrowed = answer.guesses[(31 * position + previous) % len(answer.guesses)]
        return list(enumerate((chance for _, chance in borrowed), self._unused_token))

    def _spend(self, kind: str, sequences: Iterable[PagedSequence], rows: int, sampled: int, times: int = 1) -> None:
        contexts = [sequence.computed for sequence in sequences]
        step = Step(kind, self.limits.bucket(rows), sampled, len(contexts), sum(contexts) // len(contexts))
        seconds = times * self._cost.seconds(step)
        self.busy_seconds += seconds
        self._world.sleep(seconds)


def _sharpened(guesses: Guesses, sharpness: float) -> Guesses:
    """The chance that the guesses leave over is taken to lie on tokens half as likely as the last."""
    chances = [max(chance, 1e-9) for _, chance in guesses]
    others = max(0.0, 1 - sum(chances)) * (chances[-1] / 2) ** (sharpness - 1)
    total = sum(chance**sharpness for chance in chances) + others
    return [(token, chance**sharpness / total) for (token, _), chance in zip(guesses, chances, strict=True)]
