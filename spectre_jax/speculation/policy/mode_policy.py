"""Holds the measurements that the tuner needs, and decides when to stop speculating and when to try again."""

import functools
import math
from collections.abc import Callable

from spectre_jax.core.batch import SchedulerConfig
from spectre_jax.speculation.policy.estimates import Acceptance, Reach, Timings
from spectre_jax.speculation.policy.threshold import CostModel, Mode, better_mode
from spectre_jax.speculation.policy.tuner import Measures, Overrides, Shape, tune

_WORTHWHILE = 1.05  # the speed-up at which speculation starts: the drafter must catch up, and step times are noisy
_MODE_MARGIN = 1.01  # by which the other mode must win, or a pair that lies on the threshold would flap
_NOISE = 0.5  # roughly the standard deviation of a speed-up that is estimated from one draft
_HOPELESS = 0.05  # a drafter that guesses right less often is left to its own users, even if it costs us nothing
_FIRST_PROBE_GAP, _LONGEST_PROBE_GAP = 8, 64  # plain rounds between probes


class ModePolicy:
    def __init__(self, overrides: Overrides, config: SchedulerConfig) -> None:
        self.overrides = overrides
        self.acceptance = Acceptance()
        self.reach = Reach()
        self.target_steps = Timings(config.bucket)
        self.last_step = 0.0  # the seconds of the target's latest pass
        self._config = config
        self._shape: Shape | None = None
        self._mode: Mode | None = None
        self._rounds_since_probe = 0
        self._streak = 1  # of speculative rounds; a new drafter gets the benefit of the doubt
        self._probe_gap = _FIRST_PROBE_GAP

    def tune(self, batch: int, draft_step: Callable[[int], float], round_trip: float) -> CostModel:
        chances, target_step = self.acceptance.chances, functools.cache(self.target_steps.estimate)
        known = Measures(batch, chances, self.reach.odds, target_step, draft_step, round_trip)
        costs = tune(known, self._config, self.overrides, self._shape)
        self._shape = Shape(costs.draft_tokens, costs.width)
        return costs

    def choose(self, costs: CostModel) -> Mode:
        if self.overrides.mode:
            return self.overrides.mode
        mode, speed_up = better_mode(costs)
        if costs.width and self._mode and costs.speed_up(self._mode) * _MODE_MARGIN > speed_up:
            mode = self._mode  # Chains keep to the paper's rule.
        self._mode = mode
        # Stopping is easier than starting again, for which the drafter must catch up. So speculation goes on
        # until it loses by more than the noise in the estimate, which shrinks with the evidence.
        needed = 1 - _NOISE / math.sqrt(self.acceptance.weight) if self._streak else _WORTHWHILE
        if speed_up < needed or costs.first_hit < _HOPELESS:
            self._streak = 0
            return Mode.PLAIN
        self._streak += 1
        if self._streak > _LONGEST_PROBE_GAP:
            self._probe_gap = _FIRST_PROBE_GAP
        return mode

    def probe_due(self) -> bool:
        """Asked in plain rounds: whether to have the drafter guess along, to see if it has become worth using."""
        self._rounds_since_probe += 1
        if self.overrides.mode or self._rounds_since_probe < self._probe_gap:
            return False
        self._rounds_since_probe, self._probe_gap = 0, min(2 * self._probe_gap, _LONGEST_PROBE_GAP)
        self.acceptance.age()
        return True
