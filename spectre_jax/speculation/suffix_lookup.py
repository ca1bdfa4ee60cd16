"""Lookup across requests, after suffix decoding (arXiv 2411.04975): a draft is copied from an earlier answer."""

import array
import bisect
import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spectre_jax.core.batch import Batch
from spectre_jax.core.request import Request, common_prefix
from spectre_jax.core.tree import MAX_CHAIN
from spectre_jax.speculation.policy.estimates import Acceptance

CAPACITY = 1 << 20  # tokens, of all tenants together
CONTEXT = 32  # tokens that are kept from before an answer
GRAM = 16  # tokens in the longest key
_OVERHEAD = 96  # what an answer's objects weigh, in tokens, so that many short answers are bounded too

# Each position has four keys: the length of an n-gram, and which of `Origin.scopes` it is hashed with.
# Two tokens say little about any answer, but much about one to the same prompt.
_KEY_LENGTHS, _SCOPES = (GRAM, 6, 4, 2), [0, 1, 0, 1]
_WEIGHTS = np.random.default_rng(0).integers(0, 2**63, (GRAM, len(_KEY_LENGTHS)), np.int64) * 2 + 1
_WEIGHTS *= np.arange(GRAM, 0, -1)[:, None] <= _KEY_LENGTHS
_MIXER = 0x2545F4914F6CDD1D

# An entry of the table is an answer's number, a position in it, and more bits of the key's hash.
_NUMBER_BITS, _POSITION_BITS, _CHECK_BITS = 23, 24, 16
_CHECK = (1 << _CHECK_BITS) - 1

# Acceptance is learnt for each kind of match: a range of lengths, and what the two requests have in common.
_LENGTHS = (2, 4, 8, 16, CONTEXT)  # at which each range starts
_PRIORS = (  # for each kind, the probability that the next token matches too
    (0.2, 0.35, 0.55, 0.7, 0.8),  # another prompt, other noise
    (0.2, 0.4, 0.6, 0.8, 0.9),  # another prompt, the same noise
    (0.4, 0.55, 0.7, 0.8, 0.85),  # the same prompt, other noise
    (0.4, 0.6, 0.75, 0.9, 0.98),  # the same prompt and noise
)
# Every `_INDEXING_GAP` rounds, one in `_INDEXING_SHARES` of the running requests has its new output indexed.
_INDEXING_GAP, _INDEXING_SHARES = 4, 4
_MOST_UNHASHED = 256  # tokens, with each run's first gram, that wait for a query
_QUERIES_PER_ROUND = 16  # roughly
_PADDING = -1  # stands for the tokens before the start of a text


class Origin(NamedTuple):
    """What an answer was generated from."""

    tenant: bytes
    scopes: tuple[int, int]  # signed 64-bit hashes: of the tenant, and of the tenant with the prompt
    noise: tuple[float, int] | None  # the temperature and the seed; None if greedy


@dataclasses.dataclass(slots=True)
class Answer:
    origin: Origin
    tokens: "array.array[int]"  # `CONTEXT` of them, and then the output


