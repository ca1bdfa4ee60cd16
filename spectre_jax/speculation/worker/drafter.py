"""The drafter's side of a SPECTRE round: take orders from several targets in turn, read their contexts, draft."""

import collections
import dataclasses
from collections.abc import Callable

from spectre_jax.core.batch import Move, Segment
from spectre_jax.core.messages import DraftOrder, DraftReply, Growth
from spectre_jax.core.tree import TokenTree
from spectre_jax.runtime.model_runner import Runner
from spectre_jax.scheduler.page_pool import PagePool
from spectre_jax.speculation.worker import branching
from spectre_jax.speculation.worker.request_state import Shadow, Shadows


@dataclasses.dataclass(frozen=True)
class LendingStatus:
    """This engine as a drafter."""

    targets: int
    requests: int  # whose state it holds
    steps: int  # so far
    refused: int  # orders, so far


@dataclasses.dataclass(eq=False)
class _Task:
    """An order under way."""

    round_id: int
    reply: Callable[[DraftReply], None]
    todo: list[Shadow]
    lost: frozenset[int]
    growth: Growth | None
    arrived_at: float
    growing: list[Shadow]  # whose trees the reply will hold
    steps: int = 0
    drafts: dict[int, TokenTree] = dataclasses.field(default_factory=dict)
    drafting_seconds: float = 0.0
    reading_seconds: float = 0.0


