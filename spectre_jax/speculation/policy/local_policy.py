"""How much a source on the target's own devices drafts, and whether it does. Its time is added to the round's."""

import collections
import math

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.speculation.policy import tuner
from spectre_jax.speculation.policy.estimates import Acceptance, Timings
from spectre_jax.speculation.policy.threshold import LocalCost, Mode, round_seconds
from spectre_jax.speculation.policy.tuner import Measurements, Overrides

_MARGIN = 1.02  # by which another size, or speculation after plain rounds, must win
_FIRST_PROBE_GAP, _LONGEST_PROBE_GAP = 16, 512  # plain rounds between probes
_PROBE_ROUNDS = 2  # The first is not timed: a draft model spends it catching up.
_EVALUATION_ROUNDS = 24  # for which it drafts alone at first, where it seems to pay
_USUAL_STEPS = 3  # the paper's depth
_FIRST_TIMINGS, _FIRST_TIMING_GAP, _TIMING_GAP = 3, 4, 128  # for each bucket; gaps are in rounds
_SHARPENING, _MOST_VOTES, _SHARPNESS_RANGE = 0.1, 4, (0.25, 32.0)


def worthwhile_steps(top1_rate: float, last_prob: float, step_cost: float) -> int:
    """How deep to draft with a source that runs once for each depth.

    One more step adds a node that holds about as often as that many first guesses in a row. It must pay for the
    step, which takes as long as `step_cost` tokens do, and for the less likely node that it pushes out.
    """
    needed = step_cost + last_prob / 2
    if top1_rate <= needed:
        return 1
    return int(math.log(max(needed, 1e-9)) / math.log(min(top1_rate, 0.999)))


class LocalPolicy:
    def __init__(self, config: SchedulerConfig) -> None:
        assert config.local
        self.acceptance = Acceptance()
        self.passes = Timings(config.local_bucket)  # of the source, by the requests that it drafts for
        self.logit_scale = 1.0  # scales its scores, so that first guesses hold as often as they claim
        self._config = config
        self._source = config.local
        self._size = 0
        self._streak = 1  # of rounds that paid; a new source gets the benefit of the doubt
        self._probe_gap = _FIRST_PROBE_GAP
        self._plain_rounds = 0
        self._evaluation_rounds = _EVALUATION_ROUNDS
        self._untimed_rounds = 0
        self._timings = collections.Counter[int]()

    @property
    def in_evaluation(self) -> bool:
        """Filling in gives it too few nodes to show what it could do alone."""
        return self._evaluation_rounds > 0

    def cost(self, size: int, measured: Measurements, overrides: Overrides) -> LocalCost:
        """Of drafting for a pass that verifies `size` positions for each request."""
        probs, pass_seconds = self.acceptance.probs, self.passes.estimate(measured.batch)
        steps = min(self._config.local_depth(measured.batch), overrides.depth or MAX_NODES)
        nodes = min(size - 1, steps) if overrides.fan == 1 else size - 1
        length = tuner.accept_length(probs[:nodes], measured.usable)
        if self._source.passes(steps + 1) == self._source.passes(steps):  # A deeper tree costs nothing more.
            return LocalCost(size, steps, length, pass_seconds)
        if not overrides.depth:
            steps = min(steps, size - 1)
        if not overrides.depth and overrides.fan != 1:
            rate = length / max(measured.target_step(measured.batch * size) + steps * pass_seconds, 1e-9)
            least = _USUAL_STEPS if overrides.mode is Mode.ORDINARY else 1
            steps = min(steps, max(least, worthwhile_steps(probs[0], probs[size - 2], rate * pass_seconds)))
        return LocalCost(size, steps, length, steps * pass_seconds, standby=self._source.catch_up_passes * pass_seconds)

    def tune(self, measured: Measurements, overrides: Overrides, *, search: bool) -> tuple[LocalCost, float]:
        """The best way to draft with this source alone, and its speed-up. Without `search`, the size stays."""
        plain = round_seconds(measured.target_step(measured.batch), measured.plain_host_step)

        def speed_up(cost: LocalCost) -> float:
            seconds = measured.target_step(measured.batch * cost.draft_tokens) + cost.seconds
            return cost.accept_length * plain / max(round_seconds(seconds, measured.host_step), 1e-9)

        sizes = self._sizes(measured.batch, overrides) if search else [self._size]
        costs = [self.cost(size, measured, overrides) for size in sizes]
        best = max(costs, key=lambda cost: speed_up(cost) * (_MARGIN if cost.draft_tokens == self._size else 1))
        self._size = best.draft_tokens
        return best, speed_up(best)

    def drafts_alone(self, speed_up: float) -> bool:
        """Asked in each round that has no remote drafter. A source that doesn't pay is still tried now and then."""
        if speed_up >= (self.acceptance.break_even if self._streak else _MARGIN):
            self._streak += 1
            self._evaluation_rounds -= 1
            if self._streak > _FIRST_PROBE_GAP:
                self._probe_gap = _FIRST_PROBE_GAP
            return True
        self._streak = 0
        self._plain_rounds += 1
        if self._plain_rounds <= self._probe_gap:
            return False
        if self._plain_rounds >= self._probe_gap + _PROBE_ROUNDS:
            self._plain_rounds = 0
            self._probe_gap = min(2 * self._probe_gap, _LONGEST_PROBE_GAP)
        self.acceptance.age()
        return True

    def timing_due(self, batch: int) -> bool:
        """Asked before an overlapped round. Only in a round that runs in series can the host time the source."""
        bucket = self._config.local_bucket(batch)
        self._untimed_rounds += 1
        if self._untimed_rounds < (_FIRST_TIMING_GAP if self._timings[bucket] < _FIRST_TIMINGS else _TIMING_GAP):
            return False
        self._untimed_rounds = 0
        self._timings[bucket] += 1
        return True

    def record_time(self, seconds: float, requests: int, steps: int) -> None:
        self.passes.record(seconds / self._source.passes(steps), requests)

    def calibrate(self, calibration_error: float, drafts: int) -> None:
        """`calibration_error` is how many more of `drafts` first guesses held than their chances added up to."""
        least, most = _SHARPNESS_RANGE
        vote = min(1.0, _MOST_VOTES / drafts)
        self.logit_scale = min(max(self.logit_scale * math.exp(_SHARPENING * vote * calibration_error), least), most)

    def _sizes(self, batch: int, overrides: Overrides) -> list[int]:
        """`--mode ordinary` verifies at least a whole block, or a chain of the usual depth."""
        sizes = tuner.sizes(batch, self._config, overrides)
        if overrides.mode is not Mode.ORDINARY or overrides.draft_tokens:
            return sizes
        least = min((self._source.block_depth or _USUAL_STEPS) + 1, sizes[-1])
        return [size for size in sizes if size >= least]
