"""A request, from admission to its result."""

import dataclasses
from typing import Literal, Protocol

import numpy as np

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.core.tree import TokenTree

FinishReason = Literal["stop", "length"]


@dataclasses.dataclass(frozen=True)
class Logprob:
    """Of one output token, by the model's own logits: before any penalty, bias, mask or temperature."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # token ids and their logprobs, likeliest first


class Grammar(Protocol):
    def masks(self, output: list[int], tree: TokenTree) -> dict[int, np.ndarray]:
        """The tokens that may follow each node, and ROOT, as uint32 bits. A node that is free or ruled out has none."""

    def failure(self, tokens: list[int]) -> SpectreError | None:
        """Why the last of the step's `tokens` was chosen without the mask that it needed, if it was."""


@dataclasses.dataclass(slots=True)
class EngineOutput:
    """What one pass of the target committed for a request."""

    request_id: int
    tokens: list[int]
    finish_reason: FinishReason | None = None
    error: SpectreError | None = None
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)  # for each token, if they were asked for
    drafted: int = 0  # tokens that the pass verified
    accepted: int = 0  # those of them that it accepted
    cached_tokens: int = 0  # prompt tokens whose KV was reused


@dataclasses.dataclass(frozen=True)
class SamplingMetadata:
    """All that the choice of a sequence's next token depends on, besides the tokens before it."""

    params: SamplingParams
    seed: int  # unsigned, 64 bits
    prompt_len: int = 0
    stop_ids: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    skipped: int = 0  # on a drafter: tokens left out of its context, which the noise's positions still count


@dataclasses.dataclass(eq=False)
class Request:
    id: int
    sequence: PagedSequence
    sampling: SamplingMetadata
    max_len: int  # of prompt and output together
    cached_tokens: int = 0

    @property
    def has_output(self) -> bool:
        return len(self.sequence.tokens) > self.sampling.prompt_len

    @property
    def decoding(self) -> bool:
        return self.sampling.prompt_len <= self.sequence.computed == len(self.sequence.tokens) - 1

    @property
    def remaining(self) -> int:
        return self.max_len - len(self.sequence.tokens)

    def commit(self, tokens: list[int]) -> EngineOutput:
        """Appends tokens one at a time, so that a stop inside an accepted run acts as in plain decoding."""
        held = self.sequence.tokens
        for count, token in enumerate(tokens, start=1):
            held.append(token)
            if token in self.sampling.stop_ids:
                return EngineOutput(self.id, tokens[:count], "stop")
            if len(held) == self.max_len:
                return EngineOutput(self.id, tokens[:count], "length")
        return EngineOutput(self.id, tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """The answer to one prompt."""

    text: str  # without the stop string or stop token
    output_ids: list[int]  # with the token that stopped it
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int  # prompt tokens whose KV was reused
    spec_verify_ct: int  # passes of the target after prefill
    logprobs: list[Logprob] | None = None  # for each of `output_ids`, if they were asked for
