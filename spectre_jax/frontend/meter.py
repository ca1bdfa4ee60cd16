"""Decoding speed, and the one line that reports it."""

import time
from collections.abc import Iterable, Iterator

from spectre_jax.frontend.generation import Generation
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import RoundStats


class Meter:
    """Times decoding without prefill: the clock starts at the first token, and no request's first token counts."""

    def __init__(self) -> None:
        self.tokens = 0
        self.seconds = 0.0  # that the clock has run
        self._decoded = 0
        self._passes = 0
        self._timed = 0  # tokens that came while the clock ran

    def watch(self, generations: Iterable[Generation], after: int = 1) -> Iterator[Generation]:
        """Counts the generations as it yields them. The clock starts once `after` requests have a token."""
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
        """The mean number of tokens that a request gains from a pass of the target, after prefill."""
        return self._decoded / self._passes if self._passes else 0.0

    def rate_less(self, seconds: float) -> float:
        """Returns the tokens a second that the run would have had, if it had been shorter by `seconds`."""
        return self._timed / (self.seconds - seconds) if self.seconds > seconds else 0.0

    def summary(self, stats: RoundStats) -> str:
        """Returns the line that follows a generation. It has only the figures that apply to the run."""
        rounds = {mode: stats.rounds[mode] for mode in Mode if stats.rounds[mode]}
        drafted = rounds.keys() - {Mode.PLAIN}  # Lookup alone drafts in plain rounds.
        figures = [f"{self.tokens} tokens"]
        if self.rate:
            figures.append(f"{self.rate:.2f} tokens/s")
        if self._passes and (drafted or stats.accepted):
            figures.append(f"{self.tokens_per_pass:.2f} tokens per verify")
        if stats.wanted_drafts:  # Only a remote drafter's drafts are rolled back.
            figures.append(f"rollback ratio {stats.rolled_back / stats.wanted_drafts:.2f}")
            if stats.threshold is not None:
                figures.append(f"r* {stats.threshold:.2f}")
        if drafted:
            figures.append("rounds: " + ", ".join(f"{count} {mode}" for mode, count in rounds.items()))
        return " | ".join(figures)
