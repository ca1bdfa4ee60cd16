"""The target's side of a round: its mode, the candidates from each source, and the budget that they share."""

from collections.abc import Callable, Sequence

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import NO_SOURCE, Batch, Proposal, RunnerOutput, Source
from spectre_jax.core.request import Request
from spectre_jax.core.tree import MAX_CHAIN, MAX_DRAFT
from spectre_jax.speculation.history import Pass
from spectre_jax.speculation.local import LocalProposer
from spectre_jax.speculation.lookup import LookupProposer
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import CostModel, LocalCost, Mode
from spectre_jax.speculation.proposer import Proposer, Round, RoundStats
from spectre_jax.speculation.remote.proposer import Drafters, RemoteProposer
from spectre_jax.speculation.remote.request_state import Compression
from spectre_jax.speculation.remote.session import DraftLink, Session


class Speculator:
    """For each round, the engine calls `propose`, queues the step, calls `observe`, and at last `learn`."""

    def __init__(
        self,
        links: Sequence[DraftLink],
        policy: ModePolicy,
        config: SchedulerConfig,
        clock: Callable[[], float],
        compression: Compression | None = None,
    ) -> None:
        self.stats = RoundStats()
        self.sessions = [Session(link, policy, config, clock) for link in links]
        self.drafters = Drafters(self.sessions, compression or Compression())
        self.policy = policy
        self.round = Round(Mode.PLAIN, None, 0, [], False, self.stats)  # the latest
        self._remote = RemoteProposer(self.drafters, policy, config, clock)
        self.lookup = LookupProposer(policy, alone=not (links or policy.local))
        self._proposers: list[Proposer] = [self._remote, self.lookup]
        if policy.local:
            self._proposers.append(LocalProposer(policy))
        self._wants_to_wait = False

    def propose(self, decoding: list[Request], *, overlapped: bool) -> Proposal:
        """Picks the round's mode, waits for drafts if the mode calls for it, and gathers every source's candidates."""
        self.round = self._begin_round(decoding, overlapped)
        overrides = self.policy.overrides
        proposal = Proposal(
            max_depth=overrides.depth or MAX_CHAIN,
            max_fan=overrides.fan or MAX_DRAFT,
            max_nodes=overrides.draft_tokens - 1 if overrides.draft_tokens else MAX_DRAFT,
        )
        for proposer in self._proposers:
            proposal = proposer.propose(self.round, proposal)
        if proposal.budget and not overrides.draft_tokens:
            budget = self.policy.shared_budget(len(decoding), proposal.budget, self.round.costs)
            proposal = proposal._replace(budget=budget, elastic=True)
        return proposal

    def observe(self, batch: Batch) -> None:
        """Sets the sources to work on the next round, while the device runs `batch`."""
        for proposer in self._proposers:
            proposer.observe(self.round, batch)

    def ready_ahead(self, batch: Batch, started_at: float) -> bool:
        """Tells whether the next round can be queued while `batch` runs. It waits for drafts until that pass is due."""
        if self.round.local and self.policy.local and self.policy.local.timing_due(self.round.batch):
            return False
        if self._wants_to_wait:
            return False
        if not (costs := self.round.costs):
            return True
        if not costs.overlaps:
            return False
        seconds = self.policy.target_steps.estimate(batch.num_nodes)
        seconds += _untimed_drafting(self.round, batch)
        return self._remote.wait_until(started_at + seconds, self.stats)

    def record_pass(self, round_: Round, batch: Batch, timed: Pass, *, exact: bool) -> None:
        self.policy.record_pass(timed, exact=exact, drafting=_untimed_drafting(round_, batch))

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        for proposer in self._proposers:
            proposer.learn(round_, batch, output)
        _count(round_, batch, output)

    def release(self, request: Request) -> None:
        for proposer in self._proposers:
            proposer.release(request)

    def _begin_round(self, decoding: list[Request], overlapped: bool) -> Round:
        self._remote.poll()
        remaining = [request.max_len - len(request.sequence.tokens) - overlapped for request in decoding]
        responds = self.drafters.responds
        # Rounds overlap while the drafters are away, and ordinary ones can't. So a returning drafter waits a round.
        deferred = responds and overlapped and self.policy.overrides.mode is Mode.ORDINARY
        mode, costs, local = self._choose(remaining, remote=responds and not deferred)
        self._wants_to_wait = deferred or (costs is not None and mode is Mode.ORDINARY)
        if costs and overlapped:
            mode = Mode.PARALLEL  # Nobody knows yet who has rolled back, so a change of mode waits a round.
        self.stats.shape = (costs.draft_tokens, costs.width) if costs else (local.draft_tokens if local else 1, 0)
        requests = [request for request, tokens in zip(decoding, remaining, strict=True) if tokens >= 2]
        return Round(mode, costs, len(decoding), requests, overlapped, self.stats, local)

    def _choose(self, remaining: list[int], *, remote: bool) -> tuple[Mode, CostModel | None, LocalCost | None]:
        """Picks the fastest of: remote drafts, with or without the local drafter; the local drafter alone; and none."""
        policy, pinned = self.policy, self.policy.overrides.mode
        has_local = policy.local and remaining and pinned is not Mode.PLAIN
        alone, speed_up = policy.tune_local(remaining) if has_local else (None, 1.0)
        if remote:
            costs = policy.tune(remaining, self.drafters.step_seconds, self.drafters.round_trip)
            mode = policy.choose(costs, speed_up)
            self.stats.rollback = costs.rollback_ratio
            self.stats.threshold = costs.threshold
            if mode is not Mode.PLAIN:
                return mode, costs, costs.fill if alone else None
        if alone and policy.local and (pinned or policy.local.drafts_alone(alone, speed_up, len(remaining))):
            return Mode.ORDINARY, None, alone
        return Mode.PLAIN, None, None


def _untimed_drafting(round_: Round, batch: Batch) -> float:
    """Estimates the seconds of local drafting that the host can't tell apart from the pass that follows."""
    local = batch.proposal.local
    return round_.local.seconds if round_.local and local and not local.timed else 0.0


def _count(round_: Round, batch: Batch, output: RunnerOutput) -> None:
    stats = round_.stats
    drafted, accepted = [0] * len(Source), [0] * len(Source)
    for index, nodes in output.nodes.items():
        # Tokens after a stop are no gain, and a pass after the end doesn't count.
        if kept := output.cut_to.get(index, MAX_DRAFT):
            looked_up = drafted[Source.LOOKUP]
            for value, _, is_accepted in nodes:
                drafted[value] += 1
                if is_accepted and kept:
                    accepted[value] += 1
                    kept -= 1
            stats.looked_up += drafted[Source.LOOKUP] > looked_up
    for source in Source if output.nodes else ():
        stats.drafted_by[source] += drafted[source]
        stats.accepted_by[source] += accepted[source]
    if round_.mode is not Mode.PLAIN:
        stats.speculated += len(round_.requests)
        sources = zip(batch.decodes, output.sources, strict=False)
        stats.undrafted += sum([source == NO_SOURCE and not request.finished for request, source in sources])
