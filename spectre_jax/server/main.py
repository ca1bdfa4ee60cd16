"""The HTTP process, which `HttpProcess` starts. It imports no JAX, and exits with 0 only if its parent ended it."""

import functools
import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import uvicorn

from spectre_jax import logs
from spectre_jax.core.errors import SpectreError
from spectre_jax.engine.ipc.channel import Channel
from spectre_jax.engine.ipc.client import EngineClient
from spectre_jax.engine.ipc.messages import Failure
from spectre_jax.server.app import create_app
from spectre_jax.server.lifecycle import FLUSH_SECONDS, Drain, Loaded, Serving
from spectre_jax.server.service import Service, log_statistics
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger("spectre_jax.server")

# The event loop gives up the GIL at each write. A thread that parses a body would keep it for 5 ms each time.
_SWITCH_SECONDS = 0.0002
# Smaller young collections than Python's, and full ones a fifth as often: with a thousand connections one takes 50 ms.
_GC_THRESHOLDS = (700, 5, 100)


class _RemoteModel:
    """A `ServedModel` whose engine is in the parent process."""

    def __init__(self, loaded: Loaded, client: EngineClient) -> None:
        self.options = loaded.options
        self.checkpoint = loaded.checkpoint
        self.scheduler_config = loaded.scheduler_config
        self.hardware = loaded.hardware
        self.tokenizer = Tokenizer(self.checkpoint)
        self.client = client


class _Child:
    """Runs uvicorn, the channel to the engine and any drain on a thread each. The first to finish ends the process."""

    def __init__(self, channel: Channel, listener: socket.socket, engine_pid: int) -> None:
        self._channel = channel
        self._listener = listener
        self._messages: Iterator[Any] = iter(channel)
        if (options := next(self._messages, None)) is None:  # The parent was interrupted as it started us.
            raise SystemExit
        logs.set_up(options.log_level)
        self._client = EngineClient(channel.send)
        self._service = Service(options, engine_pid=engine_pid)
        config = uvicorn.Config(create_app(self._service), log_config=None, timeout_graceful_shutdown=FLUSH_SECONDS)
        self._server = uvicorn.Server(config)
        self._statuses: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(self) -> int:
        http = self._start(lambda: self._server.run([self._listener]), status=1)
        self._start(self._receive, status=0)
        status = self._statuses.get()
        self._server.should_exit = True
        http.join(FLUSH_SECONDS + 1)
        return status

    def _start(self, work: Callable[[], None], *, status: int) -> threading.Thread:
        def run() -> None:
            try:
                work()
                self._statuses.put(status)
            except BaseException:  # uvicorn gives up with SystemExit.
                logger.exception("the HTTP process failed")
                self._statuses.put(1)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _receive(self) -> None:
        try:
            for message in self._messages:
                if isinstance(message, Loaded):
                    self._service.served = _RemoteModel(message, self._client)
                    gc.freeze()  # A full collection would otherwise walk every import, while all streams wait.
                    self._channel.send(Serving())
                    threading.Thread(target=log_statistics, args=(self._service,), daemon=True).start()
                elif isinstance(message, Drain):
                    self._start(functools.partial(self._service.drain, message.seconds), status=0)
                else:
                    self._client.handle(message)
                if self._client.error:
                    return
        finally:
            self._client.handle(Failure(SpectreError("the engine's process has died")))


def main(channel_fd: int, listener_fd: int, engine_pid: int) -> NoReturn:
    # systemd and Slurm signal every process of a job. The parent starts the drain, so that one signal counts once.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.set_threshold(*_GC_THRESHOLDS)
    child = _Child(Channel(socket.socket(fileno=channel_fd)), socket.socket(fileno=listener_fd), engine_pid)
    status = child.run()
    sys.stderr.flush()
    os._exit(status)  # Python's clean-up would wait for any thread that is still parsing a request.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
