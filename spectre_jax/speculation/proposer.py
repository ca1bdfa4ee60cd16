"""The interface of a source of drafts, and the record of a round that every source sees."""

import collections
import dataclasses
import operator
from typing import Protocol

from spectre_jax.config.scheduler import SMALLEST_TREE
from spectre_jax.core.batch import Batch, Proposal, RunnerOutput, Source, VerifiedNode
from spectre_jax.core.request import Request
from spectre_jax.speculation.policy.estimates import Acceptance
from spectre_jax.speculation.policy.threshold import CostModel, LocalCost, Mode

_BY_PROB = operator.itemgetter(1)


@dataclasses.dataclass
class RoundStats:
    rounds: collections.Counter[Mode] = dataclasses.field(default_factory=collections.Counter)
    overlapped: int = 0  # rounds that were queued before the last one's tokens were read
    wanted_drafts: int = 0  # requests in rounds that use a remote drafter
    rolled_back: int = 0  # of those requests, the ones that began the round without a remote draft
    looked_up: int = 0  # drafts to which prompt lookup added nodes
    speculated: int = 0  # requests in speculative rounds, with any source
    undrafted: int = 0  # of those requests, the ones that got no draft at all
    drafted_by: collections.Counter[Source] = dataclasses.field(default_factory=collections.Counter)  # tokens verified
    accepted_by: collections.Counter[Source] = dataclasses.field(default_factory=collections.Counter)
    waited_seconds: float = 0.0  # for drafters
    rollback: float | None = None  # the latest estimate of r
    threshold: float | None = None  # the latest r*
    shape: tuple[int, int] = (1, 0)  # the latest γ and width

    @property
    def accepted(self) -> int:
        """Counts the accepted draft tokens of all sources."""
        return self.accepted_by.total()


@dataclasses.dataclass(frozen=True)
class Round:
    """One pass of the target, with the drafting for it."""

    mode: Mode
    costs: CostModel | None  # None unless the round uses the remote drafters
    batch: int  # requests that decode
    requests: list[Request]  # the decoding requests that have room for a draft token and the bonus token
    overlapped: bool  # whether the last step is in flight, so that requests lack its tokens
    stats: RoundStats
    local: LocalCost | None = None  # how the local drafter drafts in this round, if it does


class Proposer(Protocol):
    def propose(self, round_: Round, proposal: Proposal) -> Proposal:
        """Returns `proposal` with this source's candidates appended, and the budget raised for them."""

    def observe(self, round_: Round, batch: Batch) -> None:
        """Works while the device runs `batch`, which hides the time. Every earlier step has been committed."""

    def learn(self, round_: Round, batch: Batch, output: RunnerOutput) -> None:
        """Updates this source's estimates, once the tokens of `batch` are committed."""

    def release(self, request: Request) -> None:
        """Forgets a request that has ended."""


def drafts_of(source: Source, output: RunnerOutput) -> list[list[VerifiedNode]]:
    """Returns a drafter's own nodes in each draft that it came first for. Only those show what it could do alone."""
    value, nodes = source.value, output.nodes
    firsts = [index for index, first in enumerate(output.sources) if first == value]
    return [[node for node in nodes.get(index, ()) if node[0] == value] for index in firsts]


def learn_acceptance(acceptance: Acceptance, drafts: list[list[VerifiedNode]], size: int, *, shared: bool) -> None:
    """Records which nodes of a step's drafts were accepted. Each draft had room for `size`, on average.

    Under a `shared` budget, raising γ by one adds as many of the batch's likeliest nodes as it has drafts. So those
    count as one rank, whichever requests they belong to.
    """
    if shared:
        nodes, count = sorted([node for draft in drafts for node in draft], key=_BY_PROB, reverse=True), len(drafts)
        ranks = [nodes[start : start + count] for start in range(0, len(nodes), count or 1)]
    else:
        longest = max(map(len, drafts), default=0)
        ranks = [[draft[rank] for draft in drafts if rank < len(draft)] for rank in range(longest)]
    if not ranks:
        return
    verified, accepted = [*map(len, ranks)], [sum([node[2] for node in rank]) for rank in ranks]
    # Large trees run out of nodes, and the tuner must learn that room beyond those gains nothing.
    unused = size - len(ranks) if size > SMALLEST_TREE else 0
    acceptance.record_counts(verified + [len(drafts)] * unused, accepted + [0] * unused)
