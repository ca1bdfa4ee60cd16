"""A request, from admission to its result."""

import copy
import dataclasses
import functools
import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams, tenant_of
from spectre_jax.core.samplers import Sampler
from spectre_jax.core.tree import TokenTree

FinishReason = Literal["stop", "length"]
FIRST_WEIGHT_VERSION = "default"  # as in SGLang


class Run(NamedTuple):
    """What a pass does to one sequence's recurrent state, as in `kernels_pallas.gated_delta.batch.Runs`."""

    slot: int
    source: int
    folded: int
    settled: int
    saves: tuple[tuple[int, int], ...] = ()  # a count of tokens, and the snapshot that gets the state after them


@dataclasses.dataclass(eq=False)
class PagedSequence:
    tokens: list[int]
    computed: int = 0  # leading tokens whose KV is in `pages`
    pages: list[int] = dataclasses.field(default_factory=list)
    digests: list[bytes] = dataclasses.field(default_factory=list)  # of the leading pages offered for reuse
    known_digests: list[bytes] | None = None  # all that were ever computed; None if its tokens may be rewritten
    tenant: bytes = b""  # Only sequences of one tenant share pages.
    draft_computed: int | None = None  # as `computed`, for a local draft model, whose KV has the same page numbers
    # The rest is for a model with recurrent layers.
    folded: int = 0  # leading tokens that its state covers. While a request decodes, only the device keeps count.
    snapshot: int | None = None  # that has this state, until its first pass has read it
    branch_point: int = 0  # where it parts from a cached text that goes on, which may be past any snapshot
    save_points: list[int] | None = None  # the counts of tokens after which its state is worth a snapshot
    unsettled: int = 0  # trailing tokens that no snapshot may cover, since a remote target may take them back

    @property
    def num_uncomputed(self) -> int:
        """Counts the tokens that the model has yet to see. It is 1 while decoding."""
        return len(self.tokens) - self.computed


def common_prefix(left: list[int], right: list[int], known: int = 0) -> int:
    """Returns how many leading tokens two lists share, given that they share the first `known`."""
    end = min(len(left), len(right))
    for index in range(known, end):
        if left[index] != right[index]:
            return index
    return end


@dataclasses.dataclass(frozen=True)
class Logprob:
    """One token's logprob, from the model's own logits unless the request's `logprobs_mode` is "scaled"."""

    value: float
    top: tuple[tuple[int, float], ...] = ()  # token ids and their logprobs, likeliest first
    listed: tuple[tuple[int, float], ...] = ()  # the same for `token_ids_logprob`, in its order


class Grammar(Protocol):
    def masks(self, output: list[int], tree: TokenTree) -> dict[int, np.ndarray]:
        """Returns the tokens that may follow each node and ROOT, as uint32 bits. A free or invalid node has no mask."""

    def failure(self, tokens: list[int]) -> SpectreError | None:
        """Returns why the last of the step's `tokens` was chosen without the mask that it needed, if it was."""


@dataclasses.dataclass(slots=True)
class EngineOutput:
    """What one pass of the target committed for a request."""

    request_id: int
    tokens: list[int]
    finish_reason: FinishReason | Literal["abort"] | None = None
    error: SpectreError | None = None
    logprobs: Sequence[Logprob] = ()  # for each token, if they were asked for
    drafted: int = 0  # tokens that the pass verified
    accepted: int = 0  # those of them that it accepted, up to the request's end
    cached_tokens: int = 0  # prompt tokens whose KV was reused
    prompt_logprobs: Sequence[Logprob] = ()  # for the next of the prompt's tokens after `logprob_start_len`
    weight_version: str = FIRST_WEIGHT_VERSION


