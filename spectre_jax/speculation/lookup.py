"""Prompt lookup: drafts what followed a request's last tokens before, in its own text or in an earlier answer."""

import bisect
import collections
import itertools
import math
import operator
import sys
from collections.abc import Mapping

from spectre_jax.core.batch import Batch, Candidates, Proposal, RunnerOutput, Source
from spectre_jax.core.request import Request, common_prefix
from spectre_jax.core.tree import MAX_CHAIN, MAX_DEPTH, TokenTree
from spectre_jax.speculation.policy.estimates import Acceptance
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import Round
from spectre_jax.speculation.suffix_lookup import AnswerIndex, Match, SuffixLookup

_KINDS = tuple(enumerate((2, 3, 4)))  # each kind of match in a request's own text, with its length
_PRIORS = (0.3, 0.45, 0.6)  # for each kind, the probability that the next token matches too
_WINDOW = 8192  # tokens searched
_SCORED_DEPTH = 7  # tokens of a draft that are scored in hindsight
_SCORED_EACH_ROUND = 4  # requests, where rounds are slow enough not to overlap
_SCORING_GAP = 4  # rounds, where the host's time counts and lookup only backs a drafter up
_MOST_BESIDE_REMOTE = 16  # requests. In a larger batch, the host's time is worth more than their few extra nodes.
_NEGLIGIBLE = 0.01  # a node's probability


class LookupProposer:
    """A `Proposer`. Its chains are merged with any drafter's trees."""

    def __init__(self, policy: ModePolicy, *, alone: bool) -> None:
        """A pinned γ applies only if lookup is `alone`. Beside a drafter, it verifies only the tokens that pay."""
        self._policy = policy
        self._alone = alone
        self._lookup = Lookup()
        self._suffixes = SuffixLookup(AnswerIndex(), across_prompts=policy.overrides.looks_across_prompts)
        self._kinds = self._lookup.kinds + self._suffixes.kinds
        self._turn = self._rounds = 0

    def propose(self, round_: Round, proposal: Proposal) -> Proposal:
        if not self._enabled:
            return proposal
        covered = {each.request for each in proposal.candidates}
        requests = [request for request in round_.requests if request not in covered]
        requests += [request for request in round_.requests if request in covered][:_MOST_BESIDE_REMOTE]
        matches = self._matches(requests, round_.overlapped) if requests else []
        if not matches:
            return proposal
        kinds = [kind for request, kind, _ in matches if request not in covered]
        depths, nodes = self._depths(round_, proposal, collections.Counter(kinds)) if kinds else ({}, 0)

        candidates = list(proposal.candidates)
        probs_of = {kind: _path_probs(self._kinds[kind].probs) for kind in {kind for _, kind, _ in matches}}
        for request, kind, match in matches:
            # Beside a drafter's tree, it competes for that tree's budget.
            depth = round_.costs.draft_tokens - 1 if round_.costs and request in covered else depths.get(kind, 0)
            if round_.local:
                depth = max(depth, round_.local.draft_tokens - 1)
            if depth := min(depth, request.remaining - 1, MAX_CHAIN):
                tokens = request.sequence.tokens
                count = min(depth + request.in_flight * round_.overlapped, MAX_DEPTH)
                if isinstance(match, Match):
                    draft = self._suffixes.draft(match, count)
                else:
                    draft = continuation(tokens, match, count)
                probs, size = probs_of[kind], len(draft)
                chain = TokenTree.chain(draft, probs[:size])
                candidates.append(Candidates(request, Source.LOOKUP, len(tokens), chain, min(depth, size), probs[0]))
        return proposal._replace(candidates=candidates, budget=proposal.budget + nodes)

    def observe(self, round_: Round, batch: Batch) -> None:
        if not self._enabled:
            return
        self._suffixes.record(batch)
        self._rounds += 1
        if round_.overlapped and round_.mode is not Mode.PLAIN and self._rounds % _SCORING_GAP:
            return
        count = min(len(batch.sampled), 1 if round_.overlapped else _SCORED_EACH_ROUND)
        scored = [batch.sampled[(self._turn + offset) % len(batch.sampled)] for offset in range(count)]
        scored = [request for request in scored if request.has_output and not request.finished]
        self._turn += count
        self._lookup.learn(scored)
        self._suffixes.learn(scored)

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        """Does nothing: `observe` scores matches in hindsight, whether or not they were verified."""

    def release(self, request: Request) -> None:
        self._lookup.release(request)
        self._suffixes.release(request)

    def flush(self) -> None:
        """Forgets the earlier answers, and keeps the acceptance rates."""
        self._suffixes.flush()

    @property
    def _enabled(self) -> bool:
        overrides = self._policy.overrides
        return overrides.looks_up and overrides.mode is not Mode.PLAIN

    def _matches(self, requests: list[Request], overlapped: bool) -> list[tuple[Request, int, Match | int]]:
        """Returns each request's match with the most expected tokens, if it has any, and its index in `_kinds`.

        A match in the request's own text is given as how far back it is.
        """
        own_expected = [acceptance.expected() for acceptance in self._lookup.kinds]
        best_own = max(own_expected)
        matches: list[tuple[Request, int, Match | int]] = []
        for request, match in zip(requests, self._suffixes.find(requests), strict=True):
            kind, tokens = 0, 0.0
            if match:  # A step in flight commits at least the first of its tokens.
                kind = len(own_expected) + match.kind
                tokens = self._kinds[kind].expected(match.available - overlapped)
            own = self._lookup.find(request) if tokens < best_own else None
            if own and own_expected[own[0]] >= tokens:
                matches.append((request, *own))
            elif match and tokens:
                matches.append((request, kind, match))
        return matches

    def _depths(self, round_: Round, proposal: Proposal, counts: Mapping[int, int]) -> tuple[dict[int, int], int]:
        """Returns how many nodes to verify for each kind of match, given each kind's count, and their total."""
        kinds = sorted(counts)
        offers = [(counts[kind], self._kinds[kind].probs) for kind in kinds]
        if self._alone and (pinned := self._policy.overrides.draft_tokens):
            depths = [min(pinned - 1, proposal.max_depth)] * len(offers)
        else:
            if round_.overlapped:  # The tokens in flight must follow the match too.
                offers = [(math.ceil(count * probs[0]), probs) for count, probs in offers]
            offers = [(count, _likely(probs) if count else []) for count, probs in offers]
            depths = self._policy.depths_to_verify(offers, round_.batch, proposal.budget, round_.costs)
        total = sum([count * depth for (count, _), depth in zip(offers, depths, strict=True)])
        return dict(zip(kinds, depths, strict=True)), total


