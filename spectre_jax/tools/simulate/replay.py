"""Stands in for a pair of models, with the tokens of a trace. A request's seed says which answer it gets."""

from spectre_jax.core.batch import TopTokens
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

    def guesses(self, sampling: SamplingMetadata, position: int, previous: int, logit_scale: float) -> TopTokens:
        """Off the answer's path nothing was recorded. There the chances are another position's, and no guess holds."""
        answer = self._answer(sampling)
        index = position - len(answer.prompt)
        if index < len(answer.output) and previous == (answer.output[index - 1] if index else answer.prompt[-1]):
            return _sharpened(answer.guesses[index], logit_scale)
        borrowed = answer.guesses[(31 * position + previous) % len(answer.guesses)]
        return _sharpened(list(enumerate((prob for _, prob in borrowed), self._unused_token)), logit_scale)

    def _answer(self, sampling: SamplingMetadata) -> Answer:
        return self._answers[sampling.seed % len(self._answers)]


def _sharpened(guesses: TopTokens, logit_scale: float) -> TopTokens:
    """The chance that the guesses leave over is taken to lie on tokens half as likely as the last."""
    probs = [max(prob, 1e-9) for _, prob in guesses]
    others = max(0.0, 1 - sum(probs)) * (probs[-1] / 2) ** (logit_scale - 1)
    total = sum(prob**logit_scale for prob in probs) + others
    return [(token, prob**logit_scale / total) for (token, _), prob in zip(guesses, probs, strict=True)]
