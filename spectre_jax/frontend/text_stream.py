"""Turns tokens into text as they arrive, and watches that text for stop strings and for the end of thinking."""

import itertools
import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Literal

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["off", "optional", "begun"]  # "begun" means that the prompt has opened it.

_INCOMPLETE = "\ufffd"  # what a tokenizer gives for part of a character
_SPAN = 8  # more tokens than any one character takes


class _ThinkingSplitter:
    """Splits arriving text into thinking and answer. The markers and the line breaks after them count as thinking."""

    def __init__(self, thinking: Thinking) -> None:
        self.inside = thinking == "begun"  # whether the text so far ends between the markers
        self.over = thinking == "off"
        self.held = ""  # a start that may yet turn out to be THINK
        self._undecided = thinking == "optional"
        self._tail = ""  # the end of the thinking so far, which may hold the start of END_THINK

    def split(self, text: str) -> tuple[str, str]:
        """Returns what `text` adds to the thinking, and what it adds to the answer."""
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


class TextStream:
    """Decodes an output token by token into `text`, which only ever grows.

    Half a character is held back, and so is what may be the start of a stop string. Stop strings match special tokens,
    even those that `text` leaves out, and never match the thinking.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        *,
        special: Mapping[int, str] = types.MappingProxyType({}),
        shown: Container[int] = (),
        thinking: Thinking = "off",
        keeps_stop: bool = False,
    ) -> None:
        """`decode` skips the `special` tokens. Any of them that are in `shown` go into the text all the same."""
        self.text = ""
        self.stopped_by: str | None = None
        self.reasoning_tokens = 0
        self._decode = decode
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._special = special
        self._shown = shown
        self._thinking = _ThinkingSplitter(thinking)
        self._keeps_stop = keeps_stop
        self._pushed = 0
        self._held = ""  # what may begin a stop string
        self._held_shown: list[bool] = []  # for each held character, whether it belongs in `text`
        self._context = _last_characters(decode, prompt)  # the last tokens decoded: a token's spacing depends on them
        self._undecoded: list[int] = []  # tokens that end in part of a character
        self._taken = 0  # whole characters that have been passed on from `_undecoded`

    def push(self, token: int) -> bool:
        """Adds a token, and tells whether a stop string has appeared. `text` then ends with it, or just before it."""
        self._pushed += 1
        was_thinking = self._thinking.inside
        if token not in self._special:
            self._add(self._whole_characters(token))
        elif token in self._shown:
            self._add(self._rest() + self._special[token])
        elif self._stops and not was_thinking:
            self._match(self._special[token], shown=False)
        if was_thinking or self._thinking.inside:
            self.reasoning_tokens = self._pushed
        return self.stopped_by is not None

    def finish(self) -> None:
        """Adds whatever was held back to `text`."""
        if self.stopped_by is None:
            self._release(len(self._held))
            self.text += self._thinking.held + self._rest()
            self._thinking.held = ""

    def _whole_characters(self, token: int) -> str:
        self._undecoded.append(token)
        fresh = self._fresh()
        whole = fresh.rstrip(_INCOMPLETE)
        new = whole[self._taken :]
        self._taken += len(new)
        if fresh and fresh == whole:
            self._context = self._undecoded
            self._undecoded = []
            self._taken = 0
        elif not self._decode([token, token]):  # Twice, since a lone space may decode to nothing too.
            self._undecoded.pop()  # With ignore_eos, tokens that have no text can go on for ever.
        elif len(self._undecoded) > 4 * _SPAN:
            new += self._shorten(fresh)
        return new

    def _shorten(self, fresh: str) -> str:
        """Passes on all but the end of a long run of stray bytes, since only the last three can join a character."""
        settled = fresh[self._taken : -3]
        unsettled = len(fresh) - self._taken - len(settled)
        self._context = []
        self._undecoded = self._undecoded[-2 * _SPAN :]
        self._taken = len(self._fresh()) - unsettled
        return settled

    def _rest(self) -> str:
        """Returns the text that has not been passed on, giving up on any incomplete character."""
        rest = self._fresh()[self._taken :]
        self._undecoded = []
        self._taken = 0
        return rest

    def _fresh(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]

    def _add(self, text: str) -> None:
        if not self._thinking.over:
            thought, text = self._thinking.split(text)
            self.text += thought
        if self._stops:
            self._match(text, shown=True)
        else:
            self.text += text

    def _match(self, text: str, *, shown: bool) -> None:
        held = self._held = self._held + text
        self._held_shown += [shown] * len(text)
        if found := [(index, stop) for stop in self._stops if (index := held.find(stop)) >= 0]:
            start, self.stopped_by = min(found)
            self._release(start + len(self.stopped_by) * self._keeps_stop)
            return
        starts = (i for i, character in enumerate(held) if character in self._initials)
        unsure = (i for i in starts if any(stop.startswith(held[i:]) for stop in self._stops))
        self._release(next(unsure, len(held)))

    def _release(self, count: int) -> None:
        self.text += "".join(itertools.compress(self._held[:count], self._held_shown))
        self._held = self._held[count:]
        del self._held_shown[:count]


def _last_characters(decode: Callable[[list[int]], str], tokens: Sequence[int]) -> list[int]:
    """Returns the shortest ending of `tokens` that decodes to whole characters, or [] if no short one does."""
    endings = (list(tokens[-count:]) for count in range(1, min(_SPAN, len(tokens)) + 1))
    return next((ending for ending in endings if (text := decode(ending)) and _INCOMPLETE not in text), [])
