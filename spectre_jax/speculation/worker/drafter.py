"""The drafter's side of a SPECTRE round: it serves several targets in turn, prefills their contexts, and drafts."""

import collections
import dataclasses
import itertools
import math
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
    steps: int = 0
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
        pool: PagePool,
        clock: Callable[[], float],
        own_load: Callable[[], int],
        load_limit: int,
        *,
        isolates: bool = False,
    ) -> None:
        """`own_load` counts the requests of the engine's own users. Past `load_limit`, it refuses to draft."""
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
        self.requests.forget(target)

    def step(self) -> int:
        """Makes at most one device call, and returns the model steps that it took."""
        turn, steps = next(iter(self._tasks)), 0
        if batch := self._next_batch(turn):
            start = self._clock()
            prefills = any(request.sequence.num_uncomputed > 1 for request in batch if request.target == turn)
            work = self._prefill if prefills else self._grow_trees if self._tasks[turn].growth else self._draft_chains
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
        """Returns the jobs that have their pages. One that gets none in its target's turn has no draft this round."""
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
        self._runner.prefill({request.sequence: count for request, count in counts.items()})
        for request, count in counts.items():
            self.requests.record_read(request, count)
        return list(counts), 1

    def _draft_chains(self, batch: list[DraftState]) -> tuple[list[DraftState], int]:
        # Another target's job joins this call only if it needs about as few steps, or it would delay the reply.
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

    def _grow_trees(self, batch: list[DraftState]) -> tuple[list[DraftState], int]:
        """Runs one draft step for the jobs that ask for trees.

        Branches are the first thing to go when the engine's own users need it: each of their requests narrows
        every tree by one, down to a chain. Nor does a job then go on drafting just to fill its time.
        """
        start, own_load = self._clock(), self._own_load()
        tasks = ((request, self._tasks[request.target]) for request in batch if request.sequence.num_uncomputed == 1)
        jobs = [(request, task.growth, request.depth - request.steps) for request, task in tasks if task.growth]
        expansions, trees = [], {}
        for request, growth, steps_taken in jobs:
            tree = request.tree = request.tree or GrowingTree(request.sequence.tokens[-1])
            width = max(1, min(growth.width - own_load, self._config.scored_rows // len(jobs)))
            if not self.requests.reserve_branches(request, width - 1):
                width = 1
            nodes = tree.choose(width, request.depth, growth.floor if steps_taken >= growth.least_steps else 0.0)
            request.steps = request.steps - 1 if nodes else 0
            if nodes:
                logit_scale = self.requests.logit_scale(request.target)
                expansions.append(Expansion(request.sequence, request.sampling, logit_scale, nodes))
                trees[request] = tree
        top_tokens = iter(self._runner.grow(expansions) if expansions else ())
        for expansion, tree in zip(expansions, trees.values(), strict=True):
            tree.attach(list(itertools.islice(top_tokens, len(expansion.nodes))))

        next_step_ends = 2 * self._clock() - start
        for request, growth, steps_taken in jobs:
            must_yield = own_load > 0 or next_step_ends - self._tasks[request.target].arrived_at > growth.seconds
            if must_yield and growth.seconds < math.inf and steps_taken + 1 >= growth.least_steps:
                request.steps = 0
        for target in {request.target for request in trees}:
            self._tasks[target].steps += 1
        return list(trees), int(bool(trees))

    def _load(self, target: int) -> int:
        """Counts the requests that are not this target's."""
        return self._own_load() + sum(count for other, count in self.requests.counts().items() if other != target)

    def _finish(self, target: int) -> None:
        task = self._tasks.pop(target)
        task.drafts.update((request.request_id, request.tree.draft()) for request in task.growing if request.tree)
        times = (task.drafting_seconds, task.reading_seconds)
        task.reply(DraftReply(task.round_id, task.drafts, task.lost, task.steps, *times, load=self._load(target)))
