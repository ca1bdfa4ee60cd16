"""Owns all that the scheduler allocates to a request: its request index, and its KV pages."""

from collections.abc import Callable, Iterable

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Move
from spectre_jax.core.request import PagedSequence, Request
from spectre_jax.scheduler.hybrid_pool import HybridPool
from spectre_jax.scheduler.page_pool import PagePool


class CacheManager:
    """State that goes by token lives in a request's pages, and state that goes by request at its index.

    What a request gives up is free at once: the device runs steps in order, so the next holder writes later.
    """

    def __init__(self, config: SchedulerConfig, turn_token: int | None = None) -> None:
        lookahead = config.local.hash_lookahead if config.local else 0
        self.pool = PagePool(config.num_pages, config.page_size, lookahead)
        if config.is_hybrid:
            self.pool = HybridPool(config, lookahead, turn_token)
        # It frees that many of the pages that are held for remote targets, or none, and returns whether it did.
        self.reclaim: Callable[[int], bool] = lambda _: False
        # The indices that hold the recurrent state of remote targets' requests, each with the way to free it.
        self.lent: dict[int, Callable[[], None]] = {}
        self._page_size = config.page_size
        self._free_indices = list(reversed(range(config.max_running)))

    @property
    def has_free_index(self) -> bool:
        return bool(self._free_indices or self.lent)

    def lacks_pages(self, request: Request) -> bool:
        """Tells whether the pages that a waiting request last needed are still not free."""
        return request.pages_wanted > self.pool.free_pages

    def admit(self, request: Request) -> bool:
        """Gives a request an index and pages for all its tokens, reusing any cached prefix, or else nothing."""
        pool, sequence = self.pool, request.sequence
        if self.lacks_pages(request) and not self.reclaim(request.pages_wanted - pool.free_pages):
            return False
        self._reuse_prefix(request)
        if not pool.can_start(sequence):  # One step's wait spares it the prefix.
            pool.release(sequence)
            return False
        if not self.reserve(request, len(sequence.tokens)):
            shortfall = pool.shortfall(sequence, len(sequence.tokens))
            pool.release(sequence)
            request.pages_wanted = pool.free_pages + shortfall
            return False
        if not self._free_indices:
            next(iter(self.lent.values()))()
        request.index = self._free_indices.pop()
        request.pages_wanted = 0
        return True

    def reserve(self, request: Request, positions: int) -> bool:
        """Grows a request's pages to hold so many positions, if it can."""
        pool, sequence = self.pool, request.sequence
        if pool.reserve(sequence, positions):
            return True
        return self.reclaim(pool.shortfall(sequence, positions)) and pool.reserve(sequence, positions)

    def lend(self, give_back: Callable[[], None]) -> int | None:
        """Returns a free index for a remote target's request. Calling `give_back` must lead to `take_back`."""
        if not self._free_indices:
            return None
        self.lent[index := self._free_indices.pop()] = give_back
        return index

    def take_back(self, index: int) -> None:
        del self.lent[index]
        self._free_indices.append(index)

    def publish(self, sequence: PagedSequence) -> None:
        """Offers the pages that a sequence has filled to the prefix cache."""
        self.pool.publish(sequence, sequence.computed)

    def copy(self, source: PagedSequence, destination: PagedSequence, end: int) -> list[Move]:
        """Returns the KV moves that bring `destination` up to `end` computed tokens, and counts them as made."""
        moves: list[Move] = []
        while destination.computed < end:
            column = destination.computed // self._page_size
            count = min(self._page_size, end - destination.computed)
            old = source.pages[column] * self._page_size
            new = destination.pages[column] * self._page_size
            moves += zip(range(old, old + count), range(new, new + count), strict=True)
            destination.computed += count
        return moves

    def trim(self, requests: Iterable[Request]) -> bool:
        """Takes back the pages that were reserved for drafts, and says whether there were any."""
        before = self.pool.free_pages
        for request in requests:
            self.pool.roll_back(request.sequence, len(request.sequence.tokens))
            request.pages_sent = min(request.pages_sent, len(request.sequence.pages))
        return self.pool.free_pages > before

    def release(self, request: Request) -> None:
        assert request.index is not None
        self.pool.release(request.sequence)
        self._free_indices.append(request.index)
        request.index = None
        request.pages_sent = 0

    def uncached_tokens(self, waiting: Request) -> int:
        self._reuse_prefix(waiting)
        tokens = waiting.sequence.num_uncomputed
        self.pool.release(waiting.sequence)
        return tokens

    def new_pages(self, requests: Iterable[Request]) -> list[tuple[int, int, int]]:
        """Returns the entries that the device's page table lacks, and counts them as sent."""
        entries = []
        for request in requests:
            pages = request.sequence.pages
            if request.pages_sent < len(pages) and request.index is not None:
                entries += [(request.index, column, pages[column]) for column in range(request.pages_sent, len(pages))]
                request.pages_sent = len(pages)
        return entries

    def _reuse_prefix(self, request: Request) -> None:
        self.pool.reuse_prefix(request.sequence, request.unscored.start if request.unscored else None)
