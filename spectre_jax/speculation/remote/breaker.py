"""The circuit breaker that keeps a target from leaning on a drafter that is failing."""

import enum

_FAILURES_TO_OPEN = 3  # in a row
_SUCCESSES_TO_RESET = 16  # in a row
_LONGEST_BACK_OFF = 32  # times the first cooldown


class State(enum.StrEnum):
    CLOSED = "closed"  # The drafter is used.
    OPEN = "open"  # It is left alone.
    HALF_OPEN = "half_open"  # A probe has been sent, which no round waits for.


class Breaker:
    def __init__(self) -> None:
        self.state = State.CLOSED
        self._failures = self._successes = 0
        self._opened_at = 0.0
        self._back_off = 0

    def succeed(self) -> None:
        self.state, self._failures = State.CLOSED, 0
        self._successes += 1
        # One success must not shorten the next cooldown: an overloaded drafter answers probes, but fails real work.
        if self._successes >= _SUCCESSES_TO_RESET:
            self._back_off = 0

    def fail(self, now: float) -> None:
        self._failures, self._successes = self._failures + 1, 0
        if self.state is State.HALF_OPEN or self._failures >= _FAILURES_TO_OPEN:
            self.open(now)

    def open(self, now: float) -> None:
        if self.state is not State.OPEN:
            self.state, self._opened_at, self._successes = State.OPEN, now, 0
            self._back_off = min(max(1, 2 * self._back_off), _LONGEST_BACK_OFF)

    def start_probe(self, now: float, first_cooldown: float) -> bool:
        """Turns half open if the cooldown is over, and tells whether it did. Each opening doubles the cooldown."""
        due = self.state is State.OPEN and now >= self._opened_at + self._back_off * first_cooldown
        if due:
            self.state = State.HALF_OPEN
        return due
