"""What the scheduler asks of the device in one step, and what comes back."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.logprob_table import LogprobTable
from spectre_jax.core.request import Logprob, Request, Run
from spectre_jax.core.tree import MAX_CHAIN, MAX_DRAFT, TokenTree

NO_SOURCE = -1
Move = tuple[int, ...]  # of one token: between two KV slots and, with recurrent layers, then between two log cells


class Source(enum.IntEnum):
    """Where a draft came from."""

    REMOTE = 0
    LOOKUP = 1
    LOCAL = 2  # a model or a head on the target's own devices


SOURCES_IN_ORDER = (Source.REMOTE, Source.LOCAL, Source.LOOKUP)  # A node that several offer counts for the first.
# How far lookup is doubted where a drafter prefers other tokens. It was fitted to SmolLM2's answers to GSM8K.
LOOKUP_DOUBT = 8


class Candidates(NamedTuple):
    """Draft nodes on offer for one request. The device follows the tokens committed since `base` down the tree."""

    request: Request
    source: Source
    base: int  # the request's length at the tree's root
    tree: TokenTree  # Lookup's is a chain.
    max_nodes: int  # to verify
    hit_rate: float  # In a tree without probabilities, the n-th node on offer gets this to the n-th power.


class LocalDraft(NamedTuple):
    """What the local drafter is to draft before a pass."""

    requests: Sequence[Request]
    steps: int  # the depth of its trees
    width: int = MAX_DRAFT  # the most leaves that a pass may run for a request, as it has KV slots for those
    logit_scale: float = 1.0  # as in `GrowthJob`
    timed: bool = False  # whether the host waits for it, to learn its time
    least_gain: float = 0.0  # If it `drafts_in_a_loop`, it stops short at a pass that promises fewer tokens.


class Proposal(NamedTuple):
    """A step's candidates, at most one from each source for a request. The device merges those into one tree."""

    candidates: Sequence[Candidates] = ()
    budget: int = 0  # draft nodes, for the whole batch
    max_depth: int = MAX_CHAIN
    max_fan: int = MAX_DRAFT  # children of one node
    max_nodes: int = MAX_DRAFT  # for one request
    elastic: bool = False  # whether the scheduler may lower the budget to spare the step a larger bucket
    local: LocalDraft | None = None

    @property
    def offered(self) -> list[Request]:
        """Lists the requests that may get a draft, with the local drafter's first."""
        local = self.local.requests if self.local else ()
        return list(dict.fromkeys([*local, *[each.request for each in self.candidates]]))

    @property
    def may_branch(self) -> bool:
        """Tells whether a draft can be other than a chain, so that accepted tokens' KV may have to move."""
        if self.max_fan == 1 or self.local:
            return self.max_fan > 1
        offers = self.candidates
        return len({each.source for each in offers}) > 1 or not all(each.tree.is_chain for each in offers)


class PrefillChunk(NamedTuple):
    request: Request
    start: int
    end: int
    is_last: bool  # A token is sampled after it. If it is empty, that is from the logits of the chunk before.
    run: Run | None = None  # with recurrent layers


class Copies(NamedTuple):
    """Copies of KV between requests with the same prompt, in the target's cache and in the local drafter's."""

    before: list[Move]  # the step's pass
    after: list[Move]


class ScoredSpan(NamedTuple):
    """The positions of a prefill chunk whose logits give prompt logprobs."""

    request: Request
    request_index: int
    start: int
    end: int
    from_last: int  # tokens that follow `start` in the step. Only the device knows how many drafts precede it.


@dataclasses.dataclass(slots=True)
class CatchUp:
    """A pass of a local draft model over the output that it has yet to read, as far as the device has got."""

    requests: list[Request] = dataclasses.field(default_factory=list)
    starts: list[int] = dataclasses.field(default_factory=list)
    num_nodes: int = 0  # an upper bound


class Batch:
    """One step. A decode names only its request: the device knows where that has got to."""

    def __init__(
        self,
        decodes: Sequence[Request] = (),
        prefills: Sequence[PrefillChunk] = (),
        proposal: Proposal | None = None,
        admitted: Sequence[Request] = (),
        new_pages: Sequence[tuple[int, int, int]] = (),
        catch_ups: Sequence[CatchUp] = (),
        scored: Sequence[ScoredSpan] = (),
        copies: Copies | None = None,
    ) -> None:
        """Only the final chunk may stop short of its prompt's end. A new page is (request index, column, page)."""
        self.decodes = decodes
        self.prefills = prefills
        self.proposal = proposal or Proposal()
        self.admitted = admitted
        self.new_pages = new_pages
        self.catch_ups = catch_ups
        self.scored = scored
        self.copies = copies or Copies([], [])
        self.sampled = [*decodes, *(chunk.request for chunk in prefills if chunk.is_last)]
        # The device may find fewer nodes to verify than the budget allows, so these two are upper bounds.
        self.num_rows = len(self.sampled) + self.proposal.budget  # of logits
        nodes = len(decodes) + self.proposal.budget + sum(chunk.end - chunk.start for chunk in prefills)
        # Samples that share a prefill have no nodes, and a bucket holds no more sequences or rows than nodes.
        self.num_nodes = max(nodes, len(decodes) + len(prefills), self.num_rows)


VerifiedNode = tuple[int, float, bool]  # its source, its probability, and whether it was accepted


@dataclasses.dataclass(slots=True)
class RunnerOutput:
    """A step's result. Indices are those of `Batch.sampled`."""

    tokens: list[list[int]]  # the accepted draft tokens and then the target's own; none for a request that had ended
    drafted: list[int]  # nodes verified
    sources: list[int]  # the first whose offer still held, even if no node of it was verified; or NO_SOURCE
    nodes: dict[int, list[VerifiedNode]] = dataclasses.field(default_factory=dict)  # each draft's, likeliest first
    logprobs: dict[int, Sequence[Logprob]] = dataclasses.field(default_factory=dict)
    prompt_logprobs: dict[Request, LogprobTable] = dataclasses.field(default_factory=dict)  # for `Batch.scored`
    not_finite: set[int] = dataclasses.field(default_factory=set)  # whose logits after `tokens` had a NaN or +inf
    unsettled: set[int] = dataclasses.field(default_factory=set)  # whose token after `tokens` needs the bisection
    errors: dict[int, SpectreError] = dataclasses.field(default_factory=dict)
    # Filled in by the scheduler: how many of its tokens a request took, where that is not all of them.
    cut_to: dict[int, int] = dataclasses.field(default_factory=dict)
    local_seconds: float = 0.0  # of the local drafter's drafting, if that was timed
    local_steps: int = 0  # the depth at which it stopped, if that was timed


TopTokens = list[tuple[int, float]]  # tokens that may follow a node, with their probabilities, likeliest first


class Call(NamedTuple):
    """One run of a compiled program. A step's calls are all that another host needs to take part in it."""

    program: str
    bucket: int
    buffer: np.ndarray  # the program's inputs from the host, flat; it may be empty