class Lookup:
    """Searches a request's own text. Tokens are kept as the characters of a string, so a search is one `rfind`."""

    def __init__(self) -> None:
        self.kinds = [Acceptance(prior) for prior in _PRIORS]  # by length of match
        self._texts: dict[int, tuple[str, int]] = {}  # by request id: its last tokens, and its length then

    def find(self, request: Request, back: int = 0) -> tuple[int, int] | None:
        """Returns the kind and the distance of the longest, latest match, ignoring the last `back` tokens."""
        text = self._text(request)
        end, found = len(text) - back, None
        limit = end - 1
        for kind, length in _KINDS:
            start = text.rfind(text[end - length : end], 0, limit) if length < end else -1
            if start < 0:
                break
            limit = start + length
            found = (kind, end - limit)
        return found

    def learn(self, requests: list[Request]) -> None:
        """Scores in hindsight what lookup would have drafted for a few requests, so it needs no verify to improve."""
        for request in requests:
            tokens = request.sequence.tokens
            end = len(tokens) - _SCORED_DEPTH
            if end <= request.sampling.prompt_len:
                continue
            if found := self.find(request, _SCORED_DEPTH):
                kind, distance = found
                draft = continuation(tokens[end - distance : end], distance, _SCORED_DEPTH)
                self.kinds[kind].record([(_SCORED_DEPTH, range(common_prefix(draft, tokens[end:])))])

    def release(self, request: Request) -> None:
        self._texts.pop(request.id, None)

    def _text(self, request: Request) -> str:
        tokens = request.sequence.tokens
        text, known = self._texts.get(request.id) or ("", max(0, len(tokens) - _WINDOW))
        if new := tokens[known:]:
            try:
                text += "".join(map(chr, new))
            except ValueError:  # A vocabulary may be larger than Unicode.
                text += "".join([chr(token % sys.maxunicode) for token in new])
            text = text[-_WINDOW:]
            self._texts[request.id] = (text, known + len(new))
        return text


def _likely(probs: list[float]) -> list[float]:
    """Drops the nodes that are too unlikely to be worth the host's time. The first stays: padding may have room."""
    return probs[: max(1, bisect.bisect(probs, -_NEGLIGIBLE, key=operator.neg))]


def _path_probs(probs: list[float]) -> tuple[float, ...]:
    """Extends a chain's probabilities to `MAX_DEPTH` at their last ratio, since its first tokens may be in flight."""
    share = probs[-1] / probs[-2] if probs[-2] else 0.0
    return (
        *probs[:-1],
        *itertools.accumulate([share] * (MAX_DEPTH - len(probs)), operator.mul, initial=probs[-1]),
    )


def continuation(tokens: list[int], distance: int, count: int) -> list[int]:
    """Returns the next `count` tokens, supposing that each repeats the one `distance` before it."""
    start = len(tokens) - distance
    return (tokens[start : start + count] * -(-count // distance))[:count]
