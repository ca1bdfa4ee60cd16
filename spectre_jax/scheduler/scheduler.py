"""Continuous batching: which requests run in the next step."""

import collections
import logging
from collections.abc import Callable

from spectre_jax.core.batch import Batch, CatchUp, LocalDraft, Proposal, RunnerOutput
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import EngineOutput, Request
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.scheduler.catch_up import plan_catch_ups, record_catch_ups
from spectre_jax.scheduler.page_pool import PagePool
from spectre_jax.scheduler.prefills import Prefills

logger = logging.getLogger(__name__)

_PREFILL_SHARE = 0.75  # of the nodes that decodes leave, which drafts can't take from a prompt


class Scheduler:
    """First come, first served. Decodes go first, and drafts and prefill chunks share what is left.

    It may schedule a step while the one before is in flight. It then knows only the most that a request can have
    grown by, and reserves pages for that. A request that ends gives up its slot and pages at once: the device runs
    steps in order, so whoever gets them writes after the step in flight has.
    """

    def __init__(
        self, pool: PagePool, config: SchedulerConfig, reclaim: Callable[[int], bool] = lambda _: False
    ) -> None:
        """`reclaim` frees so many of the pages that something less urgent holds, or else none, and says which."""
        self._pool = pool
        self._config = config
        self._reclaim = reclaim
        self._free_slots = list(reversed(range(config.max_running)))
        self._has_draft_model = config.local_algorithm == "STANDALONE"
        self._latest = Batch()
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []  # oldest first
        self.waiting_tokens = 0  # in the prompts of `waiting`
        self.preemptions = 0
        self.holds_new = False  # whether submissions of which no request has started must wait
        self._latest_started = -1  # submission

    @property
    def has_work(self) -> bool:
        """Whether a request runs, or may start."""
        return bool(self.running or self._next_to_start())

    def add(self, request: Request) -> None:
        self.waiting.append(request)
        self.waiting_tokens += request.sampling.prompt_len

    def finish(self, request: Request) -> None:
        """Drops a request, wherever it is. It may have finished already."""
        if request.slot is not None:
            self._evict(request)
        elif not request.finished and request in self.waiting:
            self.waiting.remove(request)
            self.waiting_tokens -= request.sampling.prompt_len
        request.finished = True

    def decoding(self, *, overlapped: bool) -> list[Request]:
        """The requests that the next step decodes, but for any that must be preempted.

        `overlapped` says that a step is in flight. A request to which that must give its last token is left out.
        """
        return [
            each for each in self.running if each.decoding and len(each.sequence.tokens) + overlapped < each.max_len
        ]

    def reserve_ahead(self) -> bool:
        """Whether the next step has its pages, whatever the step in flight accepts. If not, it must wait for that."""
        page_size = self._config.page_size
        for request in self.running:
            sequence = request.sequence
            longest = len(sequence.tokens) + request.in_flight
            is_short = request.decoding and longest > len(sequence.pages) * page_size
            if is_short and not self._reserve(request, min(longest, request.max_len)):
                return False
        return True

    def schedule(self, proposal: Proposal, *, overlapped: bool) -> Batch:
        """Chooses the next step's work and reserves its pages. To be `overlapped`, it needs `reserve_ahead` first."""
        if not overlapped:
            self._make_room_to_decode()
        decodes = self.decoding(overlapped=overlapped)
        unseen = {request: request.in_flight for request in decodes} if overlapped and self._has_draft_model else {}
        proposal = self._reserve_drafts(decodes, proposal, overlapped)
        catch_ups = self._catch_ups(decodes, proposal.local, unseen) if self._has_draft_model else []

        running_before = len(self.running)
        room = self._config.step_nodes - len(decodes)
        room = max(room - proposal.budget, int(_PREFILL_SHARE * room))
        prefills = self._prefill(min(self._config.prefill_chunk, room))
        chunks = prefills.chunks
        if chunks:
            proposal = self._give_way(proposal, len(decodes) + sum(chunk.end - chunk.start for chunk in chunks))
        admitted = self.running[running_before:]
        self._latest = Batch(
            decodes, chunks, proposal, admitted, self._new_pages(), catch_ups, prefills.score(), prefills.copies
        )
        return self._latest

    def commit(self, batch: Batch, result: RunnerOutput) -> list[EngineOutput]:
        """Takes in a step's tokens. Those of a request that ended while the step was in flight are dropped."""
        outputs, page_size = [], self._config.page_size
        record_catch_ups(batch)
        for request, scores in result.prompt_logprobs.items():
            if not (scores.is_finite or request.finished):
                outputs.append(self._fail_as_not_finite(request))
        for index, (request, tokens) in enumerate(zip(batch.sampled, result.tokens, strict=True)):
            if request.finished:
                result.cut_to[index] = 0
                continue
            if index in result.errors:
                output = EngineOutput(request.id, [], error=result.errors[index])
            else:
                output = request.commit(tokens)
                output.drafted = result.drafted[index]
                output.accepted = min(max(0, len(tokens) - (index not in result.not_finite)), len(output.tokens))
                if index in result.logprobs:
                    output.logprobs = result.logprobs[index][: len(output.tokens)]
                output.prompt_logprobs = result.prompt_logprobs.get(request, ())
                sequence = request.sequence
                sequence.computed = len(sequence.tokens) - 1
                if sequence.computed // page_size > len(sequence.digests):
                    self._pool.publish(sequence, sequence.computed)
            if output.finish_reason or output.error:
                result.cut_to[index] = len(output.tokens)
                self.finish(request)
            if tokens or request.finished:
                outputs.append(output)
            if index in result.not_finite and not request.finished:  # Plain decoding would have come this far too.
                outputs.append(self._fail_as_not_finite(request))
        for request, _, _, is_last in batch.prefills:
            if not (is_last or request.finished) and (scores := result.prompt_logprobs.get(request)):
                outputs.append(
                    EngineOutput(request.id, [], cached_tokens=request.cached_tokens, prompt_logprobs=scores)
                )
        return outputs

    def _fail_as_not_finite(self, request: Request) -> EngineOutput:
        reason = f"the model's logits are not finite within the request's first {len(request.sequence.tokens)} tokens"
        logger.error("request %d has failed: %s", request.id, reason)
        self.finish(request)
        return EngineOutput(request.id, [], error=SpectreError(f"{reason}: its activations have overflowed"))

    def _make_room_to_decode(self) -> None:
        """Preempts the youngest until the rest fit. One request always fits, so the oldest always advances."""
        for request in list(self.running):
            while request.decoding and not self._reserve(request, len(request.sequence.tokens)):
                if not self._free_spare_pages():
                    youngest = self.running[-1]
                    self._evict(youngest)
                    self.waiting.appendleft(youngest)
                    self.waiting_tokens += youngest.sampling.prompt_len
                    self.preemptions += 1

    def _free_spare_pages(self) -> bool:
        """Takes back the pages that were reserved for drafts, and says whether there were any."""
        before = self._pool.free_pages
        for request in self.running:
            self._pool.roll_back(request.sequence, len(request.sequence.tokens))
            request.pages_sent = min(request.pages_sent, len(request.sequence.pages))
        return self._pool.free_pages > before

    def _reserve_drafts(self, decodes: list[Request], proposal: Proposal, overlapped: bool) -> Proposal:
        """Returns the candidates that have pages. A guess is not worth a preemption."""
        page_size, most_nodes = self._config.page_size, dict.fromkeys(decodes, 0)

        def reserve(request: Request, nodes: int, slots: int) -> bool:
            longest = len(request.sequence.tokens) + request.in_flight * overlapped
            has_pages = longest + slots <= len(request.sequence.pages) * page_size
            if not (request.decoding and (has_pages or self._reserve(request, min(longest, request.max_len) + slots))):
                return False
            if nodes > most_nodes[request]:
                most_nodes[request] = nodes
            return True

        candidates = [each for each in proposal.candidates if reserve(each.request, each.max_nodes, each.max_nodes)]
        if local := proposal.local:
            nodes = min(local.max_nodes, proposal.budget)
            slots = max(nodes, self._config.local_slots(local.steps))
            requests = [request for request in local.requests if reserve(request, nodes, slots)]
            local = local._replace(requests=requests, max_nodes=nodes) if requests and nodes else None
        budget = min(proposal.budget, sum(most_nodes.values()))
        for request, nodes in most_nodes.items():
            request.in_flight = 1 + (nodes if nodes < budget else budget)
        return proposal._replace(candidates=candidates, budget=budget, local=local)

    def _give_way(self, proposal: Proposal, others: int) -> Proposal:
        """The least likely drafts make room for the step's `others` nodes, or spare it a larger bucket."""
        budget = min(proposal.budget, self._config.step_nodes - others)
        if proposal.elastic and (bucket := self._config.barely_passed(others + budget)) >= others:
            budget = bucket - others
        return proposal._replace(budget=budget)

    def _catch_ups(self, decodes: list[Request], local: LocalDraft | None, unseen: dict[Request, int]) -> list[CatchUp]:
        if unseen:
            record_catch_ups(self._latest)
        return plan_catch_ups(decodes, local.requests if local else (), unseen, self._latest.num_rows, self._config)

    def _prefill(self, budget: int) -> Prefills:
        prefills = Prefills(self._pool, self._config, budget)
        for request in self.running:
            if prefills.budget and not request.decoding:
                prefills.add(request)
        while admitted := self._admit(prefills):
            prefills.add(admitted)
        return prefills

    def _admit(self, prefills: Prefills) -> Request | None:
        """Starts the first waiting request if its whole prompt fits, so that no prefill stalls half done."""
        request = self._next_to_start()
        if not (request and prefills.can_take(request, self.running)):
            return None
        sequence = request.sequence
        self._pool.reuse_prefix(sequence, request.unscored.start if request.unscored else None)
        if not self._reserve(request, len(sequence.tokens)):
            self._pool.release(sequence)
            return None
        prefills.start(request, self.running)
        if not request.has_output:
            request.cached_tokens = min(sequence.computed, len(sequence.tokens) - 1)
        request.slot = self._free_slots.pop()
        self.running.append(self.waiting.popleft())
        self.waiting_tokens -= request.sampling.prompt_len
        self._latest_started = max(self._latest_started, request.submission)
        return request

    def _next_to_start(self) -> Request | None:
        if not (self.waiting and self._free_slots):
            return None
        is_held = self.holds_new and self.waiting[0].submission > self._latest_started
        return None if is_held else self.waiting[0]

    def _evict(self, request: Request) -> None:
        assert request.slot is not None
        self.running.remove(request)
        self._pool.release(request.sequence)
        self._free_slots.append(request.slot)
        request.slot = None
        request.decoding = False
        request.pages_sent = 0

    def _new_pages(self) -> list[tuple[int, int, int]]:
        """The entries that the device's page table lacks."""
        entries = []
        for request in self.running:
            pages = request.sequence.pages
            if request.pages_sent < len(pages) and request.slot is not None:
                entries += [(request.slot, column, pages[column]) for column in range(request.pages_sent, len(pages))]
                request.pages_sent = len(pages)
        return entries

    def _reserve(self, request: Request, tokens: int) -> bool:
        pool, sequence = self._pool, request.sequence
        if pool.reserve(sequence, tokens):
            return True
        return self._reclaim(pool.shortfall(sequence, tokens)) and pool.reserve(sequence, tokens)
