"""Runs the command that the arguments name, and ends the process with the right status."""

import argparse
import importlib
import io
import logging
import os
import sys
import threading
import traceback
from typing import NoReturn

from launch import interrupts
from launch.arguments import build_parser
from spectre_jax import logs
from spectre_jax.core.errors import SpectreError, StuckError

logger = logging.getLogger("spectre_jax.serve")

_GRACE_SECONDS = 5
_TIDY_UP_ON_SIGTERM = ("serve", "bench", "compare", "trace", "simulate", "check")


def run_command(argv: list[str] | None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Rows of JSON are UTF-8 in any locale. Text for a terminal loses only what that can't show.
        sys.stdout.reconfigure(encoding="utf-8" if getattr(args, "input", None) else None, errors="replace")
    logs.set_up(getattr(args, "log_level", None))
    for note in getattr(args, "notes", ()):
        logger.warning(note)
    status = interrupts.STATUS
    with interrupts.heeding():
        outcome = _run(args)
        if not interrupts.is_pending():
            status = outcome
    if status and getattr(args, "nnodes", None) not in (None, 1):
        leave(status)
    return status


def _run(args: argparse.Namespace) -> int:
    failure = 2 if args.command == "compare" else 1  # For `compare`, 1 says that the outputs differ.
    try:
        # Imported late, so that `--help` doesn't wait for JAX, and `preflight` can set it up first.
        follows = bool(getattr(args, "node_rank", None))
        module = importlib.import_module("launch.serve" if follows else f"launch.{args.command}")
        interrupts.raise_from_now(on_sigterm=args.command in _TIDY_UP_ON_SIGTERM and not follows)
        return (module.run_follower if follows else module.run)(args) or 0
    except SpectreError as error:
        report(error)
        if isinstance(error, StuckError):
            leave(failure)
        return failure
    except BrokenPipeError:  # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        if not interrupts.is_pending():  # An extension module turns an interrupt into an ImportError.
            traceback.print_exc()
        return failure


def report(error: SpectreError) -> None:
    print(f"spectre: error: {error}", file=sys.stderr, flush=True)


def leave(status: int) -> NoReturn:
    """Exits without Python's clean-up, in which JAX would wait for hosts that are gone."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def fail(error: SpectreError) -> NoReturn:
    logger.error("stopping after a failure")  # The error's own line has no timestamp.
    report(error)
    leave(1)


def fail_after(seconds: float, error: SpectreError) -> None:
    """Ends the process with this error if it is still there after `seconds`, whatever its main thread is stuck in."""
    timer = threading.Timer(seconds, fail, [error])
    timer.daemon = True
    timer.start()


def on_lost_peer(error: SpectreError) -> None:
    """Ends the command soon after the loss of another host, or of the HTTP process.

    The delay is for telling other hosts why. A serving command ends sooner by itself, but a loading one may not notice.
    """
    fail_after(_GRACE_SECONDS, error)
