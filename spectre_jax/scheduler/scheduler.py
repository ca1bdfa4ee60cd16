"""Continuous batching: which requests run in the next step."""

import collections
from collections.abc import Callable, Mapping

from spectre_jax.core.batch import RunnerOutput, ScheduledRequest, SchedulerConfig
from spectre_jax.core.request import EngineOutput, Request
from spectre_jax.core.tree import NO_DRAFT, TokenTree
from spectre_jax.scheduler.page_pool import PagePool


class Scheduler:
    """First come, first served. Decodes go first, drafts next, and prefill chunks fill what is left."""

    def __init__(self, pool: PagePool, config: SchedulerConfig, reclaim: Callable[[], bool] = lambda: False) -> None:
        """`reclaim` frees pages that something less urgent holds, and says whether there were any."""
        self._pool = pool
        self._config = config
        self._reclaim = reclaim
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Drops a request, wherever it is. It may have finished already."""
        if request in self.running:
            self.running.remove(request)
        elif request in self.waiting:
            self.waiting.remove(request)
        self._pool.release(request.sequence)

    def plan(self, drafts: Mapping[Request, TokenTree]) -> dict[Request, ScheduledRequest]:
        """Chooses the next step's work and reserves its pages."""
        self._make_room_to_decode()
        plan = {}
        for request in self.running:
            if request.decoding:
                draft = drafts.get(request, NO_DRAFT)
                if draft.tokens and not self._reserve(request, len(draft.tokens)):
                    draft = NO_DRAFT  # A guess is not worth a preemption.
                plan[request] = ScheduledRequest(request.sequence, 1, request.sampling, draft)

        spare_nodes = self._config.step_nodes - sum(segment.nodes for segment in plan.values())
        budget = min(self._config.prefill_chunk, spare_nodes)
        prefilling = (request for request in list(self.running) if not request.decoding)
        while budget and (chosen := next(prefilling, None) or self._admit()):
            count = min(budget, chosen.sequence.num_uncomputed)
            reaches_end = count == chosen.sequence.num_uncomputed
            plan[chosen] = ScheduledRequest(chosen.sequence, count, chosen.sampling if reaches_end else None)
            budget -= count
        return plan

    def commit(self, request: Request, segment: ScheduledRequest, outcome: RunnerOutput) -> EngineOutput:
        if outcome.error:
            self.remove(request)
            return EngineOutput(request.id, [], error=outcome.error, cached_tokens=request.cached_tokens)
        sequence, update = request.sequence, request.commit(outcome.tokens)
        sequence.computed = len(sequence.tokens) - 1 if outcome.tokens else segment.end
        self._pool.roll_back(sequence, len(sequence.tokens))
        self._pool.publish(sequence, sequence.computed)
        if update.finish_reason:
            self.remove(request)
        update.logprobs = outcome.logprobs[: len(update.tokens)]
        update.drafted, update.accepted = len(segment.draft.tokens), len(outcome.tokens[1:])
        update.cached_tokens = request.cached_tokens
        return update

    def _make_room_to_decode(self) -> None:
        """Preempts the youngest until the rest fit. One request always fits, so the oldest always advances."""
        for request in list(self.running):
            while request.decoding and not self._reserve(request):
                youngest = self.running.pop()
                self._pool.release(youngest.sequence)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
                if youngest is request:
                    return

    def _admit(self) -> Request | None:
        """Starts the first waiting request if its whole prompt fits, so that no prefill stalls half done."""
        if not self.waiting or len(self.running) == self._config.max_running:
            return None
        request = self.waiting[0]
        self._pool.reuse_prefix(request.sequence)
        if not self._reserve(request):
            self._pool.release(request.sequence)
            return None
        if not request.has_output:
            request.cached_tokens = request.sequence.computed
        self.running.append(self.waiting.popleft())
        return request

    def _reserve(self, request: Request, extra: int = 0) -> bool:
        while not self._pool.reserve(request.sequence, len(request.sequence.tokens) + extra):
            if not self._reclaim():
                return False
        return True
