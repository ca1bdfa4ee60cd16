"""The engine's end of the messages. It acts on each one, and keeps whatever is slow off the engine's thread."""

import contextlib
import dataclasses
import functools
import logging
import sys
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, assert_never

from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.core.params import tenant_of
from spectre_jax.core.request import EngineOutput, PagedSequence, Request
from spectre_jax.engine.ipc import messages
from spectre_jax.engine.ipc.client import EngineClient
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.engine.profiler import Profiler
from spectre_jax.engine.weight_updates import WeightUpdater
from spectre_jax.grammar.dry_run import MAX_CHILDREN, lower_priority
from spectre_jax.grammar.matcher import Grammars

logger = logging.getLogger(__name__)


class Dispatcher:
    """Turns a client's messages into calls on the engine's loop. It serves one client at a time."""

    def __init__(
        self, loop: EngineLoop, grammars: Grammars, stop_drafting: Callable[[], None], updater: WeightUpdater
    ) -> None:
        self._loop = loop
        self._grammars = grammars
        self._stop_drafting = stop_drafting
        self._updater = updater
        self._profiler = Profiler()
        self._send: Callable[[messages.FromEngine], None] = lambda _: None
        self._requests: dict[int, Request] = {}  # the requests that the engine has, by id
        self._preparing: set[int] = set()  # the ids of the requests on their way to it
        self._lock = threading.Lock()  # Keeps an abort from missing a request as it moves between the two.
        # As many threads compile grammars as there are dry runs at once, which leaves half of the cores to the steps.
        self._compilers = ThreadPoolExecutor(MAX_CHILDREN, "spectre-grammar", _lower_thread_priority)
        self._copiers = ThreadPoolExecutor(1, "spectre-known-grammar")  # These never wait behind a new grammar.
        self._commands = ThreadPoolExecutor(1, "spectre-command")  # One, so that they run in order.
        self._updates = ThreadPoolExecutor(1, "spectre-weights")  # These can take minutes.
        self._cancellations: dict[uuid.UUID, Future[None]] = {}  # for the updates that have no answer yet
        loop.send_outputs = self._send_outputs
        loop.on_stop = lambda error: self._send(messages.Failure(error))

    def connect(self, send: Callable[[messages.FromEngine], None]) -> None:
        """Switches to a new client. `send` may be called on the engine's thread, so it must be cheap and not block."""
        self._send(messages.Failure(SpectreError("the engine serves another client now")))
        self._send = send
        if self._loop.error:
            send(messages.Failure(self._loop.error))

    def connect_in_process(self) -> EngineClient:
        client = EngineClient(self.handle)
        self.connect(client.handle)
        return client

    def handle(self, message: messages.ToEngine) -> None:
        if self._loop.error:
            return  # The client has had a `Failure`, which ends everything that is open.
        match message:
            case messages.AddRequests(requests):
                self._preparing.update([request.id for request in requests])
                if any(map(self._needs_compiling, requests)):
                    self._compilers.submit(self._add, requests)
                elif any(request.grammar_source for request in requests):
                    self._copiers.submit(self._add, requests)
                else:
                    self._add(requests)
            case messages.Abort(request_id):
                self._abort(request_id)
            case messages.Query(query_id, command):
                self._start(command).add_done_callback(functools.partial(self._reply, query_id))

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)
        self._copiers.shutdown(wait=False, cancel_futures=True)
        self._commands.shutdown(wait=False)
        self._updates.shutdown(wait=False)

    def _needs_compiling(self, new: messages.NewRequest) -> bool:
        source = new.grammar_source
        return source is not None and not self._grammars.is_compiled(source, tenant_of(new.sampling.params))

    def _add(self, new_requests: list[messages.NewRequest]) -> None:
        """Prepares requests and submits them together, so that they can share their first step."""
        requests: list[Request] = []
        ended: list[EngineOutput] = []
        for new in new_requests:
            if new.max_len == len(new.prompt) and not new.sampling.scored_positions:
                ended.append(EngineOutput(new.id, [], "length"))
            elif new.id in self._preparing:
                try:
                    requests.append(self._prepare(new))
                except Exception as cause:  # On a worker's thread it would be lost, and the request would hang.
                    ended.append(EngineOutput(new.id, [], error=_explained(cause)))
        with self._lock:
            wanted = [request for request in requests if request.id in self._preparing]
            self._preparing.difference_update([new.id for new in new_requests])
            self._requests.update({request.id: request for request in wanted})
            self._loop.submit(wanted)
        for output in ended:
            output.weight_version = self._loop.engine.weight_version
        if ended:
            self._send(ended)

    def _prepare(self, new: messages.NewRequest) -> Request:
        sampling, tenant = new.sampling, tenant_of(new.sampling.params)
        if new.grammar_source:
            grammar = self._grammars.load(
                new.grammar_source, stop_ids=sampling.stop_ids, after=new.grammar_after, tenant=tenant
            )
            sampling = dataclasses.replace(sampling, grammar=grammar)
        sequence = PagedSequence(list(new.prompt), tenant=tenant)
        return Request(new.id, sequence, sampling, new.max_len)

    def _abort(self, request_id: int) -> None:
        with self._lock:
            self._preparing.discard(request_id)
            if request := self._requests.pop(request_id, None):
                self._loop.abort(request)

    def _send_outputs(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if output.finish_reason or output.error:
                self._requests.pop(output.request_id, None)
        self._send(outputs)

    def _start(self, command: messages.Command) -> Future[Any]:
        match command:
            case messages.Ping():
                return _at_once(lambda: None)
            case messages.GetStatus():
                return _at_once(lambda: dataclasses.asdict(self._loop.status()))
            case messages.GetHistory(since):
                return _at_once(lambda: self._loop.engine.history(since))
            case messages.FlushCache():
                return self._loop.flush_cache()
            case messages.StartProfile(output_dir, with_stack):
                return self._commands.submit(self._profiler.start, output_dir, with_stack=with_stack)
            case messages.StopProfile():
                return self._commands.submit(self._profiler.stop)
            case messages.StopDrafting():
                return self._commands.submit(self._stop_drafting)
            case messages.UpdateWeights():
                cancelled = self._cancellations[command.id] = Future[None]()
                update = self._updates.submit(self._updater.update, command, cancelled)
                update.add_done_callback(lambda _: self._cancellations.pop(command.id, None))
                return update
            case messages.CancelUpdate(update_id):
                return _at_once(lambda: self._cancellations.pop(update_id, Future()).set_result(None))
        assert_never(command)

    def _reply(self, query_id: int, done: Future[Any]) -> None:
        if cause := done.exception():
            self._send(messages.Reply(query_id, error=_explained(cause)))
        else:
            self._send(messages.Reply(query_id, done.result()))


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # Elsewhere a thread has no priority of its own.
        with contextlib.suppress(OSError):
            lower_priority(threading.get_native_id())


def _at_once(work: Callable[[], Any]) -> Future[Any]:
    done: Future[Any] = Future()
    try:
        done.set_result(work())
    except Exception as cause:
        done.set_exception(cause)
    return done


def _explained(cause: BaseException) -> SpectreError:
    if isinstance(cause, SpectreError):
        return cause
    logger.error("a message could not be handled", exc_info=cause)
    return SpectreError(f"an internal error: {first_line(cause)}")
