"""One step of the engine. It has no thread and no I/O of its own, so it also runs on a simulated clock."""

import collections
from collections.abc import Callable, Collection
from typing import Any

from spectre_jax.core.batch import ScheduledRequest
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.request import EngineOutput, Request
from spectre_jax.engine.status import Status
from spectre_jax.runtime.model_runner import ModelRunner
from spectre_jax.scheduler.page_pool import PagePool
from spectre_jax.scheduler.scheduler import Scheduler
from spectre_jax.speculation.history import REMEMBERED, Pass
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.speculator import RoundStats, Speculator
from spectre_jax.speculation.worker.drafter import Drafter

_DEFAULTS = EngineOptions()


class Engine:
    """Serves its own requests, and drafts for any target that asks. With a speculator it is a target itself."""

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None,
        clock: Callable[[], float],
        options: EngineOptions = _DEFAULTS,
    ) -> None:
        self.runner = runner
        self.speculator = speculator
        self.pool = PagePool(runner.scheduler_config.num_pages, runner.scheduler_config.page_size)
        load_limit = (
            runner.scheduler_config.max_running if options.draft_load_limit is None else options.draft_load_limit
        )
        self.drafter = Drafter(runner, self.pool, clock, lambda: self._own_load, load_limit)
        self.scheduler = Scheduler(self.pool, runner.scheduler_config, reclaim=self.drafter.requests.evict)
        self.stats = RoundStats() if speculator is None else speculator.stats
        self.priority_steps = options.draft_priority_steps
        self._clock = clock
        self._passes = collections.deque[Pass](maxlen=REMEMBERED)
        self._owed_steps = 0  # of drafting, that this model's own users have sat through
        self._unsent: list[EngineOutput] = []
        # Called on the engine's thread with one list for each step, so it must be cheap and never block.
        self.send_outputs: Callable[[list[EngineOutput]], None] = lambda _: None

    @property
    def busy(self) -> bool:
        return self.drafter.busy or self._own_load > 0

    def status(self) -> Status:
        """Any thread may ask. Its figures may be a step apart."""
        page_size, speculator, stats = self.runner.scheduler_config.page_size, self.speculator, self.stats
        return Status(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            kv_tokens_used=(self.pool.num_pages - self.pool.free_pages) * page_size,
            kv_tokens=self.pool.num_pages * page_size,
            preemptions=self.scheduler.preemptions,
            rounds={mode: stats.rounds[mode] for mode in Mode},
            mode=speculator.mode if speculator else Mode.PLAIN,
            threshold=stats.threshold,
            wanted_drafts=stats.wanted_drafts,
            rolled_back=stats.rolled_back,
            looked_up=stats.looked_up,
            draft_tokens=stats.shape[0],
            branches=max(0, stats.shape[1] - 1),
            waited_seconds=stats.waited_seconds,
            drafters=[session.status() for session in speculator.sessions] if speculator else [],
            lending=self.drafter.status(),
        )

    def history(self, since: float = 0.0) -> dict[str, Any]:
        """The passes and the orders that began after `since`, as JSON. Any thread may ask."""
        sessions = self.speculator.sessions if self.speculator else []
        return {
            "now": self._clock(),
            "passes": [each._asdict() for each in self._passes.copy() if each.start >= since],
            "errands": [each._asdict() for one in sessions for each in one.rpc_records.copy() if each.start >= since],
        }

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        """Frees all that a request holds, on both sides. It may have finished already."""
        self._send_updates()
        self.scheduler.remove(request)
        if self.speculator:
            self.speculator.release(request)

    def flush_cache(self) -> bool:
        """Forgets the cached prefixes, unless requests are under way."""
        if not self._own_load:
            self.pool.flush()
        return not self._own_load

    def step(self) -> None:
        """Speculative priority: draft work goes first, and our own users get a round for each K steps of it."""
        self.drafter.requests.expire(self._clock())
        if not self._own_load:
            self._owed_steps = 0
            if self.drafter.busy:
                self.drafter.step()
        elif self.drafter.busy and self._owed_steps < self.priority_steps:
            self._send_updates()
            self._owed_steps += self.drafter.step()
        else:
            self._owed_steps = max(0, self._owed_steps - self.priority_steps)
            self._round()

    @property
    def _own_load(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def _round(self) -> None:
        speculator = self.speculator
        decoding = [request for request in self.scheduler.running if request.decoding]
        plan = self.scheduler.plan(speculator.begin_round(decoding, self._send_updates) if speculator else {})
        if decoding and not speculator:
            self.stats.rounds[Mode.PLAIN] += 1

        def meanwhile() -> None:
            if speculator:
                speculator.meanwhile(plan)
            self._send_updates()

        start = self._clock()
        outcomes = self.runner.run(list(plan.values()), meanwhile)
        self._remember(plan.values(), start, self._clock() - start)
        if speculator:
            speculator.end_round(plan, outcomes, self._passes[-1])

        for (request, segment), outcome in zip(plan.items(), outcomes, strict=True):
            update = self.scheduler.commit(request, segment, outcome)
            ended = update.finish_reason or update.error
            if ended and speculator:
                speculator.release(request)
            if ended or update.tokens:
                self._unsent.append(update)
        if any(update.finish_reason or update.error for update in self._unsent):
            self._send_updates()

    def _remember(self, segments: Collection[ScheduledRequest], start: float, seconds: float) -> None:
        rows = self.runner.scheduler_config.bucket(sum([segment.nodes for segment in segments]))
        prefill = any(segment.count > 1 for segment in segments)
        mode = self.speculator.mode if self.speculator else Mode.PLAIN
        self._passes.append(Pass(start, seconds, rows, prefill, mode, self.stats.rollback, self.stats.threshold))

    def _send_updates(self) -> None:
        """Put off until the device has its next work, since each wakes a thread that detokenises, and takes the GIL."""
        unsent, self._unsent = self._unsent, []
        if unsent:
            self.send_outputs(unsent)
