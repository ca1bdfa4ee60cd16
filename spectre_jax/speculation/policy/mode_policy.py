"""Holds the measurements that the tuner needs, and decides when to stop speculating and when to try again."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Source
from spectre_jax.core.tree import MAX_CHAIN
from spectre_jax.speculation.history import Pass
from spectre_jax.speculation.policy import tuner
from spectre_jax.speculation.policy.estimates import Acceptance, BranchOdds, Timings
from spectre_jax.speculation.policy.local_policy import LocalPolicy
from spectre_jax.speculation.policy.threshold import CostModel, LocalCost, Mode, better_mode, overlap_pays
from spectre_jax.speculation.policy.tuner import Measurements, Overrides, Shape

_MIN_SPEED_UP = 1.05  # the speed-up at which speculation starts: the drafter must catch up, and step times are noisy
_MODE_MARGIN = 1.01  # by which the other mode must win, or a pair that lies on the threshold would flap
_MIN_TOP1_RATE = 0.05  # A drafter that is right less often is left to its own users, even if it costs us nothing.
_FIRST_PROBE_GAP, _LONGEST_PROBE_GAP = 8, 64  # plain rounds between probes
_SEARCH_GAP = 16  # rounds between comparisons of all shapes, where the host's time counts
_REFRESH_GAP = 4  # and between predictions for the chosen one


_DraftStep = Callable[[int, int], float]  # a remote draft step's seconds, by batch size and width
_RoundTrip = Callable[[int], float]  # by the tokens drafted for the whole batch


@dataclasses.dataclass
class _Search:
    """Remembers when the tuner last compared all shapes for a drafter."""

    conditions: tuple[int, Overrides] | None = None  # the batch size and the overrides then
    room: int = 0  # the longest draft that any request had room for
    rounds_since: int = 0

    def due(self, conditions: tuple[int, Overrides], room: int, *, saves_host_time: bool) -> bool:
        """Decides whether to compare them again. More `room` forces it: a shape for a request's end is too short."""
        self.rounds_since += 1
        if saves_host_time and conditions == self.conditions and room <= self.room and self.rounds_since < _SEARCH_GAP:
            return False
        self.conditions = conditions
        self.room = room
        self.rounds_since = 0
        return True


