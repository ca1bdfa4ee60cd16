"""The parser of one command. It answers a flag that it doesn't know with what to do."""

import argparse
import difflib
from collections.abc import Iterable
from typing import Any

from launch.sglang_flags import translate


class CommandParser(argparse.ArgumentParser):
    def __init__(self, *, takes_sglang_flags: bool = False, **settings: Any) -> None:
        """With `takes_sglang_flags`, the result's `notes` say which of those had no effect."""
        super().__init__(**settings)
        self._takes_sglang_flags = takes_sglang_flags

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments = list(args or ())
        refusals: list[str] = []
        if self._takes_sglang_flags:
            arguments, notes, refusals = translate(arguments)
            self.set_defaults(notes=notes)
        parsed, rest = super().parse_known_args(arguments, namespace)
        refusals += [self._advice(word.partition("=")[0]) for word in rest if word.startswith("--")]
        if refusals:  # All at once, so that a long command is mended in one go.
            self.exit(2, "".join(f"spectre: error: {refusal}\n" for refusal in refusals))
        return parsed, rest

    def _advice(self, flag: str) -> str:
        known = list(self._option_string_actions)
        close = [each for each in known if each.startswith(flag)] or difflib.get_close_matches(flag, known, 1, 0.8)
        advice = f"did you mean {close[0]}?" if close else "leave it out."
        pointer = " docs/migration.md has SGLang's flags." if self._takes_sglang_flags else ""
        return f"`{self.prog}` has no {flag}: {advice} --help lists ours.{pointer}"
