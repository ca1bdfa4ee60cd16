"""Prompt lookup: a draft copied from where the request's last few tokens stood before."""

import collections
import math
import sys
from collections.abc import Mapping

from spectre_jax.core.batch import Batch, Candidates, Proposal, RunnerOutput, Source
from spectre_jax.core.request import Request
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.core.sequence import common_prefix
from spectre_jax.core.tree import TokenTree
from spectre_jax.speculation.policy.estimates import Acceptance
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import Round

_SHORTEST = 2  # tokens that must match
_PRIORS = (0.3, 0.45, 0.6)  # that the next token follows too, for each length of match from there
_WINDOW = 8192  # tokens searched
_SCORED_DEPTH = 7
_SCORED_EACH_ROUND = 4  # requests, where rounds are slow enough not to overlap


class LookupProposer:
    """A `Proposer`, for the requests to which no earlier source gives a draft."""

    def __init__(self, policy: ModePolicy, config: SchedulerConfig, *, alone: bool) -> None:
        """If it is `alone`, a pinned γ is meant for it. Beside a drafter it verifies only what is worth its rows."""
        self._policy = policy
        self._config = config
        self._alone = alone
        self._lookup = Lookup()

    def propose(self, round_: Round, proposal: Proposal) -> Proposal:
        if not self._enabled:
            return proposal
        covered = {each.request for each in proposal.candidates}
        found = ((request, self._lookup.find(request)) for request in self._seekers(round_, covered))
        matches = {request: match for request, match in found if match}
        if not matches:
            return proposal
        counts = collections.Counter(kind for request, (kind, _) in matches.items() if request not in covered)
        depths, nodes = self._depths(round_, proposal, counts)

        candidates = list(proposal.candidates)
        for request, (kind, distance) in matches.items():
            # A stand-in takes the rows of the draft that it replaces.
            depth = round_.costs.draft_tokens - 1 if round_.costs and request in covered else depths[kind]
            if depth := min(depth, request.remaining - 1):
                tokens, lag = request.sequence.tokens, request.in_flight if round_.overlapped else 0
                chain = TokenTree.chain(continuation(tokens, distance, lag + depth))
                hit_rate = self._lookup.kinds[kind].chances[0]
                candidates.append(Candidates(request, Source.LOOKUP, len(tokens), chain, depth, hit_rate))
        return proposal._replace(candidates=candidates, budget=proposal.budget + nodes)

    def observe(self, round_: Round, batch: Batch) -> None:
        if self._enabled:
            self._lookup.learn(batch.sampled, 1 if round_.overlapped else _SCORED_EACH_ROUND)

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        if nodes := output.nodes:
            round_.stats.looked_up += int(((nodes.source == Source.LOOKUP) & (nodes.rank == 0)).sum())

    def release(self, request: Request) -> None:
        self._lookup.release(request)

    @property
    def _enabled(self) -> bool:
        overrides = self._policy.overrides
        return overrides.looks_up and overrides.mode is not Mode.PLAIN

    def _depths(self, round_: Round, proposal: Proposal, counts: Mapping[int, int]) -> tuple[list[int], int]:
        """The nodes to verify for each kind of match, of which there are `counts`; and the budget for all of them."""
        offers = [(counts[kind], acceptance.chances) for kind, acceptance in enumerate(self._lookup.kinds)]
        if self._alone and (pinned := self._policy.overrides.draft_tokens):
            depths = [min(pinned - 1, proposal.max_depth)] * len(offers)
        else:
            if round_.overlapped:  # The tokens in flight must follow the match too.
                offers = [(math.ceil(count * chances[0]), chances) for count, chances in offers]
            depths = self._policy.worth_verifying(offers, round_.batch, proposal.budget, round_.costs)
        return depths, sum(count * depth for (count, _), depth in zip(offers, depths, strict=True))

    def _seekers(self, round_: Round, covered: set[Request]) -> list[Request]:
        """Those without candidates. While a step is in flight any other may turn out to have rolled back, so as many
        of those get a stand-in as the step's count of trees is padded by anyway.
        """
        seekers = [request for request in round_.requests if request not in covered]
        if round_.overlapped and round_.costs:
            room = self._config.candidate_bucket(round_.batch) - round_.batch
            seekers += [request for request in round_.requests if request in covered][:room]
        return seekers


class Lookup:
    """Tokens are kept as the characters of a string, so that a search is one `rfind`."""

    def __init__(self) -> None:
        self.kinds = [Acceptance(prior) for prior in _PRIORS]  # by length of match
        self._texts: dict[int, tuple[str, int]] = {}  # with the number of tokens that each ends at
        self._turn = 0

    def find(self, request: Request, back: int = 0) -> tuple[int, int] | None:
        """The longest, latest match: its kind, and how far back it is. `back` pretends that the last tokens are due."""
        text = self._text(request)
        end, found = len(text) - back, None
        limit = end - 1
        for kind in range(min(len(_PRIORS), end - _SHORTEST)):
            length = _SHORTEST + kind
            start = text.rfind(text[end - length : end], 0, limit)
            if start < 0:
                break
            limit = start + length
            found = (kind, end - limit)
        return found

    def learn(self, requests: list[Request], count: int) -> None:
        """Scores in hindsight what lookup would have drafted for a few requests, so it needs no verify to improve."""
        for _ in range(min(len(requests), count)):
            self._turn += 1
            request = requests[self._turn % len(requests)]
            tokens = request.sequence.tokens
            end = len(tokens) - _SCORED_DEPTH
            if request.finished or end <= request.sampling.prompt_len:
                continue
            if found := self.find(request, _SCORED_DEPTH):
                kind, distance = found
                guessed = continuation(tokens[end - distance : end], distance, _SCORED_DEPTH)
                self.kinds[kind].record([(_SCORED_DEPTH, range(common_prefix(guessed, tokens[end:])))])

    def release(self, request: Request) -> None:
        self._texts.pop(request.id, None)

    def _text(self, request: Request) -> str:
        tokens = request.sequence.tokens
        text, known = self._texts.get(request.id) or ("", max(0, len(tokens) - _WINDOW))
        if known < len(tokens):
            text = (text + "".join([chr(token % sys.maxunicode) for token in tokens[known:]]))[-_WINDOW:]
            self._texts[request.id] = (text, len(tokens))
        return text


def continuation(tokens: list[int], distance: int, count: int) -> list[int]:
    """The next `count` tokens, if each repeats the one `distance` before it."""
    start = len(tokens) - distance
    return (tokens[start : start + count] * -(-count // distance))[:count]
