"""Page allocation, prefix reuse and rollback."""

import array
import collections
import hashlib
from collections.abc import Iterable, Mapping

from spectre_jax.core.request import PagedSequence, Run


class PagePool:
    """Hands out KV pages by reference count.

    A full page of settled tokens is *published* under a digest of every token up to its end. Other sequences
    may then share it, so it is never written again. When its last holder lets go it counts as free, but keeps
    its contents until the pool has no blank page left.
    """

    def __init__(self, num_pages: int, page_size: int, lookahead: int = 0) -> None:
        """With a `lookahead` of 1 a digest covers the next token too, on which an EAGLE head's KV depends."""
        self._lookahead = lookahead
        self.num_pages = num_pages
        self._page_size = page_size
        self._ref_counts = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._cached: collections.OrderedDict[int, None] = collections.OrderedDict()  # longest unused first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        return len(self._blank) + len(self._cached)

    def reuse_prefix(self, sequence: PagedSequence, limit: int | None = None) -> None:
        """Extends a sequence that holds only published pages, or none, by those that match up to `limit` tokens."""
        if limit is None:  # The last token is left to compute, since the next one is sampled from its logits.
            limit = len(sequence.tokens) - 1
        while sequence.computed + self._page_size <= limit:
            digest = self.next_digest(sequence)
            page = self._page_of.get(digest)
            if page is None:
                return
            self._cached.pop(page, None)
            self._ref_counts[page] += 1
            sequence.pages.append(page)
            sequence.digests.append(digest)
            sequence.computed += self._page_size

    def can_start(self, sequence: PagedSequence) -> bool:
        """Tells whether the pass that is being planned can read what a sequence reuses."""
        return True

    def plan_run(self, sequence: PagedSequence, slot: int, start: int, settled: int) -> Run | None:
        """Returns None, since attention has no state but its pages."""
        return None

    def record_runs(self, runs: Mapping[PagedSequence, Run | None]) -> None:
        """Does nothing, for the same reason."""

    def reserve(self, sequence: PagedSequence, positions: int) -> bool:
        """Grows a sequence to hold so many positions. If the pool can't, it takes nothing and returns False."""
        if positions <= len(sequence.pages) * self._page_size:
            return True
        missing = self._pages_for(positions) - len(sequence.pages)
        if missing > self.free_pages:
            return False
        for _ in range(missing):
            page = self._blank.pop() if self._blank else self._evict()
            self._ref_counts[page] = 1
            sequence.pages.append(page)
        return True

    def shortfall(self, sequence: PagedSequence, positions: int) -> int:
        """Returns how many pages must be freed before `reserve` can succeed."""
        return max(0, self._pages_for(positions) - len(sequence.pages) - self.free_pages)

    def count_to_release(self, sequences: Iterable[PagedSequence], pages: int) -> int | None:
        """Returns how many of `sequences`, from the first, must go to free so many pages; None if all are too few."""
        holders = collections.Counter[int]()
        for count, sequence in enumerate(sequences, 1):
            holders.update(sequence.pages)
            pages -= sum([holders[page] == self._ref_counts[page] for page in sequence.pages])
            if pages <= 0:
                return count
        return None

    def publish(self, sequence: PagedSequence, settled: int) -> None:
        """Offers for reuse the full, computed pages within the first `settled` tokens."""
        end = min(settled, sequence.computed, len(sequence.tokens) - self._lookahead)
        if sequence.draft_computed is not None:
            end = min(end, sequence.draft_computed)
        for index in range(len(sequence.digests), end // self._page_size):
            digest = self.next_digest(sequence)
            sequence.digests.append(digest)
            if digest not in self._page_of:
                self._page_of[digest] = sequence.pages[index]
                self._digest_of[sequence.pages[index]] = digest

    def roll_back(self, sequence: PagedSequence, length: int) -> None:
        """Forgets the KV past `length` tokens, and returns the pages that this empties.

        It works in place, in the middle of a page: later tokens overwrite the stale KV slots. Only a published
        page can't be overwritten, so a cut into one gives up all of it.
        """
        if length < len(sequence.digests) * self._page_size:
            length -= length % self._page_size
            del sequence.digests[length // self._page_size :]
        sequence.computed = min(sequence.computed, length)
        # Last page first, so that a cached prefix is evicted from its end.
        while (len(sequence.pages) - 1) * self._page_size >= length:
            page = sequence.pages.pop()
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._digest_of:
                self._cached[page] = None
            else:
                self._blank.append(page)

    def release(self, sequence: PagedSequence) -> None:
        """Returns all of a sequence's pages, leaving what it computed for reuse."""
        self.publish(sequence, sequence.computed)
        self.roll_back(sequence, 0)

    def flush(self) -> None:
        """Forgets the prefixes that nobody holds."""
        while self._cached:
            self._blank.append(self._evict())

    def next_digest(self, sequence: PagedSequence) -> bytes:
        """Returns the digest of the first page that the sequence has not published."""
        index, known = len(sequence.digests), sequence.known_digests
        if known and index < len(known):
            return known[index]
        start = index * self._page_size
        tokens = array.array("q", sequence.tokens[start : start + self._page_size + self._lookahead])
        digest = hashlib.sha256((sequence.digests[-1] if start else sequence.tenant) + tokens.tobytes()).digest()
        if known is not None:
            known.append(digest)
        return digest

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page

    def _pages_for(self, positions: int) -> int:
        return -(-positions // self._page_size)
