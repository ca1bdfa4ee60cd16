"""The drafter's side of a SPECTRE round: it serves several targets in turn, prefills their contexts, and drafts."""

import collections
import dataclasses
import math
from collections.abc import Callable

from spectre_jax.core.batch import Move
from spectre_jax.core.draft_messages import MAX_DRAFT_STEPS, DraftReply, DraftRequest, Growth
from spectre_jax.core.grown_tree import GrownTree, GrowthJob
from spectre_jax.core.tree import MAX_CHAIN, TokenTree
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.scheduler.cache_manager import CacheManager
from spectre_jax.speculation.policy.estimates import Timings, UsefulSteps
from spectre_jax.speculation.worker.request_state import DraftState, DraftStates

# The most steps of a call that grows trees, while there are several targets. A request can join only between calls, so
# with whole requests each target would sit through the others' drafting, and then have no time left for its own.
_SHARED_STEPS = 2


@dataclasses.dataclass(frozen=True)
class DraftingStatus:
    """What an engine has done as a drafter for other targets."""

    targets: int
    requests: int  # whose state it holds
    steps: int  # so far
    refused: int  # draft requests, so far


@dataclasses.dataclass(eq=False)
class _Task:
    """A draft request that is being worked on."""

    round_id: int
    reply: Callable[[DraftReply], None]
    todo: list[DraftState]
    lost: frozenset[int]
    growth: Growth | None
    arrived_at: float
    growing: list[DraftState]  # whose trees the reply will hold
    steps: int = 0  # that it has sat through
    queued_steps: int = 0  # those that were for one of its jobs
    useful_steps: int = 0  # those in which such a job had a node to run
    unseen_passes: int = 0  # that were queued without a wait, so that their time shows in the next call's
    drafts: dict[int, TokenTree] = dataclasses.field(default_factory=dict)
    drafting_seconds: float = 0.0
    reading_seconds: float = 0.0