class ModePolicy:
    def __init__(self, overrides: Overrides, config: SchedulerConfig) -> None:
        self.overrides = overrides
        self.acceptance = Acceptance(of_trees=True)
        self.branch_odds = BranchOdds()
        self.local = LocalPolicy(config) if config.local else None
        self.target_steps = Timings(config.bucket, drifts=not config.overlaps)  # A CPU's cores and memory are shared.
        self.host_steps = {speculative: Timings(int.bit_length) for speculative in (False, True)}  # by batch
        self.last_step = 0.0  # the seconds of the target's latest pass
        self._config = config
        self._costs: CostModel | None = None  # the latest that `tune` gave
        self._searches = {source: _Search() for source in (Source.REMOTE, Source.LOCAL)}
        self._mode: Mode | None = None
        self._rounds_since_probe = 0
        self._streak = 1  # of speculative rounds; a new drafter gets the benefit of the doubt
        self._probe_gap = _FIRST_PROBE_GAP

    def record_pass(self, timed: Pass, *, exact: bool, drafting: float = 0.0) -> None:
        """Records a pass's time, less the local `drafting` that is thought to be part of it.

        A pass that had ended before the host looked has no `exact` time, only an upper bound.
        """
        self.last_step = timed.seconds
        if not timed.prefill:  # A prefill chunk has another cost per node.
            bound = math.inf if exact else self.target_steps.estimate(timed.rows) or math.inf
            self.target_steps.record(min(max(timed.seconds - drafting, timed.seconds / 8), bound), timed.rows)

    def tune(self, remaining: list[int], draft_step: _DraftStep, round_trip: _RoundTrip) -> CostModel:
        """Returns the cost model of the best shape for remote drafts, given the tokens that each request has left."""
        last, searches = self._costs, self._search_due(Source.REMOTE, remaining)
        if last and last.overlaps and not searches and self._searches[Source.REMOTE].rounds_since % _REFRESH_GAP:
            return last
        measured = self._measurements(remaining, draft_step, round_trip)
        if self.local:
            local_cost = functools.partial(self.local.cost, measured=measured, overrides=self.overrides)
            measured = dataclasses.replace(measured, local_cost=functools.cache(local_cost))
        shape = Shape(last.draft_tokens, last.width) if last else None
        if shape and not searches:
            self._costs = tuner.cost_model(shape, measured, self.overrides)
        else:
            self._costs = tuner.tune(measured, self._config, self.overrides, shape)
        return self._costs

    def tune_local(self, remaining: list[int]) -> tuple[LocalCost, float]:
        """Returns the best way to draft with the local drafter alone, and its speed-up over plain decoding."""
        assert self.local
        measured = self._measurements(remaining, lambda *_: 0.0, lambda _: 0.0)
        return self.local.tune(measured, self.overrides, search=self._search_due(Source.LOCAL, remaining))

    def _search_due(self, source: Source, remaining: list[int]) -> bool:
        batch, room = len(remaining) or 1, min(max(remaining, default=1 + MAX_CHAIN) - 1, MAX_CHAIN)
        saves_host_time = self._config.overlaps and overlap_pays(self.host_steps[True].estimate(batch), self.last_step)
        return self._searches[source].due((batch, self.overrides), room, saves_host_time=saves_host_time)

    def _measurements(self, remaining: list[int], draft_step: _DraftStep, round_trip: _RoundTrip) -> Measurements:
        batch = len(remaining) or 1
        return Measurements(
            batch=batch,
            probs=self.acceptance.probs,
            branch_odds=self.branch_odds.odds,
            target_step=functools.cache(self.target_steps.estimate),
            draft_step=functools.cache(functools.partial(draft_step, batch)),
            round_trip=functools.cache(lambda drafted: round_trip(batch * drafted)),
            host_step=self.host_steps[True].estimate(batch),
            plain_host_step=self.host_steps[False].estimate(batch),
            usable=tuner.usable_shares(remaining),
        )

    def depths_to_verify(
        self, offers: Sequence[tuple[int, Sequence[float]]], batch: int, drafted: int, costs: CostModel | None
    ) -> list[int]:
        """Calls `tuner.depths_to_verify` for a pass that has `drafted` nodes already."""
        most = min((self.overrides.draft_tokens or 1 + MAX_CHAIN) - 1, self.overrides.depth or MAX_CHAIN)
        offers = [(count, probs[:most]) for count, probs in offers]
        tokens = batch + (drafted * (costs.accept_length - 1) / (costs.draft_tokens - 1) if costs else 0)
        room = tuner.max_draft_budget(batch, self._config) - drafted
        return tuner.depths_to_verify(offers, batch + drafted, tokens, room, self.target_steps.estimate)

    def shared_budget(self, batch: int, wanted: int, costs: CostModel | None) -> int:
        """Returns the number of draft nodes that fills a bucket, for a pass whose sources have asked for `wanted`.

        How many requests bring a draft varies, and a few too many must not double the pass.
        """
        room = tuner.max_draft_budget(batch, self._config)
        size = batch + min(wanted, room)
        larger = min(self._config.bucket(size) - batch, room)
        smaller = self._config.barely_passed(size) - batch
        if not costs or batch == 1 or smaller <= 0:
            return larger
        drafts = wanted / (costs.draft_tokens - 1)

        def rate(nodes: int) -> float:
            ranks = nodes / drafts  # of each draft
            probs = self.acceptance.probs[: math.ceil(ranks)]
            accepted = sum(prob * min(ranks - rank, 1) for rank, prob in enumerate(probs))
            return (batch + accepted * drafts) / max(self.target_steps.estimate(batch + nodes), 1e-9)

        return max(larger, smaller, key=rate)

    def choose(self, costs: CostModel, local_speed_up: float = 1.0) -> Mode:
        """Picks the mode. PLAIN leaves the remote drafters out, for a round that gains `local_speed_up`."""
        if self.overrides.mode:
            return self.overrides.mode
        mode, speed_up = better_mode(costs)
        if costs.width and self._mode and costs.speed_up(self._mode) * _MODE_MARGIN > speed_up:
            mode = self._mode  # Chains keep to the paper's rule.
        self._mode = mode
        # Stopping is easier than starting again, for which the drafter must catch up. So speculation goes on
        # until it loses by more than the noise in the estimate, which shrinks with the evidence.
        needed = self.acceptance.break_even if self._streak else _MIN_SPEED_UP
        if self.local and local_speed_up > 1:  # On a tie, leave the remote drafter to its own users.
            needed = math.inf if self.local.in_evaluation else local_speed_up * max(needed, 1)
        if speed_up < needed or costs.top1_rate < _MIN_TOP1_RATE:
            self._streak = 0
            return Mode.PLAIN
        self._streak += 1
        if self._streak > _LONGEST_PROBE_GAP:
            self._probe_gap = _FIRST_PROBE_GAP
        return mode

    def probe_due(self) -> bool:
        """Decides, in a plain round, whether to probe the drafter, to see if it has become worth using."""
        self._rounds_since_probe += 1
        if self.overrides.mode or self._rounds_since_probe < self._probe_gap:
            return False
        self._rounds_since_probe, self._probe_gap = 0, min(2 * self._probe_gap, _LONGEST_PROBE_GAP)
        self.acceptance.age()
        return True