class Drafter:
    """Targets take turns, a device call each, and the others' jobs fill the rows that the call has left.

    Between calls the engine's own users may run, and take any request's pages.
    """

    def __init__(
        self, runner: Runner, pool: PagePool, clock: Callable[[], float], own_load: Callable[[], int], load_limit: int
    ) -> None:
        """`own_load` counts the requests of the engine's own users. Past `load_limit` of them, orders are refused."""
        self.shadows = Shadows(pool, runner.limits)
        self._runner = runner
        self._limits = runner.limits
        self._clock = clock
        self._own_load = own_load
        self._load_limit = load_limit
        self._tasks: collections.OrderedDict[int, _Task] = collections.OrderedDict()  # by target, next turn first
        self._latest_round: dict[int, int] = {}
        self._steps = self._refused = 0

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def status(self) -> LendingStatus:
        counts = self.shadows.counts()
        return LendingStatus(len(counts), sum(counts.values()), self._steps, self._refused)

    def submit(self, target: int, order: DraftOrder, reply: Callable[[DraftReply], None]) -> None:
        """An order that has jobs gets one reply, unless its target is forgotten first."""
        for request_id in order.released:
            self.shadows.release(target, request_id)
        if not order.jobs:
            return
        if order.round_id < self._latest_round.get(target, 0):  # It would undo a later one.
            reply(DraftReply(order.round_id))
            return
        self._latest_round[target] = order.round_id
        if target in self._tasks:  # Its target has given up on it.
            self._finish(target)
        if self._own_load() > self._load_limit:
            self._refused += 1
            reply(DraftReply(order.round_id, refused=True, load=self._load(target)))
            return
        now = self._clock()
        moves: list[Move] = []
        synced = {
            job.request_id: self.shadows.sync(target, job, now, moves, grows=bool(order.growth)) for job in order.jobs
        }
        self._runner.move(moves)
        lost = frozenset(request_id for request_id, shadow in synced.items() if shadow is None)
        todo = [shadow for shadow in synced.values() if shadow]
        growing = [shadow for shadow in todo if order.growth and shadow.steps]
        self._tasks[target] = _Task(order.round_id, reply, todo, lost, order.growth, now, growing)

    def forget(self, target: int) -> None:
        """Drops all that a target has left behind."""
        self._tasks.pop(target, None)
        self._latest_round.pop(target, None)
        self.shadows.forget(target)

    def step(self) -> int:
        """Makes at most one device call, and returns the model steps that it took."""
        turn, steps = next(iter(self._tasks)), 0
        if batch := self._next_batch(turn):
            start = self._clock()
            reads = any(shadow.sequence.backlog > 1 for shadow in batch if shadow.target == turn)
            work = self._read if reads else self._grow if self._tasks[turn].growth else self._draft
            served, steps = work(batch)
            for task in {self._tasks[shadow.target] for shadow in served}:
                if reads:
                    task.reading_seconds += self._clock() - start
                else:
                    task.drafting_seconds += self._clock() - start
        self._tasks.move_to_end(turn)
        for target, task in list(self._tasks.items()):
            task.todo = [shadow for shadow in task.todo if self._needs_work(shadow)]
            if not task.todo:
                self._finish(target)
        self._steps += steps
        return steps

    def _needs_work(self, shadow: Shadow) -> bool:
        return (shadow.steps > 0 or shadow.sequence.backlog > 1) and self.shadows.holds(shadow)

    def _next_batch(self, turn: int) -> list[Shadow]:
        """Jobs that have their pages. One that can't get any, even in its target's turn, has no draft this round."""
        batch: list[Shadow] = []
        for target, task in self._tasks.items():
            wanted = [shadow for shadow in task.todo if self._needs_work(shadow)]
            wanted = wanted[: self._limits.max_running - len(batch)]
            spare = {*batch, *wanted}
            for shadow in wanted:
                if self.shadows.reserve(shadow, spare):
                    batch.append(shadow)
                elif target == turn:
                    task.todo.remove(shadow)
            if not batch:
                break
        return batch

    def _read(self, batch: list[Shadow]) -> tuple[list[Shadow], int]:
        """Reads one chunk of the contexts, up to their last tokens, which start the drafting loop."""
        segments, budget = {}, self._limits.prefill_chunk
        for shadow in batch:
            if count := min(budget, shadow.sequence.backlog - 1):
                segments[shadow] = Segment(shadow.sequence, count)
                budget -= count
        self._runner.run(list(segments.values()))
        for segment in segments.values():
            segment.sequence.computed = segment.end
        return list(segments), 1

    def _draft(self, batch: list[Shadow]) -> tuple[list[Shadow], int]:
        # A passenger that asked for more steps would hold up the target whose turn it is.
        most = max(shadow.steps for shadow in batch if shadow.target == batch[0].target)
        chains = (shadow for shadow in batch if not self._tasks[shadow.target].growth)
        ready = [shadow for shadow in chains if shadow.sequence.backlog == 1 and shadow.steps <= most + 1]
        drafted = self._runner.draft([(shadow.sequence, shadow.sampler, shadow.steps) for shadow in ready])
        for shadow, tokens in zip(ready, drafted, strict=True):
            shadow.sequence.tokens += tokens
            shadow.sequence.computed += len(tokens)
            shadow.steps = 0
            task = self._tasks[shadow.target]
            task.drafts[shadow.request_id], task.steps = TokenTree.chain(tokens), max(task.steps, len(tokens))
        return ready, max(map(len, drafted))

    def _grow(self, batch: list[Shadow]) -> tuple[list[Shadow], int]:
        start, own_load = self._clock(), self._own_load()
        tasks = ((shadow, self._tasks[shadow.target]) for shadow in batch if shadow.sequence.backlog == 1)
        jobs = [(shadow, task.growth, shadow.depth - shadow.steps) for shadow, task in tasks if task.growth]
        served = branching.grow(self._runner, self.shadows, jobs, own_load)
        after_next = 2 * self._clock() - start
        for shadow, growth, steps_before in jobs:
            if branching.time_is_up(
                growth, steps_before + 1, after_next - self._tasks[shadow.target].arrived_at, own_load
            ):
                shadow.steps = 0
        for target in {shadow.target for shadow in served}:
            self._tasks[target].steps += 1
        return served, int(bool(served))

    def _load(self, target: int) -> int:
        """The requests that are not this target's."""
        return self._own_load() + sum(count for other, count in self.shadows.counts().items() if other != target)

    def _finish(self, target: int) -> None:
        task = self._tasks.pop(target)
        task.drafts.update((shadow.request_id, shadow.tree.draft()) for shadow in task.growing if shadow.tree)
        times = (task.drafting_seconds, task.reading_seconds)
        task.reply(DraftReply(task.round_id, task.drafts, task.lost, task.steps, *times, load=self._load(target)))
