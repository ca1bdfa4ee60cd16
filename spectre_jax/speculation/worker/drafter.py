"""The drafter's side of a SPECTRE round: take orders from several targets in turn, read their contexts, draft.

A drafter's step for orders that ask for trees: how wide each grows, and when it stops.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable

from spectre_jax.core.batch import Expansion, Move
from spectre_jax.core.draft_messages import DraftReply, DraftRequest, Growth
from spectre_jax.core.tree import TokenTree
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.scheduler.page_pool import PagePool
from spectre_jax.speculation.worker.draft_tree import GrowingTree
from spectre_jax.speculation.worker.request_state import DraftState, DraftStates


@dataclasses.dataclass(frozen=True)
class DraftingStatus:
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
    todo: list[DraftState]
    lost: frozenset[int]
    growth: Growth | None
    arrived_at: float
    growing: list[DraftState]  # whose trees the reply will hold
    steps: int = 0
    drafts: dict[int, TokenTree] = dataclasses.field(default_factory=dict)
    drafting_seconds: float = 0.0
    reading_seconds: float = 0.0


class Drafter:
    """Targets take turns, a device call each, and the others' jobs fill the rows that the call has left.

    Between calls the engine's own users may run, and take any request's pages.
    """

    def __init__(
        self,
        runner: ModelRunner,
        pool: PagePool,
        clock: Callable[[], float],
        own_load: Callable[[], int],
        load_limit: int,
        *,
        isolates: bool = False,
    ) -> None:
        """`own_load` counts the requests of the engine's own users. Past `load_limit` of them, orders are refused."""
        self.requests = DraftStates(pool, runner.scheduler_config, isolates=isolates)
        self._runner = runner
        self._config = runner.scheduler_config
        self._clock = clock
        self._own_load = own_load
        self._load_limit = load_limit
        self._tasks: collections.OrderedDict[int, _Task] = collections.OrderedDict()  # by target, next turn first
        self._latest_round: dict[int, int] = {}
        self._steps = self._refused = 0

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    @property
    def has_targets(self) -> bool:
        """Whether any target has requests here, and so will send more orders."""
        return any(self.requests.counts().values())

    def status(self) -> DraftingStatus:
        counts = self.requests.counts()
        return DraftingStatus(len(counts), sum(counts.values()), self._steps, self._refused)

    def submit(self, target: int, draft_request: DraftRequest, reply: Callable[[DraftReply], None]) -> None:
        """An order that has jobs gets one reply, unless its target is forgotten first."""
        for request_id in draft_request.released:
            self.requests.release(target, request_id)
        if not draft_request.jobs:
            return
        if draft_request.round_id < self._latest_round.get(target, 0):  # It would undo a later one.
            reply(DraftReply(draft_request.round_id))
            return
        self._latest_round[target] = draft_request.round_id
        if target in self._tasks:  # Its target has given up on it.
            self._finish(target)
        if self._own_load() > self._load_limit:
            self._refused += 1
            reply(DraftReply(draft_request.round_id, refused=True, load=self._load(target)))
            return
        now = self._clock()
        moves: list[Move] = []
        synced = {
            job.request_id: self.requests.sync(target, job, now, moves, grows=bool(draft_request.growth))
            for job in draft_request.jobs
        }
        self._runner.move(moves)
        lost = frozenset(request_id for request_id, request in synced.items() if request is None)
        todo = [request for request in synced.values() if request]
        growing = [request for request in todo if draft_request.growth and request.steps]
        self._tasks[target] = _Task(draft_request.round_id, reply, todo, lost, draft_request.growth, now, growing)

    def forget(self, target: int) -> None:
        """Drops all that a target has left behind."""
        self._tasks.pop(target, None)
        self._latest_round.pop(target, None)
        self.requests.forget(target)

    def step(self) -> int:
        """Makes at most one device call, and returns the model steps that it took."""
        turn, steps = next(iter(self._tasks)), 0
        if batch := self._next_batch(turn):
            start = self._clock()
            prefills = any(request.sequence.num_uncomputed > 1 for request in batch if request.target == turn)
            work = self._prefill if prefills else self._grow if self._tasks[turn].growth else self._draft
            served, steps = work(batch)
            for task in {self._tasks[request.target] for request in served}:
                if prefills:
                    task.reading_seconds += self._clock() - start
                else:
                    task.drafting_seconds += self._clock() - start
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
        """Jobs that have their pages. One that can't get any, even in its target's turn, has no draft this round."""
        batch: list[DraftState] = []
        for target, task in self._tasks.items():
            wanted = [request for request in task.todo if self._needs_work(request)]
            wanted = wanted[: self._config.max_running - len(batch)]
            protected = {*batch, *wanted}
            for request in wanted:
                if self.requests.reserve(request, protected):
                    batch.append(request)
                elif target == turn:
                    task.todo.remove(request)
            if not batch:
                break
        return batch

    def _prefill(self, batch: list[DraftState]) -> tuple[list[DraftState], int]:
        """Reads one chunk of the contexts, up to their last tokens, which start the drafting loop.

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
        self._runner.prefill({request.sequence: count for request, count in counts.items()})
        for request, count in counts.items():
            self.requests.record_read(request, count)
        return list(counts), 1

    def _draft(self, batch: list[DraftState]) -> tuple[list[DraftState], int]:
        # A passenger that asked for more steps would hold up the target whose turn it is.
        most = max(request.steps for request in batch if request.target == batch[0].target)
        chains = (request for request in batch if not self._tasks[request.target].growth)
        ready = [request for request in chains if request.sequence.num_uncomputed == 1 and request.steps <= most + 1]
        drafted = self._runner.draft([(request.sequence, request.sampling, request.steps) for request in ready])
        for request, tokens in zip(ready, drafted, strict=True):
            request.sequence.tokens += tokens
            request.sequence.computed += len(tokens)
            request.steps = 0
            task = self._tasks[request.target]
            task.drafts[request.request_id], task.steps = TokenTree.chain(tokens), max(task.steps, len(tokens))
        return ready, max(map(len, drafted))

    def _grow(self, batch: list[DraftState]) -> tuple[list[DraftState], int]:
        start, own_load = self._clock(), self._own_load()
        tasks = ((request, self._tasks[request.target]) for request in batch if request.sequence.num_uncomputed == 1)
        jobs = [(request, task.growth, request.depth - request.steps) for request, task in tasks if task.growth]
        served = grow(self._runner, self.requests, jobs, own_load)
        after_next = 2 * self._clock() - start
        for request, growth, steps_before in jobs:
            if time_is_up(growth, steps_before + 1, after_next - self._tasks[request.target].arrived_at, own_load):
                request.steps = 0
        for target in {request.target for request in served}:
            self._tasks[target].steps += 1
        return served, int(bool(served))

    def _load(self, target: int) -> int:
        """The requests that are not this target's."""
        return self._own_load() + sum(count for other, count in self.requests.counts().items() if other != target)

    def _finish(self, target: int) -> None:
        task = self._tasks.pop(target)
        task.drafts.update((request.request_id, request.tree.draft()) for request in task.growing if request.tree)
        times = (task.drafting_seconds, task.reading_seconds)
        task.reply(DraftReply(task.round_id, task.drafts, task.lost, task.steps, *times, load=self._load(target)))


