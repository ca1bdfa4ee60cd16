"""The sizes that the scheduler plans within, and that the programs are compiled for."""

import bisect
import dataclasses
import functools

from spectre_jax.core.tree import MAX_GROWN, MAX_NODES, MAX_SENT


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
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

    @functools.cached_property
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

    @property
    def no_slot(self) -> int:
        """A KV slot past the end of the cache, where writes are skipped."""
        return self.num_pages * self.page_size

    @functools.cached_property
    def candidate_shapes(self) -> dict[int, int]:
        """How many nodes a tree of candidates may have, for each count of trees that a step is padded to."""
        most = max(8, self.max_running)
        counts = sorted({min(count, most) for count in (8, 32, most)})
        return {count: min(max(8192 // count, 64), MAX_SENT) for count in counts}

    def candidate_bucket(self, trees: int) -> int:
        return next(count for count in self.candidate_shapes if count >= trees)

    def bucket(self, count: int) -> int:
        return self.buckets[bisect.bisect_left(self.buckets, count)]

    def barely_passed(self, count: int) -> int:
        """The bucket that `count` overflows by less than half the way to the next, or 0."""
        index = bisect.bisect_left(self.buckets, count)
        return self.buckets[index - 1] if index and 2 * count < self.buckets[index - 1] + self.buckets[index] else 0
