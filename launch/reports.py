"""What `bench`, `compare` and `simulate` share: their files, their modes, and what a report says of its command."""

import argparse
import contextlib
import importlib.metadata
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from launch.arguments import SOURCE_MODES, SWEEP_MODES
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.tools.bench.comparison import Comparison
from spectre_jax.tools.bench.files import new_file, now
from spectre_jax.tools.bench.results import Report

_UNREPORTED = ("command", "output", "html", "record")
_SECRET_ENDINGS = ("_key", "_token")


def sweep_modes(given: Sequence[str] | None, *, local: bool, remote: bool, speculates: bool) -> list[str]:
    """Returns the modes to run with these sources of drafts, and refuses a `given` one that they can't serve.

    An engine that `speculates` with neither kind of drafter has lookup alone.
    """
    needs = {
        **dict.fromkeys(("ordinary", "paper"), (local or remote, "a drafter")),
        "parallel": (remote, "a remote drafter"),
        **dict.fromkeys(SOURCE_MODES, (local and remote, "both a remote drafter and a shared one")),
    }
    for mode in given or ():
        if mode in needs and not needs[mode][0]:
            raise InputError(f"the mode {mode} needs {needs[mode][1]}")
    if given:
        return list(dict.fromkeys(given))
    if remote:
        return ["plain", *SOURCE_MODES, "default"] if local else list(SWEEP_MODES)
    return ["plain", "default"] if speculates else ["plain"]


def name_drafters(options: EngineOptions, *, local: bool) -> list[str]:
    """Names an engine's own source of drafts for a report, if it has one besides the lookup that goes with any."""
    if options.draft_model:
        return [f"{options.draft_model}{' (shared)' * local}"]
    if options.speculative_algorithm == "NGRAM":
        return ["lookup alone"]
    return ["its MTP head"] * local


def describe_command(args: argparse.Namespace) -> dict[str, str]:
    """Returns the version, the date, and the command with its defaults written out but no secrets or folders."""
    words = ["spectre", args.command]
    for name, value in vars(args).items():
        if value is None or value is False or name in _UNREPORTED or name.endswith(_SECRET_ENDINGS):
            continue
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif name == "drafter":
            words += [f"{flag}={address}" for address in value]
        else:
            words += [flag, *(_word(name, each) for each in (value if isinstance(value, list) else [value]))]
    version = f"spectre-jax {importlib.metadata.version('spectre-jax')}"
    return {"command": shlex.join(words), "version": version, "date": now()}


def _word(name: str, value: object) -> str:
    if name.endswith("url"):
        return re.split("[?#]", str(value))[0]  # A query may hold a key. `Client` refuses a password.
    return value.name if isinstance(value, Path) else str(value)


class ReportFiles:
    """The files of `--output` and `--html`. They open at once, so that a long run can't end with nowhere to write."""

    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._json, self._html = (path and stack.enter_context(new_file(path)) for path in (args.output, args.html))

    def write(self, report: Report | Comparison) -> None:
        if self._json:
            print(report.model_dump_json(), file=self._json, flush=True)
        if self._html:
            from spectre_jax.tools.bench.page import render

            self._html.write(render(report))


def shared_settings(args: argparse.Namespace) -> dict[str, int | float]:
    """Returns the flags that a sweep's report keeps for `simulate`."""
    names = ("speculative_num_steps", "speculative_num_draft_tokens", "speculative_eagle_topk", "speculative_branches")
    settings = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return settings | ({"background_rate": args.background_rate} if args.background_rate else {})
