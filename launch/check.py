"""`spectre check`."""

import argparse
import datetime
import functools
import os
import tempfile
import textwrap
from pathlib import Path

from launch.arguments import engine_options
from spectre_jax.core.errors import SpectreError, check_number
from spectre_jax.tools.bench.files import new_file
from spectre_jax.tools.check.device_check import check_device
from spectre_jax.tools.check.supervisor import supervise

_PART_SHARE = 0.3  # of the whole time, after which a part is taken to hang


def run(args: argparse.Namespace) -> None:
    check_number("--timeout", args.timeout, 1, 86_400)
    script = functools.partial(check_device, options=engine_options(args))
    path = args.output or _default_path()
    with new_file(path) as report:

        def say(line: str) -> None:
            print(line, file=report, flush=True)
            print(line, flush=True)

        failures = supervise(script, say, seconds=args.timeout, part_seconds=_PART_SHARE * args.timeout)
        say("\nWhat failed" if failures else "\nNothing failed.")
        for name, reason in failures.items():
            say(f"  {name}\n{textwrap.indent(reason, '    ')}")
    print(f"The report is in {path}.")
    if failures:
        raise SpectreError(f"{len(failures)} part(s) of the check failed, as listed above")


def _default_path() -> Path:
    folder = "." if os.access(".", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"spectre-check-{datetime.datetime.now():%Y%m%d-%H%M%S}.txt")