class Drafter:
    """Targets take turns, a device call each, and the others' jobs fill what room the call has left.

    Between calls the engine's own users may run, and take any request's pages.
    """

    def __init__(
        self,
        runner: ModelRunner,
        cache: CacheManager,
        clock: Callable[[], float],
        own_load: Callable[[], int],
        load_limit: int,
        *,
        isolates: bool = False,
    ) -> None:
        """`own_load` counts the requests of the engine's own users. Past `load_limit`, it refuses to draft."""
        self.requests = DraftStates(cache, runner.scheduler_config, isolates=isolates)
        self._runner = runner
        self._pool = cache.pool
        self._config = runner.scheduler_config
        self._clock = clock
        self._own_load = own_load
        self._load_limit = load_limit
        self._tasks: collections.OrderedDict[int, _Task] = collections.OrderedDict()  # by target, next turn first
        self._latest_round: dict[int, int] = {}
        self._step_seconds = Timings(self._config.coarse_bucket)  # by the nodes in a step
        self._useful_steps: dict[int, dict[bool, UsefulSteps]] = {}  # by target, and whether it sets a floor
        self._steps = self._refused = 0

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    @property
    def has_targets(self) -> bool:
        """Tells whether any target has requests here, and so will ask for more drafts."""
        return any(self.requests.counts().values())

    def status(self) -> DraftingStatus:
        counts = self.requests.counts()
        return DraftingStatus(len(counts), sum(counts.values()), self._steps, self._refused)

    def submit(self, target: int, message: DraftRequest, reply: Callable[[DraftReply], None]) -> None:
        """Queues a draft request. One that has jobs gets one reply, unless its target is forgotten first."""
        for request_id in message.released:
            self.requests.release(target, request_id)
        if not message.jobs:
            return
        if message.round_id < self._latest_round.get(target, 0):  # It would undo a later one.
            reply(DraftReply(message.round_id))
            return
        self._latest_round[target] = message.round_id
        if target in self._tasks:  # The target has given up waiting for its last request.
            self._finish(target)
        if self._own_load() > self._load_limit:
            self._refused += 1
            reply(DraftReply(message.round_id, refused=True, load=self._load(target)))
            return
        now = self._clock()
        moves: list[Move] = []
        synced = {
            job.request_id: self.requests.sync(target, job, now, moves, grows=bool(message.growth))
            for job in message.jobs
        }
        self._runner.move(moves)
        lost = frozenset(request_id for request_id, request in synced.items() if request is None)
        todo = [request for request in synced.values() if request]
        growing = [request for request in todo if message.growth and request.steps]
        self._tasks[target] = _Task(message.round_id, reply, todo, lost, message.growth, now, growing)

    def forget(self, target: int) -> None:
        """Drops all that a target has left behind."""
        self._tasks.pop(target, None)
        self._latest_round.pop(target, None)
        self._useful_steps.pop(target, None)
        self.requests.forget(target)

    def step(self) -> int:
        """Makes at most one device call, and returns the model steps that it took."""
        turn, steps = next(iter(self._tasks)), 0
        if batch := self._next_batch(turn):
            prefills = any(request.sequence.num_uncomputed > 1 for request in batch if request.target == turn)
            steps = self._prefill(batch) if prefills else self._draft(batch)
        self._tasks.move_to_end(turn)
        for target, task in list(self._tasks.items()):
            task.todo = [request for request in task.todo if self._needs_work(request)]
            if not task.todo:
                self._finish(target)
        self._steps += steps
        return steps

    def _needs_work(self, request: DraftState) -> bool:
        return (request.steps > 0 or request.sequence.num_uncomputed > 1) and self.requests.holds(request)

    def _next_batch(self, turn: int) -> list[DraftState]:
        """Returns the jobs that have their pages. One that gets none in its target's turn has no draft this round."""
        batch: list[DraftState] = []
        for target, task in self._tasks.items():
            wanted = [request for request in task.todo if self._needs_work(request)]
            wanted = wanted[: self._config.max_running - len(batch)]
            protected = {*batch, *wanted}
            for request in wanted:
                if self.requests.reserve(request, protected) and self._needs_work(request):  # It may all be cached.
                    batch.append(request)
                elif target == turn:
                    task.todo.remove(request)
            if not batch:
                break
        return batch

    def _prefill(self, batch: list[DraftState]) -> int:
        """Prefills one chunk of the contexts, short of their last tokens, which start the drafting loop.

        Of several samples of one prompt, one reads a page while the others wait to reuse it.
        """
        counts, budget = {}, self._config.prefill_chunk
        pages_read: set[bytes | None] = set()
        for request in batch:
            if not budget or request.sequence.num_uncomputed == 1:
                continue
            page = self.requests.skip_cached(request)
            if page is None or page not in pages_read:
                pages_read.add(page)
                counts[request] = min(budget, request.sequence.num_uncomputed - 1)
                budget -= counts[request]
        # The few tokens that a target has committed past a tree are read without a wait, ahead of the drafting.
        waits = any(count > MAX_CHAIN or not request.steps for request, count in counts.items())
        start = self._clock()
        runs = self.requests.record_reads(counts)
        self._runner.prefill({request.sequence: count for request, count in counts.items()}, runs, waits=waits)
        for task in {self._tasks[request.target] for request in counts}:
            task.reading_seconds += self._clock() - start
            task.unseen_passes = 0 if waits else task.unseen_passes + 1
        return 1

    def _draft(self, batch: list[DraftState]) -> int:
        """Queues the steps of the jobs that are ready, and takes in their drafts."""
        start, jobs = self._clock(), self._plan([each for each in batch if each.sequence.num_uncomputed == 1])
        grown = dict(zip(jobs, self._runner.grow(list(jobs.values())), strict=True))
        self._pool.record_runs({job.sequence: job.run for request, job in jobs.items() if grown[request][1]})
        passes = max([job.steps for job in jobs.values()])
        unseen = self._tasks[batch[0].target].unseen_passes
        step_seconds = (self._clock() - start) / (passes + unseen)
        self._step_seconds.record(step_seconds, sum([job.width for job in jobs.values()]))
        for target in {request.target for request in jobs}:
            task = self._tasks[target]
            task.drafting_seconds += passes * step_seconds
            task.reading_seconds += unseen * step_seconds
            task.unseen_passes = 0

        for request, (tree, useful) in grown.items():
            task, queued = self._tasks[request.target], jobs[request].steps
            task.steps = max(task.steps, request.taken + passes)
            task.queued_steps = max(task.queued_steps, request.taken + queued)
            task.useful_steps = max(task.useful_steps, request.taken + useful)
            request.taken += queued
            request.steps = request.steps - queued if useful == queued else 0
            if request.tree:
                request.tree = tree
            else:
                request.sequence.tokens += tree.draft.tokens
                request.sequence.computed += len(tree.draft)
                task.drafts[request.request_id] = TokenTree.chain(tree.draft.tokens)
        return passes

    def _plan(self, ready: list[DraftState]) -> dict[DraftState, GrowthJob]:
        """Settles each job's width and steps beforehand, since the host sees nothing between steps.

        Branches are the first thing to go when the engine's own users need it: each of their requests narrows
        every tree by one, down to a chain. Nor does a job then go on drafting just to fill its time.
        """
        own_load, widest = self._own_load(), self._config.scored_rows // len(ready)
        growths = {request.target: self._tasks[request.target].growth for request in ready}
        widths = {key: max(1, min(each.width - own_load, widest)) if each else 1 for key, each in growths.items()}
        step_seconds = self._step_seconds.estimate(sum([widths[request.target] for request in ready]))
        for target, growth in growths.items():
            if growth:
                self._limit_steps(target, growth, [each for each in ready if each.target == target], step_seconds)
        turn = ready[0].target
        passes = max([request.steps for request in ready if request.target == turn])
        if growths[turn] and any(count for target, count in self.requests.counts().items() if target != turn):
            passes = min(passes, _SHARED_STEPS)

        jobs, protected = {}, set(ready)
        for request in ready:
            tree, run = request.tree or GrownTree(), self.requests.plan_run(request, request.sequence.computed)
            job = GrowthJob(request.sequence, request.sampling, tree, request.steps, request.depth, run=run)
            if growth := growths[request.target]:
                width, steps = widths[request.target], min(request.steps, passes)
                jobs[request] = job._replace(
                    steps=steps,
                    width=width,
                    room=self.requests.reserve_tree(request, steps, width, protected),
                    least_steps=min(max(0, growth.least_steps - request.taken), steps),
                    floor=growth.floor,
                    logit_scale=self.requests.logit_scale(request.target),
                )
            elif request.steps <= passes + 1:  # Another target's longer chain would delay the reply.
                jobs[request] = job._replace(min_prob=math.inf)
        return jobs

    def _limit_steps(self, target: int, growth: Growth, requests: list[DraftState], step_seconds: float) -> None:
        """Cuts a target's jobs to the steps that fit in the time left, and that have lately had a node to run."""
        in_time, useful = MAX_DRAFT_STEPS, int(self._useful(target, growth).limit)
        if growth.seconds < math.inf:
            left = self._tasks[target].arrived_at + growth.seconds - self._clock()
            in_time = int(left / step_seconds) if step_seconds and left > 0 and not self._own_load() else 0
        for request in requests:
            wanted = min(in_time, useful - request.taken)
            request.steps = min(request.steps, max(wanted, growth.least_steps - request.taken, 1))

    def _useful(self, target: int, growth: Growth) -> UsefulSteps:
        return self._useful_steps.setdefault(target, {}).setdefault(growth.floor > 0, UsefulSteps())

    def _load(self, target: int) -> int:
        """Counts the requests that are not this target's."""
        return self._own_load() + sum(count for other, count in self.requests.counts().items() if other != target)

    def _finish(self, target: int) -> None:
        task = self._tasks.pop(target)
        task.drafts.update(
            (request.request_id, request.tree.draft) for request in task.growing if request.tree and request.is_grown
        )
        if task.growth and task.queued_steps:
            self._useful(target, task.growth).record(task.queued_steps, task.useful_steps)
        times = (task.drafting_seconds, task.reading_seconds)
        task.reply(DraftReply(task.round_id, task.drafts, task.lost, task.steps, *times, load=self._load(target)))
