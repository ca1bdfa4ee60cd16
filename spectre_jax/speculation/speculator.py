"""The target's side of a round: its mode, the candidates from each source, and the budget that they share."""

from collections.abc import Callable, Sequence

from spectre_jax.core.batch import Batch, Proposal, RunnerOutput
from spectre_jax.core.request import Request
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.core.tree import MAX_DRAFT
from spectre_jax.speculation.lookup import LookupProposer
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import Proposer, Round, RoundStats
from spectre_jax.speculation.remote.compression import Compression
from spectre_jax.speculation.remote.drafters import Drafters
from spectre_jax.speculation.remote.proposer import RemoteProposer
from spectre_jax.speculation.remote.session import DraftLink, Session

_WHOLE_PROMPTS = Compression()


class Speculator:
    """For each round, the engine calls `propose`, queues the step, calls `observe`, and at last `learn`."""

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
        self.round = Round(Mode.PLAIN, None, 0, [], False, self.stats)  # the latest
        self._remote = RemoteProposer(self.drafters, policy, config, clock)
        self._proposers: list[Proposer] = [self._remote, LookupProposer(policy, config, alone=not links)]
        self._wants_to_wait = False

    def propose(self, decoding: list[Request], *, overlapped: bool) -> Proposal:
        """Picks the round's mode, and waits for drafts as that says."""
        self.round = self._begin_round(decoding, overlapped)
        overrides = self.policy.overrides
        proposal = Proposal(max_depth=overrides.depth or MAX_DRAFT, max_fan=overrides.fan or MAX_DRAFT)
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
        """Whether the next round can be queued while `batch` runs. It waits for drafts until that pass should end."""
        if not (costs := self.round.costs):
            return True
        if self._wants_to_wait or not costs.overlaps:
            return False
        return self._remote.wait_until(started_at + self.policy.target_steps.estimate(batch.num_nodes), self.stats)

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        for proposer in self._proposers:
            proposer.learn(round_, batch, output)
        if output.nodes:
            round_.stats.accepted += int(output.nodes.accepted.sum())

    def release(self, request: Request) -> None:
        for proposer in self._proposers:
            proposer.release(request)

    def _begin_round(self, decoding: list[Request], overlapped: bool) -> Round:
        self._remote.poll()
        remaining = [request.max_len - len(request.sequence.tokens) - overlapped for request in decoding]
        mode, costs = Mode.PLAIN, None
        if self.drafters.respond:
            costs = self.policy.tune(remaining, self.drafters.step_seconds, self.drafters.round_trip())
            mode = self.policy.choose(costs)
            self.stats.rollback = costs.rollback_ratio
            self.stats.threshold = costs.threshold
        self._wants_to_wait = mode is Mode.ORDINARY
        if mode is Mode.PLAIN:
            costs = None
        elif overlapped:  # Nobody knows yet who has rolled back, so a change of mode takes effect a round later.
            mode = Mode.PARALLEL
        self.stats.shape = (costs.draft_tokens, costs.width) if costs else (1, 0)
        requests = [request for request, tokens in zip(decoding, remaining, strict=True) if tokens >= 2]
        return Round(mode, costs, len(decoding), requests, overlapped, self.stats)
