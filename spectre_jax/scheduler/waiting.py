"""The requests that wait to run, and whose turn it is.

A *submission* is the requests that came together: the `n` samples of a prompt, or a batch of prompts. Submissions take
turns, and within one the order is first come, first served.
"""

import bisect
import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator

from spectre_jax.core.request import Request

# A submission is owed this fraction of the request indices before a later one gets any. So an RL group's samples
# start together, and share their prefill.
_SHARES = 8
_AGE = operator.attrgetter("number")
_SIZE = operator.attrgetter("size", "number")


@dataclasses.dataclass(eq=False, slots=True)
class _Submission:
    number: int
    waiting: collections.deque[Request] = dataclasses.field(default_factory=collections.deque)
    running: int = 0
    has_started: bool = False
    size: int | None = None  # as `WaitingQueue.size` gives it; None until it is asked for


class WaitingQueue:
    """No method's time follows the queue's length, apart from moving a list's pointers."""

    def __init__(self, max_running: int, uncached_tokens: Callable[[Request], int]) -> None:
        self.tokens = 0  # in the waiting requests' prompts
        self.holds_new = False  # whether submissions of which no request has started must wait
        self._max_running = max_running
        self._share = max(1, max_running // _SHARES)
        self._uncached_tokens = uncached_tokens
        self._length = 0
        self._submissions: dict[int, _Submission] = {}  # that have a request waiting or running
        # Each of those with a waiting request is in the first, and in one of the other two.
        self._by_age: list[_Submission] = []
        self._by_size: list[_Submission] = []
        self._unsized: set[_Submission] = set()
        self._started: list[_Submission] = []  # the part of `_by_age` that `holds_new` doesn't hold

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return (request for submission in self._by_age for request in submission.waiting)

    def add(self, request: Request) -> None:
        submission = self._submissions.setdefault(request.submission, _Submission(request.submission))
        self._unlist(submission)
        submission.waiting.append(request)
        self._list(submission, request, 1)

    def requeue(self, request: Request) -> None:
        """Takes back a running request that has been preempted. It will be the next of its submission."""
        submission = self._submissions[request.submission]
        self._unlist(submission)
        submission.running -= 1
        submission.waiting.appendleft(request)
        self._list(submission, request, 1)

    def start(self, request: Request) -> None:
        """Counts as running a request that one of the methods below has offered."""
        submission = self._submissions[request.submission]
        self._unlist(submission)
        submission.waiting.popleft()
        submission.running += 1
        submission.has_started = True
        self._list(submission, request, -1)

    def drop(self, request: Request, *, was_running: bool) -> None:
        """Forgets a request that has ended. One that was never added is ignored."""
        submission = self._submissions.get(request.submission)
        if submission is None:
            return
        if was_running:
            submission.running -= 1
        elif request in submission.waiting:
            self._unlist(submission)
            submission.waiting.remove(request)
            self._list(submission, request, -1)
        if not (submission.running or submission.waiting):
            del self._submissions[submission.number]

    def next_in_turn(self) -> Request | None:
        """Offers a request of the oldest submission that runs less than its share, or else of the least busy."""
        fewest = None
        for submission in self._started if self.holds_new else self._by_age:
            if submission.running < self._share:
                return submission.waiting[0]
            if fewest is None or submission.running < fewest.running:
                fewest = submission
        return fewest.waiting[0] if fewest else None

    def next_beside(self, request: Request) -> Request | None:
        """Offers the next request of a running one's submission, unless that runs an equal share already."""
        submission = self._submissions[request.submission]
        if submission.waiting and submission.running < max(self._share, self._max_running // len(self._by_age)):
            return submission.waiting[0]
        return None

    def smallest(self, besides: int) -> Request | None:
        """Offers a request of the submission with the least `size`, other than the one numbered `besides`."""
        if self.holds_new or all(submission.number == besides for submission in self._by_age[:2]):
            return None
        for submission in list(self._unsized):
            self._measure(submission)
        return next(submission.waiting[0] for submission in self._by_size if submission.number != besides)

    def size(self, request: Request) -> int:
        """Returns the tokens that an offered request has to prefill, and one for each request that waits behind it."""
        return self._measure(self._submissions[request.submission])

    def victim_for(self, newcomer: Request, running: list[Request]) -> Request | None:
        """Returns the youngest request of the busiest submission, if the newcomer's runs none and is owed one."""
        own = self._submissions[newcomer.submission]
        if own.running:
            return None
        victim = max(reversed(running), key=lambda request: self._submissions[request.submission].running)
        return victim if self._submissions[victim.submission].running > min(self._share, len(own.waiting)) else None

    def _measure(self, submission: _Submission) -> int:
        if submission.size is None:
            submission.size = self._uncached_tokens(submission.waiting[0]) + len(submission.waiting) - 1
            self._unsized.remove(submission)
            bisect.insort(self._by_size, submission, key=_SIZE)
        return submission.size

    def _unlist(self, submission: _Submission) -> None:
        """Call it before each change to a submission's waiting requests, and `_list` afterwards."""
        if not submission.waiting:
            return
        for by_age in (self._by_age, self._started)[: 1 + submission.has_started]:
            del by_age[bisect.bisect_left(by_age, submission.number, key=_AGE)]
        if submission.size is None:
            self._unsized.remove(submission)
        else:
            del self._by_size[bisect.bisect_left(self._by_size, _SIZE(submission), key=_SIZE)]
            submission.size = None

    def _list(self, submission: _Submission, request: Request, change: int) -> None:
        self._length += change
        self.tokens += change * request.sampling.prompt_len
        if submission.waiting:
            for by_age in (self._by_age, self._started)[: 1 + submission.has_started]:
                bisect.insort(by_age, submission, key=_AGE)
            self._unsized.add(submission)
