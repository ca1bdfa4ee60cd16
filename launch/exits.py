"""How the command ends."""

import logging
import os
import sys
import threading
from typing import NoReturn

from spectre_jax.core.errors import SpectreError

logger = logging.getLogger("spectre_jax.serve")

DRAIN_SECONDS = 30  # that running requests get after SIGTERM


def report(error: SpectreError) -> None:
    print(f"spectre: error: {error}", file=sys.stderr, flush=True)


def leave(status: int) -> NoReturn:
    """Exits without Python's clean-up, in which JAX would wait for hosts that are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def fail(error: SpectreError) -> NoReturn:
    logger.error("stopping after a failure")  # The report that follows has no time.
    report(error)
    leave(1)


def fail_after(seconds: float, error: SpectreError) -> None:
    """Unless the process has ended by then. It works whatever the main thread is stuck in."""
    timer = threading.Timer(seconds, fail, [error])
    timer.daemon = True
    timer.start()


def on_lost_host(error: SpectreError) -> None:
    fail_after(5, error)  # Time enough to tell the other hosts why.


def on_lost_process(error: SpectreError) -> None:
    fail_after(5, error)  # A serving command ends sooner by itself, but one that is loading may not notice for minutes.