@dataclasses.dataclass(frozen=True)
class SamplingMetadata:
    """All that the choice of a sequence's next token depends on, besides the tokens before it."""

    params: SamplingParams
    seed: int  # unsigned, 64 bits
    prompt_len: int = 0
    stop_ids: frozenset[int] = frozenset()
    grammar: Grammar | None = None
    skipped: int = 0  # on a drafter: tokens left out of its context, which the noise's positions still count

    @functools.cached_property
    def penalized(self) -> bool:
        """Tells whether its logits are changed by penalties, a bias or a ban on stopping early."""
        params = self.params
        penalties = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
        return bool(penalties or params.logit_bias or params.min_new_tokens)

    @functools.cached_property
    def special(self) -> bool:
        """Tells whether a step needs more programs for it than the sampler."""
        return self.penalized or self.grammar is not None or self.params.logprobs is not None

    @property
    def needs_raw_logits(self) -> bool:
        """Tells whether it reports logprobs from before its penalties or grammar, which change the logits in place."""
        is_raw = self.params.logprobs is not None and self.params.logprobs_mode == "raw"
        return is_raw and (self.penalized or self.grammar is not None)

    @property
    def scored_positions(self) -> range:
        """Returns the positions whose logits give the prompt's logprobs. Each scores the token after it."""
        start = self.params.logprob_start_len
        return range(0) if start is None else range(start, self.prompt_len - 1)


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    id: int
    sequence: PagedSequence
    sampling: SamplingMetadata
    max_len: int  # of prompt and output together
    cached_tokens: int = 0
    submission: int = 0  # counts up. Requests that came together have the same, and get the same weights.
    # The scheduler keeps the rest.
    index: int | None = None  # its request index: its row of the device's state, while it runs
    pages_wanted: int = 0  # the free pages that it needed, when it last failed to start
    was_overtaken: bool = False  # whether it has lost a turn to prefill, and so is owed the next
    pages_sent: int = 0  # leading entries of its page table that the device has
    decoding: bool = False  # whether all of its prefill has been scheduled
    in_flight: int = 0  # the most tokens that its latest step can add
    scored: int = 0  # prompt logprobs that have been scheduled
    sampler: Sampler = Sampler.BISECTION  # that its next step needs
    bisected: range = range(0)  # the lengths at which it last needed the bisection, for a row that was unsettled
    finished: bool = False
    _prompt_hash: int | None = None

    @property
    def unscored(self) -> range:
        """Returns the positions that a pass must still compute for their logits, even if their KV is cached."""
        return self.sampling.scored_positions[self.scored :]

    @property
    def has_output(self) -> bool:
        return len(self.sequence.tokens) > self.sampling.prompt_len

    @property
    def remaining(self) -> int:
        return self.max_len - len(self.sequence.tokens)

    def isolate(self) -> None:
        """Gives it a salt of its own, so that it shares no page and no output with another, here or on a drafter."""
        params = copy.copy(self.sampling.params)  # `replace` would check every field again, a schema too.
        object.__setattr__(params, "cache_salt", secrets.token_hex())
        self.sampling = dataclasses.replace(self.sampling, params=params)
        self.sequence.tenant = tenant_of(params)

    def prompt_hash(self) -> int:
        if self._prompt_hash is None:
            self._prompt_hash = hash(tuple(self.sequence.tokens[: self.sampling.prompt_len]))
        return self._prompt_hash

    def commit(self, tokens: list[int]) -> EngineOutput:
        """Appends tokens up to the first stop, so that one inside an accepted run acts as in plain decoding."""
        held, stop_ids = self.sequence.tokens, self.sampling.stop_ids
        output = EngineOutput(self.id, tokens, cached_tokens=self.cached_tokens)
        if len(held) + len(tokens) >= self.max_len or not stop_ids.isdisjoint(tokens):
            stop = next((index for index, token in enumerate(tokens) if token in stop_ids), len(tokens))
            output.tokens = tokens[: min(stop + 1, self.remaining)]
            output.finish_reason = "stop" if stop < len(output.tokens) else "length"
        held += output.tokens
        return output
