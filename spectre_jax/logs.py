"""The log of each of our processes, and the progress of long work. It imports nothing else of ours."""

import contextlib
import functools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

LEVELS = ("debug", "info", "warning", "error", "critical")
PROGRESS_SECONDS = 10.0  # between lines of progress

logger = logging.getLogger(__name__)
_progress_logger = logging.getLogger("spectre_jax.progress")


def set_up(level: str | int | None, process: str | None = None) -> None:
    """Configures logging, which must happen before gRPC is imported. The name of a `process` starts each message.

    Without a `level`, the log has only warnings and the progress of long work.
    """
    from huggingface_hub.utils import logging as hub_logging  # Late, so that `--help` doesn't wait for it.

    number = logging.getLevelNamesMapping()[level.upper()] if isinstance(level, str) else level or logging.WARNING
    prefix = f"{process}: " if process else ""
    for_libraries = max(number, logging.WARNING)  # JAX alone would bury our lines.
    line = f"%(asctime)s %(levelname)s {prefix}%(message)s"
    logging.basicConfig(format=line, datefmt="%Y-%m-%d %H:%M:%S", level=for_libraries)
    logging.captureWarnings(True)
    logging.getLogger("spectre_jax").setLevel(number)
    _progress_logger.setLevel(number if level else logging.INFO)
    hub_logging.set_verbosity(for_libraries)
    hub_logging.get_logger().handlers.clear()  # It would print each message again, with no time.
    if number > logging.DEBUG:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # The links report their own failures.
        logging.getLogger("uvicorn.error").addFilter(_is_not_about_a_probe)


def _is_not_about_a_probe(record: logging.LogRecord) -> bool:
    """Filters out the warning that SGLang's router causes when it tries gRPC on a replica's HTTP port."""
    return record.msg != "Invalid HTTP request received."


@contextlib.contextmanager
def progress(
    what: str, total: int, unit: str, *, done: int = 0, shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Shows progress as a bar on a terminal, or else in the log. Yields a function to call with each amount done."""
    if not shown:
        yield lambda _: None
    elif sys.stderr.isatty():
        with tqdm(desc=what, total=total, initial=done, unit=f" {unit}", leave=False) as bar:
            yield bar.update
    else:

        def advance(amount: int) -> None:
            nonlocal done
            done += amount

        logger.info("%s: %d %s", what, total, unit)
        with heartbeat(lambda: f"{what}: {done} of {total} {unit}"):
            yield advance


@contextlib.contextmanager
def heartbeat(describe: Callable[[], str]) -> Iterator[None]:
    """Logs what the block is doing at intervals. A thread does so, since a single step may take minutes."""
    started = time.monotonic()
    ended = threading.Event()
    # A program that uses `LLM` may have no log.
    say = _progress_logger.info if _progress_logger.hasHandlers() else functools.partial(print, file=sys.stderr)

    def beat() -> None:
        while not ended.wait(PROGRESS_SECONDS):
            say(f"{describe()}, after {time.monotonic() - started:.0f} s")

    thread = threading.Thread(target=beat, name="spectre-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
