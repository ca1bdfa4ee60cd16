"""The step loop's body. It has no thread and no I/O of its own, so it also runs on a simulated clock."""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.batch import Batch, Proposal, Source
from spectre_jax.core.request import FIRST_WEIGHT_VERSION, EngineOutput, Request
from spectre_jax.models.decoder import Decoder
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.results import PendingStep
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.scheduler.scheduler import Scheduler
from spectre_jax.speculation.gain import GainMeter, PassCosts
from spectre_jax.speculation.history import REMEMBERED, Pass
from spectre_jax.speculation.policy.estimates import Timings
from spectre_jax.speculation.policy.threshold import Mode, overlap_pays
from spectre_jax.speculation.proposer import Round, RoundStats
from spectre_jax.speculation.remote.session import DrafterStatus
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.speculation.worker.drafter import Drafter, DraftingStatus

_DEFAULTS = EngineOptions()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Status:
    """What an engine is doing, for /metrics and /server_info."""

    running: int
    waiting: int
    waiting_tokens: int  # in the prompts of those that wait
    passes: int  # for its own requests, so far
    weight_version: str
    kv_tokens_used: int
    kv_tokens: int
    preemptions: int
    rounds: dict[Mode, int]
    mode: Mode  # of the latest round
    threshold: float | None  # the latest r*
    wanted_drafts: int  # requests in speculative rounds, so far
    rolled_back: int  # those that began the round without a draft
    looked_up: int  # drafts that prompt lookup has given
    undrafted: int  # times that a request went through a speculative round with no draft from any source
    drafted_tokens: dict[str, int]  # by source
    accepted_tokens: dict[str, int]
    draft_tokens: int  # γ, in the latest round
    branches: int  # in the latest round
    waited_seconds: float  # for drafts, so far
    decode_seconds: float  # of the rounds without a prefill, so far
    plain_decode_seconds: float  # that plain decoding would have needed for their tokens, as estimated
    estimated_speed_up: float | None  # their ratio, in an engine that speculates and has decoded
    drafters: list[DrafterStatus]
    lending: DraftingStatus  # its drafting for targets


@dataclasses.dataclass(slots=True)
class _InFlight:
    step: PendingStep
    round: Round | None  # None without a speculator
    start: float  # when the device began it, as far as the host can tell
    end: float | None = None  # known from the start, if its dispatch returned only once its pass had ended


def kv_share(model: Decoder) -> float:
    """Returns the size of a token's KV over that of the model's weights."""
    return model.kv_bytes_per_token / (model.runtime.mesh.size * bytes_per_device(model))


