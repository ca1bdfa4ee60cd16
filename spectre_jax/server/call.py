"""Carries one HTTP request's work between the engine's thread and the event loop."""

import asyncio
import time
from collections.abc import AsyncIterator

from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import EngineOutput
from spectre_jax.engine.startup import Deployment
from spectre_jax.frontend.generation import Generation, Submission
from spectre_jax.server.exchange import Exchange
from spectre_jax.server.metrics import Metrics

_News = (
    tuple[int, EngineOutput | None] | SpectreError
)  # a job's output, or None to abort it; or the whole call's failure
_BEHIND = 32  # updates in the queue, for each unfinished job


class Call:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._arrival = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[_News] = asyncio.Queue()
        self._exchange: Exchange | None = None
        self._submission: Submission | None = None
        self._last_token_at: dict[int, float] = {}
        self._failed = False
        self.uploaded = False

    @property
    def load(self) -> int:
        """The places that it takes in the batch and the queue: none during the upload, and one until it is parsed."""
        if self._submission:
            return self._submission.unfinished
        return len(self._exchange.jobs) if self._exchange else int(self.uploaded)

    async def submit(self, deployment: Deployment, exchange: Exchange) -> list[Generation]:
        self._exchange = exchange
        self._submission = await asyncio.to_thread(  # Compiling a schema takes a while.
            Submission, deployment, exchange.jobs, lambda *news: self._post(news), exchange.grammar_after
        )
        return self._submission.generations

    async def advance(self) -> AsyncIterator[Generation]:
        """Yields a generation each time it advances, or less often while the caller is behind, and when it finishes.

        An event of `/generate` repeats the whole answer, so a caller that is behind would never catch up otherwise.
        """
        assert self._submission
        try:
            while self._submission.unfinished:
                if not self._news.empty():
                    await asyncio.sleep(0)  # `get` won't wait, and other requests need their turn.
                generation = self._absorb(self._submission, await self._news.get())
                behind = self._news.qsize() > _BEHIND * self._submission.unfinished
                if generation and (generation.finish_reason or not behind):
                    yield generation
        except SpectreError:
            self._failed = True
            raise

    def abort(self, rid: str | None = None) -> None:
        """Ends the jobs that `rid` names, or all. They answer with what they have."""
        if self._exchange:
            for index in range(len(self._exchange.jobs)):
                if rid is None or self._exchange.is_named(index, rid):
                    self._news.put_nowait((index, None))

    def fail(self, error: SpectreError) -> None:
        """May be called from any thread."""
        self._post(error)

    def close(self) -> None:
        """Frees whatever is unfinished."""
        if self._submission:
            for _ in range(self._submission.unfinished):
                self._metrics.finished("error" if self._failed else "abort", time.monotonic() - self._arrival)
            self._submission.close()
            self._submission = None  # Its requests point back here, and a cycle would wait for the collector.

    def _absorb(self, submission: Submission, news: _News) -> Generation | None:
        if isinstance(news, SpectreError):
            raise news
        index, output = news
        before, now = len(submission.generations[index].output_ids), time.monotonic()
        generation = submission.absorb(index, output) if output else submission.abort(index)
        if generation and (fresh := len(generation.output_ids) - before):
            self._metrics.tokens(generation, fresh, now - self._last_token_at.get(index, self._arrival))
            self._last_token_at[index] = now
        if generation and generation.finish_reason:
            self._metrics.finished(generation.finish_reason, now - self._arrival)
        return generation

    def _post(self, news: _News) -> None:
        try:
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)
        except RuntimeError:  # The event loop has closed, which must not bring the engine down.
            return
