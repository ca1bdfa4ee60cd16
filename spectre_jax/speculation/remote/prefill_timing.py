"""How long a drafter takes to read a context."""

import collections

_KEPT = 7  # samples of each size


class PrefillTiming:
    """It decides only when a drafter is blamed, so it errs on the long side, and it doesn't decay while unused.

    A context that the drafter had cached takes no time, and says nothing about the next. So the slowest sample counts.
    """

    def __init__(self) -> None:
        self._token_seconds: dict[int, collections.deque[float]] = {}  # by the bit length of the count of tokens

    def record(self, seconds: float, tokens: int) -> None:
        samples = self._token_seconds.setdefault(tokens.bit_length(), collections.deque(maxlen=_KEPT))
        samples.append(seconds / tokens)

    def estimate(self, tokens: int) -> float:
        """By the nearest size that has been measured, or 0 if none has."""
        if not self._token_seconds:
            return 0.0
        nearest = min(self._token_seconds, key=lambda size: (abs(size - tokens.bit_length()), size))
        return tokens * max(self._token_seconds[nearest])
