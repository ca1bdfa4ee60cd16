"""Running estimates of step times and acceptance rates."""

import collections
import itertools
import math
from collections.abc import Callable, Sequence

from spectre_jax.core.draft_messages import MAX_DRAFT_STEPS
from spectre_jax.core.tree import MAX_CHAIN, MAX_DRAFT

DECAY = 0.99  # of counts, each time that more are recorded
_NOISE = 0.5  # roughly the standard deviation of a speed-up that is estimated from one draft
_KEPT = 7  # samples of a duration, for each size
_MAX_CALIBRATING_REQUESTS = 4
_MIN_LOGIT_SCALE, _MAX_LOGIT_SCALE = 0.25, 32.0


class Timings:
    """Recent durations, by bucket of size. An estimate is their median, so that one stall changes no decision."""

    _FIRST_GAP, _LONGEST_GAP = 256, 4096  # records for which a size goes unused before it ages
    _AGING = 0.8

    def __init__(self, bucket: Callable[[int], int] = lambda _: 0, *, drifts: bool = False) -> None:
        """On a machine that `drifts`, whatever slows one bucket is taken to slow all the others in proportion."""
        self._bucket = bucket
        self._drifts = drifts
        self._latest, self._in_a_row = 0, 0  # the bucket of the last records, and their count
        self._samples = collections.defaultdict[int, collections.deque[float]](lambda: collections.deque(maxlen=_KEPT))
        self._medians: dict[int, float] = {}
        self._unaged: dict[int, float] = {}  # each bucket's seed, or its median when it was last measured
        self._seeds: dict[int, float] = {}
        self._touched: dict[int, int] = {}  # the count of records at which each bucket last changed
        self._untried: set[int] = set()  # seeded, and neither measured nor aged since
        self._gaps: dict[int, int] = {}
        self._records = 0

    def seed(self, seconds: float, size: int) -> None:
        """Sets an initial estimate, which two real measurements outvote."""
        bucket = self._bucket(size)
        self._seeds[bucket] = self._medians[bucket] = self._unaged[bucket] = seconds
        self._samples[bucket], self._touched[bucket] = collections.deque([seconds], _KEPT), self._records
        self._untried.add(bucket)

    def record(self, seconds: float, size: int = 1) -> None:
        bucket = self._bucket(size)
        samples, before = self._samples[bucket], self._medians.get(bucket)
        samples.append(seconds)
        self._medians[bucket] = self._unaged[bucket] = sorted(samples)[(len(samples) - 1) // 2]
        if len(samples) == _KEPT:
            self._gaps.pop(bucket, None)
        self._latest, self._in_a_row = bucket, self._in_a_row + 1 if bucket == self._latest else 1
        if self._drifts and before and self._in_a_row > _KEPT // 2 + 1:  # Until then, it is the bucket that is learnt.
            self._scale_others(bucket, self._medians[bucket] / before)
        self._correct_seeds(bucket)
        self._touched[bucket] = self._records = self._records + 1
        if not self._records % 16:
            self._age()

    def estimate(self, size: int = 1) -> float:
        """Returns a size's seconds. An unmeasured size gets those of the next smaller one, so that it is tried."""
        bucket = self._bucket(size)
        if bucket in self._medians:
            return self._medians[bucket]
        return self._medians.get(max((known for known in self._medians if known < bucket), default=-1), 0.0)

    def last_known(self, size: int) -> float:
        """Returns what `estimate` would, without the decay that gets an unused size tried."""
        bucket = self._bucket(size)
        return self._unaged.get(max((known for known in self._unaged if known <= bucket), default=-1), 0.0)

    def _correct_seeds(self, measured: int) -> None:
        """Adds to the larger seeds what context has added to the `measured` bucket: a seed is timed without any."""
        self._untried.discard(measured)
        added = max(0.0, self._medians[measured] - self._seeds.get(measured, math.inf))
        for bucket in self._untried:
            if self._drifts and measured in self._seeds:
                seconds = self._seeds[bucket] * self._medians[measured] / self._seeds[measured]
                self._samples[bucket][0] = self._medians[bucket] = seconds
            elif bucket > measured:
                self._samples[bucket][0] = self._medians[bucket] = self._seeds[bucket] + added

    def _scale_others(self, measured: int, factor: float) -> None:
        for bucket in self._medians.keys() - {measured}:
            self._medians[bucket] *= factor
            self._samples[bucket] = collections.deque([factor * each for each in self._samples[bucket]], _KEPT)

    def _age(self) -> None:
        """Lowers an unused bucket's estimate until it is tried, or one slow spell would rule it out for good.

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
    """Learns `probs`: the probability that a draft's likeliest node is accepted, its second likeliest, and so on.

    One plus the sum of the first γ − 1 is L, for any γ. Each is learnt as a share of the one before it, which lets
    drafts of all sizes add evidence, and lets a rank that was never tried borrow its neighbour's share.
    """

    _BORROWED = 2.0  # the weight of the neighbour's share, in samples
    # A tree's later nodes are each accepted too seldom to learn from, so those are pooled. These ranks end the pools.
    _TREE_POOLS = (*range(1, 8), 11, 15, 23, 31, 47, 63, 95, MAX_DRAFT)

    def __init__(self, prior: float = 0.75, *, of_trees: bool = False) -> None:
        """The default prior is optimistic, so that a new drafter is tried."""
        self._pools = list(itertools.pairwise((0, *(self._TREE_POOLS if of_trees else range(1, MAX_CHAIN + 1)))))
        self._tried, self._accepted = [0.0] * len(self._pools), [0.0] * len(self._pools)
        self._tried[0], self._accepted[0] = 4.0, 4.0 * prior
        self._probs: list[float] = []
        self._sums: list[float] = []

    @property
    def probs(self) -> list[float]:
        """They are worked out only when asked for, since evidence comes more often than the tuner runs."""
        if not self._probs:
            prob = share = self.top1_rate
            self._probs.append(prob)
            before = 2  # twice the last pool's mean rank, counted from 1
            for (start, end), accepted, tried in zip(self._pools[1:], self._accepted[1:], self._tried[1:], strict=True):
                if end > start + 1:  # A tree's n-th node is accepted about as often as 1 / n says.
                    share = max(before / (start + 1 + end), share**2)
                share = min(1.0, (accepted + self._BORROWED * share) / (tried + self._BORROWED))
                self._probs += [prob := prob * share] * (end - start)
                before = start + 1 + end
        return self._probs

    @property
    def top1_rate(self) -> float:
        return self._accepted[0] / self._tried[0]

    def expected(self, nodes: int = MAX_DRAFT) -> float:
        """Returns the mean number that are accepted of a draft's likeliest `nodes`."""
        if not self._sums:
            self._sums = [0.0, *itertools.accumulate(self.probs)]
        return self._sums[min(nodes, len(self._probs))]

    @property
    def break_even(self) -> float:
        """Returns the speed-up below which speculation loses by more than the noise. Evidence raises it towards 1."""
        return 1 - _NOISE / math.sqrt(self._tried[0])

    def record(self, drafts: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Records drafts, each as its size and the ranks of its accepted nodes."""
        ranks = range(max([size for size, _ in drafts], default=0))
        verified = [sum([rank < size for size, _ in drafts]) for rank in ranks]
        self.record_counts(verified, [sum([rank in accepted for _, accepted in drafts]) for rank in ranks])

    def record_counts(self, verified: Sequence[float], accepted: Sequence[float]) -> None:
        """Records, for each rank, how many nodes were verified and how many of them were accepted."""
        rate_before = 1.0
        for pool, (start, end) in enumerate(self._pools):
            if not (count := sum(verified[start:end])):
                break
            accepted_count = sum(accepted[start:end])
            self._tried[pool] += count * rate_before
            self._accepted[pool] += accepted_count
            rate_before = accepted_count / count
        if verified:
            self._update(DECAY)

    def age(self) -> None:
        """Makes all evidence so far count for less against what comes next."""
        self._update(max(0.5, min(1.0, 1 / self._tried[0])))

    def _update(self, decay: float) -> None:
        self._tried = [decay * count for count in self._tried]
        self._accepted = [decay * count for count in self._accepted]
        self._probs, self._sums = [], []


class BranchOdds:
    """Learns the odds that a branch saves a request from a rollback, for each doubling of the tree's width."""

    def __init__(self) -> None:
        self._caught, self._missed = 6.0, 4.0

    @property
    def odds(self) -> float:
        return max(0.05, self._caught / max(self._missed, 1.0))

    def record(self, expected: float, missed: int, doublings: float) -> None:
        """Records a round in which `missed` requests rolled back, and `expected` would have without branches."""
        self._caught = DECAY * self._caught + (expected - missed) / doublings
        self._missed = DECAY * self._missed + missed


def calibrated(logit_scale: float, error: float, requests: int, rate: float) -> float:
    """Returns a drafter's next logit scale, so that its top-1 tokens are accepted as often as it predicts.

    `error` is the top-1 tokens accepted, less their summed probabilities. A batch's errors all arrive before the
    new scale has any effect, and in full they would make it oscillate. So a batch of `requests` counts as a few.
    """
    weight = min(1.0, _MAX_CALIBRATING_REQUESTS / requests)
    return min(max(logit_scale * math.exp(rate * weight * error), _MIN_LOGIT_SCALE), _MAX_LOGIT_SCALE)


class UsefulSteps:
    """Learns how many steps a remote drafter should queue. One that finds no node to run still takes its time."""

    def __init__(self) -> None:
        self.limit = float(MAX_DRAFT_STEPS)

    def record(self, queued: int, useful: int) -> None:
        if useful < queued:
            self.limit = (min(self.limit, queued + 1) + useful) / 2
        elif queued >= int(self.limit):
            self.limit = min(queued + 0.5 + self.limit % 1, MAX_DRAFT_STEPS)


class PrefillTiming:
    """Estimates how long a drafter takes to prefill, which decides only whether its silence counts as a failure.

    So it errs on the long side, and doesn't decay. A cached context takes no time, so the slowest sample counts.
    """

    def __init__(self) -> None:
        self._token_seconds: dict[int, collections.deque[float]] = {}  # by the bit length of the count of tokens

    def record(self, seconds: float, tokens: int) -> None:
        samples = self._token_seconds.setdefault(tokens.bit_length(), collections.deque(maxlen=_KEPT))
        samples.append(seconds / tokens)

    def estimate(self, tokens: int) -> float:
        """Scales from the nearest size that has been measured. Returns 0 if none has."""
        if not self._token_seconds:
            return 0.0
        nearest = min(self._token_seconds, key=lambda size: (abs(size - tokens.bit_length()), size))
        return tokens * max(self._token_seconds[nearest])
