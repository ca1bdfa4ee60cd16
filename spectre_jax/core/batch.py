"""What the scheduler asks of the device in one step, and what comes back."""

import bisect
import dataclasses
from typing import NamedTuple

import numpy as np

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import Logprob, SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.core.tree import MAX_GROWN, MAX_NODES, NO_DRAFT, TokenTree


@dataclasses.dataclass(slots=True)
class ScheduledRequest:
    """One sequence's part of a step: its next `count` tokens, and a tree hanging from the last of them.

    A prefill chunk has many tokens and no tree, a decode has one token, a verify has one token and a tree.
    """

    sequence: PagedSequence
    count: int
    sampling: SamplingMetadata | None = None  # None where the tokens stop short of the sequence's end
    draft: TokenTree = NO_DRAFT

    @property
    def end(self) -> int:
        """The slot after the last token, where the tree starts."""
        return self.sequence.computed + self.count

    @property
    def nodes(self) -> int:
        return self.count + len(self.draft.tokens)


@dataclasses.dataclass(slots=True)
class RunnerOutput:
    """A segment's result: its accepted draft tokens and then the target's own. Empty if it has no sampling."""

    tokens: list[int]
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    error: SpectreError | None = None


class DraftNode(NamedTuple):
    """A node of a drafter's tree, to be run through the model. The tree's root is its sequence's last token."""

    token: int
    depth: int  # below the root
    slot: int  # for its KV, counted from the root's
    mask: int  # a bit for its own slot, and for each of its ancestors'


class Expansion(NamedTuple):
    """One sequence's part of a step that grows trees."""

    sequence: PagedSequence
    sampling: SamplingMetadata
    sharpness: float  # multiplies the scores, before a softmax makes chances of them
    nodes: list[DraftNode]


Guesses = list[tuple[int, float]]  # tokens that may follow a node, with their chances, likeliest first
Move = tuple[int, int]  # of one token's KV, between two addresses in the cache


class Call(NamedTuple):
    """One run of a compiled program. A step's calls are all that another host needs to take part in it."""

    program: str
    bucket: int
    buffer: np.ndarray = np.zeros(0, np.int32)  # the program's inputs, flat


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    """The sizes that an engine was compiled for."""

    vocab_size: int
    context_length: int
    page_size: int
    num_pages: int
    max_running: int
    prefill_chunk: int
    draft_tokens: int  # γ, the positions verified for a request, in a full batch. A smaller one has room for more.
    buckets: tuple[int, ...]  # the node counts that a step is padded to, ascending
    drafts: bool = False  # whether it can draft for targets

    @property
    def step_nodes(self) -> int:
        return self.buckets[-1]

    @property
    def verified_rows(self) -> int:
        """The most tokens that a step can sample."""
        return self.bucket(self.max_running * self.draft_tokens)

    @property
    def scored_rows(self) -> int:
        """The most nodes that a step can have logits for. A drafter needs them for its branches."""
        branches = min(self.step_nodes, max(16, 4 * self.max_running)) if self.drafts else 1
        return max(self.verified_rows, self.bucket(branches))

    @property
    def tree_slots(self) -> int:
        return MAX_GROWN if self.drafts else MAX_NODES

    @property
    def pages_per_sequence(self) -> int:
        # A tree's side branches take slots, but no positions.
        return -(-(self.context_length + self.tree_slots) // self.page_size)

    def bucket(self, count: int) -> int:
        return self.buckets[bisect.bisect_left(self.buckets, count)]

    def moves(self, sequence: PagedSequence, sources: list[int], first: int) -> list[Move]:
        """What it takes to close up a tree: the slots `sources`, counted from `first`, go to `first` and on."""
        pages, size = sequence.pages, self.page_size
        slots = [(first + old, first + new) for new, old in enumerate(sources) if old != new]
        return [(pages[old // size] * size + old % size, pages[new // size] * size + new % size) for old, new in slots]
