"""An acceptance trace: a target's answers, with what is known of a drafter's tokens; and its replay as a model."""

import bisect
import itertools
import random
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from spectre_jax.core.batch import TopTokens
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.tools.bench.files import read_model

_Token = Annotated[int, pydantic.Field(ge=0, lt=1 << 30)]
_TokenAndProb = tuple[_Token, Annotated[float, pydantic.Field(ge=0, le=1.001)]]
_RUNNER_UP_RATE = 0.45  # the probability that a top token is right, if no likelier one is; about SmolLM2's
_ASSUMED_VOCAB = 100_000
_BORROWED = 2  # the weight, in drafts, that a depth gives to the rate of the depth before it


class Answer(pydantic.BaseModel):
    prompt: list[_Token] = pydantic.Field(min_length=1)
    output: list[_Token] = pydantic.Field(min_length=2)
    # For each token of `output`, the drafter's top tokens and their probabilities, given all before it.
    # Only a whole draft model has these.
    guesses: list[Annotated[list[_TokenAndProb], pydantic.Field(min_length=1)]] = []

    @pydantic.model_validator(mode="after")
    def _guesses_each_token(self) -> Self:
        if self.guesses and len(self.guesses) != len(self.output):
            raise ValueError("an answer needs a list of guesses for each token of its output")
        return self


class Tally(pydantic.BaseModel):
    accepted: int = pydantic.Field(ge=0)
    tried: int = pydantic.Field(ge=1)

    @pydantic.model_validator(mode="after")
    def _is_a_share(self) -> Self:
        if self.accepted > self.tried:
            raise ValueError("more tokens are accepted than were tried")
        return self

    @property
    def rate(self) -> float:
        return self.accepted / self.tried


class HeadTallies(pydantic.BaseModel):
    """How often a head was right. Its tokens depend on where a draft began, so they can't be kept by position."""

    by_depth: list[Tally] = pydantic.Field(min_length=1)  # its top token, where all before it in the draft were right
    by_rank: list[Tally] = pydantic.Field(min_length=1)  # each of its top tokens, at a draft's first position

    def probs(self) -> list[list[float]]:
        """Returns, for each depth, the probability that each top token is right.

        Few drafts get deep, so a depth leans on the one before it. Runners-up catch the same share of misses at each.
        """
        rates = [self.by_depth[0].rate]
        for tally in self.by_depth[1:]:
            rates.append((tally.accepted + _BORROWED * rates[-1]) / (tally.tried + _BORROWED))
        first, *others = (tally.rate for tally in self.by_rank[:MAX_FAN])
        shares = [rate / max(1 - first, sum(others), 1e-9) for rate in others]
        return [[rate, *((1 - rate) * share for share in shares)] for rate in rates]


class Trace(pydantic.BaseModel):
    format: Literal[1]
    source: str
    answers: list[Answer] = pydantic.Field(min_length=1)
    head: HeadTallies | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_kind_of_drafter(self) -> Self:
        if len({bool(answer.guesses) for answer in self.answers}) > 1 or (self.head and self.answers[0].guesses):
            raise ValueError("a trace has guesses for every answer, or a head's tallies, or neither")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        return read_model(path, cls, "a trace from `spectre trace`")

    @classmethod
    def assumed(cls, acceptance: float, answers: int, prompt_tokens: int, new_tokens: int) -> Self:
        """Makes up a trace in which no text repeats, and each top-1 token is right with the same probability.

        Real traces do better on both counts, by prompt lookup and by spending nodes where the drafter is in doubt.
        """
        draw = random.Random(0)
        rate = _RUNNER_UP_RATE
        probs = [acceptance, *((1 - acceptance) * rate * (1 - rate) ** n for n in range(MAX_FAN - 1))]

        def answer() -> Answer:
            tokens = draw.choices(range(MAX_FAN, _ASSUMED_VOCAB), k=prompt_tokens + new_tokens)
            ranks = draw.choices(range(MAX_FAN + 1), [*probs, max(0.0, 1 - sum(probs))], k=new_tokens)
            output = tokens[prompt_tokens:]
            guesses = [list(enumerate(probs, token - rank)) for token, rank in zip(output, ranks, strict=True)]
            return Answer.model_construct(prompt=tokens[:prompt_tokens], output=output, guesses=guesses)

        return cls(format=1, source="assumed, and independent", answers=[answer() for _ in range(answers)])

    @property
    def acceptance(self) -> float | None:
        """Returns how often the drafter's top-1 token is right, or None if the trace has only answers."""
        if not self.answers[0].guesses:
            return self.head.by_depth[0].rate if self.head else None
        pairs = [pair for each in self.answers for pair in zip(each.output, each.guesses, strict=True)]
        return sum(token == guesses[0][0] for token, guesses in pairs) / len(pairs)

    @property
    def new_tokens(self) -> int:
        return min(len(answer.output) for answer in self.answers)

    @property
    def vocab_size(self) -> int:
        drafted = (token for answer in self.answers for guesses in answer.guesses for token, _ in guesses)
        return 1 + max(itertools.chain(drafted, (max(answer.prompt + answer.output) for answer in self.answers)))


class Replay:
    """A `runner.Model` that takes its tokens from a trace. A request's seed says which answer it gets."""

    def __init__(self, trace: Trace, unused_token: int) -> None:
        """No answer has a token from `unused_token` up."""
        self._answers = trace.answers
        self._unused_token = unused_token
        self._head_probs = trace.head.probs() if trace.head else []

    def next_token(self, sampling: SamplingMetadata, position: int, previous: int) -> int:
        answer = self._answer(sampling)
        return answer.output[position - len(answer.prompt)]

    def top_tokens(
        self, sampling: SamplingMetadata, position: int, previous: int, depth: int, logit_scale: float
    ) -> TopTokens:
        """Nothing was recorded off the answer's path. There it gives wrong tokens, with borrowed probabilities."""
        answer = self._answer(sampling)
        index = position - len(answer.prompt)
        on_path = index < len(answer.output) and previous == (answer.output[index - 1] if index else answer.prompt[-1])
        if self._head_probs:
            probs = self._head_probs[min(depth, len(self._head_probs) - 1)]
            top = list(enumerate(probs, self._unused_token))
            if on_path:  # The draw goes by the position alone, so that every mode meets the same hard tokens.
                draw = random.Random(sampling.seed << 32 | position).random()
                if (rank := bisect.bisect(list(itertools.accumulate(probs)), draw)) < len(probs):
                    top[rank] = (answer.output[index], probs[rank])
        elif on_path:
            top = answer.guesses[index]
        else:
            borrowed = answer.guesses[(31 * position + previous) % len(answer.guesses)]
            top = list(enumerate((prob for _, prob in borrowed), self._unused_token))
        return _rescaled(top, logit_scale)[:MAX_FAN]

    def _answer(self, sampling: SamplingMetadata) -> Answer:
        return self._answers[sampling.seed % len(self._answers)]


def _rescaled(top_tokens: TopTokens, logit_scale: float) -> TopTokens:
    """Applies a logit scale. The leftover probability is taken to lie on tokens half as likely as the last."""
    probs = [max(prob, 1e-9) for _, prob in top_tokens]
    others = max(0.0, 1 - sum(probs)) * (probs[-1] / 2) ** (logit_scale - 1)
    total = sum(prob**logit_scale for prob in probs) + others
    return [(token, prob**logit_scale / total) for (token, _), prob in zip(top_tokens, probs, strict=True)]
