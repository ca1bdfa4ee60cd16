"""Stands in for a pair of models, with the tokens of a trace. A request's seed says which answer it gets."""

from spectre_jax.core.batch import Guesses
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.tools.simulate.trace import Answer, Trace


class Replay:
    """A `runner.Model`."""

    def __init__(self, trace: Trace, unused_token: int) -> None:
        """No answer has a token from `unused_token` up."""
        self._answers = trace.answers
        self._unused_token = unused_token

    def next_token(self, sampling: SamplingMetadata, position: int, previous: int) -> int:
        answer = self._answer(sampling)
        return answer.output[position - len(answer.prompt)]

    def guesses(self, sampling: SamplingMetadata, position: int, previous: int, sharpness: float) -> Guesses:
        """Off the answer's path nothing was recorded. There the chances are another position's, and no guess holds."""
        answer = self._answer(sampling)
        index = position - len(answer.prompt)
        if index < len(answer.output) and previous == (answer.output[index - 1] if index else answer.prompt[-1]):
            return _sharpened(answer.guesses[index], sharpness)
        borrowed = answer.guesses[(31 * position + previous) % len(answer.guesses)]
        return _sharpened(list(enumerate((chance for _, chance in borrowed), self._unused_token)), sharpness)

    def _answer(self, sampling: SamplingMetadata) -> Answer:
        return self._answers[sampling.seed % len(self._answers)]


def _sharpened(guesses: Guesses, sharpness: float) -> Guesses:
    """The chance that the guesses leave over is taken to lie on tokens half as likely as the last."""
    chances = [max(chance, 1e-9) for _, chance in guesses]
    others = max(0.0, 1 - sum(chances)) * (chances[-1] / 2) ** (sharpness - 1)
    total = sum(chance**sharpness for chance in chances) + others
    return [(token, chance**sharpness / total) for (token, _), chance in zip(guesses, chances, strict=True)]
