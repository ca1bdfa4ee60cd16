"""The sizes that the scheduler plans within, and that the programs are compiled for."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from spectre_jax.core.tree import MAX_CHAIN, MAX_GROWN, MAX_SENT

SMALLEST_TREE = 32  # nodes, which one word of a mask covers
_MERGED_NODES = 1024  # of a batch, up to which its trees may be larger than that
_NARROW_WIDTH = 8  # serves the fewer nodes that each request of a batch gets
_WIDE_TREES_STEP = 64  # tokens in a pass, up to which trees are wider than that
_COPIED_PAGES = 8
_LARGEST_DOUBLED = 64  # tokens, up to which a step's time is mostly that of reading the weights


def whole_words(nodes: int) -> int:
    """Rounds a tree's size up to what the words of a mask cover."""
    return -(-nodes // SMALLEST_TREE) * SMALLEST_TREE


def buckets_up_to(nodes: int, first: Sequence[int]) -> tuple[int, ...]:
    """Continues `first` by doubling, and above 64 in quarters of a power of two: 80, 96, 112, 128, 160 and so on."""
    sizes = list(first)
    while (last := sizes[-1]) < nodes:
        sizes.append(2 * last if last < _LARGEST_DOUBLED else last + (1 << last.bit_length() - 3))
    return tuple(sizes)


@dataclasses.dataclass(frozen=True)
class LocalDrafterConfig:
    """What the host needs to plan for a drafter on the target's devices. Each kind in `models.drafters` gives one."""

    width: int  # the nodes that it continues at each depth
    widest_step: int = 128  # tokens, up to which a wider tree costs it next to nothing
    narrows: bool = False  # whether the flags let trees narrow as the batch grows, and as they get deeper
    # If so, it extends its KV after every step. Otherwise it reads tokens, and catches up only when it is to draft.
    reads_hidden_states: bool = False
    hash_lookahead: int = 0  # tokens past a page's end on which its KV in that page depends
    block_size: int = 0  # the tokens in its pass, if one pass drafts every depth
    block_depth: int = 0  # the draft tokens that such a pass predicts

    @property
    def drafts_in_one_pass(self) -> bool:
        return self.block_size > 0

    def passes(self, steps: int) -> int:
        """Returns how many passes of its model a tree of this depth takes."""
        return 1 if self.drafts_in_one_pass else steps

    @property
    def catch_up_passes(self) -> int:
        """Counts the passes that read the committed tokens, and so run even if nothing is drafted."""
        return int(not self.reads_hidden_states)


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    vocab_size: int
    context_length: int
    page_size: int
    num_pages: int
    max_running: int
    prefill_chunk: int
    draft_tokens: int  # γ, the positions verified for a request, in a full batch. A smaller one has room for more.
    buckets: tuple[int, ...]  # the token counts that a step is padded to, ascending
    drafts: bool = False  # whether it can draft for targets
    local: LocalDrafterConfig | None = None
    serves: bool = True  # whether it takes requests of its own; one that only drafts needs far fewer programs
    longest_short_step: int = 0  # tokens, up to which the host's calls count, and so a step's programs are fused
    overlaps: bool = True  # whether a step may be queued while the one before it runs
    is_hybrid: bool = False  # whether the model or its local drafter has recurrent layers
    snapshots: int = 0  # of their state, that the prefix cache holds
    tree_nodes: int = SMALLEST_TREE  # the most positions verified for one request, in whole words of a mask
    least_rows: int = 1  # that a step can verify, however few requests may run
    has_remote: bool = True  # whether remote drafters may offer it trees

    @property
    def step_nodes(self) -> int:
        return self.buckets[-1]

    @functools.cached_property
    def verified_rows(self) -> int:
        """Returns the most logit rows that a step can sample from."""
        return self.bucket(max(self.max_running * self.draft_tokens, self.least_rows))

    @property
    def chain_tokens(self) -> int:
        """Returns γ, or the positions of the longest chain if γ is only for trees."""
        return min(self.draft_tokens, 1 + MAX_CHAIN)

    def most_nodes(self, requests: int) -> int:
        """Returns the most positions that one of so many requests can have verified. Merging is quadratic in it."""
        share = _MERGED_NODES // self.candidate_bucket(requests)
        return min(self.tree_nodes, max(SMALLEST_TREE, self.draft_tokens, share))

    @property
    def scored_rows(self) -> int:
        """Returns the most logit rows of any pass. An engine that drafts for others needs more, for its branches."""
        branches = min(self.step_nodes, max(16, 4 * self.max_running)) if self.drafts else 1
        return max(self.verified_rows, self.bucket(branches))

    @property
    def has_trees(self) -> bool:
        """Tells whether it verifies or grows trees, and so moves KV in most steps."""
        return self.draft_tokens > 1 or self.drafts

    @property
    def most_moves(self) -> int:
        """Returns the most KV moves in a call. Without trees they only copy prompts' last pages, in one size."""
        return self.scored_rows if self.has_trees else _COPIED_PAGES * self.page_size

    def is_short(self, size: int) -> bool:
        """Tells whether a bucket's pass goes on to its logits, of which it then has a row for each token."""
        most_rows = self.verified_rows if self.serves else self.scored_rows
        return size <= min(self.longest_short_step, most_rows) and size in self.coarse_buckets

    def prepares_in_pass(self, size: int) -> bool:
        """An engine that drafts for others needs passes that take their inputs from elsewhere."""
        return self.is_short(size) and not self.drafts

    def kept_nodes(self, nodes: int) -> int:
        """Returns the size to which a pass pads its hidden states for prompt logprobs. There are only two sizes."""
        return self.scored_rows if nodes <= self.scored_rows else self.step_nodes

    @property
    def tree_slots(self) -> int:
        return MAX_GROWN if self.drafts else self.tree_nodes

    @property
    def log_size(self) -> int:
        """Returns how many tokens a recurrent state may lag behind. A remote target's context may end in a draft."""
        return 1 + MAX_CHAIN + MAX_GROWN if self.drafts else self.tree_nodes if self.draft_tokens > 1 else 1

    @property
    def no_move(self) -> tuple[int, ...]:
        """Returns a move that is skipped, for padding."""
        return (self.no_kv_slot,) * 2 + (self.max_running * self.log_size,) * 2 * self.is_hybrid

    def log_cell(self, slot: Any, position: Any) -> Any:
        """Numbers the place where a recurrent layer logs a token. It takes numbers or arrays."""
        return slot * self.log_size + position % self.log_size

    @property
    def pages_per_sequence(self) -> int:
        # A tree's side branches take KV slots, but no positions.
        return -(-(self.context_length + self.tree_slots) // self.page_size)

    @property
    def no_kv_slot(self) -> int:
        """Returns a KV slot past the end of the cache, where writes are skipped."""
        return self.num_pages * self.page_size

    @functools.cached_property
    def candidate_shapes(self) -> dict[int, int]:
        """Returns how many nodes a remote tree may have, for each count of requests that a proposal is padded to."""
        most = max(8, self.max_running)
        counts = sorted({min(count, most) for count in (8, 32, most)})
        return {count: min(max(8192 // count, 64, 2 * self.draft_tokens), MAX_SENT) for count in counts}

    def candidate_bucket(self, requests: int) -> int:
        return next(count for count in self.candidate_shapes if count >= requests)

    @property
    def extends_every_step(self) -> bool:
        """Tells whether a local drafter takes in the hidden states of each step."""
        return bool(self.local and self.local.reads_hidden_states)

    @property
    def catches_up(self) -> bool:
        """Tells whether a local drafter reads tokens, in passes that the scheduler plans."""
        return bool(self.local and self.local.catch_up_passes)

    @property
    def drafts_in_a_loop(self) -> bool:
        """Tells whether the device chooses how deep a local drafter goes. That is for the CPU's kernels.

        A GPU makes the host wait at each test of a loop, and overlapped rounds must know their length beforehand.
        """
        return not self.overlaps

    @functools.cached_property
    def local_buckets(self) -> tuple[int, ...]:
        """Returns the counts of requests that the local drafter's batch is padded to."""
        powers = (1 << bits for bits in range(2, self.max_running.bit_length() + 2))
        return tuple(sorted({min(count, self.max_running) for count in (1, *powers)}))

    def local_bucket(self, requests: int) -> int:
        return self.local_buckets[bisect.bisect_left(self.local_buckets, requests)]

    def local_width(self, requests: int, steps: int = 1) -> int:
        """Returns the leaves that a pass runs for each request. All of a tree's must find a bit in its mask."""
        assert self.local
        padded, deepenings = self.local_bucket(requests), max(1, self.local.passes(steps) - 1)
        width = min(self.local.width, self.local.widest_step // padded, (self.tree_nodes - 1) // deepenings)
        return max(1, min(width, max(_NARROW_WIDTH, _WIDE_TREES_STEP // padded)) if self.local.narrows else width)

    def local_depth(self, requests: int) -> int:
        """Returns the deepest tree. A block is limited by a verify's logit rows, and other trees by a mask's bits."""
        assert self.local
        if self.local.drafts_in_one_pass:
            return min(self.local.block_depth, MAX_CHAIN, max(2, self.verified_rows // self.local_bucket(requests)))
        width = self.local_width(requests)
        return min(MAX_CHAIN, 1 + (self.tree_nodes - 1) // (min(width, _NARROW_WIDTH) if self.local.narrows else width))

    def local_pass_size(self, requests: int) -> tuple[int, int]:
        """Returns the tokens and the logit rows in one of the local drafter's passes, with padding."""
        assert self.local
        padded, width = self.local_bucket(requests), self.local_width(requests)
        if self.local.drafts_in_one_pass:
            return padded * self.local.block_size, padded * self.local_depth(requests)
        return padded * width, padded * width

    def local_slots(self, steps: int, width: int) -> int:
        """Returns the most KV slots past a request's last token that drafting writes to."""
        assert self.local
        if self.local.drafts_in_one_pass:
            return self.local.block_size - 1
        return min(self.tree_nodes - 1, (steps - 1) * width)

    def bucket(self, count: int) -> int:
        return self.buckets[bisect.bisect_left(self.buckets, count)]

    @functools.cached_property
    def coarse_buckets(self) -> tuple[int, ...]:
        """Returns the buckets of the programs that take little time: the powers of two, and each kind's largest."""
        largest = (self.verified_rows, self.scored_rows, self.step_nodes)
        return tuple(size for size in self.buckets if size.bit_count() == 1 or size in largest)

    def coarse_buckets_for(self, most: int) -> list[int]:
        return [size for size in self.coarse_buckets if size <= self.coarse_bucket(most)]

    def coarse_bucket(self, count: int) -> int:
        return self.coarse_buckets[bisect.bisect_left(self.coarse_buckets, count)]

    def barely_passed(self, count: int) -> int:
        """Returns the bucket that `count` overflows by less than half the way to the next, or 0."""
        index = bisect.bisect_left(self.buckets, count)
        return self.buckets[index - 1] if index and 2 * count < self.buckets[index - 1] + self.buckets[index] else 0
