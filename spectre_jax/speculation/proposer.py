"""The one interface behind which every source of drafts stands."""

import collections
import dataclasses
from typing import Protocol

import numpy as np

from spectre_jax.core.batch import Batch, Proposal, RunnerOutput, Source, VerifiedNodes
from spectre_jax.core.request import Request
from spectre_jax.speculation.policy.estimates import Acceptance
from spectre_jax.speculation.policy.threshold import CostModel, LocalCost, Mode


@dataclasses.dataclass
class RoundStats:
    rounds: collections.Counter[Mode] = dataclasses.field(default_factory=collections.Counter)
    overlapped: int = 0  # rounds that were queued before the last one's tokens were read
    wanted_drafts: int = 0  # requests in rounds that use a remote drafter
    rolled_back: int = 0  # those that began the round without a draft from a drafter
    looked_up: int = 0  # drafts that prompt lookup gave
    speculated: int = 0  # requests in speculative rounds, with any source
    undrafted: int = 0  # those that got a draft from none
    drafted_by: collections.Counter[Source] = dataclasses.field(default_factory=collections.Counter)  # tokens verified
    accepted_by: collections.Counter[Source] = dataclasses.field(default_factory=collections.Counter)
    waited_seconds: float = 0.0  # for drafters
    rollback: float | None = None  # the latest estimate of r
    threshold: float | None = None  # the latest r*
    shape: tuple[int, int] = (1, 0)  # the latest γ and width

    @property
    def accepted(self) -> int:
        """Draft tokens, from any source."""
        return self.accepted_by.total()


@dataclasses.dataclass(frozen=True)
class Round:
    mode: Mode
    costs: CostModel | None  # None unless the round uses the remote drafters
    batch: int  # requests that decode
    requests: list[Request]  # those with room for a draft token beside the target's own
    overlapped: bool  # whether the last step is in flight, so that requests lack its tokens
    stats: RoundStats
    local: LocalCost | None = None  # how the local source drafts in this round, if it does


class Proposer(Protocol):
    def propose(self, round_: Round, proposal: Proposal) -> Proposal:
        """Adds its candidates after those of the sources before it, and the nodes that it asks for to the budget."""

    def observe(self, round_: Round, batch: Batch) -> None:
        """Called while the device runs `batch`, once every earlier step is committed. Work done here is hidden."""

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        """Called once the tokens of `batch` are committed."""

    def release(self, request: Request) -> None:
        """Forgets a request that has ended."""


def learn_acceptance(acceptance: Acceptance, nodes: VerifiedNodes, drafts: int, *, shared: bool) -> None:
    """Under a `shared` budget, one more node for each request buys the batch's next `drafts` likeliest nodes.

    So those count as one rank, whichever requests they belong to.
    """
    ranks, accepted = nodes.rank, nodes.accepted
    if shared:
        accepted = accepted[np.lexsort((nodes.rank, -nodes.prob))]
        ranks = np.arange(len(accepted)) // drafts
    acceptance.record_counts(np.bincount(ranks).tolist(), np.bincount(ranks, accepted).tolist())
