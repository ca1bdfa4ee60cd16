"""Runs a check in a child process, and goes on after any failure.

A kernel can abort its process, leave the GPU unusable in it, or never end. A new child then runs the script from its
start, and is given the results of the parts that are behind it.
"""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from spectre_jax.child_process import start_python
from spectre_jax.core.errors import SpectreError

Result = TypeVar("Result")

_OUTSIDE = "the check itself"  # what is running between two parts
_REASON_LINES = 12


class Run:
    """What a script uses to report lines and run its parts.

    Given the same results, a script must reach the same parts under the same names, since a new child replays it.
    """

    def __init__(self, send: Callable[[tuple[str, Any]], None], earlier: dict[str, Any]) -> None:
        self._send = send
        self._earlier = earlier
        self.confirm_usable: Callable[[], object] = lambda: None  # raises if only a new process can go on

    def say(self, line: str) -> None:
        if not self._earlier:
            self._send(("line", line))

    def part(self, name: str, function: Callable[[], Result]) -> Result | None:
        """Runs a part, or replays its earlier result. Returns that result, which must pickle, or None if it failed."""
        if name in self._earlier:
            return self._earlier.pop(name)
        self._send(("begun", name))
        gc.collect()  # An earlier part's cycles may hold most of a device's memory.
        try:
            result = function()
        except Exception as error:  # Compilers and drivers raise all sorts.
            self._send(("failed", _reason(error)))
        else:
            self._send(("passed", result))
            return result
        try:
            self.confirm_usable()
        except Exception:
            self._send(("unusable", None))
            os._exit(1)
        return None


def supervise(
    script: Callable[[Run], None], say: Callable[[str], None], *, seconds: float, part_seconds: float
) -> dict[str, str]:
    """Runs `script`, which must pickle, and returns the reason for each part that failed."""
    supervisor = _Supervisor(say, time.monotonic() + seconds, part_seconds)
    with tempfile.TemporaryDirectory() as folder:
        while supervisor.run_child(script, Path(folder)):
            pass
    return supervisor.failures


class _Supervisor:
    def __init__(self, say: Callable[[str], None], deadline: float, part_seconds: float) -> None:
        self.failures: dict[str, str] = {}
        self._results: dict[str, Any] = {}
        self._say = say
        self._deadline = deadline
        self._part_seconds = part_seconds
        self._part = _OUTSIDE

    def run_child(self, script: Callable[[Run], None], folder: Path) -> bool:
        """Runs the script in a new child, and returns whether another child should go on after it."""
        work, log = folder / "work", folder / "log"
        work.write_bytes(pickle.dumps((script, self._results)))
        log.write_bytes(b"")
        events, sender = multiprocessing.Pipe(duplex=False)
        with sender, work.open("rb") as stdin, log.open("ab") as stderr:
            child = start_python(
                "-m", __name__, sender.fileno(), pass_fds=[sender.fileno()], stdin=stdin, stderr=stderr
            )
        try:
            return self._follow(events)
        except EOFError:
            code = child.wait()
            ending = f"on {signal.Signals(-code).name}" if code < 0 else f"with status {code}"
            return self._fail(f"its process ended {ending}\n{log.read_text(errors='replace')}")
        finally:
            child.kill()
            child.wait()  # The next child needs its devices.
            events.close()

    def _follow(self, events: Connection) -> bool:
        while events.poll(max(0.0, min(self._part_seconds, self._deadline - time.monotonic()))):
            kind, content = events.recv()
            match kind:
                case "line":
                    self._say(content)
                case "begun":
                    self._part = content
                case "passed":
                    self._results[self._part] = content
                    self._part = _OUTSIDE
                case "failed":
                    if not self._fail(content):
                        return False
                case _:
                    return kind == "unusable"
        if time.monotonic() < self._deadline:
            return self._fail(f"it had not ended after {self._part_seconds:.0f} s")
        self._fail("the time was up, so nothing after it was run. Run it again, or raise --timeout")
        return False

    def _fail(self, reason: str) -> bool:
        """Records that the running part failed, and returns whether the script can go on after it."""
        name, self._part = self._part, _OUTSIDE
        lines = [line for line in reason.splitlines() if line.strip()][:_REASON_LINES]
        self.failures[name] = "\n".join(lines)
        self._results[name] = None
        self._say(f"  FAILED: {name}: {lines[0]}")
        return name != _OUTSIDE


def _child_main(sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The supervisor gets it too, and ends this process.
    script, earlier = pickle.load(sys.stdin.buffer)

    def send(event: tuple[str, Any]) -> None:
        os.ftruncate(sys.stderr.fileno(), 0)  # The log then holds only what the running part wrote.
        sender.send(event)

    try:
        script(Run(send, earlier))
    except Exception as error:
        send(("failed", _reason(error)))
    else:
        send(("ended", None))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, SpectreError) else f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    _child_main(Connection(int(sys.argv[1]), readable=False))
