"""Drafts from a model or a head on the target's own devices. The host only says for whom, and how deep."""

from spectre_jax.core.batch import Batch, Candidates, LocalDraft, Proposal, RunnerOutput, Source
from spectre_jax.core.request import Request
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.proposer import Round, drafts_of, learn_acceptance


class LocalProposer:
    """The last `Proposer`. It drafts for requests that have no remote draft, unless lookup promises more for all."""

    def __init__(self, policy: ModePolicy) -> None:
        assert policy.local
        self._policy = policy
        self._local = policy.local
        self._was_plain = False  # If it sat out the last round, catching up would distort its time in this one.

    def propose(self, round_: Round, proposal: Proposal) -> Proposal:
        cost, overrides, was_plain = round_.local, self._policy.overrides, self._was_plain
        self._was_plain = cost is None
        if not cost:
            return proposal
        requests, size = round_.requests, cost.draft_tokens - 1
        if not round_.overlapped:  # Otherwise only the device will know who has rolled back.
            covered = {each.request for each in proposal.candidates if each.source is Source.REMOTE}
            requests = [request for request in requests if request not in covered]
        if not requests:
            return proposal
        proposal = proposal._replace(budget=max(proposal.budget, size * len(round_.requests)))
        looked_up = [each for each in proposal.candidates if each.source is Source.LOOKUP]
        if len(looked_up) >= len(requests) and not overrides.mode:
            enough = cost.accept_length - 1
            served = {each.request for each in looked_up if _promised(each, size, round_.overlapped) >= enough}
            if served.issuperset(requests):
                self._was_plain = True
                return proposal
        timed = not (round_.overlapped or was_plain)
        local = LocalDraft(requests, cost.steps, logit_scale=self._local.logit_scale, timed=timed)
        if cost.least_gain:
            deepest = self._local.deepest(len(requests), proposal.budget)
            local = local._replace(steps=deepest, least_gain=cost.least_gain)
        return proposal._replace(local=local)

    def observe(self, round_: Round, batch: Batch) -> None:
        """Does nothing: the drafting happens on the device, between passes."""

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        local, drafts = batch.proposal.local, drafts_of(Source.LOCAL, output)
        if not (local and round_.local and drafts):
            return
        steps = output.local_steps or round_.local.steps
        if output.local_seconds:
            self._local.record_time(output.local_seconds, len(local.requests), steps)
        self._local.record_depth(steps)
        size, shared = round_.local.draft_tokens - 1, not self._policy.overrides.draft_tokens
        learn_acceptance(self._local.acceptance, drafts, size, shared=shared)
        self._local.calibrate(sum([draft[0][2] - draft[0][1] for draft in drafts if draft]), len(drafts))

    def release(self, request: Request) -> None:
        """Does nothing: the drafter's KV lies in the request's own pages."""


def _promised(chain: Candidates, size: int, overlapped: bool) -> float:
    """Returns the tokens that a chain is expected to gain, after a step in flight has taken all that it can."""
    return sum(chain.tree.probs[chain.request.in_flight * overlapped :][: min(size, chain.max_nodes)])
