"""Drafts from remote drafters: which drafter gets a request, when to ask for drafts, and whether to wait."""

import collections
import math
from collections.abc import Callable, Iterable

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch, Candidates, Proposal, RunnerOutput, Source
from spectre_jax.core.draft_messages import Growth
from spectre_jax.core.request import Request
from spectre_jax.core.tree import MAX_CHAIN, MAX_DRAFT
from spectre_jax.speculation.policy import tuner
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import CostModel, Mode
from spectre_jax.speculation.proposer import Round, RoundStats, drafts_of, learn_acceptance
from spectre_jax.speculation.remote.request_state import Compression, DraftRequestState, DraftSpec
from spectre_jax.speculation.remote.session import Session

Tips = dict[DraftRequestState, int]  # for each prediction that is still valid, the node that its request has reached
_MAX_COUNTED_DRAFTS = 16  # Counting the nodes of more drafts takes time, and seldom allows a smaller bucket.


class Drafters:
    """All of a target's remote drafters, as one."""

    def __init__(self, sessions: list[Session], compression: Compression) -> None:
        self.sessions = sessions
        self.compression = compression

    @property
    def responds(self) -> bool:
        return any(session.responds for session in self.sessions)

    @property
    def can_send(self) -> bool:
        return any(session.can_send for session in self.sessions)

    def step_seconds(self, batch: int, width: int) -> float:
        """Estimates T_D by the slowest drafter, since a round waits for all of them."""
        sessions = self._in_use()
        return max(session.step_seconds(-(-batch // len(sessions)), width) for session in sessions)

    def round_trip(self, drafted: int) -> float:
        sessions = self._in_use()
        return max(session.round_trip(-(-drafted // len(sessions))) for session in sessions)

    def request_drafts(self, specs: Iterable[DraftSpec], growth: Growth | None, *, probe: bool = False) -> None:
        by_session = collections.defaultdict[Session | None, list[DraftSpec]](list)
        for spec in specs:
            by_session[self._session(spec[0]) or self._assign(spec[0])].append(spec)
        for session, own in by_session.items():
            if session and session.can_send:
                session.send(session.jobs(own, self.compression, probe=probe), growth)

    def release(self, request: Request) -> None:
        if session := self._session(request):
            session.release([request.id])

    def states_of(self, requests: Iterable[Request]) -> list[DraftRequestState]:
        """Returns the states of those of `requests` that a drafter has."""
        ids = [request.id for request in requests]
        return [session.states[id_] for session in self.sessions for id_ in ids if id_ in session.states]

    def states(self) -> list[DraftRequestState]:
        return [state for session in self.sessions for state in session.states.values()]

    def _in_use(self) -> list[Session]:
        return [session for session in self.sessions if session.responds] or self.sessions

    def _assign(self, request: Request) -> Session | None:
        """Gives a request to the least loaded drafter, where it stays until that one's breaker opens."""
        session = min((each for each in self.sessions if each.responds), key=lambda each: each.load, default=None)
        if session:
            session.states[request.id] = DraftRequestState(request)
        return session

    def _session(self, request: Request) -> Session | None:
        for session in self.sessions:
            if request.id in session.states:
                return session
        return None


class RemoteProposer:
    """A `Proposer`. In plain rounds it only probes: it asks for drafts now and then, to see if they would pay."""

    def __init__(
        self, drafters: Drafters, policy: ModePolicy, config: SchedulerConfig, clock: Callable[[], float]
    ) -> None:
        self._drafters = drafters
        self._policy = policy
        self._config = config
        self._clock = clock
        self._drafted_ahead: CostModel | None = None  # the last round's costs, if it drafted ahead
        self._had_draft: dict[Request, bool] = {}  # for each request that wanted one, in the latest round

    def poll(self) -> None:
        for session in self._drafters.sessions:
            session.collect(until=-math.inf)

    def wait_until(self, time: float, stats: RoundStats) -> bool:
        """Waits for the replies that are due, and tells whether there is none left to wait for."""
        start = self._clock()
        for session in self._drafters.sessions:
            session.collect(until=time)
        stats.waited_seconds += self._clock() - start
        return not any(session.owes_reply and session.responds for session in self._drafters.sessions)

    def propose(self, round_: Round, proposal: Proposal) -> Proposal:
        if not (costs := round_.costs):
            return proposal if round_.local else self._propose_probes(round_, proposal)
        size = costs.draft_tokens - 1
        if round_.overlapped:
            states = [state for state in self._drafters.states_of(round_.requests) if state.candidates.tokens]
            nodes = size * costs.expected_drafts(len(states))
        else:
            tips = self._gather(round_, costs)
            states = list(tips)
            nodes = size * len(tips)
            if len(tips) <= _MAX_COUNTED_DRAFTS:
                nodes = sum(_nodes_below(state, tip, size) for state, tip in tips.items())
        return self._offer(proposal, states, size if costs.fixed_size else MAX_DRAFT, nodes)

    def observe(self, round_: Round, batch: Batch) -> None:
        costs = round_.costs
        if not costs:
            self._score_probes()
            drafts_ahead = round_.batch > 0 and self._drafters.can_send and self._policy.probe_due()
        else:
            if round_.overlapped:
                self._score_top1_tokens()
            # An ordinary round would wait for the drafter twice if drafting ahead outlasted the verify.
            drafts_ahead = round_.mode is Mode.PARALLEL or costs.drafting_hides or not round_.batch
        self._drafted_ahead = costs if drafts_ahead else None
        if drafts_ahead:
            self._draft_ahead(round_, batch)

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        if not round_.costs:  # A probe is scored in hindsight.
            return
        remote = Source.REMOTE.value
        size, shared = round_.costs.draft_tokens - 1, not self._policy.overrides.draft_tokens
        learn_acceptance(self._policy.acceptance, drafts_of(Source.REMOTE, output), size, shared=shared)
        if round_.overlapped:  # Only the device has seen who rolled back.
            sources = dict(zip(batch.sampled, output.sources, strict=True))
            self._count_rollbacks(
                round_, {each: sources[each] == remote for each in round_.requests if not each.finished}
            )

    def release(self, request: Request) -> None:
        self._drafters.release(request)
        self._had_draft.pop(request, None)

    def _offer(self, proposal: Proposal, states: list[DraftRequestState], most: int, nodes: int) -> Proposal:
        source, hit_rate = Source.REMOTE, self._policy.acceptance.top1_rate
        candidates = [
            Candidates(each.request, source, each.settled, tree, min(most, len(tree.tokens)), hit_rate)
            for each in states
            if (tree := each.candidates).tokens
        ]
        return proposal._replace(candidates=[*proposal.candidates, *candidates], budget=proposal.budget + nodes)

    def _propose_probes(self, round_: Round, proposal: Proposal) -> Proposal:
        """Offers the drafts that probes have brought, as deep as verifying them pays."""
        probed = [state.request for state in self._drafters.states() if state.probed and state.candidates.tokens]
        states = list(self._tips(request for request in probed if request.decoding and request.remaining >= 2))
        if not states:
            return proposal
        offers = [(len(states), self._policy.acceptance.probs)]
        (depth,) = self._policy.depths_to_verify(offers, round_.batch, proposal.budget, None)
        return self._offer(proposal, states, depth, depth * len(states)) if depth else proposal

    def _gather(self, round_: Round, costs: CostModel) -> Tips:
        """Collects the drafts that are ready. An ordinary round also waits for fresh ones after rollbacks."""
        if round_.requests:
            self.wait_until(math.inf, round_.stats)
        self._score_top1_tokens()
        tips = self._tips(round_.requests)
        self._count_rollbacks(round_, dict.fromkeys(round_.requests, False) | {state.request: True for state in tips})
        rolled_back = [request for request, had_draft in self._had_draft.items() if not had_draft]
        if round_.mode is Mode.ORDINARY and rolled_back:
            overrides = self._policy.overrides
            steps = min(overrides.depth or MAX_CHAIN, costs.draft_tokens - 1)
            specs: Iterable[DraftSpec] = ((request, len(request.sequence.tokens), [], steps) for request in rolled_back)
            self._drafters.request_drafts(specs, tuner.growth_waited(costs, overrides))
            self.wait_until(math.inf, round_.stats)
            tips |= self._tips(rolled_back)
            self._had_draft.update((state.request, True) for state in tips)
        return tips

    def _tips(self, requests: Iterable[Request]) -> Tips:
        return {state: tip for state in self._drafters.states_of(requests) if (tip := state.tip()) is not None}

    def _count_rollbacks(self, round_: Round, has_draft: dict[Request, bool]) -> None:
        rolled_back = [request for request, is_valid in has_draft.items() if not is_valid]
        round_.stats.wanted_drafts += len(has_draft)
        round_.stats.rolled_back += len(rolled_back)
        last, drafted = self._drafted_ahead, sum(self._had_draft.values())
        if last and last.width > 1 and drafted:
            missed = sum(1 for request in rolled_back if self._had_draft.get(request))
            self._policy.branch_odds.record(drafted * last.chain_rollback_prob, missed, math.log2(last.width))
        self._had_draft = has_draft

    def _score_top1_tokens(self) -> None:
        """Scores the drafts that were too wrong to be verified, or a useless drafter would never show as one."""
        if self._drafted_ahead:
            undrafted = [request for request, had_draft in self._had_draft.items() if not had_draft]
            outcomes = (state.top1_was_right() for state in self._drafters.states_of(undrafted))
            self._policy.acceptance.record([(1, [0] * right) for right in outcomes if right is not None])

    def _draft_ahead(self, round_: Round, batch: Batch) -> None:
        """Asks for the next drafts. A chain assumes that this draft is accepted whole; a tree grows below all of it."""
        costs, growth = round_.costs, None
        spines: dict[Request, list[int]] = {}
        steps = costs.draft_tokens if costs else self._config.chain_tokens
        draft_depth = 0  # that a tree must reach past, for a request that may have a draft in this pass
        if costs and costs.width:
            growth = tuner.growth_ahead(costs, self._policy.target_steps.estimate(batch.num_nodes), round_.mode)
            draft_depth = tuner.depth_ahead(costs, self._policy.overrides)
            steps = 1 + draft_depth
        elif costs:
            spines = _spines(batch.proposal, steps - 1)

        specs: list[DraftSpec] = []
        for request in batch.decodes:
            length, assumed = len(request.sequence.tokens), spines.get(request) or []
            if request.max_len - length >= len(assumed) + 3 and not request.finished:
                may_have_draft = round_.overlapped or bool(round_.local) or self._had_draft.get(request, False)
                specs.append((request, length, assumed, steps + draft_depth * may_have_draft))
        for request, _, end, is_last, _ in batch.prefills:
            if request.remaining >= 3:
                specs.append((request, end, [], steps if is_last else 0))
        self._drafters.request_drafts(specs, growth, probe=not costs)

    def _score_probes(self) -> None:
        """Compares the probes' drafts with what plain decoding has gone on to commit."""
        depth = self._config.chain_tokens - 1
        scores = (state.score_probe(depth) for state in self._drafters.states() if state.probed)
        self._policy.acceptance.record([(depth, range(score)) for score in scores if score is not None])


def _nodes_below(state: DraftRequestState, tip: int, most: int) -> int:
    """Returns an upper bound on the nodes that the device will find to verify."""
    if state.candidates.is_chain:
        most = min(most, state.request.remaining - 1)
    return state.candidates.count_below(tip, most)


def _spines(proposal: Proposal, length: int) -> dict[Request, list[int]]:
    """Returns, for each request, the start of the likeliest path that the device can verify."""
    spines = {}
    for request, _, base, tree, max_nodes, _ in proposal.candidates:
        if request not in spines and (tip := tree.tip(request.sequence.tokens[base:])) is not None:
            spines[request] = tree.spine(tip)[: min(length, max_nodes, proposal.max_depth)]
    return spines
