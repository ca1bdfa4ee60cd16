"""Runs the command that the arguments name, and turns its outcome into an exit status."""

import argparse
import importlib
import io
import logging
import os
import sys
import traceback

from launch import interrupts
from launch.arguments import build_parser
from launch.exits import leave, report
from spectre_jax import logs
from spectre_jax.core.errors import SpectreError, StuckError

logger = logging.getLogger("spectre_jax.serve")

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
    failure = 2 if args.command == "compare" else 1  # Its 1 says that the outputs differ.
    try:
        # Imported late, so that `--help` doesn't wait for JAX, and `preflight` can set it up first.
        name = "follow" if getattr(args, "node_rank", None) else args.command
        module = importlib.import_module(f"launch.{name}")
        interrupts.raise_from_now(on_sigterm=name in _TIDY_UP_ON_SIGTERM)
        return module.run(args) or 0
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
