"""Continuous batching: which requests run in the next step."""

import logging

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch, CatchUp, LocalDraft, Proposal, RunnerOutput
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import EngineOutput, Request
from spectre_jax.core.samplers import Sampler, sampler_for
from spectre_jax.scheduler.cache_manager import CacheManager
from spectre_jax.scheduler.catch_up import plan_catch_ups, record_catch_ups
from spectre_jax.scheduler.prefills import Prefills
from spectre_jax.scheduler.waiting import WaitingQueue

logger = logging.getLogger(__name__)

_PREFILL_SHARE = 0.75  # of the tokens that decodes leave in a step. Drafts can't take these from a prompt.
_OVERTAKING_RATIO = 2  # A prompt overtakes one that has at least this many times its tokens left.
_SOON = 16  # tokens. A request that is unsettled again within these keeps to the bisection for longer.


class Scheduler:
    """Decodes go first, and drafts and prefill chunks share what is left.

    Submissions take turns at both chunks and request indices, so that neither a long prompt nor a large `n` holds up a
    short request, and nothing starves.

    It may schedule a step while the one before is in flight. It then knows only the most that a request can have
    grown by, and reserves pages for that.
    """

    def __init__(self, config: SchedulerConfig, turn_token: int | None = None) -> None:
        self.cache = CacheManager(config, turn_token)
        self._config = config
        self._latest = Batch()
        self._restarts: list[Request] = []  # whose token after a prefill was unsettled, so that they can't decode
        self.waiting = WaitingQueue(config.max_running, self.cache.uncached_tokens)
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    @property
    def has_work(self) -> bool:
        """Tells whether a request runs, or may start."""
        return bool(self.running or self.waiting.next_in_turn())

    def add(self, request: Request) -> None:
        request.sequence.known_digests = []
        request.sampler = sampler_for(request.sampling.params, self._config.vocab_size)
        self.waiting.add(request)

    def finish(self, request: Request) -> None:
        """Drops a request, wherever it is. It may have finished already."""
        if not request.finished:
            self.waiting.drop(request, was_running=request.index is not None)
        if request.index is not None:
            self._evict(request)
        request.finished = True

    def decoding(self, *, overlapped: bool) -> list[Request]:
        """Returns the requests that the next step decodes, unless some have to be preempted.

        `overlapped` says that a step is in flight. A request that is sure to end in that step is left out.
        """
        return [
            each for each in self.running if each.decoding and len(each.sequence.tokens) + overlapped < each.max_len
        ]

    def reserve_ahead(self) -> bool:
        """Reserves the next step's pages, whatever the step in flight accepts.

        It returns False if that would take a preemption, and then the next step must wait.
        """
        if self._restarts or self._preemption_for_an_index():
            return False
        page_size = self._config.page_size
        for request in self.running:
            sequence = request.sequence
            longest = len(sequence.tokens) + request.in_flight
            is_short = request.decoding and longest > len(sequence.pages) * page_size
            if is_short and not self.cache.reserve(request, min(longest, request.max_len)):
                return False
        return True

    def schedule(self, proposal: Proposal, *, overlapped: bool) -> Batch:
        """Chooses the next step's work and reserves its pages. To be `overlapped`, it needs `reserve_ahead` first."""
        newcomer = None
        if not overlapped:
            while self._restarts:
                if not (request := self._restarts.pop()).finished:
                    self._preempt(request)
            self._make_room_to_decode()
            if preemption := self._preemption_for_an_index():
                newcomer, victim = preemption
                self._preempt(victim)
        decodes = self.decoding(overlapped=overlapped)
        unseen = {request: request.in_flight for request in decodes} if overlapped and self._config.catches_up else {}
        proposal = self._reserve_drafts(decodes, proposal, overlapped)
        catch_ups = self._catch_ups(decodes, proposal.local, unseen) if self._config.catches_up else []

        running_before = len(self.running)
        room = self._config.step_nodes - len(decodes)
        room = max(room - proposal.budget, int(_PREFILL_SHARE * room))
        prefills = self._prefill(min(self._config.prefill_chunk, room), newcomer)
        chunks = prefills.chunks
        if chunks:
            self.cache.pool.record_runs({chunk.request.sequence: chunk.run for chunk in chunks})
            proposal = self._give_way(proposal, len(decodes) + sum(chunk.end - chunk.start for chunk in chunks))
        admitted = self.running[running_before:]
        self._latest = Batch(
            decodes,
            chunks,
            proposal,
            admitted,
            self.cache.new_pages(self.running),
            catch_ups,
            prefills.score(),
            prefills.copies,
        )
        return self._latest

    def commit(self, batch: Batch, result: RunnerOutput) -> list[EngineOutput]:
        """Takes in a step's tokens. Those of a request that ended while the step was in flight are dropped."""
        outputs, page_size = [], self._config.page_size
        record_catch_ups(batch)
        for request, table in result.prompt_logprobs.items():
            if not (table.is_finite or request.finished):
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
                if output.drafted:
                    has_bonus = index not in result.not_finite and index not in result.unsettled
                    output.accepted = min(len(tokens) - has_bonus, len(output.tokens))
                if index in result.logprobs:
                    output.logprobs = result.logprobs[index][: len(output.tokens)]
                if request in result.prompt_logprobs:
                    output.prompt_logprobs = result.prompt_logprobs[request]
                sequence = request.sequence
                sequence.computed = len(sequence.tokens) - 1
                if sequence.computed // page_size > len(sequence.digests):
                    self.cache.publish(sequence)
            if output.finish_reason or output.error:
                result.cut_to[index] = len(output.tokens)
                self.finish(request)
            elif request.bisected or index in result.unsettled:
                self._choose_sampler(
                    request, unsettled=index in result.unsettled, prefilled=index >= len(batch.decodes)
                )
            if tokens or request.finished or output.prompt_logprobs:
                outputs.append(output)
            if index in result.not_finite and not request.finished:  # Plain decoding would have come this far too.
                outputs.append(self._fail_as_not_finite(request))
        for request, _, _, is_last, _ in batch.prefills:
            if not (is_last or request.finished) and (scores := result.prompt_logprobs.get(request)):
                outputs.append(
                    EngineOutput(request.id, [], cached_tokens=request.cached_tokens, prompt_logprobs=scores)
                )
        return outputs

    def _choose_sampler(self, request: Request, *, unsettled: bool, prefilled: bool) -> None:
        """An unsettled row has committed nothing. Its request runs that position again, and takes the bisection."""
        length, last = len(request.sequence.tokens), request.bisected
        if unsettled and length >= last.stop:
            request.bisected = range(length, length + (4 * len(last) if last and length < last.stop + _SOON else 1))
        if unsettled and prefilled:  # Its last token's page may be shared by now, so a decode must not rewrite that.
            self._restarts.append(request)
        usual = sampler_for(request.sampling.params, self._config.vocab_size)
        request.sampler = Sampler.BISECTION if length in request.bisected else usual

    def _fail_as_not_finite(self, request: Request) -> EngineOutput:
        reason = f"the model's logits are not finite within the request's first {len(request.sequence.tokens)} tokens"
        logger.error("request %d has failed: %s", request.id, reason)
        self.finish(request)
        return EngineOutput(request.id, [], error=SpectreError(f"{reason}: its activations have overflowed"))

    def _make_room_to_decode(self) -> None:
        """Preempts the youngest until the rest fit. One request always fits, so the oldest always advances."""
        for request in list(self.running):
            while request.decoding and not self.cache.reserve(request, len(request.sequence.tokens)):
                if not self.cache.trim(self.running):
                    self._preempt(self.running[-1])

    def _reserve_drafts(self, decodes: list[Request], proposal: Proposal, overlapped: bool) -> Proposal:
        """Returns the candidates that have pages. A draft is not worth a preemption."""
        config, local = self._config, proposal.local
        if not (local or proposal.candidates):
            for request in decodes:
                request.in_flight = 1
            return proposal._replace(budget=0)
        nodes, depths, grown = (dict.fromkeys(decodes, 0) for _ in range(3))
        for each in proposal.candidates:
            if each.request in nodes:  # It may have been preempted since.
                nodes[each.request] += each.max_nodes
                depths[each.request] = max(depths[each.request], each.max_nodes)
        most = min(proposal.max_nodes, config.most_nodes(len(decodes)) - 1)
        if local and proposal.budget:
            local = local._replace(width=config.local_width(len(local.requests), local.steps))
            for request in filter(nodes.__contains__, local.requests):
                nodes[request] = most
                depths[request] = max(depths[request], local.steps)
                grown[request] = config.local_slots(local.steps, local.width)

        drafted = {}
        for request, offered in nodes.items():
            size, longest = (
                min(offered, most, proposal.budget),
                len(request.sequence.tokens) + request.in_flight * overlapped,
            )
            kv_slots = max(size, grown[request])
            has_pages = longest + kv_slots <= len(request.sequence.pages) * config.page_size
            if offered and (has_pages or self.cache.reserve(request, min(longest, request.max_len) + kv_slots)):
                drafted[request] = size
            request.in_flight = 1 + min(drafted.get(request, 0), depths[request], proposal.max_depth)

        requests = [request for request in local.requests if request in drafted] if local and proposal.budget else []
        return proposal._replace(
            candidates=[each for each in proposal.candidates if each.request in drafted],
            budget=min(proposal.budget, sum(drafted.values())),
            max_nodes=most,
            local=local._replace(requests=requests) if local and requests else None,
        )

    def _give_way(self, proposal: Proposal, others: int) -> Proposal:
        """The least likely drafts make room for the step's `others` tokens, or spare it a larger bucket."""
        budget = min(proposal.budget, self._config.step_nodes - others)
        if proposal.elastic and (bucket := self._config.barely_passed(others + budget)) >= others:
            budget = bucket - others
        return proposal._replace(budget=budget)

    def _catch_ups(self, decodes: list[Request], local: LocalDraft | None, unseen: dict[Request, int]) -> list[CatchUp]:
        if unseen:
            record_catch_ups(self._latest)
        return plan_catch_ups(decodes, local.requests if local else (), unseen, self._latest.num_rows, self._config)

    def _prefill(self, budget: int, newcomer: Request | None) -> Prefills:
        """Short prompts overtake the one whose turn it is. If that costs it over half of a step, it goes first next."""
        prefills = Prefills(self.cache, self._config, budget)
        if newcomer:
            self._advance(newcomer, prefills)
        for find in (self._oldest_prefill, self.waiting.next_in_turn):
            if prefills.budget and (request := find()) and request.was_overtaken:
                self._advance(request, prefills)

        if (prefills.budget or newcomer) and (leader := self._leader()):
            while prefills.budget and (short := self._overtaker(leader)) and self._advance(short, prefills):
                pass
            has_lost_turn, was_passed = 2 * prefills.budget < budget, bool(prefills.chunks)
            while prefills.budget and (request := self._leader()) and self._advance(request, prefills):
                pass
            # One that still waits may have lost its request index to a shorter one.
            leader.was_overtaken |= not leader.decoding and (has_lost_turn or (was_passed and leader.index is None))
        return prefills

    def _oldest_prefill(self) -> Request | None:
        return next((each for each in self.running if not each.decoding), None)

    def _leader(self) -> Request | None:
        """Returns the request whose turn it is to prefill."""
        return self._oldest_prefill() or self.waiting.next_in_turn()

    def _overtaker(self, leader: Request) -> Request | None:
        """Returns the shortest prompt of another submission, if it is much shorter than what is left of the leader's.

        Prompts of like length keep their order, so that each can reuse the prefix that the one before it computes.
        """
        others = [each for each in self.running if not each.decoding and each.submission != leader.submission]
        waiting = self.waiting.smallest(besides=leader.submission)
        if waiting and not self._would_starve_next(waiting):
            others.append(waiting)
        shortest = min(others, key=self._size, default=None)
        if shortest is None:
            return None
        # A prompt that is nearly all cached has little to compute, but may still wait long for its pages.
        left = leader.pages_wanted * self._config.page_size if self.cache.lacks_pages(leader) else self._size(leader)
        return shortest if _OVERTAKING_RATIO * self._size(shortest) <= left else None

    def _size(self, request: Request) -> int:
        return self.waiting.size(request) if request.index is None else request.sequence.num_uncomputed

    def _would_starve_next(self, overtaker: Request) -> bool:
        """Tells whether the request that is next in turn lacks only the pages that later ones have taken."""
        passed = self.waiting.next_in_turn()
        if passed is None or passed is overtaker or not self.cache.lacks_pages(passed):
            return False
        taken = sum([len(each.sequence.pages) for each in self.running if each.submission > passed.submission])
        return self.cache.pool.free_pages + taken >= passed.pages_wanted

    def _preemption_for_an_index(self) -> tuple[Request, Request] | None:
        """Returns a request that lacks nothing but a request index, and the one that is to give its own up."""
        leader = self._leader() if self.waiting and not self.cache.has_free_index else None
        if leader is None or (leader.was_overtaken and leader.index is not None):
            return None
        for newcomer in (self._overtaker(leader), leader):
            if newcomer and newcomer.index is None and not self.cache.lacks_pages(newcomer):
                victim = self.waiting.victim_for(newcomer, self.running)
                if victim and self._size(newcomer) <= self.cache.pool.free_pages * self._config.page_size:
                    return newcomer, victim
        return None

    def _advance(self, request: Request, prefills: Prefills) -> bool:
        """Gives a request a chunk, and starts the samples that can share it. Returns False if it can't start."""
        if request.index is None and not self._admit(request, prefills):
            return False
        prefills.add(request)
        request.was_overtaken = False
        while sample := self.waiting.next_beside(request):
            if not (prefills.follows_sibling(sample) and self._admit(sample, prefills)):
                break
            prefills.add(sample)
        return True

    def _admit(self, request: Request, prefills: Prefills) -> bool:
        """Starts a waiting request if its whole prompt fits, so that no prefill stalls half done."""
        sequence = request.sequence
        if not (self.cache.has_free_index and prefills.can_take(request, self.running) and self.cache.admit(request)):
            return False
        prefills.start(request, self.running)
        if not (request.has_output or request.bisected):
            request.cached_tokens = min(sequence.computed, len(sequence.tokens) - 1)
        self.waiting.start(request)
        self.running.append(request)
        return True

    def _preempt(self, request: Request) -> None:
        self._evict(request)
        self.waiting.requeue(request)
        self.preemptions += 1

    def _evict(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request)
        request.decoding = False
