"""Keeps a drafter running in a child process, for `--draft-model`."""

import dataclasses
import json
import logging
import shutil
import subprocess
import threading
import time
from concurrent.futures import Future

from spectre_jax import logs
from spectre_jax.child_process import Child, start_python
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError
from spectre_jax.platform.devices import with_variables
from spectre_jax.transport.ports import private_socket, unix_address
from spectre_jax.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

FIRST_RESTART_SECONDS = 1.0
LONGEST_RESTART_SECONDS = 60.0  # A child that served for this long also starts the back-off afresh.


class DrafterProcess:
    """A drafter in a child process. It exits when its standard input closes, so it can't outlive even a killed parent.

    A child that dies is started again on the same Unix socket, so links find it by themselves. The socket's folder is
    private. With a TCP port, any local user could take it over in the meantime, and be sent the prompts.
    """

    def __init__(self, checkpoint: Checkpoint, target: EngineOptions, variables: dict[str, str]) -> None:
        """Starts the child without waiting, so that both models load together. `variables` give it its devices."""
        checkpoint.tensors()  # Downloads here, where the user sees the progress.
        # On a CPU the context sizes the pool. Elsewhere the memory does, and it may hold less than the target's.
        context = target.context_length if variables.get("JAX_PLATFORMS") == "cpu" else None
        options = dataclasses.replace(
            target.for_drafter(), context_length=context and min(context, checkpoint.config.max_positions)
        )
        self._environment = with_variables(variables)
        log_level = logging.getLogger("spectre_jax").getEffectiveLevel()
        self._arguments = [checkpoint.folder.absolute(), json.dumps(dataclasses.asdict(options)), log_level]
        self._socket = private_socket()
        self._address: Future[str] = Future()
        self._closed = threading.Event()
        self._lock = threading.Lock()  # Keeps `close` from missing a child that is being started.
        try:
            self._process = self._start()
        except BaseException:
            self._socket.parent.rmdir()
            raise
        self._supervisor = threading.Thread(target=self._supervise, name="spectre-drafter", daemon=True)
        self._supervisor.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_for_address(self) -> str:
        with logs.heartbeat(lambda: "waiting for the drafter to warm up"):
            return self._address.result()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._process.kill()  # It holds nothing worth saving.
        self._supervisor.join()
        shutil.rmtree(self._socket.parent, ignore_errors=True)

    def _start(self) -> Child:
        return start_python(
            *("-m", "spectre_jax.engine.drafter_main", *self._arguments, self._socket),
            environment=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the parent to handle.
        )

    def _supervise(self) -> None:
        why, _ = self._watch()
        if not self._address.done():  # The first start fails the command.
            self._address.set_exception(SpectreError(f"the drafter did not start: {why}"))
            return
        delay = FIRST_RESTART_SECONDS
        while not self._closed.is_set():
            logger.warning("the drafter's process has ended (%s); starting it again in %g s", why, delay)
            self._closed.wait(delay)
            why, served_seconds = self._restart()
            was_stable = served_seconds >= LONGEST_RESTART_SECONDS
            delay = FIRST_RESTART_SECONDS if was_stable else min(2 * delay, LONGEST_RESTART_SECONDS)

    def _restart(self) -> tuple[str, float]:
        with self._lock:
            if self._closed.is_set():
                return "closed", 0.0
            try:
                self._process = self._start()
            except OSError as error:  # The machine may be short of memory, as it was when the child died.
                return str(error), 0.0
        return self._watch()

    def _watch(self) -> tuple[str, float]:
        """Reaps the child when it ends. Returns why it did, and for how many seconds it had served."""
        with self._process as process:
            assert process.stdout
            line = process.stdout.readline()
            report = json.loads(line) if line.endswith(b"\n") else {}
            ready_at = time.monotonic()
            if "error" in report:
                process.kill()  # Its threads may still be compiling.
            elif report and not self._address.done():
                self._address.set_result(unix_address(self._socket))
            status = process.wait()
        ending = f"it was killed by signal {-status}" if status < 0 else f"it exited with status {status}"
        return report.get("error", ending), time.monotonic() - ready_at
