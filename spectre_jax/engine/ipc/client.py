"""The front end's handle on an engine. It is the same whether the engine is in this process or another."""

import asyncio
import collections
import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, Protocol

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import EngineOutput
from spectre_jax.engine.ipc.messages import (
    Abort,
    AddRequests,
    Command,
    Failure,
    FromEngine,
    NewRequest,
    Query,
    Reply,
    ToEngine,
)
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.tokenizer import Tokenizer

Receive = Callable[[EngineOutput], None]
_Batch = list[tuple[Receive, EngineOutput]]


class _Receiver(NamedTuple):
    receive: Receive
    event_loop: asyncio.AbstractEventLoop | None


class EngineClient:
    """Sends requests and commands to an engine, and hands each answer to its caller. Any thread may use it.

    The transport takes messages from `send`, and brings the engine's to `handle`.
    """

    def __init__(self, send: Callable[[ToEngine], None]) -> None:
        self.error: SpectreError | None = None  # why the engine has stopped
        self._send = send
        self._receivers: dict[int, _Receiver] = {}  # by request id
        self._queries: dict[int, Future[Any]] = {}
        self._query_ids = itertools.count()
        self._lock = threading.Lock()  # Keeps a request or query from opening after `_fail` has ended the others.

    def submit(
        self, requests: list[NewRequest], receive: Receive, event_loop: asyncio.AbstractEventLoop | None = None
    ) -> None:
        """Sends requests to the engine. Unless it is aborted, each is sure to get an output that finishes or fails it.

        `receive` is called on `event_loop`, which wakes once for a step however many requests it has. Without one it
        is called on the transport's thread, which may be the engine's, so it must not block.
        """
        receiver = _Receiver(receive, event_loop)
        with self._lock:
            self.check()
            self._receivers.update({request.id: receiver for request in requests})
        self._send(AddRequests(requests))

    def abort(self, request_id: int) -> None:
        self._receivers.pop(request_id, None)
        self._send(Abort(request_id))

    def ask(self, command: Command) -> Future[Any]:
        answer: Future[Any] = Future()
        with self._lock:
            self.check()
            query = Query(next(self._query_ids), command)
            self._queries[query.id] = answer
        self._send(query)
        return answer

    def check(self) -> None:
        """Raises if the engine has stopped."""
        if self.error:
            raise SpectreError(str(self.error))  # A new one, or a single traceback would grow with every request.

    def handle(self, message: FromEngine) -> None:
        match message:
            case list():
                self._route(message)
            case Reply():
                self._answer(message)
            case Failure():
                self._fail(message.error)

    def _route(self, outputs: list[EngineOutput]) -> None:
        batches = collections.defaultdict[asyncio.AbstractEventLoop | None, _Batch](list)
        for output in outputs:
            if output.finish_reason or output.error:
                receiver = self._receivers.pop(output.request_id, None)
            else:
                receiver = self._receivers.get(output.request_id)
            if receiver:
                batches[receiver.event_loop].append((receiver.receive, output))
        for event_loop, batch in batches.items():
            if event_loop is None:
                _deliver(batch)
            else:
                with contextlib.suppress(RuntimeError):  # A closed event loop must not bring the engine down.
                    event_loop.call_soon_threadsafe(_deliver, batch)

    def _answer(self, reply: Reply) -> None:
        if answer := self._queries.pop(reply.query_id, None):
            with contextlib.suppress(InvalidStateError):  # The caller has cancelled it.
                if reply.error:
                    answer.set_exception(reply.error)
                else:
                    answer.set_result(reply.value)

    def _fail(self, error: SpectreError) -> None:
        with self._lock:
            if self.error:
                return
            self.error = error
        self._route([EngineOutput(request_id, [], error=error) for request_id in list(self._receivers)])
        for query_id in list(self._queries):
            self._answer(Reply(query_id, error=error))


def _deliver(batch: _Batch) -> None:
    for receive, output in batch:
        receive(output)


class Hardware(NamedTuple):
    """What a model runs on, for reports."""

    device: str  # such as "NVIDIA H100 80GB HBM3"
    num_devices: int
    compute_dtype: str


class ServedModel(Protocol):
    """What a front end needs of a running model. A `RunningEngine` is one."""

    options: EngineOptions
    checkpoint: Checkpoint
    scheduler_config: SchedulerConfig
    hardware: Hardware
    tokenizer: Tokenizer
    client: EngineClient