class AnswerIndex:
    """Recent answers, and a hash table from their n-grams to where each last stood. Both have a fixed size.

    Nothing here takes time in proportion to an answer's length. An answer is one flat array, so evicting it frees one
    object. Its entries stay in the table until they are overwritten, so a reader must check the tokens that it finds.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.answers: collections.OrderedDict[int, Answer] = collections.OrderedDict()  # by number, oldest first
        self._counts = collections.Counter[bytes]()  # of answers, by tenant
        self._capacity = capacity
        self._size = 0
        self._last_number = 0
        self._table = np.zeros(1 << (len(_KEY_LENGTHS) * capacity - 1).bit_length(), np.int64)
        # Runs of tokens are hashed together, since a NumPy call costs as much as a hundred keys.
        self._runs = array.array("i")
        self._run_headers: list[tuple[int, int, int, int]] = []  # the new tokens, the first's place, and the scopes

    def open(self, origin: Origin, context: list[int]) -> int:
        """Starts an answer after `CONTEXT` tokens, and returns its number, which is never 0."""
        number = self._last_number = self._last_number % ((1 << _NUMBER_BITS) - 1) + 1
        self.answers[number] = Answer(origin, array.array("i", context))
        self._counts[origin.tenant] += 1
        self._grow(len(context) + _OVERHEAD)
        return number

    def has_others(self, tenant: bytes, number: int) -> bool:
        """Tells whether a tenant has any answer besides this one. Most prompts are asked only once."""
        return self._counts.get(tenant, 0) > (number in self.answers)

    def extend(self, number: int, tokens: list[int]) -> None:
        """Appends to an answer that has not been evicted. Its keys enter the table at the next `update`."""
        answer = self.answers[number]
        start = len(answer.tokens)
        answer.tokens.fromlist(tokens)
        self._runs += answer.tokens[start - GRAM :]
        self._run_headers.append((len(tokens), number << _POSITION_BITS | start, *answer.origin.scopes))
        self._grow(len(tokens))

    def update(self, *, least: int = 1) -> None:
        """Hashes the new runs, if they have at `least` so many tokens."""
        if len(self._runs) < least:
            return
        headers, tokens = np.array(self._run_headers, np.int64), np.array(self._runs, np.int64)
        self._runs = array.array("i")
        self._run_headers = []
        counts = headers[:, 0]
        run = np.repeat(np.arange(len(counts)), counts)  # for each new token
        index = np.arange(len(run))
        places = (headers[:, 1] - (np.cumsum(counts) - counts))[run] + index
        grams = tokens[(index + GRAM * run)[:, None] + np.arange(GRAM)]
        indices, checks = self._hash(grams, headers[run, 2:])
        self._table[indices] = places[:, None] << _CHECK_BITS | checks

    def places(self, grams: list[int], scopes: list[int]) -> list[tuple[int, int, int]]:
        """Returns where texts may have stood before: which text, in which answer, and the next token's position.

        For each text, `grams` has its last `GRAM` tokens and `scopes` its two scopes. Hashes collide and answers are
        evicted, so the caller must check the tenant and the tokens.
        """
        self.update()
        indices, checks = self._hash(_matrix(grams, GRAM), _matrix(scopes, 2))
        entries = self._table[indices]
        texts, keys = np.nonzero((entries & _CHECK == checks) & (entries != 0))
        numbers, positions = np.divmod(entries[texts, keys] >> _CHECK_BITS, 1 << _POSITION_BITS)
        return list(zip(texts.tolist(), numbers.tolist(), positions.tolist(), strict=True))

    def clear(self) -> None:
        self.answers.clear()
        self._counts.clear()
        self._size = 0

    def _grow(self, tokens: int) -> None:
        self._size += tokens
        while self._size > self._capacity:
            _, oldest = self.answers.popitem(last=False)
            self._size -= len(oldest.tokens) + _OVERHEAD
            self._counts[oldest.origin.tenant] -= 1
            if not self._counts[oldest.origin.tenant]:
                del self._counts[oldest.origin.tenant]

    def _hash(self, grams: np.ndarray, scopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns table indices and check bits `[N, keys]` for `grams [N, GRAM]` in `scopes [N, 2]`."""
        hashes = grams @ _WEIGHTS + scopes[:, _SCOPES]  # Products wrap around.
        hashes = (hashes ^ hashes >> 32) * _MIXER
        return hashes >> 36 & len(self._table) - 1, hashes >> 20 & _CHECK


def _matrix(values: list[int], width: int) -> np.ndarray:
    return np.frombuffer(array.array("q", values), np.int64).reshape(-1, width)


class Match(NamedTuple):
    kind: int
    length: int  # up to `CONTEXT`
    answer: int  # its number in the index
    base: int  # the request's length
    position: int  # in the answer, of the first token to draft
    available: int  # tokens from there on


class _ShadowDraft(NamedTuple):
    """A draft that is never verified, but scored against the tokens that its request goes on to decode."""

    kind: int
    base: int  # the request's length then
    tokens: list[int]


@dataclasses.dataclass(slots=True)
class _State:
    origin: Origin
    indexed: int  # the request's length when its output was last added to the index
    answer: int = 0  # the number that its output has there
    match: Match | None = None
    queried: int = 0  # its length when it last had its turn to query the index
    shadow_drafts: Sequence[_ShadowDraft] = ()


