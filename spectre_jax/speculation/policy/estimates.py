"""Running estimates of times and acceptance.

How long a drafter takes to read a context.
"""

import collections
import math
import statistics
from collections.abc import Callable, Sequence

from spectre_jax.core.tree import MAX_NODES

_DECAY = 0.99  # of counts, each time that more are recorded
_NOISE = 0.5  # roughly the standard deviation of a speed-up that is estimated from one draft

_KEPT = 7  # samples of each size


class Timings:
    """Recent durations, by bucket of size. A median, so that one stall changes no decision."""

    _KEPT = 7  # samples
    _FIRST_GAP, _LONGEST_GAP = 256, 4096  # records for which a size goes unused before it ages
    _AGING = 0.8

    def __init__(self, bucket: Callable[[int], int] = lambda _: 0) -> None:
        self._bucket = bucket
        self._samples: dict[int, collections.deque[float]] = {}
        self._medians: dict[int, float] = {}
        self._unaged: dict[int, float] = {}  # each bucket's seed, or its median when it was last measured
        self._seeds: dict[int, float] = {}
        self._touched: dict[int, int] = {}  # the count of records at which each bucket last changed
        self._untried: set[int] = set()  # seeded, and neither measured nor aged since
        self._gaps: dict[int, int] = {}
        self._records = 0

    def seed(self, seconds: float, size: int) -> None:
        """Sets a guess, which two real measurements outvote."""
        bucket = self._bucket(size)
        self._seeds[bucket] = self._medians[bucket] = self._unaged[bucket] = seconds
        self._samples[bucket], self._touched[bucket] = collections.deque([seconds], self._KEPT), self._records
        self._untried.add(bucket)

    def record(self, seconds: float, size: int = 1) -> None:
        bucket = self._bucket(size)
        samples = self._samples.setdefault(bucket, collections.deque(maxlen=self._KEPT))
        samples.append(seconds)
        self._medians[bucket] = self._unaged[bucket] = statistics.median_low(samples)
        if len(samples) == self._KEPT:
            self._gaps.pop(bucket, None)
        self._correct_seeds(bucket)
        self._touched[bucket] = self._records = self._records + 1
        if not self._records % 16:
            self._age()

    def estimate(self, size: int = 1) -> float:
        """An unmeasured size is taken to cost what the next smaller one does, so that it gets tried."""
        bucket = self._bucket(size)
        if bucket in self._medians:
            return self._medians[bucket]
        return self._medians.get(max((known for known in self._medians if known < bucket), default=-1), 0.0)

    def last_known(self, size: int) -> float:
        """As `estimate`, without the decay that gets an unused size tried."""
        bucket = self._bucket(size)
        return self._unaged.get(max((known for known in self._unaged if known <= bucket), default=-1), 0.0)

    def _correct_seeds(self, measured: int) -> None:
        """A seed is timed with no context to read. What that has added to one size, it will add to the larger ones."""
        self._untried.discard(measured)
        added = max(0.0, self._medians[measured] - self._seeds.get(measured, math.inf))
        for bucket in self._untried:
            if bucket > measured:
                self._samples[bucket][0] = self._medians[bucket] = self._seeds[bucket] + added

    def _age(self) -> None:
        """An unused bucket's estimate decays until it is tried, or one slow spell would rule it out for good.

        A try costs a slow pass. So one measurement replaces the estimate, and the wait doubles after each try.
        """
        for bucket, median in self._medians.items():
            gap = self._gaps.get(bucket, self._FIRST_GAP)
            if self._records - self._touched[bucket] >= gap:
                self._medians[bucket] = self._AGING * min(median, self._seeds.get(bucket, median))
                self._samples[bucket].clear()
                self._untried.discard(bucket)
                self._touched[bucket], self._gaps[bucket] = self._records, min(2 * gap, self._LONGEST_GAP)


class Acceptance:
    """The chance that a draft's first node is accepted, its second, and so on. Drafts put likelier nodes first.

    So the sum of the first γ − 1 chances, plus one, is L for any γ. Each is learnt as a share of the one before it,
    which lets drafts of all sizes add evidence, and lets a rank that was never tried borrow its neighbour's share.
    """

    _BORROWED = 2.0  # samples' worth

    def __init__(self, prior: float = 0.75) -> None:
        """The default is hopeful, so that a new drafter is tried."""
        self._tried, self._accepted = [0.0] * MAX_NODES, [0.0] * MAX_NODES
        self._tried[0], self._accepted[0] = 4.0, 4.0 * prior
        self._update(1.0)

    @property
    def weight(self) -> float:
        """How many drafts the estimate rests on."""
        return self._tried[0]

    @property
    def break_even(self) -> float:
        """The estimated speed-up below which speculation loses by more than the noise, which evidence shrinks."""
        return 1 - _NOISE / math.sqrt(self.weight)

    def record(self, drafts: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Takes drafts' sizes, each with the nodes that were accepted."""
        for size, accepted in drafts:
            self._tried[0] += 1
            for node in accepted:
                self._accepted[node] += 1
                if node + 1 < size:
                    self._tried[node + 1] += 1
        if drafts:
            self._update(_DECAY)

    def record_counts(self, verified: Sequence[float], accepted: Sequence[float]) -> None:
        """Takes, for each rank, how many nodes were verified and how many of them were accepted."""
        for rank, (count, accepted_count) in enumerate(zip(verified, accepted, strict=True)):
            self._tried[rank] += count * accepted[rank - 1] / verified[rank - 1] if rank else count
            self._accepted[rank] += accepted_count
        if verified:
            self._update(_DECAY)

    def age(self) -> None:
        """Makes all evidence so far count for less against what comes next."""
        self._update(max(0.5, min(1.0, 1 / self.weight)))

    def _update(self, decay: float) -> None:
        self._tried = [decay * count for count in self._tried]
        self._accepted = [decay * count for count in self._accepted]
        share = self._accepted[0] / self._tried[0]
        self.probs = [share]
        for accepted_count, tried in zip(self._accepted[1:-1], self._tried[1:-1], strict=True):
            share = min(1.0, (accepted_count + self._BORROWED * share) / (tried + self._BORROWED))
            self.probs.append(self.probs[-1] * share)


class BranchOdds:
    """What branches are worth: the misses that they catch for each that they don't, per doubling of the width."""

    def __init__(self) -> None:
        self._caught, self._missed = 6.0, 4.0

    @property
    def odds(self) -> float:
        return max(0.05, self._caught / max(self._missed, 1.0))

    def record(self, expected: float, missed: int, doublings: float) -> None:
        """`expected` requests would have rolled back without branches, and `missed` did."""
        self._caught = _DECAY * self._caught + (expected - missed) / doublings
        self._missed = _DECAY * self._missed + missed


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
