"""Whether a local drafter drafts, and how much. It shares the target's devices, so its time adds to the round's."""

import collections
import itertools
import operator
from collections.abc import Sequence

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.tree import MAX_CHAIN
from spectre_jax.speculation.policy import tuner
from spectre_jax.speculation.policy.estimates import DECAY, Acceptance, Timings, calibrated
from spectre_jax.speculation.policy.threshold import LocalCost, Mode, round_seconds
from spectre_jax.speculation.policy.tuner import Measurements, Overrides

_MARGIN = 1.02  # by which another size, or speculation after plain rounds, must win
_FIRST_PROBE_GAP, _LONGEST_PROBE_GAP = 16, 512  # plain rounds between probes
_PROBE_ROUNDS = 2  # The first is not timed: a draft model spends it catching up.
_EVALUATION_ROUNDS = 24  # in which it drafts alone at first, if that seems to pay
_USUAL_STEPS = 3  # the paper's depth
_PROBING_SHARE = 0.003  # of the time, that probes may lose
# Later ranks may have been learnt on deeper trees than the latest. Those are taken to be at least so deep.
_LEAST_DEPTH_PER_TOKEN = 1.35
_PRIOR_DEPTH = 6.0  # to which the prior of `Acceptance` is taken to apply
_FIRST_TIMINGS, _FIRST_TIMING_GAP, _TIMING_GAP = 3, 4, 128  # for each bucket; gaps are in rounds
_CALIBRATION_RATE = 0.1


def hit_rate(length: float, steps: float) -> float:
    """Returns how often a tree of this depth must hold the target's next token, for a verify to commit `length`."""
    low, high = 0.0, 1.0
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (middle, high) if 1 - middle ** (steps + 1) < length * (1 - middle) else (low, middle)
    return (low + high) / 2


def lengths_by_depth(probs: Sequence[float], learnt_at: float, deepest: int) -> list[float]:
    """Predicts L at each depth from 0, for trees whose nodes have these `probs` at the mean depth `learnt_at`.

    A step gains a token if the tree has held every one before it. Its nodes push out as many of the least likely.
    """
    length = 1 + sum(probs)
    learnt_at = min(max(learnt_at, _LEAST_DEPTH_PER_TOKEN * (length - 1)), len(probs), MAX_CHAIN)
    rate = hit_rate(length, learnt_at)
    pushed_out = len(probs) * probs[-1]
    gains = [max(0.0, rate**depth - pushed_out / max(depth, learnt_at)) for depth in range(1, MAX_CHAIN + 1)]
    sums = [0.0, *itertools.accumulate(gains[: max(deepest, int(learnt_at) + 1)])]
    known = sums[int(learnt_at)] + learnt_at % 1 * gains[min(int(learnt_at), MAX_CHAIN - 1)]
    return [min(length + total - known, 1 + depth * rate) for depth, total in enumerate(sums[: deepest + 1])]


