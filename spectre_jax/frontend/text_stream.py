"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"  # what a tokenizer gives for part of a character
_SPAN = 8  # tokens: more than a character takes


class TextStream:
    """`text` only ever grows: half a character, or what may be the start of a stop string, is held back."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], prompt: Sequence[int] = ()) -> None:
        self.text = ""
        self.stopped_by: str | None = None
        self._decode = decode
        self._stops = stops
        self._held = ""  # whole characters that may begin a stop string
        self._context = _last_characters(decode, prompt)  # the last tokens decoded: a token's spacing depends on them
        self._undecoded: list[int] = []

    def push(self, token: int) -> bool:
        """Returns whether a stop string has appeared. `text` then ends just before it."""
        self._undecoded.append(token)
        fresh = self._fresh()
        tail = self._held + fresh.rstrip(_INCOMPLETE)
        if self._stops and (found := [(index, stop) for stop in self._stops if (index := tail.find(stop)) >= 0]):
            end, self.stopped_by = min(found)
            self.text += tail[:end]
            self._held, self._undecoded = "", []
            return True
        if fresh and not fresh.endswith(_INCOMPLETE):
            self._context, self._undecoded = self._undecoded, []
            safe = self._safe_length(tail) if self._stops else len(tail)
            self.text += tail[:safe]
            self._held = tail[safe:]
        elif not self._decode([token, token]):  # Twice, since a lone space may decode to nothing too.
            self._undecoded.pop()  # With ignore_eos, special tokens can go on for ever.
        return False

    def finish(self) -> None:
        """Lets go of what was held back."""
        self.text += self._held + self._fresh()
        self._held, self._undecoded = "", []

    def _safe_length(self, tail: str) -> int:
        """How much of `tail` can't be the start of a stop string."""
        unsure = (i for i in range(len(tail)) if any(stop.startswith(tail[i:]) for stop in self._stops))
        return next(unsure, len(tail))

    def _fresh(self) -> str:
        return self._decode(self._context + self._undecoded)[len(self._decode(self._context)) :]


def _last_characters(decode: Callable[[list[int]], str], tokens: Sequence[int]) -> list[int]:
    """The fewest last tokens that make whole characters, if a few do."""
    endings = (list(tokens[-count:]) for count in range(1, min(_SPAN, len(tokens)) + 1))
    return next((ending for ending in endings if (text := decode(ending)) and _INCOMPLETE not in text), [])
