"""The prefill chunks of one step, and the sharing of a prefill between requests with the same prompt.

Full pages are shared through the prefix cache. A prompt's last page can't be, since each request writes its output
there, so its KV is copied from a *sibling*: a running request with the same prompt. A recurrent state is shared
only through its snapshots, so there each request computes that page itself.
"""

from collections.abc import Iterable

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Copies, PrefillChunk, ScoredSpan
from spectre_jax.core.request import Request
from spectre_jax.scheduler.cache_manager import CacheManager

# Starting a request takes the host about 2 us for each page of its prompt, cached or not, while the others wait.
_STARTED_PAGES = 2048  # in a step, after which further requests wait for the next
_TOKENS_PER_PAGE_OF_PENALTIES = 6  # Loading so many for the penalties takes as long as a page.


class Prefills:
    def __init__(self, cache: CacheManager, config: SchedulerConfig, budget: int) -> None:
        self.budget = budget  # tokens that the step still has room for
        self.chunks: list[PrefillChunk] = []
        self.copies = Copies([], [])
        self._started_pages = 0
        self._cache = cache
        self._config = config

    def add(self, request: Request) -> None:
        """Takes as much of a running request's prompt as there is room for."""
        sequence = request.sequence
        start = sequence.computed
        sequence.computed += min(self.budget, sequence.num_uncomputed)
        self.budget -= sequence.computed - start
        if self._config.catches_up:
            sequence.draft_computed = sequence.computed
        request.decoding = not sequence.num_uncomputed
        request.in_flight = 1
        if sequence.computed > start:  # Even this step may reuse them: a layer stores all of its KV before it attends.
            self._cache.publish(sequence)
        assert request.index is not None
        # A recurrent state leaves out the token that is sampled after, here as in a decode.
        run = self._cache.pool.plan_run(sequence, request.index, start, sequence.computed - request.decoding)
        self.chunks.append(PrefillChunk(request, start, sequence.computed, request.decoding, run))

    def can_take(self, request: Request, running: Iterable[Request]) -> bool:
        """Tells whether a waiting request can start in this step."""
        if self._started_pages >= _STARTED_PAGES:
            return False
        if not self.follows_sibling(request):
            return self.budget > 0
        if not self._config.extends_every_step:
            return True
        # The drafter's KV may depend on the sampled token, so each request runs its own last token, after the copy.
        # One step's wait is worth it if there is KV to copy, and the sibling will still be there.
        has_partial_page = (request.sampling.prompt_len - 1) % self._config.page_size > 0
        waits = has_partial_page and self.chunks[-1].request.remaining > 1
        return self.budget > 0 and (not waits or self._earlier_sibling(request, running) is not None)

    def start(self, request: Request, running: Iterable[Request]) -> None:
        """Copies what it can from a sibling, for a request that has just been given its pages."""
        length = request.sampling.prompt_len
        self._started_pages += len(request.sequence.pages)
        if request.sampling.penalized:
            self._started_pages += len(request.sequence.tokens) // _TOKENS_PER_PAGE_OF_PENALTIES
        if self.follows_sibling(request) and not self._config.extends_every_step:
            # Its chunk is empty, so it samples from the last node before it. No copy may read what another writes.
            source = next(chunk.request for chunk in reversed(self.chunks) if chunk.end > chunk.start)
            self.copies.after.extend(self._cache.copy(source.sequence, request.sequence, length))
        elif not self._config.is_hybrid and (sibling := self._earlier_sibling(request, running)):
            self.copies.before.extend(self._cache.copy(sibling.sequence, request.sequence, length - 1))

    def score(self) -> list[ScoredSpan]:
        """Returns the parts of the chunks that give prompt logprobs. None is given twice, even after a preemption."""
        spans = []
        nodes_left = sum(chunk.end - chunk.start for chunk in self.chunks)
        for request, start, end, *_ in self.chunks:
            nodes_left -= end - start
            first = request.unscored.start
            stop = min(request.unscored.stop, end)
            if first < stop and request.index is not None:
                spans.append(ScoredSpan(request, request.index, first, stop, nodes_left + end - 1 - first))
                request.scored += stop - first
        return spans

    def follows_sibling(self, request: Request) -> bool:
        """Tells whether the latest chunk ends a sibling's prompt."""
        if not self.chunks or self._config.is_hybrid:
            return False
        latest = self.chunks[-1]
        return latest.is_last and latest.end == request.sampling.prompt_len and _can_share(latest.request, request)

    def _earlier_sibling(self, request: Request, running: Iterable[Request]) -> Request | None:
        """Returns a sibling whose prompt an earlier step has computed."""
        siblings = (other for other in running if other.decoding and _can_share(other, request))
        return next((other for other in siblings if all(chunk.request is not other for chunk in self.chunks)), None)


def _can_share(running: Request, new: Request) -> bool:
    length, ours, theirs = new.sampling.prompt_len, new.sequence, running.sequence
    return (
        running.sampling.prompt_len == length == len(ours.tokens)
        and running.prompt_hash() == new.prompt_hash()  # Or prompts with a long common prefix would take long to tell.
        and theirs.tenant == ours.tenant
        and not new.unscored
        and theirs.tokens[:length] == ours.tokens
    )