class _Stopwatch:
    """Adds up the time that is spent inside its `with` blocks."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds = 0.0
        self._clock = clock

    def __enter__(self) -> None:
        self.seconds -= self._clock()

    def __exit__(self, *_: object) -> None:
        self.seconds += self._clock()


class Engine:
    """Serves its own requests, and drafts for any target that asks. With a speculator it is a target itself."""

    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator | None,
        clock: Callable[[], float],
        options: EngineOptions = _DEFAULTS,
        turn_token: int | None = None,
        kv_share: float = 0.0,
    ) -> None:
        """`turn_token` starts each message of a conversation. A recurrent state is worth a snapshot there.

        `kv_share` is as in `PassCosts`. The speculator's policy must have its times from start-up by now.
        """
        config = runner.scheduler_config
        self.runner = runner
        self.speculator = speculator
        self.scheduler = Scheduler(config, turn_token)
        self.pool = self.scheduler.cache.pool
        load_limit = config.max_running if options.draft_load_limit is None else options.draft_load_limit
        self._isolates = options.disable_radix_cache
        cache = self.scheduler.cache
        self.drafter = Drafter(runner, cache, clock, lambda: self._own_load, load_limit, isolates=self._isolates)
        cache.reclaim = self.drafter.requests.evict
        self.stats = RoundStats() if speculator is None else speculator.stats
        seeds = speculator.policy.target_steps if speculator else Timings()
        self.gain = GainMeter(config, PassCosts({rows: seeds.last_known(rows) for rows in config.buckets}, kv_share))
        self.priority_steps = options.draft_priority_steps
        # Called on the engine's thread with one list for each step, so it must be cheap and never block.
        self.send_outputs: Callable[[list[EngineOutput]], None] = lambda _: None
        self.weight_version = FIRST_WEIGHT_VERSION
        self._pending_swap: tuple[str, Callable[[bool], None]] | None = None  # as given to `swap_weights`
        self._clock = clock
        self._in_flight: _InFlight | None = None
        self._passes = collections.deque[Pass](maxlen=REMEMBERED)
        self._passes_done = 0
        self._host_steps = Timings()
        self._blocked_seconds = 0.0  # on the device, so far
        self._speculating = _Stopwatch(clock)  # the host's work on drafts, and its waits for them
        self._free_since = clock()  # the end of the latest pass, or of the latest drafting for others
        self._owed_steps = 0  # of drafting, that this model's own users have sat through

    @property
    def busy(self) -> bool:
        return self.drafter.busy or self._own_load > 0 or bool(self._in_flight or self._pending_swap)

    def status(self) -> Status:
        """Any thread may call it, and its figures may then be a step apart."""
        page_size, speculator, stats = self.runner.scheduler_config.page_size, self.speculator, self.stats
        gain = self.gain.total
        return Status(
            running=len(self.scheduler.running),
            waiting=len(self.scheduler.waiting),
            waiting_tokens=self.scheduler.waiting.tokens,
            passes=self._passes_done,
            weight_version=self.weight_version,
            kv_tokens_used=(self.pool.num_pages - self.pool.free_pages) * page_size,
            kv_tokens=self.pool.num_pages * page_size,
            preemptions=self.scheduler.preemptions,
            rounds={mode: stats.rounds[mode] for mode in Mode},
            mode=speculator.round.mode if speculator else Mode.PLAIN,
            threshold=stats.threshold,
            wanted_drafts=stats.wanted_drafts,
            rolled_back=stats.rolled_back,
            looked_up=stats.looked_up,
            undrafted=stats.undrafted,
            drafted_tokens={source.name.lower(): stats.drafted_by[source] for source in Source},
            accepted_tokens={source.name.lower(): stats.accepted_by[source] for source in Source},
            draft_tokens=stats.shape[0],
            branches=max(0, stats.shape[1] - 1),
            waited_seconds=stats.waited_seconds,
            decode_seconds=gain.seconds,
            plain_decode_seconds=gain.plain_seconds,
            estimated_speed_up=gain.speed_up if speculator else None,
            drafters=[session.status() for session in speculator.sessions] if speculator else [],
            lending=self.drafter.status(),
        )

    def history(self, since: float = 0.0) -> dict[str, Any]:
        """Returns the passes and the RPC records that began after `since`, as JSON. Any thread may call it."""
        sessions = self.speculator.sessions if self.speculator else []
        return {
            "now": self._clock(),
            "passes": [each._asdict() for each in self._passes.copy() if each.start >= since],
            "errands": [each._asdict() for one in sessions for each in one.rpc_records.copy() if each.start >= since],
        }

    def add(self, request: Request) -> None:
        if self._isolates:
            request.isolate()
        self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        """Frees all that a request holds, on both sides. It may have finished already."""
        self.scheduler.finish(request)
        if self.speculator:
            self.speculator.release(request)

    def flush_cache(self) -> bool:
        """Forgets the cached prefixes and the answers that lookup has kept, unless requests are under way."""
        if not self._own_load:
            self._flush()
        return not self._own_load

    def swap_weights(self, version: str, on_done: Callable[[bool], None], *, abort_all: bool = False) -> None:
        """Changes to the staged weights in a later step, once the requests that have started are finished.

        With `abort_all`, every request that it has now ends with what it has. `on_done` is told whether it swapped.
        """
        self._pending_swap = (version, on_done)
        self.scheduler.waiting.holds_new = True
        if abort_all:
            self._drain()
            requests = [*self.scheduler.running, *self.scheduler.waiting]
            for request in requests:
                self.abort(request)
            self.send_outputs([EngineOutput(each.id, [], "abort") for each in requests])

    def cancel_swap(self, on_done: Callable[[bool], None]) -> None:
        """Withdraws the swap that was given this `on_done`, unless it is too late. The waiting requests may start."""
        if self._pending_swap and self._pending_swap[1] is on_done:
            self._end_swap(on_done, swapped=False)

    def step(self) -> None:
        """Speculative priority: draft work goes first, and our own users get a round for each K steps of it."""
        self.drafter.requests.expire(self._clock())
        if self._pending_swap and not self.scheduler.has_work:
            self._swap(*self._pending_swap)
        if not self._own_load:
            self._owed_steps = 0
        if self._own_load and not (self.drafter.busy and self._owed_steps < self.priority_steps):
            self._owed_steps = max(0, self._owed_steps - self.priority_steps)
            self._timed_round()
            return
        self._drain()
        if self.drafter.busy:
            self._owed_steps += self.drafter.step()
            self._free_since = self._clock()

    @property
    def _own_load(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    def _flush(self) -> None:
        self.pool.flush()
        if self.speculator:
            self.speculator.lookup.flush()

    def _swap(self, version: str, on_done: Callable[[bool], None]) -> None:
        self._drain()
        self.runner.swap_weights()
        self.drafter.requests.evict_all()
        self._flush()
        self.weight_version = version
        self._end_swap(on_done, swapped=True)

    def _end_swap(self, on_done: Callable[[bool], None], *, swapped: bool) -> None:
        self._pending_swap = None
        self.scheduler.waiting.holds_new = False
        on_done(swapped)

    def _round(self) -> Batch:
        """Queues a step, and then commits the one before it, if that is still in flight."""
        speculator, previous = self.speculator, self._in_flight
        overlapped = previous is not None
        decoding = self.scheduler.decoding(overlapped=overlapped)
        with self._speculating:
            proposal = speculator.propose(decoding, overlapped=overlapped) if speculator else Proposal()
        batch = self.scheduler.schedule(proposal, overlapped=overlapped)
        if not batch.num_nodes:  # The step in flight ends every request that runs.
            self._drain()
            return batch

        step = self.runner.dispatch(batch)
        self._blocked_seconds += step.local_seconds + step.blocked_seconds
        current = _InFlight(step, speculator.round if speculator else None, self._clock())
        if step.blocked_seconds:
            current.start, current.end = current.start - step.blocked_seconds, current.start
        self._in_flight = current
        outputs = self._commit(previous, current) if previous else []
        if current.step.awaits_masks:
            self.runner.sample(current.step)
        if speculator:
            with self._speculating:
                speculator.observe(batch)
        if outputs:
            self.send_outputs(outputs)

        if decoding:
            stats = current.round.stats if current.round else self.stats
            stats.rounds[current.round.mode if current.round else Mode.PLAIN] += 1
            stats.overlapped += overlapped
        if not self._can_run_ahead(current):
            self._drain()
        return batch

    def _can_run_ahead(self, current: _InFlight) -> bool:
        """Tells whether to schedule the next step without waiting for this one's tokens."""
        if not self.runner.scheduler_config.overlaps:
            return False
        if self.drafter.has_targets:  # Their draft requests would wait behind two of our passes.
            return False
        if not (self._passes and overlap_pays(self._host_steps.estimate(), self._passes[-1].seconds)):
            return False
        with self._speculating:
            if self.speculator and not self.speculator.ready_ahead(current.step.batch, current.start):
                return False
        return self.scheduler.reserve_ahead()

    def _drain(self) -> None:
        if in_flight := self._in_flight:
            self._in_flight = None
            if outputs := self._commit(in_flight):
                self.send_outputs(outputs)

    def _commit(self, done: _InFlight, following: _InFlight | None = None) -> list[EngineOutput]:
        """Waits for a step, and takes in its tokens."""
        batch, speculator = done.step.batch, self.speculator
        was_running, waiting_since = not done.step.ready, self._clock()
        self.runner.wait(done.step)
        end = self._clock()
        self._blocked_seconds += end - waiting_since
        if following and was_running:
            following.start = end
        self._passes.append(self._pass(done, end if done.end is None else done.end))
        self._passes_done += 1

        result = self.runner.collect(done.step)
        outputs = self.scheduler.commit(batch, result)
        for output in outputs:
            output.weight_version = self.weight_version
        exact = was_running or done.end is not None
        if speculator and done.round:
            with self._speculating:
                speculator.record_pass(done.round, batch, self._passes[-1], exact=exact)
                speculator.learn(done.round, batch, result)
                for request in batch.sampled:
                    if request.finished:
                        speculator.release(request)
        self._record_gain(batch, outputs, exact=exact)
        return outputs

    def _record_gain(self, batch: Batch, outputs: list[EngineOutput], *, exact: bool) -> None:
        """Counts the step that was just committed. Idle time ends in a prefill, and so is left out with it."""
        timed, local = self._passes[-1], batch.proposal.local
        exact &= local.timed if local else not batch.catch_ups  # Or the local drafter's time is part of the pass's.
        pass_seconds = None
        if self.speculator:
            pass_seconds = timed.seconds if exact else self.speculator.policy.target_steps.last_known(timed.rows)
        end = max(timed.start + timed.seconds, self._free_since)
        self.gain.record(batch, outputs, end - self._free_since, pass_seconds, exact=exact)
        self._free_since = end

    def _pass(self, done: _InFlight, end: float) -> Pass:
        batch = done.step.batch
        return Pass(
            start=done.start,
            seconds=end - done.start,
            rows=self.runner.scheduler_config.bucket(batch.num_nodes),
            prefill=any(chunk.end - chunk.start > 1 for chunk in batch.prefills),
            mode=done.round.mode if done.round else Mode.PLAIN,
            rollback=self.stats.rollback,
            threshold=self.stats.threshold,
        )

    def _timed_round(self) -> None:
        """The host's time is what a round takes, less its waits for the device and for drafts."""
        speculator = self.speculator
        stats = speculator.stats if speculator else self.stats
        start, waited = self._clock() - self._blocked_seconds, stats.waited_seconds
        self._speculating.seconds = 0.0
        batch = self._round()
        unblocked = self._clock() - self._blocked_seconds - start
        seconds = max(0.0, unblocked - (stats.waited_seconds - waited))
        self._host_steps.record(seconds)
        self.gain.record_host(batch, max(0.0, unblocked - self._speculating.seconds))
        if speculator and batch.decodes:
            speculator.policy.host_steps[speculator.round.mode is not Mode.PLAIN].record(seconds, len(batch.decodes))
