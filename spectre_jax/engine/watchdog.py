"""Notices a step that never ends, such as one stuck in a collective. The process looks well meanwhile."""

import logging
import sys
import threading
import traceback
from collections.abc import Callable

from spectre_jax.core.errors import SpectreError, StuckError

logger = logging.getLogger(__name__)

_LOOKS = 10  # in the time that a step is allowed


class Watchdog:
    """The watched thread sets `step` to a new number as each step begins, and to None while it is idle."""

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
        """It counts its own looks instead of reading a clock, so a process that was suspended isn't taken for stuck."""
        seen, looks = None, 0
        while looks < _LOOKS:
            if self._closed.wait(min(self._seconds / _LOOKS, threading.TIMEOUT_MAX)):
                return
            step = self.step
            seen, looks = step, looks + 1 if step is not None and step == seen else 0
        if frame := sys._current_frames().get(self._watched.ident or 0):
            logger.error("the engine is stuck at:\n%s", "".join(traceback.format_stack(frame)).rstrip())
        self._on_stuck(StuckError(f"a step has not ended in {self._seconds:g} seconds, the --watchdog-timeout"))
