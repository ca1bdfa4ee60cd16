"""Prompt compression: a drafter may get only the head and tail of a request. The target always sees all of it."""

import dataclasses
import math

_MIN_KEPT = 64  # A share never keeps fewer, so that a chat template's start and a question's end survive.


@dataclasses.dataclass(frozen=True)
class Cut:
    """The positions from `start` up to `stop` are left out."""

    start: int = 0
    stop: int = 0

    @property
    def skipped(self) -> int:
        return self.stop - self.start

    def kept(self, length: int) -> int:
        """Counts how many of the first `length` tokens the drafter gets."""
        return min(length, self.start) + max(0, length - self.stop)

    def select(self, tokens: list[int], first: int, end: int) -> list[int]:
        """Returns what the drafter gets of `tokens[first:end]`."""
        return tokens[first : min(end, self.start)] + tokens[max(first, self.stop) : end]


@dataclasses.dataclass(frozen=True)
class Compression:
    share: float = 1.0  # of a prompt's tokens to keep
    cap: int | None = None

    def cut(self, prompt_len: int, length: int, room: int) -> Cut:
        """Chooses the cut for a request of `length` tokens, and a drafter that can hold `room` of them."""
        kept = min(prompt_len, max(math.ceil(self.share * prompt_len), _MIN_KEPT), self.cap or prompt_len)
        if kept + length - prompt_len <= room:
            return _middle(prompt_len, kept)
        # A quarter is left to grow into, since each new cut has the drafter read the tail again.
        return _middle(length, room * 3 // 4)


def _middle(length: int, kept: int) -> Cut:
    head = kept // 2
    return Cut(head, length - (kept - head)) if kept < length else Cut()
