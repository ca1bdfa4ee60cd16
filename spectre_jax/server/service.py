"""The server's state, from loading to draining: which requests it lets in, and the responses that it stores."""

import asyncio
import collections
import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, Request

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.engine.ipc.client import ServedModel
from spectre_jax.engine.ipc.messages import Command, GetStatus, StopDrafting
from spectre_jax.frontend.chat import read_template
from spectre_jax.server.call import Call, Name
from spectre_jax.server.http.errors import HttpError
from spectre_jax.server.http.metrics import Metrics, Totals, describe
from spectre_jax.server.http.wire import read_body
from spectre_jax.server.lifecycle import CUT_SHORT
from spectre_jax.server.options import HttpOptions

logger = logging.getLogger(__name__)

MAX_STORED_BYTES = 128 * 2**20
STATUS_SECONDS = 5  # how long to wait for the engine's status, which it gives even in the middle of a step
MAX_UPLOADS = 256  # Unfinished uploads may together hold this many times the largest body's bytes.
_SMALL_BODY_BYTES = 32 * 2**10  # Such a body is let in all the same, or stalled uploads would keep everyone out.


class Key(NamedTuple):
    """Identifies a stored response. Under any other salt, it is not found."""

    id: str
    salt: str


class Stored(NamedTuple):
    """A stored response. Both fields are JSON text, which is smaller than objects and costs the collector nothing."""

    response: str
    messages: str  # the conversation, up to and with this answer

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages)


class ResponseStore:
    """Keeps recent answers for `previous_response_id`, and drops the least recently used. Any thread may use it."""

    def __init__(self) -> None:
        self._stored = collections.OrderedDict[Key, Stored]()
        self._size = 0
        self._lock = threading.RLock()

    def get(self, key: Key) -> Stored:
        with self._lock:
            if key not in self._stored:
                absent = f"the response {key.id} is not stored here, or has another cache_salt"
                raise HttpError(404, f"{absent}: send the whole conversation as input")
            self._stored.move_to_end(key)
            return self._stored[key]

    def put(self, key: Key, stored: Stored) -> None:
        """Stores a response, whose key must be a new one."""
        with self._lock:
            self._stored[key] = stored
            self._size += stored.size
            while self._size > MAX_STORED_BYTES:
                self._size -= self._stored.popitem(last=False)[1].size

    def delete(self, key: Key) -> None:
        with self._lock:
            self._size -= self.get(key).size
            del self._stored[key]


class Service:
    def __init__(
        self, options: HttpOptions, served: ServedModel | None = None, *, engine_pid: int | None = None
    ) -> None:
        """`engine_pid` is the engine's process, for its metrics, if that is not this one."""
        self.options = options
        self.served = served  # None until the engine is warm
        self.chat_template = read_template(options.chat_template) if options.chat_template else None
        self.model_path: str | None = None  # of the latest weight update
        self.stored_responses = ResponseStore()
        self.started = int(time.time())
        self.metrics = Metrics(self.status_now, engine_pid)
        self.calls: set[Call] = set()
        self._load = 0  # the sum of the calls' loads
        self._uploading_bytes = 0
        self._draining = False

    @property
    def model_name(self) -> str:
        return self.options.served_model_name or self.loaded().checkpoint.name

    def loaded(self) -> ServedModel:
        if self.served is None:
            raise SpectreError("the model is still loading")
        return self.served

    def ready(self) -> ServedModel:
        """Returns the model, or raises if the server takes no new requests."""
        served = self.loaded()
        served.client.check()
        if self._draining:
            raise SpectreError("the server is shutting down")
        return served

    async def ask(self, command: Command) -> Any:
        return await asyncio.wrap_future(self.loaded().client.ask(command))

    async def status(self) -> dict[str, Any]:
        reply = self.loaded().client.ask(GetStatus())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(reply), STATUS_SECONDS)
        if not reply.done() or reply.cancelled():  # A busy event loop can time out on a reply that came in time.
            raise SpectreError(f"the engine's process has not answered in {STATUS_SECONDS} seconds")
        return reply.result()

    @contextlib.contextmanager
    def admit(self) -> Iterator[Call]:
        """Tracks a call from before its body is read, so that a drain waits for it. It takes no place until then."""
        call = Call(self.metrics, self._add_load)
        self.calls.add(call)  # Before the checks, so that a drain either sees it or refuses it.
        try:
            self.ready()
            self.check_room(call, 1)  # A full server refuses without reading the body.
            yield call
        finally:
            self.calls.remove(call)
            call.close()

    async def receive_body(self, call: Call, http: Request) -> bytes:
        """Reads a request's body. Its call takes a place in the queue only once the whole body is in."""
        held = 0

        def count(size: int) -> None:
            nonlocal held
            self._uploading_bytes += size - held
            held = size
            if size > _SMALL_BODY_BYTES and self._uploading_bytes > MAX_UPLOADS * self.options.max_body_bytes:
                raise HttpError(429, "too many large uploads are under way", {"Retry-After": "1"})

        try:
            body = await read_body(http, self.options, count)
        finally:
            self._uploading_bytes -= held
        self.check_room(call, 1)
        call.take_places(1)
        return body

    def check_room(self, call: Call, jobs: int) -> None:
        places = self.loaded().scheduler_config.max_running + self.options.max_queued_requests
        if jobs > places:  # Trying again would never help.
            raise InputError(f"the request has {jobs} choices, and the batch and the queue hold {places}")
        if jobs + self._load - call.load > places:
            raise HttpError(429, "the queue is full", {"Retry-After": "1"})

    def abort(self, name: Name | None) -> bool:
        """Ends the requests with that name, or all. Returns whether there were any."""
        return sum(call.abort(name) for call in self.calls) > 0

    def drain(self, seconds: float) -> None:
        """Refuses new requests, waits for the others, and fails those that outlast `seconds`. It blocks."""
        self._draining = True
        deadline = time.monotonic() + seconds
        with contextlib.suppress(SpectreError, TimeoutError):  # An engine that has failed drafts no more.
            self.loaded().client.ask(StopDrafting()).result(STATUS_SECONDS)
        while self.calls and time.monotonic() < deadline:
            time.sleep(0.02)
        for call in self.calls.copy():
            call.fail(SpectreError(CUT_SHORT))

    def status_now(self) -> dict[str, Any] | None:
        """Returns the engine's status, or None if it gives none. This blocks, so keep it off the event loop."""
        try:
            return self.loaded().client.ask(GetStatus()).result(STATUS_SECONDS)
        except (SpectreError, TimeoutError):
            return None

    def _add_load(self, change: int) -> None:
        self._load += change


async def _service_of(http: Request) -> Service:  # FastAPI would run a plain function on a thread.
    return http.app.state.service


CurrentService = Annotated[Service, Depends(_service_of)]  # for a route's parameter


def log_statistics(service: Service) -> None:
    """Logs a line of statistics at each interval, unless the server is idle. It never returns."""
    before = Totals(time.monotonic(), 0, 0, 0, 0, collections.Counter())
    while True:
        time.sleep(service.options.log_interval)
        if status := service.status_now():
            now = Totals.of(service.metrics, status)
            if now[1:] != before[1:] or status["running"] or status["waiting"]:
                logger.info("%s", describe(status, before, now))
            before = now
        elif not service.loaded().client.error:
            logger.warning("the engine's process does not answer")
