"""Runs one HTTP request's work in the engine. An `Exchange` says what to generate, and a `Call` follows it."""

import abc
import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, NamedTuple, TypeVar

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import EngineOutput
from spectre_jax.engine.ipc.client import EngineClient, ServedModel
from spectre_jax.engine.ipc.messages import Ping
from spectre_jax.frontend.generation import Generation, Submission
from spectre_jax.frontend.jobs import PreparedPrompt, make_jobs
from spectre_jax.server.http.errors import error_body
from spectre_jax.server.http.metrics import Metrics
from spectre_jax.server.http.wire import Json

_T = TypeVar("_T")
_LARGE_BODY_BYTES = 256 * 2**10
# Each slow kind of work has threads of its own, so that it delays only requests of the same kind.
_large_bodies = ThreadPoolExecutor(2, "spectre-large-body")
_grammars = ThreadPoolExecutor(64, "spectre-grammar-check")  # They only wait for a child process.

_Event = tuple[int, EngineOutput | None] | SpectreError  # a job's output, or None to abort it; or the call's failure
_BEHIND = 32  # A stream is behind once this many outputs wait for each unfinished job.
_CHEAP_TOKENS = 32  # A cumulative event with more tokens than this is skipped as soon as the next one is ready.
_TURN = 128  # outputs that a call takes before the others have their turn
PING_AFTER_SECONDS = 0.5  # Most first tokens come sooner, and spare the engine the message.


async def parse_off_loop(body: bytes, work: Callable[[], _T]) -> _T:
    threads = _large_bodies if len(body) > _LARGE_BODY_BYTES else None
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work)
    except RecursionError:
        raise InputError("the body is nested too deeply") from None


class Name(NamedTuple):
    """Names the requests that `/abort_request` is to end."""

    id: str
    salt: str | None  # the `cache_salt` of a request whose client chose its id. None matches only the server's ids.


class Exchange(abc.ABC):
    """One API's reading of a request: the prompts to run, and how to word the answer.

    A subclass is built from the body, off the event loop, and raises `InputError` to refuse it. A prompt's `n`
    generations are adjacent. In an answer or an event, an iterator may stand for a long list.
    """

    names_events: ClassVar[bool] = False  # whether each event has an `event:` line
    is_cumulative: ClassVar[bool] = False  # whether each event repeats the whole answer
    id: str
    rid: str | None = None  # the client's own name for it, which may also be its `id`
    stream: bool
    prompts: list[PreparedPrompt]

    @functools.cached_property
    def size(self) -> int:
        return sum(prompt.params.n for prompt in self.prompts)

    def is_named(self, index: int, name: Name, params: SamplingParams) -> bool:
        """Tells whether `name` means the generation with this index and these `params`."""
        made, chosen = self._names(index)
        return name.id in made or (name.id in chosen and name.salt == (params.cache_salt or ""))

    def _names(self, index: int) -> tuple[Sequence[str], Sequence[str]]:
        """Returns a generation's ids: those that the server made, which nobody can guess, and the client's own."""
        return [self.id] * (self.id != self.rid), [self.rid] if self.rid else []

    @abc.abstractmethod
    def answer(self, generations: Sequence[Generation]) -> Json | list[Json]:
        """Returns the unstreamed answer."""

    @abc.abstractmethod
    def events(self, advanced: Generation, generations: Sequence[Generation]) -> Iterator[Json]:
        """Yields the events to stream now that one of the generations has advanced."""

    def error_event(self, error: SpectreError) -> Json:
        return error_body(error)


