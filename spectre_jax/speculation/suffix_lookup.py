"""Lookup across requests, after suffix decoding (arXiv 2411.04975): a draft copied from an earlier answer."""

import bisect
import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from spectre_jax.core.batch import Batch
from spectre_jax.core.request import Request, common_prefix
from spectre_jax.core.tree import MAX_DRAFT
from spectre_jax.speculation.answer_index import CONTEXT, GRAM, AnswerIndex, Origin
from spectre_jax.speculation.policy.estimates import Acceptance

_LENGTHS = (2, 4, 8, 16, CONTEXT)  # at which each kind of match starts
_PRIORS = (  # that the next token follows too, for each of those
    (0.2, 0.35, 0.55, 0.7, 0.8),  # another prompt, other noise
    (0.2, 0.4, 0.6, 0.8, 0.9),  # another prompt, the same noise
    (0.4, 0.55, 0.7, 0.8, 0.85),  # the same prompt, other noise
    (0.4, 0.6, 0.75, 0.9, 0.98),  # the same prompt and noise
)
# Running requests' output is indexed every so many rounds, for one in so many of them.
_INDEXING_GAP, _INDEXING_SHARES = 4, 4
_ASKING = 16  # requests in a round, roughly
_BEFORE_THE_TEXT = -1  # as a token


class Match(NamedTuple):
    kind: int
    length: int  # up to `CONTEXT`
    answer: int  # its number in the index
    base: int  # the request's length
    position: int  # in the answer, of the first token to draft
    available: int  # tokens from there on


class _Trial(NamedTuple):
    """A draft that lookup could have made, kept until the request's own tokens show how much of it held."""

    kind: int
    base: int  # the request's length then
    tokens: list[int]


@dataclasses.dataclass(slots=True)
class _State:
    origin: Origin
    indexed: int  # the request's length when its output was last added to the index
    answer: int = 0  # the number that its output has there
    match: Match | None = None
    is_new: bool = True  # whether it has yet to ask the index
    trials: Sequence[_Trial] = ()


