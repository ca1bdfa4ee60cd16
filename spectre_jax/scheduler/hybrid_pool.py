"""The prefix cache of a model with recurrent layers, whose state can't be cut back to a page's edge as KV can."""

import collections
from collections.abc import Mapping

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.request import PagedSequence, Run
from spectre_jax.scheduler.page_pool import PagePool


class HybridPool(PagePool):
    """Reuses a prefix only as far as a *snapshot*: a copy of the state at the end of a published page.

    A pass writes snapshots as it goes by the places that later prompts are likely to share. They are few, so the
    longest unused gives way, and one also goes when its page is evicted.
    """

    def __init__(self, config: SchedulerConfig, lookahead: int, turn_token: int | None) -> None:
        """`turn_token` starts each message of a conversation."""
        super().__init__(config.num_pages, config.page_size, lookahead)
        self._turn_token = turn_token
        self._unused = list(range(config.max_running, config.max_running + config.snapshots))  # They follow the slots.
        self._snapshot_of: collections.OrderedDict[bytes, int] = collections.OrderedDict()  # longest unused first
        self._readers = collections.Counter[int | None]()  # the sequences that have yet to start from each
        self._unwritten: set[int] = set()  # by the pass that is being planned
        self._reused: set[bytes] = set()  # the pages whose snapshot has been started from
        self._continued: set[bytes] = set()  # the pages after which another has been published

    def reuse_prefix(self, sequence: PagedSequence, limit: int | None = None) -> None:
        before = len(sequence.digests)
        super().reuse_prefix(sequence, limit)
        pages = len(sequence.digests)
        # Where it only extends what is cached, no other prompt has gone another way.
        sequence.branch_point = sequence.computed if pages and sequence.digests[-1] in self._continued else 0
        while pages > before and sequence.digests[pages - 1] not in self._snapshot_of:
            pages -= 1
        super().roll_back(sequence, pages * self._page_size)
        if pages > before:
            self._start_from(sequence, self._snapshot_of[sequence.digests[-1]])
            sequence.folded = sequence.computed

    def can_start(self, sequence: PagedSequence) -> bool:
        return sequence.snapshot not in self._unwritten

    def publish(self, sequence: PagedSequence, settled: int) -> None:
        """A page that was computed again, for want of a snapshot, replaces its cached twin, which could be evicted."""
        before = len(sequence.digests)
        super().publish(sequence, settled)
        self._continued.update(filter(self._page_of.__contains__, sequence.digests[max(0, before - 1) : -1]))
        for digest, page in zip(sequence.digests[before:], sequence.pages[before:], strict=False):
            if (twin := self._page_of[digest]) in self._cached:
                del self._cached[twin], self._digest_of[twin]
                self._blank.append(twin)
                self._page_of[digest], self._digest_of[page] = page, digest

    def roll_back(self, sequence: PagedSequence, length: int) -> None:
        """What the state has folded in can't be taken back, so a cut into that gives up everything."""
        super().roll_back(sequence, length)
        if sequence.computed < sequence.folded:
            super().roll_back(sequence, 0)
            self._start_from(sequence, None)
            sequence.folded = 0
        if not sequence.computed:
            sequence.save_points = None

    def plan_run(self, sequence: PagedSequence, slot: int, start: int, settled: int) -> Run:
        """Plans a pass over a sequence's tokens from `start` on, whose pages have been published."""
        saves = []
        if settled > start and sequence.save_points is None:
            sequence.save_points = self._save_points(sequence)
        if sequence.snapshot is not None:
            self._count_use(sequence)
        for point in sequence.save_points or ():
            if start < point <= min(settled, len(sequence.digests) * self._page_size):
                digest = sequence.digests[point // self._page_size - 1]
                if digest in self._page_of and digest not in self._snapshot_of and (snapshot := self._allocate()):
                    self._snapshot_of[digest] = snapshot
                    self._unwritten.add(snapshot)
                    saves.append((point, snapshot))
        source = slot if sequence.snapshot is None else sequence.snapshot
        return Run(slot, source, sequence.folded, max(settled, sequence.folded), tuple(saves))

    def record_runs(self, runs: Mapping[PagedSequence, Run | None]) -> None:
        """Takes note of a pass. The device runs passes in order, so the next may read or overwrite its snapshots."""
        for sequence, run in runs.items():
            assert run
            sequence.folded = run.settled
            self._start_from(sequence, None)
        self._unwritten.clear()

    def _count_use(self, sequence: PagedSequence) -> None:
        """A conversation moves on to a later snapshot with each turn, so one such use doesn't keep the old one."""
        digest = sequence.digests[sequence.folded // self._page_size - 1]
        if digest in self._reused or max(sequence.save_points or [0]) <= sequence.folded:
            self._snapshot_of.move_to_end(digest)
        self._reused.add(digest)

    def _save_points(self, sequence: PagedSequence) -> list[int]:
        """Returns where it branches from a cached text, where its first message ends, and where its last one starts.

        The last is where the next turn departs, if the template drops old thinking. A long last message, such as a
        prompt that is no conversation, also gets one at its end. The op takes no more than these four.
        """
        tokens, page_size = sequence.tokens, self._page_size
        points, last_turn = [sequence.branch_point], -page_size
        if self._turn_token in tokens[1:]:
            last_turn = len(tokens) - 1 - tokens[::-1].index(self._turn_token)
            points += [tokens.index(self._turn_token, 1), last_turn]
        if len(tokens) - last_turn > page_size:
            points.append(len(tokens) - 1)
        last = len(tokens) - 1 - sequence.unsettled
        return sorted({min(point, last) // page_size * page_size for point in points})

    def _allocate(self) -> int | None:
        if self._unused:
            return self._unused.pop()
        for digest, snapshot in self._snapshot_of.items():
            if not self._readers[snapshot] and snapshot not in self._unwritten:
                return self._forget(digest)
        return None

    def _start_from(self, sequence: PagedSequence, snapshot: int | None) -> None:
        self._readers[sequence.snapshot] -= 1
        self._readers[snapshot] += 1
        sequence.snapshot = snapshot

    def _forget(self, digest: bytes) -> int | None:
        self._reused.discard(digest)
        return self._snapshot_of.pop(digest, None)

    def _evict(self) -> int:
        digest = self._digest_of[next(iter(self._cached))]
        self._continued.discard(digest)
        if snapshot := self._forget(digest):
            self._unused.append(snapshot)
        return super()._evict()
