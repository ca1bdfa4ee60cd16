"""The requests that a drafter holds for its targets, and who gives up pages when there are too few."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Move
from spectre_jax.core.draft_messages import IDLE_SECONDS, MAX_DRAFT_STEPS, DraftJob
from spectre_jax.core.grown_tree import GrownTree
from spectre_jax.core.params import tenant_of
from spectre_jax.core.request import PagedSequence, Run, SamplingMetadata, common_prefix
from spectre_jax.core.tree import MAX_CHAIN, MAX_GROWN
from spectre_jax.scheduler.cache_manager import CacheManager
from spectre_jax.speculation.policy.estimates import calibrated

_MAX_REQUESTS_PER_TARGET = 2048  # Past this, the least recently used is forgotten.
_CALIBRATION_RATE = 0.05
_SLOT_SECONDS = 1.0  # A request that has been drafted for within these keeps its recurrent state from its equals.


@dataclasses.dataclass(eq=False)
class DraftState:
    """A target's request, as the drafter holds it: the context, then the drafter's own draft tokens."""

    target: int
    request_id: int
    sequence: PagedSequence
    sampling: SamplingMetadata
    context_len: int = 0
    steps: int = 0  # that are left of the current job
    taken: int = 0  # steps that the job has had
    depth: int = 0  # that the job asks for
    tree: GrownTree | None = None  # holds the draft tokens in place of `sequence`, if a tree is asked for
    used_at: float = 0.0
    slot: int | None = None  # of its recurrent state, if the model has one

    @property
    def settled(self) -> int:
        """Counts the leading tokens that its target won't take back. A context may end in a draft."""
        return self.context_len - MAX_CHAIN

    @property
    def is_grown(self) -> bool:
        return bool(self.tree and self.tree.kv_offsets)

    @property
    def kv_slots(self) -> int:
        """Counts the KV slots that the next call needs: for a chain, all of its steps; for a tree, one more node."""
        return len(self.sequence.tokens) + (self.tree.grown if self.tree else self.steps - 1)


