"""Estimates the speed-up over plain decoding, for a target that may never run a plain pass.

Each round's measured pass is scaled down to the pass that plain decoding would run. Only the ratio between the two is
modelled, so whatever slows the machine slows both sides of the estimate.
"""

import collections
import heapq
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch
from spectre_jax.core.request import EngineOutput
from spectre_jax.speculation.policy.threshold import round_seconds

_KEPT = 15  # samples, of which the median counts


class Gain(NamedTuple):
    """The time of the rounds that had no prefill, and the time that plain decoding would need for their tokens."""

    seconds: float = 0.0
    plain_seconds: float = 0.0

    @property
    def speed_up(self) -> float | None:
        return self.plain_seconds / self.seconds if self.seconds > 0 else None

    def plus(self, other: "Gain") -> "Gain":
        return Gain(self.seconds + other.seconds, self.plain_seconds + other.plain_seconds)

    def since(self, earlier: "Gain") -> "Gain":
        return Gain(self.seconds - earlier.seconds, self.plain_seconds - earlier.plain_seconds)


class PassCosts:
    """Gives the relative cost of a pass: its bucket's time at start-up, plus the time to read its context's KV."""

    def __init__(self, seeds: Mapping[int, float], kv_share: float) -> None:
        """`kv_share` is the size of a token's KV over that of the weights, which the smallest pass mostly reads."""
        self._empty = {rows: max(seconds, 1e-9) for rows, seconds in seeds.items()}  # the cost with no context
        self._token = kv_share * self._empty[min(seeds)]
        self._samples = {rows: collections.deque([cost], _KEPT) for rows, cost in self._empty.items()}
        self._previous: tuple[int, int, float] | None = None

    def cost(self, rows: int, context: int) -> float:
        return self._empty[rows] + self._token * context

    def record(self, rows: int, context: int, seconds: float | None) -> None:
        """Takes in each pass, with its time if that is known.

        Consecutive passes see the machine at one speed, so two in different buckets measure the ratio between those.
        """
        previous, current = self._previous, (rows, context, seconds) if seconds else None
        self._previous = current
        if previous and current and previous[0] != rows:
            (small, small_context, small_seconds), (large, large_context, large_seconds) = sorted((previous, current))
            cost = self.cost(small, small_context) * large_seconds / small_seconds
            self._samples[large].append(max(cost - self._token * large_context, self._empty[small] / 2))
            self._empty[large] = statistics.median(self._samples[large])


class PlainBatch:
    """Follows the batch that plain decoding would run.

    There all requests advance together. So one that speculation has finished early stays in this batch, until the
    others have caught up with it or a new request takes its place.
    """

    def __init__(self) -> None:
        self._rounds = 0.0  # of plain decoding, so far
        self._origins: dict[int, float] = {}  # by request id: the round in which it would have had no tokens
        self._ends: list[float] = []  # a heap of the rounds in which the finished requests would end

    def advance(self, batch: Batch, outputs: Sequence[EngineOutput]) -> tuple[float, int]:
        """Takes in a committed step. Returns the plain rounds that its tokens are worth, and their batch size."""
        if batch.prefills:
            outputs = [output for output in outputs if output.request_id in self._origins]
        size = max(1, len(outputs) + len(self._ends))
        rounds = sum([len(output.tokens) for output in outputs]) / size
        self._rounds += rounds
        for request in batch.decodes:
            if request.finished and request.id in self._origins:
                heapq.heappush(self._ends, self._origins.pop(request.id) + len(request.sequence.tokens))
        while self._ends and (self._ends[0] <= self._rounds or not self._origins):
            heapq.heappop(self._ends)
        if batch.prefills:
            self._admit(batch)
        return rounds, size

    def _admit(self, batch: Batch) -> None:
        """Starts the requests whose prefill has ended, and forgets any that were aborted or preempted."""
        self._origins = {each.id: self._origins[each.id] for each in batch.decodes if each.id in self._origins}
        for request in batch.sampled[len(batch.decodes) :]:
            self._origins[request.id] = self._rounds - len(request.sequence.tokens)
            if self._ends:
                heapq.heappop(self._ends)
        if not batch.decodes:
            self._ends.clear()


class GainMeter:
    """Adds up the `Gain` of an engine's steps."""

    def __init__(self, config: SchedulerConfig, costs: PassCosts) -> None:
        self.total = Gain()
        self._config = config
        self._costs = costs
        self._plain = PlainBatch()
        self._host_seconds = 0.0  # of a plain round
        self._undrafted: dict[int, collections.deque[float]] = {}  # the host's times, by the batch's bit length

    def record_host(self, batch: Batch, seconds: float) -> None:
        """Takes in the host's time for a round, less the speculator's.

        That still includes queueing the drafts' programs, so any rounds without drafts set a limit.
        """
        if batch.prefills or not batch.decodes:
            return
        size = len(batch.decodes).bit_length()
        if not batch.proposal.budget:
            self._undrafted.setdefault(size, collections.deque(maxlen=_KEPT)).append(seconds)
        elif size in self._undrafted:
            seconds = min(seconds, statistics.median(self._undrafted[size]))
        self._host_seconds = seconds

    def record(
        self, batch: Batch, outputs: Sequence[EngineOutput], seconds: float, pass_seconds: float | None, *, exact: bool
    ) -> None:
        """Takes in a step that ended `seconds` after the one before it.

        `pass_seconds` is the target's part, either `exact` or estimated. It is None if the engine doesn't speculate.
        """
        rounds, size = self._plain.advance(batch, outputs)
        rows, context = self._config.bucket(batch.num_nodes), sum([len(each.sequence.tokens) for each in batch.decodes])
        self._costs.record(rows, context, pass_seconds if exact and not batch.prefills else None)
        if batch.prefills:
            return
        plain = seconds
        if pass_seconds is not None:
            plain_rows = self._config.bucket(min(size, self._config.max_running))
            plain_cost = self._costs.cost(plain_rows, context * size // len(batch.decodes))
            device, host = pass_seconds * plain_cost / self._costs.cost(rows, context), self._host_seconds
            plain = rounds * (round_seconds(device, host) if self._config.overlaps else device + host)
        self.total = self.total.plus(Gain(seconds, plain))
