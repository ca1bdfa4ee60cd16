r"""Splits an assistant's text into reasoning, content and tool calls, in Qwen3's format:

    <think>\nREASONING\n</think>\n\nCONTENT\n<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>

The parts are the same however the text is cut into pieces, so a stream joins to the unstreamed answer.
"""

import dataclasses
from collections.abc import Callable

from spectre_jax.core.completion import ToolCall
from spectre_jax.frontend.thinking import END_THINK, THINK, Thinking
from spectre_jax.frontend.tool_calls import CALL, Tools, block_length, read_array, read_block


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """What to look for in an answer."""

    thinking: Thinking = "off"
    tools: Tools = dataclasses.field(default_factory=dict)  # those that may be called
    forced: bool = False  # A schema makes the answer a bare JSON array of calls.
    several: bool = True  # whether calls after the first count
    continues: bool = False  # whether the prompt ends within the assistant's turn


@dataclasses.dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


class ChatParser:
    """A state machine. Each state takes what it is sure of from `_held`, and returns whether to go on."""

    def __init__(self, expected: ChatFormat) -> None:
        self._format = expected
        self._answer = self._forced_calls if expected.forced else self._content
        self._state: Callable[[Parts, bool], bool] = self._answer if expected.thinking == "off" else self._opening
        self._held = ""
        self._after_marker = False  # The newlines around a marker belong to it.
        self._called = False

    def feed(self, text: str, *, last: bool) -> Parts:
        """What `text` adds to each part."""
        parts = Parts()
        self._held += text
        while True:
            if self._after_marker:
                self._held = self._held.lstrip("\n")
                self._after_marker = not self._held
            if not self._state(parts, last):
                return parts

    def _opening(self, _: Parts, last: bool) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held = start.removeprefix(THINK)
        elif THINK.startswith(start) and not last:
            return False
        elif self._format.thinking != "begun":
            self._state = self._answer
            return True
        self._state, self._after_marker = self._reasoning, True
        return True

    def _reasoning(self, parts: Parts, last: bool) -> bool:
        parts.reasoning += self._take_until(END_THINK, last)
        if END_THINK not in self._held:
            return False
        self._held = self._held.partition(END_THINK)[2]
        self._state, self._after_marker = self._answer, True
        return True

    def _content(self, parts: Parts, last: bool) -> bool:
        if not self._format.tools:
            parts.content += self._take(len(self._held))
            return False
        parts.content += self._take_until(CALL, last=False)
        if length := block_length(self._held, last=last):
            block = self._take(length)
            calls = read_block(block, self._format.tools)
            parts.calls += calls if self._format.several else calls[: not self._called]
            parts.content += "" if calls else block
            self._called |= bool(calls)
            return True
        if last:  # A call that was cut off stays as text, like a malformed one.
            rest = self._take(len(self._held))
            parts.content += rest.rstrip("\n") if self._called else rest
        return False

    def _forced_calls(self, parts: Parts, last: bool) -> bool:
        if last:
            parts.calls = read_array(self._held, self._format.tools)
            parts.content = "" if parts.calls else self._held
        return False

    def _take_until(self, marker: str, last: bool) -> str:
        """Leaves the marker, or what may be its start, with the newlines before it."""
        held = self._held
        end = held.find(marker)
        if end < 0:
            if last:
                return self._take(len(held))
            end = next(i for i in range(max(0, len(held) - len(marker)), len(held) + 1) if marker.startswith(held[i:]))
        return self._take(len(held[:end].rstrip("\n")))

    def _take(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        return taken
