"""A target's session with one drafter: the outstanding RPC, its deadline, and whether the drafter can be relied on."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Protocol

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.draft_messages import IDLE_SECONDS, DraftJob, DraftReply, DraftRequest, Growth
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.tree import NO_DRAFT
from spectre_jax.speculation.history import REMEMBERED, RpcRecord
from spectre_jax.speculation.policy.estimates import PrefillTiming, Timings
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.remote.breaker import Breaker, State
from spectre_jax.speculation.remote.request_state import Compression, DraftRequestState, DraftSpec

logger = logging.getLogger(__name__)

_DEADLINE_FACTOR = 3.0  # A reply is late after this many times its expected duration plus a target step...
_JITTER_SECONDS = 0.05  # ...plus this much for the two hosts' schedulers.
_LONGEST_EXPECTED = 4  # target steps for each drafted token
_FIRST_COOLDOWN_STEPS, _MIN_COOLDOWN_SECONDS = 4, 0.1  # for a breaker that has opened
_PROBE_ID = 2**64 - 1  # the request id of the breaker's probe
_PROBE_SAMPLING = SamplingMetadata(SamplingParams(temperature=0), 0)


class DraftLink(Protocol):
    """The connection to one drafter: over gRPC, or simulated."""

    address: str
    connection: int | None  # a number that changes when the link reconnects, or None while it is down
    context_length: int  # the drafter's

    def send(self, request: DraftRequest) -> None:
        """Sends a draft request. It never blocks, and never raises."""

    def receive(self, timeout: float) -> tuple[DraftReply, float] | None:
        """Returns the next reply and its time of arrival, or None after `timeout` seconds or if the link goes down."""


@dataclasses.dataclass
class RpcStats:
    replies: int = 0
    reply_seconds: float = 0.0  # from each request to its reply, summed
    drafting_seconds: float = 0.0  # as the drafter reports them
    reading_seconds: float = 0.0
    late: int = 0
    refused: int = 0


@dataclasses.dataclass(kw_only=True)
class DrafterStatus(RpcStats):
    address: str
    connected: bool
    breaker: State
    requests: int


@dataclasses.dataclass
class _PendingRpc:
    request: DraftRequest
    sent_at: float
    late: bool = False  # Nobody waits for it any more.
    failures: int = 0  # that its silence has been counted as

    @property
    def width(self) -> int:
        return self.request.growth.width if self.request.growth else 0

    @functools.cached_property
    def max_steps(self) -> int:
        return max([job.steps for job in self.request.jobs])

    @functools.cached_property
    def sizes(self) -> list[int]:
        """Returns how many tokens each job sent."""
        return [len(job.tokens) for job in self.request.jobs]


class Session:
    """Has at most one RPC outstanding, so a drafter that stalls costs one deadline, and no more."""

    def __init__(
        self, link: DraftLink, policy: ModePolicy, config: SchedulerConfig, clock: Callable[[], float]
    ) -> None:
        self.states: dict[int, DraftRequestState] = {}  # of the requests that stick to this drafter
        self.breaker = Breaker()
        self.rpc_stats = RpcStats()
        self.rpc_records = collections.deque[RpcRecord](maxlen=REMEMBERED)
        self.draft_steps = Timings(lambda batch: (batch - 1).bit_length())
        self.tree_steps = Timings(lambda tokens: (tokens - 1).bit_length())
        self._round_trips = Timings(lambda drafted: (drafted - 1).bit_length())
        self._last_drafted = 1  # the size of the latest round trip
        self._prefills = PrefillTiming()
        self._link = link
        self._policy = policy
        self._config = config
        self._clock = clock
        self._connection = link.connection
        self._pending: _PendingRpc | None = None
        self._round_id = 0
        self._other_load = 0
        if self._connection is None:
            self.breaker.open(clock())

    @property
    def usable(self) -> bool:
        return self.breaker.state is State.CLOSED

    @property
    def responds(self) -> bool:
        return self.usable and not (self._pending and self._pending.late)

    @property
    def can_send(self) -> bool:
        return self.usable and self._pending is None

    @property
    def owes_reply(self) -> bool:
        return self._pending is not None

    @property
    def load(self) -> int:
        """Counts the requests that the drafter works on: ours, other targets' and its own users'."""
        return len(self.states) + self._other_load

    def step_seconds(self, jobs: int, width: int) -> float:
        """Estimates T_D. Until chain steps or tree steps have been timed, they are taken to cost the same."""
        if width:
            return self.tree_steps.estimate(jobs * width) or self.draft_steps.estimate(jobs)
        return self.draft_steps.estimate(jobs) or self.tree_steps.estimate(jobs)

    def round_trip(self, drafted: int) -> float:
        """Estimates R for a request for `drafted` tokens in all. Both hosts take longer over a larger reply."""
        return self._round_trips.estimate(drafted) or self._round_trips.estimate(self._last_drafted)

    def status(self) -> DrafterStatus:
        return DrafterStatus(
            **dataclasses.asdict(self.rpc_stats),
            address=self._link.address,
            connected=self._link.connection is not None,
            breaker=self.breaker.state,
            requests=len(self.states),
        )

    def jobs(self, specs: list[DraftSpec], rule: Compression, *, probe: bool) -> list[DraftJob]:
        """Builds the jobs for `specs`. A request is sent afresh if the drafter has forgotten it, or has no room."""
        jobs, now = [], self._clock()
        room = max(3, self._link.context_length - 2 * self._config.chain_tokens)
        for request, committed, assumed, steps in specs:
            state, length = self.states[request.id], len(request.sequence.tokens)
            too_long = length > room and state.cut.kept(length) > room
            if too_long or not state.context or now > state.sent_at + IDLE_SECONDS:
                cut = rule.cut(request.sampling.prompt_len, length, room)
                state = self.states[request.id] = DraftRequestState(request, cut)
            state.sent_at = now
            state.probed = probe
            jobs.append(state.job(committed, assumed, min(steps, request.max_len - length - len(assumed) - 1)))
        return jobs

    def send(self, jobs: list[DraftJob], growth: Growth | None = None) -> None:
        self._round_id += 1
        self._pending = _PendingRpc(DraftRequest(self._round_id, jobs, [], growth), self._clock())
        self._link.send(self._pending.request)

    def release(self, request_ids: list[int]) -> None:
        """Tells the drafter to forget requests."""
        for request_id in request_ids:
            self.states.pop(request_id, None)
        if request_ids:
            self._link.send(DraftRequest(0, [], request_ids))

    def collect(self, *, until: float) -> None:
        """Takes in the pending reply if it comes by `until` and by its deadline, and then updates the breaker."""
        before = self.breaker.state
        self._receive(until if self.responds else -math.inf)
        if self._link.connection != self._connection:
            self._connection = self._link.connection
            self.breaker.open(self._clock())

        if self.breaker.state is State.OPEN:  # Its requests may go to another drafter, and are sent afresh.
            self._pending = None
            self.release(list(self.states))
            cooldown = max(_FIRST_COOLDOWN_STEPS * self._policy.last_step, _MIN_COOLDOWN_SECONDS)
            if self._connection is not None and self.breaker.start_probe(self._clock(), cooldown):
                self.send([DraftJob(_PROBE_ID, 0, [0], self._config.chain_tokens, _PROBE_SAMPLING)])
        if (before is State.CLOSED) != self.usable:
            logger.info("the drafter at %s is %s", self._link.address, "in use" if self.usable else "left to rest")

    def _receive(self, until: float) -> None:
        while (pending := self._pending) and self._link.connection == self._connection:
            deadline = pending.sent_at + self._deadline(pending)
            received = self._link.receive(max(0.0, min(until, deadline) - self._clock()))
            if received is None:
                if until >= deadline:
                    pending.late = True
                    self.rpc_stats.late += 1
                # Silence counts as one failure each time that the timeout passes.
                if self._clock() > pending.sent_at + (pending.failures + 1) * self._failure_timeout(pending):
                    pending.failures += 1
                    self.breaker.fail(self._clock())
                return
            if received[0].round_id == pending.request.round_id:
                self._pending = None
                self._take_reply(pending, *received)

    def _deadline(self, pending: _PendingRpc) -> float:
        """Returns how long a round may wait for the reply, from when the request was sent."""
        jobs, growth, last_step = pending.request.jobs, pending.request.growth, self._policy.last_step
        # Until it is measured, assume that the drafter is no slower than the target.
        step = self.step_seconds(len(jobs), pending.width) or last_step
        drafting = pending.max_steps * step
        if growth:
            drafting = min(drafting, max(growth.seconds, growth.least_steps * step))
        expected = drafting + self.round_trip(self._last_drafted)
        # A stall raises the estimates, and must not make us wait out the next one.
        expected = min(expected, _LONGEST_EXPECTED * self._config.chain_tokens * last_step)
        return _DEADLINE_FACTOR * (expected + last_step) + _JITTER_SECONDS

    def _failure_timeout(self, pending: _PendingRpc) -> float:
        """Returns when silence becomes a failure. A round won't wait for a long prefill, but that is no fault."""
        if not (unread := self._prefill_tokens(pending)):
            return self._deadline(pending)
        chunk = self._config.prefill_chunk
        as_the_target = -(-unread // chunk) * self._policy.target_steps.last_known(chunk)
        return self._deadline(pending) + max(as_the_target, _DEADLINE_FACTOR * self._prefills.estimate(unread))

    def _prefill_tokens(self, pending: _PendingRpc) -> int:
        return sum([size for size in pending.sizes if size > self._config.chain_tokens])

    def _take_reply(self, pending: _PendingRpc, reply: DraftReply, arrived_at: float) -> None:
        elapsed, self._other_load = arrived_at - pending.sent_at, reply.load
        self.rpc_stats.replies += 1
        self.rpc_stats.reply_seconds += elapsed
        if reply.refused:
            self.rpc_stats.refused += 1
            self.breaker.open(self._clock())
            return

        asked = useless = 0
        for job in pending.request.jobs:
            state, draft = self.states.get(job.request_id), reply.drafts.get(job.request_id, NO_DRAFT)
            if state and job.request_id in reply.lost:
                self.states[job.request_id] = DraftRequestState(state.request)
            elif job.steps and (state or job.request_id == _PROBE_ID):
                asked += 1
                useless += not (draft.tokens and 0 <= draft.tokens[0] < self._config.vocab_size)
                if state:
                    state.predict(draft)
                else:
                    self.release([_PROBE_ID])
        self._policy.acceptance.record([(1, ())] * useless)

        timely = elapsed <= _JITTER_SECONDS or elapsed <= self._failure_timeout(pending)
        if timely and not 0 < asked == useless:
            self.breaker.succeed()
        elif timely or not pending.failures:
            self.breaker.fail(self._clock())
        self._learn_times(pending, reply, elapsed)

    def _learn_times(self, pending: _PendingRpc, reply: DraftReply, elapsed: float) -> None:
        drafting, reading = reply.drafting_seconds, reply.reading_seconds
        if not (drafting >= 0 and reading >= 0 and drafting + reading <= elapsed * 1.01):
            drafting = reading = 0.0  # They can't be true, so all of the time counts as the link's.
        self.rpc_stats.drafting_seconds += drafting
        self.rpc_stats.reading_seconds += reading
        jobs, width = sum([job.steps > 0 for job in pending.request.jobs]) or 1, pending.width
        sent = sum(pending.sizes)
        self.rpc_records.append(RpcRecord(pending.sent_at, elapsed, jobs, width, reply.steps, drafting, reading, sent))
        if reply.steps and drafting:
            (self.tree_steps if width else self.draft_steps).record(drafting / reply.steps, jobs * (width or 1))
        if reading and (unread := self._prefill_tokens(pending)):
            self._prefills.record(reading, unread)
        # Queueing at the drafter belongs to the round trip. The one-off cost of reading a prompt does not.
        growth = pending.request.growth
        self._last_drafted = jobs * (growth.width * growth.least_steps if growth else pending.max_steps or 1)
        self._round_trips.record(max(0.0, elapsed - drafting - reading), self._last_drafted)