def grow(
    runner: ModelRunner, requests: DraftStates, jobs: list[tuple[DraftState, Growth, int]], own_load: int
) -> list[DraftState]:
    """Runs one step for jobs, each with the steps that it has had. Returns those that had something to grow.

    Branches are the first thing to go when the drafter is needed: each request of its own users takes a row from
    every job, down to a chain.
    """
    expansions, served = [], []
    for request, growth, steps_taken in jobs:
        tree = request.tree = request.tree or GrowingTree(request.sequence.tokens[-1])
        width = max(1, min(growth.width - own_load, runner.scheduler_config.scored_rows // len(jobs)))
        if not requests.reserve_branches(request, width - 1):
            width = 1
        nodes = tree.choose(width, request.depth, growth.floor if steps_taken >= growth.least_steps else 0.0)
        request.steps = request.steps - 1 if nodes else 0
        if nodes:
            expansions.append(
                Expansion(request.sequence, request.sampling, requests.logit_scale(request.target), nodes)
            )
            served.append((request, tree))
    top_tokens = iter(runner.grow(expansions) if expansions else ())
    for expansion, (_, tree) in zip(expansions, served, strict=True):
        tree.attach(list(itertools.islice(top_tokens, len(expansion.nodes))))
    return [request for request, _ in served]


def time_is_up(growth: Growth, steps_taken: int, seconds_after_next: float, own_load: int) -> bool:
    """An order with a time limit takes what time there is, but none that the drafter's own users could have."""
    fills_time = growth.seconds < float("inf")
    return steps_taken >= growth.least_steps and fills_time and (own_load > 0 or seconds_after_next > growth.seconds)