class DraftStates:
    """Holds every target's requests. Ids and cached prefixes are private to a target, and prefixes to a salt too."""

    def __init__(self, cache: CacheManager, config: SchedulerConfig, *, isolates: bool) -> None:
        """If it `isolates` requests, none reuses another's pages."""
        self._isolates = isolates
        self._cache = cache
        self._pool = cache.pool
        self._config = config
        self._held: dict[int, collections.OrderedDict[int, DraftState]] = {}  # by target; least recently used first
        self._logit_scale: dict[int, float] = {}

    def counts(self) -> dict[int, int]:
        """Counts each target's requests. Any thread may call it."""
        return {target: len(held) for target, held in self._held.copy().items()}

    def logit_scale(self, target: int) -> float:
        """Returns the scale on the drafter's logits, which is calibrated for each target."""
        return self._logit_scale.get(target, 1.0)

    def sync(self, target: int, job: DraftJob, now: float, moves: list[Move], *, grows: bool) -> DraftState | None:
        """Applies a job to its request's context, and returns the request, or None if the context is lost.

        It cuts to the common prefix and appends: one rule for a hit and for every kind of rollback. It adds to
        `moves`, which the device must make before the pool is next asked for a page.
        """
        held = self._held.setdefault(target, collections.OrderedDict())
        if job.sampling and job.tokens:
            self.release(target, job.request_id)
            within_target = b" request %d;" % job.request_id if self._isolates else tenant_of(job.sampling.params)
            sequence = PagedSequence([], tenant=b"target %d" % target + within_target, unsettled=MAX_CHAIN)
            held[job.request_id] = DraftState(target, job.request_id, sequence, job.sampling)
        request = held.get(job.request_id)
        if not (
            request and job.keep <= request.context_len and 0 < job.keep + len(job.tokens) < self._config.context_length
        ):
            self.release(target, job.request_id)
            return None
        held.move_to_end(job.request_id)

        sequence = request.sequence
        # A target with a longer embedding table can send a padding id, for which any token will do.
        new = [min(token, self._config.vocab_size - 1) for token in job.tokens]
        length = job.keep + len(new)
        if request.tree and request.is_grown and job.keep == request.context_len and sequence.computed == job.keep - 1:
            moves += self._advance(request, request.tree, new)
            request.tree = request.tree if grows else None
            self._pool.roll_back(sequence, sequence.computed + (request.tree.grown if request.tree else 0))
        else:
            self._pool.roll_back(sequence, min(job.keep + common_prefix(sequence.tokens[job.keep :], new), length - 1))
            request.tree = None
        if grows and not request.tree:
            request.tree = GrownTree()
        sequence.tokens[job.keep :], request.context_len, request.used_at = new, length, now
        self._pool.publish(sequence, job.keep)
        request.depth = request.steps = min(job.steps, MAX_DRAFT_STEPS, self._config.context_length - length)
        request.taken = 0
        if len(held) > _MAX_REQUESTS_PER_TARGET:
            self.release(target, next(iter(held)))
        return request

    def holds(self, request: DraftState) -> bool:
        return request.target in self._held and self._held[request.target].get(request.request_id) is request

    def reserve(self, request: DraftState, protected: Collection[DraftState]) -> bool:
        """Finds pages for a request's context and steps, if need be by evicting requests that are not `protected`."""
        sequence = request.sequence
        is_hybrid = self._config.is_hybrid
        if is_hybrid and request.slot is None and not self._find_slot(request, protected):
            return False
        if not sequence.pages:
            self._pool.reuse_prefix(sequence, request.settled if is_hybrid else None)
        if shortfall := self._pool.shortfall(sequence, request.kv_slots):
            self.evict(shortfall, protected, request.target)
        return self._pool.reserve(sequence, request.kv_slots)

    def skip_cached(self, request: DraftState) -> bytes | None:
        """Reuses the pages of a request's context that others have published since it reserved its own.

        Returns the digest of the page that it reads next, if another request could read that for it.
        """
        sequence, page_size = request.sequence, self._config.page_size

        def can_reuse() -> bool:
            is_settled = sequence.computed + page_size <= request.settled
            return is_settled and sequence.computed == len(sequence.digests) * page_size and not request.is_grown

        if can_reuse():
            self._pool.roll_back(sequence, sequence.computed)
            self._pool.reuse_prefix(sequence, request.settled)
            self._pool.reserve(sequence, request.kv_slots)  # It needs no more pages than it has just returned.
        return self._pool.next_digest(sequence) if can_reuse() else None

    def record_reads(self, counts: dict[DraftState, int]) -> list[Run | None]:
        """Counts so many of each request's next tokens as computed, by a pass that must be the next to be queued."""
        runs = {}
        for request, count in counts.items():
            start = request.sequence.computed
            request.sequence.computed += count
            self._pool.publish(request.sequence, request.settled)
            runs[request.sequence] = self.plan_run(request, start)
        self._pool.record_runs(runs)
        return list(runs.values())

    def plan_run(self, request: DraftState, start: int) -> Run | None:
        """A recurrent state takes in only what the target has committed. A tree hangs below such tokens alone."""
        if request.slot is None:
            return None
        settled = min(request.sequence.computed, request.context_len if request.tree else request.settled)
        return self._pool.plan_run(request.sequence, request.slot, start, settled)

    def reserve_tree(self, request: DraftState, steps: int, width: int, protected: Collection[DraftState]) -> int:
        """Finds pages for a tree's steps, and returns the KV offsets that it has. Branches aren't worth an eviction."""
        sequence, used = request.sequence, request.tree.grown if request.tree else 0
        wide, narrow = (sequence.computed + min(MAX_GROWN, used + nodes) for nodes in (steps * width, steps))
        if not self._pool.reserve(sequence, wide):
            if shortfall := self._pool.shortfall(sequence, narrow):
                self.evict(shortfall, protected, request.target)
            self._pool.reserve(sequence, narrow)
        return min(MAX_GROWN, len(sequence.pages) * self._config.page_size - sequence.computed)

    def evict(self, pages: int, protected: Collection[DraftState] = (), for_target: int | None = None) -> bool:
        """Frees so many pages, or none if it can't. The requests' tokens stay, so their targets needn't know."""
        candidates = {
            target: [request for request in held.values() if request.sequence.pages and request not in protected]
            for target, held in self._held.items()
        }
        # A request that can't fit asks in every round, so the usual refusal must be quick.
        if sum([len(request.sequence.pages) for own in candidates.values() for request in own]) < pages:
            return False
        victims, again = itertools.tee(self._eviction_order(candidates, for_target))
        count = self._pool.count_to_release((victim.sequence for victim in again), pages)
        for victim in itertools.islice(victims, count or 0):
            self._drop_pages(victim)
        return count is not None

    def evict_all(self) -> None:
        for held in self._held.values():
            for request in held.values():
                self._drop_pages(request)

    def expire(self, now: float) -> None:
        """Forgets requests whose release was lost, or whose target has frozen."""
        for target, held in self._held.items():
            while held and next(iter(held.values())).used_at + IDLE_SECONDS < now:
                self.release(target, next(iter(held)))

    def release(self, target: int, request_id: int) -> None:
        if target in self._held and (request := self._held[target].pop(request_id, None)):
            self._drop_pages(request)

    def forget(self, target: int) -> None:
        self._logit_scale.pop(target, None)
        for request in self._held.pop(target, collections.OrderedDict()).values():
            self._drop_pages(request)

    def _eviction_order(self, candidates: dict[int, list[DraftState]], for_target: int | None) -> Iterator[DraftState]:
        """Yields victims: each time, the least recently used request of the target that has the most pages.

        A target takes only from itself and from those that have more, so shares even out.
        """
        pages = {target: sum(len(s.sequence.pages) for s in held.values()) for target, held in self._held.items()}
        queues = {target: collections.deque(own) for target, own in candidates.items()}
        while True:
            floor = 0 if for_target is None else pages[for_target]
            givers = [target for target in queues if queues[target] and (pages[target] > floor or target == for_target)]
            if not givers:
                return
            victim = queues[max(givers, key=pages.__getitem__)].popleft()
            pages[victim.target] -= len(victim.sequence.pages)
            yield victim

    def _drop_pages(self, request: DraftState) -> None:
        self._pool.release(request.sequence)
        request.tree = request.tree and GrownTree()
        if request.slot is not None:
            self._cache.take_back(request.slot)
            request.slot = None

    def _find_slot(self, request: DraftState, protected: Collection[DraftState]) -> bool:
        """Takes a free slot, or an idle request's, or one from a target that has more.

        Otherwise the request goes without drafts. Taking turns would have the drafter read each context in every round.
        """
        give_back = functools.partial(self._drop_pages, request)
        request.slot = self._cache.lend(give_back)
        if request.slot is not None:
            return True
        holders = {key: [each for each in held.values() if each.slot is not None] for key, held in self._held.items()}
        for own in sorted(holders.values(), key=len, reverse=True):
            victim = next((each for each in own if each not in protected), None)
            has_more = len(own) > len(holders[request.target]) + 1
            if victim and (has_more or victim.used_at + _SLOT_SECONDS < request.used_at):
                self._drop_pages(victim)
                request.slot = self._cache.lend(give_back)
                return True
        return False

    def _advance(self, request: DraftState, tree: GrownTree, tokens: list[int]) -> list[Move]:
        """Keeps the KV of the path that `tokens` took through the tree, and of all below it."""
        advance, target = tree.advance(tokens), request.target
        scale, error = self.logit_scale(target), advance.calibration_error
        self._logit_scale[target] = calibrated(scale, error, len(self._held[target]), _CALIBRATION_RATE)
        moves = _compaction_moves(request, advance.kv_offsets, self._config)
        request.sequence.computed += advance.computed
        request.tree = advance.tree
        return moves


def _compaction_moves(request: DraftState, kept: list[int], config: SchedulerConfig) -> list[Move]:
    """Returns the moves that put a tree's `kept` KV slots side by side. They count from the root's slot."""
    sequence, page_size = request.sequence, config.page_size

    def kv_slot(position: int) -> int:
        column, offset = divmod(position, page_size)
        return sequence.pages[column] * page_size + offset

    moved = [(sequence.computed + old, sequence.computed + new) for new, old in enumerate(kept) if old != new]
    if not config.is_hybrid:
        return [(kv_slot(old), kv_slot(new)) for old, new in moved]
    cell = functools.partial(config.log_cell, request.slot)
    return [(kv_slot(old), kv_slot(new), cell(old), cell(new)) for old, new in moved]