class LocalPolicy:
    def __init__(self, config: SchedulerConfig) -> None:
        assert config.local
        self.acceptance = Acceptance(of_trees=True)
        self.passes = Timings(config.local_bucket)  # of the drafter, by the requests that it drafts for
        self.logit_scale = 1.0  # see `calibrated`
        self._config = config
        self._drafter = config.local
        self._size = 0
        self._depths, self._drafts = _PRIOR_DEPTH, 1.0  # decayed sums, over the rounds that `acceptance` has seen
        self._streak = 0  # of rounds that paid
        self._streak_bucket = 0  # of the latest batch in which drafting clearly paid
        self._probe_gap = _FIRST_PROBE_GAP
        self._plain_rounds = 0
        self._probe_rounds = 0  # that are left of this probe
        self._evaluation_rounds = _EVALUATION_ROUNDS
        self._untimed_rounds = 0
        self._timings = collections.Counter[int]()

    @property
    def in_evaluation(self) -> bool:
        """Tells whether it must still draft alone: filling in gives it too few nodes to show what it could do."""
        return self._evaluation_rounds > 0

    def cost(self, size: int, measured: Measurements, overrides: Overrides) -> LocalCost:
        """Returns the cost of drafting for a pass that verifies `size` positions for each request."""
        probs, pass_seconds = self.acceptance.probs, self.passes.estimate(measured.batch)
        steps = min(self._config.local_depth(measured.batch), overrides.depth or MAX_CHAIN)
        nodes = min(size - 1, steps) if overrides.fan == 1 else size - 1
        length = tuner.accept_length(probs[:nodes], measured.usable)
        if self._drafter.drafts_in_one_pass:  # A deeper tree costs nothing more.
            return LocalCost(size, steps, length, pass_seconds)
        if not overrides.depth:
            steps = min(steps, size - 1)
        if overrides.depth or overrides.fan == 1:
            return LocalCost(size, steps, length, steps * pass_seconds)

        verify_seconds = max(measured.target_step(measured.batch * size), 1e-9)
        usable = list(map(operator.mul, probs[:nodes], measured.usable))
        lengths = lengths_by_depth(usable, self._depths / self._drafts, steps)
        least = min(_USUAL_STEPS if overrides.mode is Mode.ORDINARY else 1, steps)
        rates = {depth: lengths[depth] / (verify_seconds + depth * pass_seconds) for depth in range(least, steps + 1)}
        steps = max(rates, key=rates.__getitem__)
        stops_itself = self._config.drafts_in_a_loop and not overrides.mode
        least_gain = measured.batch * rates[steps] * pass_seconds if stops_itself else 0.0
        return LocalCost(size, steps, lengths[steps], steps * pass_seconds, least_gain)

    def deepest(self, requests: int, budget: int) -> int:
        """Returns how deep a drafter that stops by itself may go: one request can take all of the budget."""
        return min(self._config.local_depth(requests), budget)

    def tune(self, measured: Measurements, overrides: Overrides, *, search: bool) -> tuple[LocalCost, float]:
        """Returns the best way to draft with this drafter alone, and its speed-up. Only a `search` changes γ."""
        plain = round_seconds(measured.target_step(measured.batch), measured.plain_host_step)

        def speed_up(cost: LocalCost) -> float:
            seconds = measured.target_step(measured.batch * cost.draft_tokens) + cost.seconds
            return cost.accept_length * plain / max(round_seconds(seconds, measured.host_step), 1e-9)

        sizes = self._sizes(measured.batch, overrides) if search else [self._size]
        costs = [self.cost(size, measured, overrides) for size in sizes]
        best = max(costs, key=lambda cost: speed_up(cost) * (_MARGIN if cost.draft_tokens == self._size else 1))
        self._size = best.draft_tokens
        return best, speed_up(best)

    def drafts_alone(self, cost: LocalCost, speed_up: float, batch: int) -> bool:
        """Decides whether to draft in a round with no remote drafter. If that doesn't pay, it probes now and then.

        Once it has paid, it goes on until it loses by more than the noise. That doesn't hold for a larger batch.
        """
        bucket = self._config.local_bucket(batch)
        if speed_up >= _MARGIN:
            self._streak_bucket = bucket
        if speed_up >= (self.acceptance.break_even if self._streak and bucket <= self._streak_bucket else _MARGIN):
            self._streak += 1
            self._evaluation_rounds -= 1
            if self._streak > _FIRST_PROBE_GAP:
                self._probe_gap = _FIRST_PROBE_GAP
            return True
        self._streak = 0
        self._plain_rounds += 1
        if not self._probe_rounds:
            lost_rounds = _PROBE_ROUNDS * cost.accept_length * (1 / max(speed_up, 1e-9) - 1)
            if self._plain_rounds <= min(max(self._probe_gap, lost_rounds / _PROBING_SHARE), _LONGEST_PROBE_GAP):
                return False
            self._probe_rounds, self._probe_gap = _PROBE_ROUNDS, min(2 * self._probe_gap, _LONGEST_PROBE_GAP)
        self._plain_rounds, self._probe_rounds = 0, self._probe_rounds - 1
        self.acceptance.age()
        return True

    def timing_due(self, batch: int) -> bool:
        """Decides whether the next round must be serial, since only then can the host time the drafter."""
        bucket = self._config.local_bucket(batch)
        self._untimed_rounds += 1
        if self._untimed_rounds < (_FIRST_TIMING_GAP if self._timings[bucket] < _FIRST_TIMINGS else _TIMING_GAP):
            return False
        self._untimed_rounds = 0
        self._timings[bucket] += 1
        return True

    def record_time(self, seconds: float, requests: int, steps: int) -> None:
        self.passes.record(seconds / self._drafter.passes(steps), requests)

    def record_depth(self, steps: int) -> None:
        self._depths, self._drafts = DECAY * self._depths + steps, DECAY * self._drafts + 1

    def calibrate(self, error: float, drafts: int) -> None:
        self.logit_scale = calibrated(self.logit_scale, error, drafts, _CALIBRATION_RATE)

    def _sizes(self, batch: int, overrides: Overrides) -> list[int]:
        """Returns the values of γ to compare. `--mode ordinary` verifies at least a block, or the usual depth."""
        sizes = tuner.sizes(batch, self._config, overrides)
        if overrides.mode is not Mode.ORDINARY or overrides.draft_tokens:
            return sizes
        least = min((self._drafter.block_depth or _USUAL_STEPS) + 1, sizes[-1])
        return [size for size in sizes if size >= least]