class SuffixLookup:
    """Finds matches in other answers. A request keeps following one, and queries only while its match is short."""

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
        """Returns each request's longest known match in another answer of its tenant.

        In a large batch, requests take turns to query the index. Only long matches pay there, and those can wait.
        """
        states = [self._states.get(request.id) or self._start(request) for request in requests]
        gap = -(-len(requests) // _QUERIES_PER_ROUND)
        queries: list[tuple[list[int], _State]] = []
        for turn, (request, state) in enumerate(zip(requests, states, strict=True), self._rounds):
            tokens, match = request.sequence.tokens, state.match
            if match:
                match = state.match = self._follow(state, match, tokens)
            has_turn = not state.queried or (turn % gap == 0 and state.queried != len(tokens))
            if has_turn and not (match and match.length >= GRAM):
                state.queried = len(tokens)
                if self._index.has_others(state.origin.tenant, state.answer):
                    queries.append((tokens, state))
        if queries:
            self._query(queries)
        return [state.match for state in states]

    def draft(self, match: Match, count: int) -> list[int]:
        """Returns up to `count` draft tokens for a match that has just been found."""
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
        self._index.update(least=_MOST_UNHASHED)

    def learn(self, requests: Sequence[Request]) -> None:
        """Scores the requests' shadow drafts and starts new ones, so acceptance is learnt without any verify."""
        for request, match in zip(requests, self.find(requests), strict=True):
            state = self._states[request.id]
            state.shadow_drafts = [shadow for shadow in state.shadow_drafts if not self._score(shadow, request)]
            if match:
                state.shadow_drafts.append(_ShadowDraft(match.kind, match.base, self.draft(match, MAX_CHAIN)))

    def release(self, request: Request) -> None:
        if state := self._states.pop(request.id, None):
            self._add_output(request, state)
            self._index.update(least=_MOST_UNHASHED)
            for shadow in state.shadow_drafts:
                self._score(shadow, request)

    def flush(self) -> None:
        self._index.clear()

    def _start(self, request: Request) -> _State:
        sampling, tenant = request.sampling, request.sequence.tenant
        if not (tenant or self._across_prompts):
            tenant = b"prompt %d" % request.prompt_hash()
        # Whoever lacks a tenant's salt can't work out which entries of the table its text takes.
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
        """Advances a match over the request's new tokens. Returns None if its answer differs, or ends with them."""
        kind, length, number, base, position, _ = match
        answer, end = self._index.answers.get(number), position + len(tokens) - base
        if not answer or end >= len(answer.tokens) or answer.tokens[position:end].tolist() != tokens[base:]:
            return None
        if length < CONTEXT:
            length = min(length + end - position, CONTEXT)
            kind = _kind(state.origin, answer.origin, length)
        return Match(kind, length, number, len(tokens), end, len(answer.tokens) - end)

    def _query(self, queries: list[tuple[list[int], _State]]) -> None:
        grams: list[int] = []
        scopes: list[int] = []
        for tokens, state in queries:
            grams += _tail(tokens, len(tokens), GRAM)
            scopes += state.origin.scopes
        for text, number, position in self._index.places(grams, scopes):
            self._consider(*queries[text], number, position)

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
        if length == len(tokens) < CONTEXT and theirs[position - 1 - length] == _PADDING:
            length = CONTEXT  # A text that is the same from its start is as good as any long match.
        if length >= _LENGTHS[0]:
            kind = _kind(state.origin, answer.origin, length)
            if not best or (length, kind) > (best.length, best.kind):
                state.match = Match(kind, length, number, len(tokens), position, len(theirs) - position)

    def _score(self, shadow: _ShadowDraft, request: Request) -> bool:
        """Records a shadow draft's outcome if that is known, and tells whether it was."""
        decoded = request.sequence.tokens[shadow.base : shadow.base + len(shadow.tokens)]
        accepted = common_prefix(shadow.tokens, decoded)
        if accepted == len(decoded) < len(shadow.tokens) and not (request.finished and decoded):
            return False
        self.kinds[shadow.kind].record([(len(decoded), range(accepted))])
        return True


def _kind(ours: Origin, theirs: Origin, length: int) -> int:
    relation = 2 * (ours.scopes == theirs.scopes) + (ours.noise == theirs.noise)
    return relation * len(_LENGTHS) + bisect.bisect(_LENGTHS, length) - 1


def _tail(tokens: list[int], end: int, count: int) -> list[int]:
    """Returns the `count` tokens before `end`, padded in front."""
    return [_PADDING] * (count - end) + tokens[max(0, end - count) : end]
