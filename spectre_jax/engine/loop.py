"""Runs an engine on its own thread, under a watchdog. Other threads reach it only through a queue."""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import queue
import sys
import threading
import traceback
from collections.abc import Callable

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.draft_messages import DraftReply, DraftRequest
from spectre_jax.core.errors import SpectreError, StuckError
from spectre_jax.core.request import EngineOutput, Request
from spectre_jax.engine.engine import Engine, Status

logger = logging.getLogger(__name__)

_IDLE_STEP_SECONDS = 5.0  # An idle engine still has abandoned draft state to expire.

_WATCHDOG_CHECKS = 10  # in the time that one step is allowed


class EngineLoop:
    def __init__(self, engine: Engine, watchdog_seconds: float = EngineOptions.watchdog_timeout) -> None:
        self.engine = engine
        self.error: SpectreError | None = None  # why the loop has stopped
        self.failure: SpectreError | None = None  # the same error, or None if the loop was simply closed
        self.send_outputs: Callable[[list[EngineOutput]], None] = lambda _: None  # called on the engine's thread
        self.on_stop: Callable[[SpectreError], None] = lambda _: None  # called once, on any thread
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._queries: set[concurrent.futures.Future[bool]] = set()
        self._submissions = itertools.count()
        self._abandoned = False
        self._stopped = threading.Event()
        self._lock = threading.Lock()  # Keeps a query from opening after `_stop` has answered the others.
        engine.send_outputs = lambda outputs: self.send_outputs(outputs)
        self._thread = threading.Thread(target=self._run, name="spectre-engine", daemon=True)
        self._watchdog = Watchdog(watchdog_seconds, self._thread, self.abandon)
        self._thread.start()

    def submit(self, requests: list[Request]) -> None:
        """Queues requests. Each gets an output that finishes or fails it, unless it is aborted or the loop stops."""

        def add() -> None:
            submission = next(self._submissions)
            for request in requests:
                request.submission = submission
                self.engine.add(request)

        self._inbox.put(add)

    def abort(self, request: Request) -> None:
        self._inbox.put(functools.partial(self.engine.abort, request))

    def status(self) -> Status:
        return self.engine.status()

    def flush_cache(self) -> concurrent.futures.Future[bool]:
        return self._ask(lambda answer: answer(self.engine.flush_cache()))

    def swap_weights(
        self, version: str, cancelled: concurrent.futures.Future[None], *, abort_all: bool
    ) -> concurrent.futures.Future[bool]:
        """Has the staged weights serve. The result is True once they do, or False if cancelled or stopped first."""

        def start(answer: Callable[[bool], None]) -> None:
            self.engine.swap_weights(version, answer, abort_all=abort_all)
            cancelled.add_done_callback(lambda _: self._inbox.put(functools.partial(self.engine.cancel_swap, answer)))

        return self._ask(lambda answer: answer(False) if cancelled.done() else start(answer))

    def draft(self, target: int, request: DraftRequest, reply: Callable[[DraftReply], None]) -> None:
        self._inbox.put(functools.partial(self.engine.drafter.submit, target, request, reply))

    def forget(self, target: int) -> None:
        self._inbox.put(functools.partial(self.engine.drafter.forget, target))

    def fail(self, error: SpectreError) -> None:
        """Fails every request now. The engine's thread ends after its step."""
        self._stop(error, failed=True)

    def abandon(self, error: SpectreError) -> None:
        """Fails every request, and keeps `close` from waiting for the engine's thread, which may be stuck for ever."""
        self._abandoned = True
        self.fail(error)

    def close(self) -> None:
        self._stop(SpectreError("the engine has been shut down"), failed=False)
        while self._thread.is_alive() and not self._abandoned:
            self._thread.join(0.1)

    def join(self) -> None:
        """Returns when the loop has been closed, or has failed."""
        self._stopped.wait()

    def _stop(self, error: SpectreError, *, failed: bool) -> None:
        with self._lock:
            if self.error:
                return
            self.failure = error if failed else None
            self.error = error
            self._inbox.put(lambda: None)  # Wakes an idle loop.
        self._stopped.set()
        self.on_stop(error)
        for query in list(self._queries):
            self._answer(query, False)

    def _ask(self, work: Callable[[Callable[[bool], None]], None]) -> concurrent.futures.Future[bool]:
        """Runs `work` on the engine's thread. It is given a function that sets the returned future's result."""
        query: concurrent.futures.Future[bool] = concurrent.futures.Future()
        with self._lock:
            if self.error:
                query.set_exception(self.error)
            else:
                self._queries.add(query)
                self._inbox.put(lambda: work(functools.partial(self._answer, query)))
        return query

    def _answer(self, query: concurrent.futures.Future[bool], done: bool) -> None:
        self._queries.discard(query)
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Cancelled, or answered by `_stop`.
            query.set_result(done)

    def _run(self) -> None:
        steps = itertools.count()
        try:
            while not self.error:
                if not self.engine.busy:
                    self._watchdog.step = None
                    with contextlib.suppress(queue.Empty):
                        self._inbox.get(timeout=_IDLE_STEP_SECONDS)()
                self._watchdog.step = next(steps)
                while not self._inbox.empty():
                    self._inbox.get()()
                self.engine.step()
        except Exception as cause:
            if not self._abandoned:
                logger.exception("the engine failed")
            self.fail(SpectreError(f"the engine failed: {cause}"))
        finally:
            self._watchdog.close()


class Watchdog:
    """Notices a step that never ends, such as one stuck in a collective, while the process still looks healthy.

    The watched thread sets `step` to a new number as each step begins, and to None while it is idle.
    """

    def __init__(self, seconds: float, watched: threading.Thread, on_stuck: Callable[[SpectreError], None]) -> None:
        self.step: int | None = None
        self._seconds = seconds
        self._watched = watched
        self._on_stuck = on_stuck
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="spectre-watchdog", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        """Counts checks instead of reading a clock, so that a process that was suspended isn't taken for stuck."""
        seen, checks = None, 0
        while checks < _WATCHDOG_CHECKS:
            if self._closed.wait(min(self._seconds / _WATCHDOG_CHECKS, threading.TIMEOUT_MAX)):
                return
            before, seen = seen, self.step
            checks = checks + 1 if seen is not None and seen == before else 0
        if frame := sys._current_frames().get(self._watched.ident or 0):
            logger.error("the engine is stuck at:\n%s", "".join(traceback.format_stack(frame)).rstrip())
        self._on_stuck(StuckError(f"a step has not ended in {self._seconds:g} seconds, the --watchdog-timeout"))
