"""The target's side of a SPECTRE round: when to ask for drafts, whether to wait, and what to verify."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

from spectre_jax.core.batch import RunnerOutput, ScheduledRequest, SchedulerConfig
from spectre_jax.core.request import Request
from spectre_jax.core.tree import MAX_NODES, NO_DRAFT, TokenTree
from spectre_jax.speculation.history import Pass
from spectre_jax.speculation.lookup import Lookup, continuation
from spectre_jax.speculation.policy import tuner
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import CostModel, Mode
from spectre_jax.speculation.remote.compression import Compression
from spectre_jax.speculation.remote.drafters import Drafters, DraftSpec
from spectre_jax.speculation.remote.session import DraftLink, Session

_WHOLE_PROMPTS = Compression()


@dataclasses.dataclass
class RoundStats:
    rounds: collections.Counter[Mode] = dataclasses.field(default_factory=collections.Counter)
    wanted_drafts: int = 0  # requests in speculative rounds
    rolled_back: int = 0  # those that began the round without a draft from a drafter
    looked_up: int = 0  # drafts that prompt lookup gave
    waited_seconds: float = 0.0  # for drafters
    rollback: float | None = None  # the latest estimate of r
    threshold: float | None = None  # the latest r*
    shape: tuple[int, int] = (1, 0)  # the latest γ and width


class Speculator:
    """A round is `begin_round`, the start of the target's pass, `meanwhile`, then `end_round`.

    The device is idle during the first and the last, so all that can wait is left to `meanwhile`.
    """

    def __init__(
        self,
        links: Sequence[DraftLink],
        policy: ModePolicy,
        config: SchedulerConfig,
        clock: Callable[[], float],
        compression: Compression = _WHOLE_PROMPTS,
    ) -> None:
        self.stats = RoundStats()
        self.sessions = [Session(link, policy, config, clock) for link in links]
        self.drafters = Drafters(self.sessions, compression)
        self.policy = policy
        self.mode = Mode.PLAIN
        self._config = config
        self._clock = clock
        self._lookup = Lookup()
        self._costs: CostModel | None = None  # None in a plain round
        self._tuned: tuple[tuner.Overrides, CostModel] | None = None  # during the last pass, for this round
        self._drafts_ahead = False
        self._drafts: dict[Request, TokenTree] = {}  # the drafters', by request that wanted one
        self._verified: list[tuple[TokenTree, list[int]]] = []  # to learn from
        self._first_guesses: list[bool] = []

    def begin_round(self, decoding: list[Request], before_waiting: Callable[[], None]) -> dict[Request, TokenTree]:
        """Picks the round's mode, waits as it says, and returns the drafts to verify."""
        self._collect(wait=False)
        costs = self._cost_model(max(1, len(decoding))) if self.drafters.respond else None
        self.mode = self.policy.choose(costs) if costs else Mode.PLAIN
        if decoding:
            self.stats.rounds[self.mode] += 1
        wanting = [request for request in decoding if request.remaining >= 2]  # a draft token, and the target's own
        if costs and self.mode is not Mode.PLAIN:
            self._drafts = self._gather(wanting, costs, before_waiting)
            self._drafts_ahead = self._overlaps(costs) or not decoding
            self._costs, self.stats.shape = costs, (costs.draft_tokens, costs.width)
        else:
            self._drafts_ahead = self.drafters.can_order and bool(decoding) and self.policy.probe_due()
            self._costs, self._drafts, self.stats.shape = None, {}, (1, 0)
        return self._drafts | self._free_drafts(wanting, len(decoding))

    def meanwhile(self, plan: Mapping[Request, ScheduledRequest]) -> None:
        """Sets the drafters to work past the end of this pass, learns from the last, and tunes the next."""
        if not self._costs:
            self._score_probes()
        if self._drafts_ahead:
            self._draft_ahead(plan)
        policy = self.policy
        policy.acceptance.record(
            [(len(draft), draft.follow(tokens[:-1])) for draft, tokens in self._verified]
            + [(1, [0] * held) for held in self._first_guesses]
        )
        self._verified, self._first_guesses = [], []
        if self._looks_up:
            self._lookup.learn(list(plan))
        if self.drafters.respond:
            self._tuned = (policy.overrides, self._tune(sum(1 for segment in plan.values() if segment.sampling) or 1))

    def end_round(self, plan: Mapping[Request, ScheduledRequest], outcomes: list[RunnerOutput], timed: Pass) -> None:
        self.policy.last_step = timed.seconds
        if not timed.prefill:  # A prefill chunk has another cost per node.
            self.policy.target_steps.record(timed.seconds, timed.rows)
        if self._drafts:
            self._verified = [
                (segment.draft, outcome.tokens)
                for (request, segment), outcome in zip(plan.items(), outcomes, strict=True)
                if segment.draft is self._drafts.get(request) and segment.draft.tokens
            ]

    def release(self, request: Request) -> None:
        """Forgets a request that has ended, and tells its drafter to."""
        self.drafters.release(request)
        self._lookup.release(request)
        self._drafts.pop(request, None)

    @property
    def _looks_up(self) -> bool:
        return self.policy.overrides.looks_up and self.policy.overrides.mode is not Mode.PLAIN

    def _cost_model(self, batch: int) -> CostModel:
        overrides, costs = self._tuned or (None, None)
        if not (costs and costs.batch == batch and overrides is self.policy.overrides):
            costs = self._tune(batch)
        self._tuned, self.stats.rollback, self.stats.threshold = None, costs.rollback_ratio, costs.threshold
        return costs

    def _tune(self, batch: int) -> CostModel:
        draft_step = functools.cache(functools.partial(self.drafters.step_seconds, batch))
        return self.policy.tune(batch, draft_step, self.drafters.round_trip())

    def _overlaps(self, costs: CostModel) -> bool:
        """An ordinary round would wait for the drafter twice if drafting ahead outlasted the verify."""
        return self.mode is Mode.PARALLEL or costs.drafting_hides

    def _gather(
        self, wanting: list[Request], costs: CostModel, before_waiting: Callable[[], None]
    ) -> dict[Request, TokenTree]:
        """The drafts that are ready and, in an ordinary round, fresh ones for the requests that rolled back."""
        if wanting and any(session.owes_reply for session in self.sessions):
            before_waiting()
            self._collect(wait=True)
        drafts = {request: self._draft(request, costs.draft_tokens - 1) for request in wanting}
        rolled_back = [request for request, draft in drafts.items() if not draft.tokens]
        self.stats.wanted_drafts += len(wanting)
        self.stats.rolled_back += len(rolled_back)
        if self._drafts_ahead and self._costs:
            self._score_drafting_ahead(self._costs, rolled_back)
        if self.mode is Mode.ORDINARY and rolled_back:
            overrides = self.policy.overrides
            steps = min(overrides.depth or MAX_NODES, costs.draft_tokens - 1)
            specs = (DraftSpec(request, len(request.sequence.tokens), [], steps) for request in rolled_back)
            self.drafters.order(specs, tuner.growth_waited(costs, overrides))
            before_waiting()
            self._collect(wait=True)
            for request in rolled_back:
                drafts[request] = self._draft(request, costs.draft_tokens - 1)
        return drafts

    def _draft(self, request: Request, nodes: int) -> TokenTree:
        """A drafter is not trusted: what is too large, or outside the vocabulary, is dropped."""
        state, overrides = self.drafters.state(request), self.policy.overrides
        if not state:
            return NO_DRAFT
        depth = min(request.remaining - 1, overrides.depth or MAX_NODES)
        return state.draft(nodes=nodes, depth=depth, fan=overrides.fan or MAX_NODES, vocab_size=self._config.vocab_size)

    def _score_drafting_ahead(self, last: CostModel, rolled_back: list[Request]) -> None:
        # A drafter that is always wrong gets no draft verified, and shows only here.
        states = [self.drafters.state(request) for request, draft in self._drafts.items() if not draft.tokens]
        self._first_guesses = [held for each in states if each and (held := each.first_guess_held()) is not None]
        if last.width > 1 and (drafted := len(self._drafts) - len(states)):
            missed = sum(1 for request in rolled_back if self._drafts.get(request))
            self.policy.reach.record(drafted * last.chain_miss, missed, math.log2(last.width))

    def _free_drafts(self, wanting: list[Request], batch: int) -> dict[Request, TokenTree]:
        """For requests that have none: a probe's draft or a looked-up one, as far as it is worth its rows."""
        policy, costs, drafted = self.policy, self._costs, sum(map(len, self._drafts.values()))
        kinds = [*self._lookup.kinds, policy.acceptance]
        found: list[list[tuple[Request, int]]] = [[] for _ in kinds]
        looks_up, has_probes = self._looks_up, not costs and bool(self.sessions)
        for request in wanting:
            if self._drafts.get(request):
                continue
            if has_probes and (state := self.drafters.state(request)) and state.probed and self._draft(request, 1):
                found[-1].append((request, 0))
            elif looks_up and (match := self._lookup.find(request)):
                found[match[0]].append((request, match[1]))
        if not any(found):
            return {}

        most = min((policy.overrides.draft_tokens or MAX_NODES) - 1, policy.overrides.depth or MAX_NODES)
        depths = [most] * len(kinds)
        if self.sessions or not policy.overrides.draft_tokens:
            offers = [(len(requests), kind.chances[:most]) for requests, kind in zip(found, kinds, strict=True)]
            tokens = batch + (drafted * (costs.accept_length - 1) / (costs.draft_tokens - 1) if costs else 0)
            room = tuner.spare_rows(batch, self._config) - drafted
            depths = tuner.worth_verifying(offers, batch + drafted, tokens, room, policy.target_steps.estimate)
        drafts = {
            request: TokenTree.chain(continuation(request.sequence.tokens, distance, min(depth, request.remaining - 1)))
            for requests, depth in zip(found[:-1], depths, strict=False)
            if depth
            for request, distance in requests
        }
        self.stats.looked_up += len(drafts)
        return drafts | {request: self._draft(request, depths[-1]) for request, _ in found[-1]}

    def _draft_ahead(self, plan: Mapping[Request, ScheduledRequest]) -> None:
        """A chain goes on from the end of the draft, as if all of it will hold. A tree grows below all of it."""
        costs, growth, specs = self._costs, None, []
        size = costs.draft_tokens if costs else self._config.draft_tokens
        if costs:
            rows = sum(segment.nodes for segment in plan.values())
            growth = tuner.growth_ahead(costs, self.policy.target_steps.estimate(rows))
        depth = min(self.policy.overrides.depth or size, size - 1)
        for request, segment in plan.items():
            guessed = segment.draft.spine() if costs and not growth else []
            steps = min(len(segment.draft), depth) + 1 + depth if growth else size
            if request.remaining >= len(guessed) + 3:
                specs.append(DraftSpec(request, segment.end, guessed, steps if segment.sampling else 0))
        self.drafters.order(specs, growth, probe=not costs)

    def _collect(self, *, wait: bool) -> None:
        start = self._clock()
        for session in self.sessions:
            session.collect(wait=wait)
        self.stats.waited_seconds += self._clock() - start

    def _score_probes(self) -> None:
        """Nobody waits for a probe. Its guesses are compared with what plain decoding goes on to commit."""
        depth = self._config.draft_tokens - 1
        scores = (state.score_probe(depth) for state in self.drafters.states())
        self.policy.acceptance.record([(depth, range(score)) for score in scores if score is not None])
