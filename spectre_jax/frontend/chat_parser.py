r"""Splits an assistant's text into reasoning, content and tool calls, in Qwen3's format:

    <think>\nREASONING\n</think>\n\nCONTENT\n<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>

The parts are the same however the text is cut into pieces, so a stream joins to the unstreamed answer.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence

from spectre_jax.core.completion import ToolCall
from spectre_jax.frontend.text_stream import END_THINK, THINK, Thinking
from spectre_jax.frontend.tool_calls import CALL, END_CALL, OPENERS, Block, Ending, Offer, find_block, read_json_calls


@dataclasses.dataclass(frozen=True)
class ChatFormat:
    """Says what the parser should look for in an answer."""

    thinking: Thinking = "off"
    offer: Offer = dataclasses.field(default_factory=Offer)
    forced: bool = False  # whether a schema makes the answer a bare JSON array of calls
    several: bool = True  # whether calls after the first are kept
    continues: bool = False  # whether the prompt ends within the assistant's turn
    constrained: bool = False  # whether a grammar allows only calls or an answer, in which markers are plain text


@dataclasses.dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)
    offsets: list[int] = dataclasses.field(default_factory=list, compare=False)  # where in `content` each call came

    def add_calls(self, calls: Sequence[ToolCall]) -> None:
        self.calls += calls
        self.offsets += [len(self.content)] * len(calls)


_State = Callable[[Parts, Ending], bool]


class ChatParser:
    """A state machine. Each state takes the text that it is sure of from `_held`, and returns whether to go on."""

    def __init__(self, expected: ChatFormat) -> None:
        self._format = expected
        self._state: _State = self._answer if expected.thinking == "off" else self._opening
        self._held = ""
        self._after_marker = False  # The newlines around a marker belong to it.
        self._called = False
        self._block: Block | None = None  # the block at the start of `_held`, once it is found
        self._searched = 0  # characters of `_held` that were searched for the block's end

    def feed(self, text: str, *, last: bool, cut: bool = False) -> Parts:
        """Returns what `text` adds to each part. An answer is `cut` if something other than the model ended it."""
        parts, ending = Parts(), Ending(last, last and cut)
        self._held += text
        while True:
            if self._after_marker:
                self._held = self._held.lstrip("\n")
                self._after_marker = not self._held
            if not self._state(parts, ending):
                return parts

    def _opening(self, _: Parts, ending: Ending) -> bool:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held = start.removeprefix(THINK)
        elif THINK.startswith(start) and not ending.last:
            return False
        elif self._format.thinking != "begun":
            self._state = self._answer
            return True
        self._state, self._after_marker = self._reasoning, True
        return True

    def _reasoning(self, parts: Parts, ending: Ending) -> bool:
        expected = self._format
        has_grammar = expected.constrained or expected.offer.strict  # A grammar makes the model close its thinking.
        if expected.offer.tools and not has_grammar and END_THINK not in self._held:
            return self._open_reasoning(parts, ending)
        parts.reasoning += self._take_until(END_THINK)
        if END_THINK not in self._held:
            parts.reasoning += self._take_rest(ending)
            return False
        self._take(self._held.index(END_THINK) + len(END_THINK))
        self._state, self._after_marker = self._answer, True
        return True

    def _open_reasoning(self, parts: Parts, ending: Ending) -> bool:
        """Reads thinking that is still open. A call in it counts only if the model ends without closing it."""
        parts.reasoning += self._take_until(END_THINK, *OPENERS)
        block = self._find_block(ending)
        if block and not block.calls:
            parts.reasoning += self._take(block.length)
            return True
        if block and ending.last and not ending.cut:
            self._state = self._content
            return True
        parts.reasoning += self._take_rest(ending)
        return False

    def _answer(self, _: Parts, ending: Ending) -> bool:
        expected, start = self._format, self._held.lstrip()
        if expected.forced:
            self._state = self._forced_calls
        elif expected.offer.tools and (not expected.constrained or start.startswith(CALL)):
            self._state = self._content
        elif expected.offer.tools and CALL.startswith(start) and not ending.last:
            return False
        else:
            self._state = self._only_text
        return True

    def _only_text(self, parts: Parts, _: Ending) -> bool:
        parts.content += self._take(len(self._held))
        return False

    def _content(self, parts: Parts, ending: Ending) -> bool:
        parts.content += self._take_until(*OPENERS)
        if block := self._find_block(ending):
            text = self._take(block.length)
            parts.add_calls(block.calls if self._format.several else block.calls[: not self._called])
            parts.content += "" if block.calls else text  # A call that is malformed or cut off stays as text.
            self._called |= bool(block.calls)
            self._state = self._content if block.closed else self._closing
            return True
        rest = self._take_rest(ending)
        parts.content += rest.rstrip("\n") if self._called else rest
        return False

    def _closing(self, _: Parts, ending: Ending) -> bool:
        """Drops a call's closing marker, if the model writes one."""
        start = self._held.lstrip()
        if start.startswith(END_CALL):
            self._held = start.removeprefix(END_CALL)
        elif END_CALL.startswith(start):
            self._take_rest(ending)
            return False
        self._state = self._content
        return True

    def _forced_calls(self, parts: Parts, ending: Ending) -> bool:
        if ending.last:
            parts.add_calls(read_json_calls(self._held, self._format.offer.tools))
            parts.content = "" if parts.calls else self._held
        return False

    def _find_block(self, ending: Ending) -> Block | None:
        """Returns the block that `_held` starts with, counting the newlines before it, or None if it needs more."""
        text = self._held.lstrip("\n")
        if not self._block and text.startswith(OPENERS):
            block = find_block(text, self._format.offer, ending, self._searched)
            self._block = block and block._replace(length=block.length + len(self._held) - len(text))
            self._searched = len(text)
        return self._block

    def _take_until(self, *markers: str) -> str:
        """Takes the text before the first marker, or the possible start of one. Newlines just before it stay held."""
        found = _marker_pattern(markers).search(self._held)
        return self._take(len(self._held[: found.start() if found else None].rstrip("\n")))

    def _take_rest(self, ending: Ending) -> str:
        return self._take(len(self._held) if ending.last else 0)

    def _take(self, count: int) -> str:
        if count:
            self._block, self._searched = None, 0
        taken, self._held = self._held[:count], self._held[count:]
        return taken


@functools.cache
def _marker_pattern(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = (re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker)))
    return re.compile("|".join([*map(re.escape, markers), *starts]))