class Call:
    """Follows one HTTP request's jobs on the event loop, and passes each change in its `load` to `on_load`."""

    def __init__(self, metrics: Metrics, on_load: Callable[[int], None]) -> None:
        self._metrics = metrics
        self._on_load = on_load
        self._arrival = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._queue = collections.deque[_Event]()
        self._waiter: asyncio.Future[None] | None = None
        self._exchange: Exchange | None = None
        self._submission: Submission | None = None
        self._last_token_at: dict[int, float] = {}
        self._failed = False
        self.load = 0  # the places that it takes in the batch and the queue
        self.client_left = False

    def take_places(self, count: int) -> None:
        """Sets `load`: none during the upload, one until the body is parsed, then one for each unfinished job."""
        self._on_load(count - self.load)
        self.load = count

    async def submit(self, served: ServedModel, exchange: Exchange) -> list[Generation]:
        self._exchange = exchange
        self.take_places(exchange.size)

        def submit() -> Submission:
            jobs = make_jobs(served, exchange.prompts, lambda: self.client_left)
            return Submission(served.client, jobs, self._deliver, self._loop)

        threads = _grammars if any(prompt.needs_dry_run for prompt in exchange.prompts) else None
        self._submission = await self._loop.run_in_executor(threads, submit)
        if self.client_left:
            self.abort()
        return self._submission.generations

    async def wait(self) -> None:
        """Returns when there is something for `advance` to take."""
        if self._queue:
            await asyncio.sleep(0)  # Other requests need their turn.
        else:
            self._waiter = self._loop.create_future()
            await self._waiter

    async def hear_from(self, client: EngineClient) -> None:
        """Waits for a first output or the answer to a ping. Raises if the engine has stopped, or refused a job."""

        def ping() -> None:
            with contextlib.suppress(SpectreError):  # The failure is on its way to the queue.
                client.ask(Ping()).add_done_callback(lambda _: self._on_loop(self._wake))

        timer = self._loop.call_later(PING_AFTER_SECONDS, ping)
        try:
            await self.wait()
            client.check()
            self._raise_refusal()
        except SpectreError:
            self._failed = True
            raise
        finally:
            timer.cancel()

    def advance(self) -> Iterator[Generation]:
        """Absorbs the queued outputs, and yields each generation that advances or finishes.

        While the caller is behind it yields less often, or a stream that repeats the whole answer would never catch up.
        """
        submission = self._submission
        assert submission
        for _ in range(min(len(self._queue), _TURN)):
            if not submission.unfinished:
                return
            try:
                generation = self._absorb(submission, self._queue.popleft())
            except SpectreError:
                self._failed = True
                raise
            if generation and (generation.finish_reason or not self._is_behind(generation, submission.unfinished)):
                yield generation

    def abort(self, name: Name | None = None) -> bool:
        """Ends the jobs with that name, or all of them, keeping their output. Tells whether there were any."""
        exchange = self._exchange
        if not exchange:
            return False
        each_params = (prompt.params for prompt in exchange.prompts for _ in range(prompt.params.n))
        named = [
            index for index, params in enumerate(each_params) if not name or exchange.is_named(index, name, params)
        ]
        for index in named:
            self._put((index, None))
            if self._submission:  # Tell the engine now, since the queue is stuck while the client doesn't read.
                self._submission.withdraw(index)
        return bool(named)

    def abandon(self) -> None:
        """Notes that the client has left, and ends its jobs."""
        self.client_left = True
        self.abort()

    def fail(self, error: SpectreError) -> None:
        """Ends the call with an error. Any thread may call this."""
        self._on_loop(lambda: self._put(error))

    def close(self) -> None:
        """Aborts the unfinished jobs, and gives up the call's places."""
        if self._submission:
            for _ in range(self._submission.unfinished):
                self._metrics.finished("error" if self._failed else "abort", time.monotonic() - self._arrival)
            self._submission.close()
            self._submission = None
        self.take_places(0)

    def _raise_refusal(self) -> None:
        first = self._queue[0] if self._queue else None
        if self._submission and isinstance(first, tuple) and first[1] and isinstance(first[1].error, InputError):
            self._absorb(self._submission, first)

    def _is_behind(self, generation: Generation, unfinished: int) -> bool:
        assert self._exchange
        is_costly = self._exchange.is_cumulative and len(generation.output_ids) > _CHEAP_TOKENS
        return len(self._queue) >= unfinished * (1 if is_costly else _BEHIND)

    def _absorb(self, submission: Submission, event: _Event) -> Generation | None:
        if isinstance(event, SpectreError):
            raise event
        index, output = event
        before = len(submission.generations[index].output_ids)
        now = time.monotonic()
        generation = submission.absorb(index, output) if output else submission.abort(index)
        if generation and not before and generation.finish_reason != "abort":  # Scoring a prompt gives no token.
            self._metrics.prompt(generation)
        if generation and (fresh := len(generation.output_ids) - before):
            self._metrics.tokens(generation, fresh, now - self._last_token_at.get(index, self._arrival))
            self._last_token_at[index] = now
        if generation and generation.finish_reason:
            self.take_places(submission.unfinished)
            self._metrics.finished(generation.finish_reason, now - self._arrival)
        return generation

    def _deliver(self, index: int, output: EngineOutput) -> None:
        self._put((index, output))

    def _put(self, event: _Event) -> None:
        self._queue.append(event)
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _on_loop(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(work)
