"""Decoding speed, and the one line that reports it."""

import time
from collections.abc import Iterable, Iterator

from spectre_jax.frontend.generation import Generation
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import RoundStats


class Meter:
    """Counts decoding alone: the clock starts at the first token, and each request's first is left out."""

    def __init__(self) -> None:
        self.tokens = 0
        self.seconds = 0.0  # on the clock
        self._decoded = 0
        self._passes = 0
        self._timed = 0  # tokens

    def watch(self, generations: Iterable[Generation], after: int = 1) -> Iterator[Generation]:
        """With `after`, the clock starts only once that many requests have a token."""
        last, counted = None, dict[int, int]()
        for generation in generations:
            now, length = time.monotonic(), len(generation.output_ids)
            if last is not None:
                self.seconds += now - last
                self._timed += length - counted.get(generation.index, length)
            counted[generation.index] = length
            last = now if len(counted) >= after else None
            if generation.finish_reason:
                self.tokens += length
                self._decoded += len(generation.output_ids[1:])
                self._passes += generation.passes
            yield generation

    @property
    def rate(self) -> float:
        return self.rate_less(0.0)

    @property
    def tokens_per_pass(self) -> float:
        """For a request, after prefill."""
        return self._decoded / self._passes if self._passes else 0.0

    def rate_less(self, seconds: float) -> float:
        """Tokens a second, had they taken that much less time."""
        return self._timed / (self.seconds - seconds) if self.seconds > seconds else 0.0

    def summary(self, stats: RoundStats) -> str:
        speculated = stats.wanted_drafts > 0
        return " | ".join(
            [
                f"{self.tokens} tokens",
                f"{self.rate:.2f} tokens/s",
                f"{self.tokens_per_pass:.2f} tokens per verify" if self._passes else "- tokens per verify",
                f"rollback ratio {stats.rolled_back / stats.wanted_drafts:.2f}" if speculated else "rollback ratio -",
                f"r* {stats.threshold:.2f}" if speculated and stats.threshold is not None else "r* -",
                "rounds: " + ", ".join(f"{stats.rounds[mode]} {mode}" for mode in Mode),
            ]
        )
