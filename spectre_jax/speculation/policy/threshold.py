"""SPECTRE's rule for choosing a round's mode, as pure functions. docs/speculation.md derives it."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

# The share of a round that overlap must save. It wastes a pass on a request that stops, and delays a new one.
_MIN_OVERLAP_GAIN = 0.02


class Mode(enum.StrEnum):
    ORDINARY = "ordinary"  # wait for fresh drafts for the requests that rolled back
    PARALLEL = "parallel"  # let those advance by one token while the drafter restarts
    PLAIN = "plain"  # don't speculate


def rollback_threshold(
    accept_length: float, parallel_seconds: float, ordinary_seconds: float, fill_length: float = 1.0
) -> float:
    """Returns r*, the share of requests rolled back at which both modes commit tokens equally fast.

    It solves (r·F + (1 − r)·L) / T_par = L / T_ord, and is clipped to [0, 1]. A request that has rolled back commits
    F tokens: one in the paper, and more where a local drafter fills in.
    """
    if accept_length <= fill_length:  # A rollback loses nothing, so the shorter round wins whatever r is.
        return float(parallel_seconds <= ordinary_seconds)
    threshold = accept_length * (1 - parallel_seconds / ordinary_seconds) / (accept_length - fill_length)
    return min(max(threshold, 0.0), 1.0)


def overlap_pays(host_seconds: float, pass_seconds: float) -> bool:
    """Tells whether to queue a plain step while the one before it runs."""
    return host_seconds > _MIN_OVERLAP_GAIN * pass_seconds


def round_seconds(device_seconds: float, host_seconds: float) -> float:
    """Returns the time of a round that waits for no remote drafter."""
    overlaps = overlap_pays(host_seconds, device_seconds)
    return max(device_seconds, host_seconds) if overlaps else device_seconds + host_seconds


class LocalCost(NamedTuple):
    """One way for a local drafter to draft, with what it gains and costs."""

    draft_tokens: int  # γ
    steps: int
    accept_length: float
    seconds: float
    least_gain: float = 0.0  # the tokens that a pass must promise, if the depth is chosen as it drafts


@dataclasses.dataclass(frozen=True)
class CostModel:
    """Predicts each mode's speed for one shape of draft, from what has been measured. Times are in seconds."""

    batch: int
    draft_tokens: int  # γ
    accept_length: float  # L: tokens committed by a verified draft
    top1_rate: float  # the probability that the drafter's top-1 token is the target's
    full_accept_rate: float  # the probability that a whole draft is accepted
    target_step: Callable[[int], float]  # a pass, by its tokens
    draft_step: float  # T_D
    round_trip: float
    host_step: float = 0.0  # the host's work for a speculative round
    plain_host_step: float = 0.0  # and for a plain one
    fixed_size: bool = True  # whether every request gets γ, or γ is only the batch's mean
    # The rest describe branches. The defaults are the paper's chains.
    width: int = 0
    waited_steps: int | None = None  # draft steps while the target waits; γ − 1 for chains
    ahead_steps: int | None = None  # the fewest draft steps while the target verifies; γ for chains
    ahead_step: float | None = None  # T_D, at that width
    branch_hit_rate: float = 0.0  # the share of a chain's rollbacks that a branch prevents
    fill: LocalCost | None = None  # how a local drafter fills in for the requests that roll back in a parallel round

    @functools.cached_property
    def plain_step(self) -> float:
        return self.target_step(self.batch)

    @functools.cached_property
    def plain_round(self) -> float:
        return round_seconds(self.plain_step, self.plain_host_step)

    @functools.cached_property
    def verify_step(self) -> float:
        """Returns T_T, the time of a pass in which every request has a draft."""
        return self.target_step(self.batch * self.draft_tokens)

    @property
    def drafting_ahead(self) -> float:
        return (self.ahead_steps or self.draft_tokens) * (self.ahead_step or self.draft_step) + self.round_trip

    @property
    def drafting_hides(self) -> bool:
        """Tells whether drafting ahead ends before the verify does, and so costs the target nothing."""
        return self.drafting_ahead <= self.verify_step

    @property
    def chain_rollback_prob(self) -> float:
        return 1 - self.full_accept_rate * self.top1_rate

    @property
    def rollback_prob(self) -> float:
        """Returns the probability that a request with a draft rolls back."""
        return self.chain_rollback_prob * (1 - self.branch_hit_rate)

    @functools.cached_property
    def rollback_ratio(self) -> float:
        """Returns r, the share of requests that parallel mode would have without a draft in its steady state.

        The last round's count won't do. A request without a draft needs only one right token to get one, so
        ordinary rounds show a higher r than parallel ones would, and would keep choosing themselves.
        """
        rollback_prob = self.rollback_prob
        if self.fill:  # Every request has a draft, and runs as far ahead of the drafter.
            return rollback_prob
        return rollback_prob / (rollback_prob + 1 - (1 - self.top1_rate) * (1 - self.branch_hit_rate))

    @property
    def fill_length(self) -> float:
        """Returns F, the tokens that a request commits in a parallel round after it has rolled back."""
        return self.fill.accept_length if self.fill else 1.0

    def _filling(self, *, overlapped: bool) -> float:
        """Returns the local drafter's mean time. It can sit out only if the host knows that nobody has rolled back."""
        if not self.fill:
            return 0.0
        return self.fill.seconds * (1 if overlapped else 1 - (1 - self.rollback_prob) ** self.batch)

    def expected_drafts(self, offered: int) -> int:
        """Returns how many of the offered drafts to budget for, in a pass queued before the rollbacks are known."""
        return offered if self.fixed_size else math.ceil(offered * (1 - self.rollback_ratio))

    @functools.cached_property
    def overlaps(self) -> bool:
        """Tells whether a parallel round is better queued while the one before it runs."""
        return self._overlapped_round * (1 + _MIN_OVERLAP_GAIN) < self._serial_round

    @functools.cached_property
    def parallel_round(self) -> float:
        """Returns T_par."""
        return self._overlapped_round if self.overlaps else self._serial_round

    @functools.cached_property
    def _overlapped_round(self) -> float:
        """Returns T_par with overlap. That hides the host's work, but picks the bucket before rollbacks are known."""
        tokens = self.batch + (self.batch if self.fill else self.expected_drafts(self.batch)) * (self.draft_tokens - 1)
        return max(self.target_step(tokens) + self._filling(overlapped=True), self.drafting_ahead + self.host_step)

    @functools.cached_property
    def _serial_round(self) -> float:
        """Returns T_par without overlap. Rollbacks then make the pass cheaper, if they allow a smaller bucket."""
        if self.fill:
            return self.host_step + self._filling(overlapped=False) + max(self.verify_step, self.drafting_ahead)
        drafting, r, batch = self.drafting_ahead, self.rollback_ratio, self.batch
        mean, spread, nobody = batch * (1 - r), math.sqrt(batch * r * (1 - r)), r**batch
        # The number of requests with a draft is binomial. Two of its values stand for all but zero.
        counts = (min(max(round(mean + sign * spread), 1), batch) for sign in (-1, 1))
        mixed = sum(max(self.target_step(batch + count * (self.draft_tokens - 1)), drafting) for count in counts) / 2
        return self.host_step + nobody * max(self.plain_step, drafting) + (1 - nobody) * mixed

    @functools.cached_property
    def ordinary_round(self) -> float:
        """Returns T_ord. The device idles through the host's work, since that must find out who has rolled back."""
        step = self.verify_step + self.host_step
        wait = (self.waited_steps or self.draft_tokens - 1) * self.draft_step + self.round_trip
        if self.drafting_hides:  # A small batch then sometimes has no request to wait for.
            return step + (1 - (1 - self.rollback_prob) ** self.batch) * wait
        # Not having drafted ahead, the drafter must first read the last token of a draft that was accepted whole.
        return step + wait + (1 - (1 - self.full_accept_rate) ** self.batch) * self.draft_step

    @functools.cached_property
    def threshold(self) -> float:
        return rollback_threshold(self.accept_length, self.parallel_round, self.ordinary_round, self.fill_length)

    def speed_up(self, mode: Mode) -> float:
        """Returns a mode's speed as a multiple of plain decoding's."""
        if mode is Mode.PARALLEL:
            r = self.rollback_ratio
            return (r * self.fill_length + (1 - r) * self.accept_length) * self.plain_round / self.parallel_round
        return self.accept_length * self.plain_round / self.ordinary_round if mode is Mode.ORDINARY else 1.0


def better_mode(costs: CostModel) -> tuple[Mode, float]:
    """Returns parallel if r ≤ r* and otherwise ordinary, with that mode's speed-up over plain decoding."""
    mode = Mode.PARALLEL if costs.rollback_ratio <= costs.threshold else Mode.ORDINARY
    return mode, costs.speed_up(mode)