class SuffixLookup:
    """A request stays on the answer that it is following, and asks the index only while its match is short."""

    def __init__(self, index: AnswerIndex, *, across_prompts: bool = False) -> None:
        """A request without a salt is drafted only from answers to its own prompt, unless `across_prompts`.

        Otherwise a client could read another's output from which of its drafts were accepted, a token at a time.
        """
        self._across_prompts = across_prompts
        self.kinds = [Acceptance(prior) for prior in itertools.chain(*_PRIORS)]
        self._index = index
        self._states: dict[int, _State] = {}
        self._rounds = 0

    def find(self, requests: Sequence[Request]) -> list[Match | None]:
        """For each request, the longest match known in another answer of its tenant.

        In a large batch they take turns to ask the index. It has rows only for long matches, and those can wait.
        """
        states = [self._states.get(request.id) or self._start(request) for request in requests]
        gap = -(-len(requests) // _ASKING)
        asking: list[tuple[list[int], _State]] = []
        for turn, (request, state) in enumerate(zip(requests, states, strict=True), self._rounds):
            tokens, match = request.sequence.tokens, state.match
            if match:
                match = state.match = self._follow(state, match, tokens)
            if (turn % gap == 0 or state.is_new) and not (match and match.length >= GRAM):
                state.is_new = False
                asking.append((tokens, state))
        if asking:
            self._ask(asking)
        return [state.match for state in states]

    def draft(self, match: Match, count: int) -> list[int]:
        """Up to `count` tokens, of a match that has just been found."""
        return self._index.answers[match.answer].tokens[match.position : match.position + count].tolist()

    def record(self, batch: Batch) -> None:
        """Indexes a share of the running requests' output, so that a rollout can follow one that is ahead of it."""
        self._rounds += 1
        for chunk in batch.prefills:
            if not chunk.request.finished and chunk.request.id not in self._states:
                self._start(chunk.request)
        if self._rounds % _INDEXING_GAP:
            return
        share = self._rounds // _INDEXING_GAP % _INDEXING_SHARES
        for request in batch.decodes:
            if request.id % _INDEXING_SHARES == share and (state := self._states.get(request.id)):
                self._add_output(request, state)
        self._index.update()

    def learn(self, requests: Sequence[Request]) -> None:
        """Scores these requests' earlier trials and starts one more, so the hit rates need no verify to improve."""
        for request, match in zip(requests, self.find(requests), strict=True):
            state = self._states[request.id]
            state.trials = [trial for trial in state.trials if not self._score(trial, request)]
            if match:
                state.trials.append(_Trial(match.kind, match.base, self.draft(match, MAX_DRAFT)))

    def release(self, request: Request) -> None:
        if state := self._states.pop(request.id, None):
            self._add_output(request, state)
            for trial in state.trials:
                self._score(trial, request)

    def flush(self) -> None:
        self._index.clear()

    def _start(self, request: Request) -> _State:
        sampling, tenant = request.sampling, request.sequence.tenant
        if not (tenant or self._across_prompts):
            tenant = b"prompt %d" % request.prompt_hash()
        # Whoever lacks a tenant's salt can't work out which slots of the table its text takes.
        scope = int.from_bytes(hashlib.blake2b(tenant, digest_size=8).digest(), signed=True)
        scopes, temperature = (scope, hash((scope, request.prompt_hash()))), sampling.params.temperature
        origin = Origin(tenant, scopes, (temperature, sampling.seed) if temperature else None)
        state = self._states[request.id] = _State(origin, sampling.prompt_len)
        return state

    def _add_output(self, request: Request, state: _State) -> None:
        tokens, index = request.sequence.tokens, self._index
        if state.indexed == len(tokens):
            return
        if state.answer not in index.answers:  # If its start has been evicted, the rest is a new answer.
            state.answer = index.open(state.origin, _tail(tokens, state.indexed, CONTEXT))
        index.extend(state.answer, tokens[state.indexed :])
        state.indexed = len(tokens)

    def _follow(self, state: _State, match: Match, tokens: list[int]) -> Match | None:
        """The match as it is now, if its answer has the request's newer tokens too, and something after them."""
        kind, length, number, base, position, _ = match
        answer, end = self._index.answers.get(number), position + len(tokens) - base
        if not answer or end >= len(answer.tokens) or answer.tokens[position:end].tolist() != tokens[base:]:
            return None
        if length < CONTEXT:
            length = min(length + end - position, CONTEXT)
            kind = _kind(state.origin, answer.origin, length)
        return Match(kind, length, number, len(tokens), end, len(answer.tokens) - end)

    def _ask(self, asking: list[tuple[list[int], _State]]) -> None:
        grams: list[int] = []
        scopes: list[int] = []
        for tokens, state in asking:
            grams += _tail(tokens, len(tokens), GRAM)
            scopes += state.origin.scopes
        for text, number, position in self._index.places(grams, scopes):
            self._consider(*asking[text], number, position)

    def _consider(self, tokens: list[int], state: _State, number: int, position: int) -> None:
        """Takes a place that the index has named, if its match is longer, or as long and of a likelier kind."""
        best = state.match
        if number == state.answer or (best and best.position == position and best.answer == number):
            return
        answer = self._index.answers.get(number)
        if not answer or answer.origin.tenant != state.origin.tenant or position >= len(answer.tokens):
            return
        theirs, most, length = answer.tokens, min(CONTEXT, len(tokens)), 0
        while length < most and theirs[position - 1 - length] == tokens[-1 - length]:
            length += 1
        if length == len(tokens) < CONTEXT and theirs[position - 1 - length] == _BEFORE_THE_TEXT:
            length = CONTEXT  # A text that is the same from its start is as good as any long match.
        if length >= _LENGTHS[0]:
            kind = _kind(state.origin, answer.origin, length)
            if not best or (length, kind) > (best.length, best.kind):
                state.match = Match(kind, length, number, len(tokens), position, len(theirs) - position)

    def _score(self, trial: _Trial, request: Request) -> bool:
        """Records a trial if its outcome is known, and says whether it was."""
        decoded = request.sequence.tokens[trial.base : trial.base + len(trial.tokens)]
        held = common_prefix(trial.tokens, decoded)
        if held == len(decoded) < len(trial.tokens) and not (request.finished and decoded):
            return False
        self.kinds[trial.kind].record([(len(decoded), range(held))])
        return True


def _kind(ours: Origin, theirs: Origin, length: int) -> int:
    relation = 2 * (ours.scopes == theirs.scopes) + (ours.noise == theirs.noise)
    return relation * len(_LENGTHS) + bisect.bisect(_LENGTHS, length) - 1


def _tail(tokens: list[int], end: int, count: int) -> list[int]:
    """The `count` tokens before `end`, padded in front."""
    return [_BEFORE_THE_TEXT] * (count - end) + tokens[max(0, end - count) : end]
