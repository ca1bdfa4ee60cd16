"""Where a model's thinking ends, and its answer begins."""

from typing import Literal

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["off", "optional", "begun"]  # "begun" by the prompt


class ThinkingSplitter:
    """Splits text as it arrives. The markers, and the line breaks after them, count as thinking."""

    def __init__(self, thinking: Thinking) -> None:
        self.inside = thinking == "begun"  # the markers
        self.over = thinking == "off"
        self.held = ""  # a start that may yet turn out to be THINK
        self._undecided = thinking == "optional"
        self._tail = ""  # of the thinking so far, which may hold the start of END_THINK

    def split(self, text: str) -> tuple[str, str]:
        """The thinking and the answer that `text` adds."""
        if self._undecided:
            text, self.held = self.held + text, ""
            self.inside = text.lstrip().startswith(THINK)
            if not self.inside and THINK.startswith(text.lstrip()):
                self.held = text
                return "", ""
            self._undecided = False
            self.over = not self.inside
        if self.over:
            return "", text
        rest = text
        if self.inside:
            before, marker, rest = (self._tail + text).partition(END_THINK)
            self._tail = before[-len(END_THINK) :]
            self.inside = not marker
        answer = rest.lstrip("\n")
        self.over = bool(answer)
        return text[: len(text) - len(answer)], answer
