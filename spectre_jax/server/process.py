"""Starts the HTTP server in a child process, and connects it to this process's engine."""

import contextlib
import logging
import os
import socket
import subprocess
import threading
from collections.abc import Callable

from spectre_jax.child_process import start_python
from spectre_jax.core.errors import SpectreError
from spectre_jax.engine.build import RunningEngine
from spectre_jax.engine.ipc.channel import Channel
from spectre_jax.engine.ipc.messages import Failure
from spectre_jax.frontend.chat import read_template
from spectre_jax.server.lifecycle import CUT_SHORT, FLUSH_SECONDS, Drain, Loaded, Serving
from spectre_jax.server.options import HttpOptions

logger = logging.getLogger(__name__)

_EXIT_SECONDS = FLUSH_SECONDS + 2  # for the child to exit, before it is killed


class HttpProcess:
    """The HTTP server's process. When the channel closes it fails its requests and exits, so it can't outlive us."""

    def __init__(
        self, options: HttpOptions, listener: socket.socket, on_death: Callable[[SpectreError], None] = logger.error
    ) -> None:
        """Takes over `listener` and returns at once. Until `serve`, the child answers that the model is loading.

        If the child dies, the engine is failed and `on_death` hears of it, on another thread.
        """
        if options.chat_template:
            read_template(options.chat_template)  # The child couldn't say what is wrong with it.
        self.port: int = listener.getsockname()[1]
        self.error: SpectreError | None = None  # why the child died
        self._on_death = on_death
        self._engine: RunningEngine | None = None
        self._answered = threading.Event()  # set when the child is serving, or has ended
        self._ended = threading.Event()
        self._closing = False
        ours, theirs = socket.socketpair()
        with theirs, listener:
            descriptors = (theirs.fileno(), listener.fileno())
            self._process = start_python(
                *("-m", "spectre_jax.server.main", *descriptors, os.getpid()),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        self.pid = self._process.pid
        self._channel = Channel(ours)
        self._channel.send(options)  # Not as arguments, where anyone could read the API key.
        threading.Thread(target=self._receive, name="spectre-messages", daemon=True).start()

    def serve(self, engine: RunningEngine) -> None:
        """Connects the child to the engine in place of `engine.client`, and returns once it lets requests in."""
        self._engine = engine
        loaded = Loaded(engine.options, engine.checkpoint, engine.scheduler_config, engine.hardware)
        self._channel.send(loaded)
        engine.dispatcher.connect(self._channel.send)
        self._answered.wait()
        if self.error:
            raise self.error

    def drain(self, seconds: float) -> None:
        """Returns when the running requests have ended, and the child with them. The port says 503 meanwhile."""
        self._channel.send(Drain(seconds))
        self._ended.wait(seconds + _EXIT_SECONDS)
        if self.error:
            raise self.error

    def close(self) -> None:
        """Ends the child. Requests that are still running get an error."""
        self._closing = True
        failure = self._engine.loop.failure if self._engine else None
        self._channel.send(Failure(failure or SpectreError(CUT_SHORT)))
        try:
            self._ended.wait(_EXIT_SECONDS)
        finally:  # Also after another Ctrl-C.
            self._process.kill()
            self._process.wait()
            self._channel.close()

    def _receive(self) -> None:
        try:
            for message in self._channel:
                if isinstance(message, Serving):
                    self._answered.set()
                elif self._engine:
                    self._engine.dispatcher.handle(message)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            if self._process.returncode != 0:
                self._fail(SpectreError(f"the HTTP process ended with status {self._process.returncode}"))
        except Exception as cause:  # Without this thread every request would hang.
            logger.exception("a message could not be handled")
            self._fail(SpectreError(f"the engine failed: {cause}"))
        finally:
            self._answered.set()
            self._ended.set()

    def _fail(self, error: SpectreError) -> None:
        if self._closing:
            return
        self.error = error
        if self._engine:
            self._engine.loop.fail(error)
        self._on_death(error)
