"""The `spectre` command."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
import traceback

from launch.arguments import build_parser
from launch.exits import leave, report
from spectre_jax import logs
from spectre_jax.core.errors import SpectreError, StuckError

logger = logging.getLogger("spectre_jax.serve")


def main(argv: list[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Rows of JSON are UTF-8 in any locale. Text for a terminal loses only what that can't show.
        sys.stdout.reconfigure(encoding="utf-8" if getattr(args, "input", None) else None, errors="replace")
    logs.set_up(getattr(args, "log_level", None))
    for note in getattr(args, "notes", ()):
        logger.warning(note)
    if args.command in ("bench", "compare", "trace", "simulate", "check"):  # They report what they have, and tidy up.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = _run(args)
    if status and getattr(args, "nnodes", None) not in (None, 1):
        leave(status)
    return status


def _run(args: argparse.Namespace) -> int:
    failure = 2 if args.command == "compare" else 1  # Its 1 says that the outputs differ.
    try:
        # Imported late, so that `--help` doesn't wait for JAX, and `preflight` can set it up first.
        module = "follow" if getattr(args, "node_rank", None) else args.command
        return importlib.import_module(f"launch.{module}").run(args) or 0
    except SpectreError as error:
        report(error)
        if isinstance(error, StuckError):
            leave(failure)
        return failure
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As with `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception:
        traceback.print_exc()
        return failure
