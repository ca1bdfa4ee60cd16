"""The project's simulator, with a made-up model, an audit of the KV cache, and links that a test can tamper with."""

import bisect
import dataclasses
import functools
import itertools

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.engine.engine import Engine
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.remote.request_state import Compression
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.tools.simulate.costs import Cost
from spectre_jax.tools.simulate.runner import SimulatedRunner
from spectre_jax.tools.simulate.server import SimulatedLink, SimulatedServer
from spectre_jax.tools.simulate.world import World
from tests.support.state_audit import StateAudit

VOCAB = 1000
PAPER = Overrides(draft_tokens=4, fan=1, width=0, looks_up=False)
WORLDS = []  # that the current test has made, and that conftest.py closes


def next_token(seed, position, previous):
    return hash((seed, position, previous)) // 7 % VOCAB


def plain_decoding(request):
    tokens = request.sequence.tokens[: request.sampling.prompt_len]
    while len(tokens) < request.max_len:
        tokens.append(next_token(request.sampling.seed, len(tokens), tokens[-1]))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens


class MadeUpModel:
    """If its top-1 token is wrong, each of the others is right with 0.6 times the top-1 probability.

    Like a real drafter it errs at the same places in every mode, so short runs compare well. `acceptance` may be
    a function of a request's seed.
    """

    def __init__(self, acceptance):
        self.acceptance = acceptance

    def next_token(self, sampling, position, previous):
        return next_token(sampling.seed, position, previous)

    def top_tokens(self, sampling, position, previous, depth, logit_scale):
        probs, bounds = _probs(self.acceptance(sampling.seed) if callable(self.acceptance) else self.acceptance)
        rank = bisect.bisect(bounds, hash((previous, position, sampling.seed, 1)) // 11 % 10**6 / 10**6)
        right = next_token(sampling.seed, position, previous)
        return [((right + at - rank) % VOCAB, prob) for at, prob in enumerate(probs)]


@functools.cache
def _probs(first):
    probs = [first, *((1 - first) * 0.6 * first * (1 - 0.6 * first) ** rank for rank in range(3))]
    return probs, list(itertools.accumulate(probs))


class AuditedRunner(SimulatedRunner):
    """Keeps tokens where the KV would be. With `audit`, each read checks that a sequence's pages hold its tokens.

    Like the device, it knows a running request's pages only from the changes that batches bring.
    """

    def __init__(self, config, world, seconds, acceptance=1.0, audit=False, host_step=0.0, local_step=0.0):
        cost = Cost(config, lambda step: self.seconds(step.tokens), host_step, lambda step: self._local_seconds(step))
        super().__init__(MadeUpModel(acceptance), cost, world)
        self.local_step = local_step
        self.draft_memory = {}  # of a local draft model
        self.seconds = seconds
        self.audit = audit
        self.calls = []  # a Batch, the chunks of a drafter's prefill, "draft" or "grow"
        self.drafts = []
        self.memory = {}
        self.page_table = {}
        self.recurrent = StateAudit(config) if config.is_hybrid else None

    def dispatch(self, batch):
        config = self.scheduler_config
        assert 0 < batch.num_nodes <= config.step_nodes
        assert len(batch.decodes) + len(batch.prefills) <= config.max_running
        assert batch.num_rows <= config.verified_rows
        self.calls.append(batch)
        self.page_table |= {request.index: [] for request in batch.admitted}
        for index, column, page in batch.new_pages:
            self.page_table[index][column : column + 1] = [page]
        self._copy(batch.copies.before)
        if self.recurrent:
            self.recurrent.run(
                [(run, each.sequence.tokens[:end], start) for each, start, end, _, run in batch.prefills]
            )
            for request in batch.decodes:
                self.recurrent.decode(request.index, self._tokens[request.index])
        for request, start, end, *_ in batch.prefills:
            if end > start:
                self._write(self.page_table[request.index], request.sequence.tokens[:end], start)
        if self.audit and config.catches_up:
            self._audit_draft_model(batch)
        self._copy(batch.copies.after)
        return super().dispatch(batch)

    def _local_seconds(self, step):
        return self.local_step if step.kind == "draft" or self.scheduler_config.catches_up else 0.0

    def _audit_draft_model(self, batch):
        """It must have read all that it drafts from, in passes that have room for it."""
        config, local, caught_up = self.scheduler_config, batch.proposal.local, set()
        for catch_up in batch.catch_ups:
            nodes = 0
            for request, start in zip(catch_up.requests, catch_up.starts, strict=True):
                tokens = self._tokens[request.index]
                assert start <= len(request.sequence.tokens) <= len(tokens) > start
                self._write(self.page_table[request.index], tokens, start, self.draft_memory)
                nodes += len(tokens) - start
                caught_up.add(request)
            assert nodes <= catch_up.num_nodes <= config.step_nodes
        for request in local.requests if local else ():
            assert request in caught_up
            if len(tokens := self._tokens[request.index]) < request.max_len:
                scratch = [None] * config.local_slots(local.steps, local.width)
                self._write(self.page_table[request.index], tokens + scratch, len(tokens), self.draft_memory)
        for request, start, end, *_ in batch.prefills:
            if end > start:
                self._write(self.page_table[request.index], request.sequence.tokens[:end], start, self.draft_memory)

    def _copy(self, moves):
        assert not {old for old, _ in moves} & {new for _, new in moves}
        self.move(moves)
        if self.audit and self.scheduler_config.catches_up:
            self.move(moves, self.draft_memory)

    def verify(self, request, tokens, draft):
        self.drafts.append(draft)
        new = super().verify(request, tokens, draft)
        if self.audit:
            pages = self.page_table[request.index]
            self._write(pages, tokens + list(draft.tokens), len(tokens) - 1)
            self._write(pages, tokens + new[:-1], len(tokens))
        return new

    def prefill(self, chunks, runs, waits=True):
        self.calls.append(chunks)
        for sequence, count in chunks.items():
            self._write(sequence.pages, sequence.tokens[: sequence.computed], sequence.computed - count)
        if self.recurrent:
            spans = [(each.tokens[: each.computed], each.computed - count) for each, count in chunks.items()]
            self.recurrent.run([(run, *span) for run, span in zip(runs, spans, strict=True)])
        super().prefill(chunks, runs, waits=waits)

    def grow(self, jobs):
        self.calls.append("draft" if all(job.min_prob > 1 for job in jobs) else "grow")
        assert 0 < sum(job.width for job in jobs) <= self.scheduler_config.scored_rows
        assert all(job.sequence.num_uncomputed == 1 and job.steps > 0 for job in jobs)
        self._unstarted = {job.sequence for job in jobs}
        return super().grow(jobs)

    def run_node(self, job, node):
        if self.audit:
            self._write_node(job.sequence, job.sampling, node)
        if self.recurrent:
            self._log_node(job, node)
        return super().run_node(job, node)

    def move(self, moves, memory=None):
        if self.audit:
            memory = self.memory if memory is None else memory
            size = self.scheduler_config.page_size
            memory.update({divmod(new, size): memory[divmod(old, size)] for old, new, *_ in moves})
        if self.recurrent:
            self.recurrent.move(moves)

    def _log_node(self, job, node):
        """The log must hold the same path as the KV does."""
        sequence, size, (token, _, _, _, kv_offset, _, mask) = job.sequence, self.scheduler_config.page_size, node
        root, slot = sequence.computed, job.run.slot
        if sequence in self._unstarted:
            self._unstarted.remove(sequence)
            self.recurrent.run([(job.run, sequence.tokens[:root], root)])
        assert root + kv_offset - job.run.settled < self.scheduler_config.log_size
        self.recurrent.log[self.scheduler_config.log_cell(slot, root + kv_offset)] = token
        path = [root + offset for offset in range(kv_offset + 1) if (2 * mask + 1) >> offset & 1]
        assert self.recurrent.logged(slot, path) == [self.memory[sequence.pages[at // size], at % size] for at in path]

    def _write_node(self, sequence, sampling, node):
        """The slots in its mask must hold a path that this model could have drafted."""
        size, root = self.scheduler_config.page_size, sequence.computed
        self._write(sequence.pages, sequence.tokens[:root], root)
        token, _, depth, _, kv_offset, _, mask = node
        slots = [root + slot for slot in range(kv_offset + 1) if (2 * mask + 1) >> slot & 1]
        cells = [(sequence.pages[slot // size], slot % size) for slot in slots]
        self.memory[cells[-1]] = token
        path = [self.memory[cell] for cell in cells]
        assert (len(path), path[0], slots[-1]) == (depth + 1, sequence.tokens[-1], root + kv_offset)
        for position, (parent, child) in enumerate(itertools.pairwise(path), root + 1 + sampling.skipped):
            assert (child - next_token(sampling.seed, position, parent) + 4) % VOCAB < 8

    def _write(self, pages, tokens, computed, memory=None):
        if self.audit:
            memory = self.memory if memory is None else memory
            size = self.scheduler_config.page_size
            cells = [(pages[slot // size], slot % size) for slot in range(len(tokens))]
            assert [memory[cell] for cell in cells[:computed]] == tokens[:computed]
            memory.update(zip(cells[computed:], tokens[computed:], strict=True))


def deliver(message):
    return [(message, 0.0)]


class FaultyLink(SimulatedLink):
    """`tamper` and `tamper_request` may change a message, and return its copies with their delays."""

    def __init__(self, world, server, address, round_trip):
        super().__init__(world, server, 0, round_trip)
        self.address = address
        self.drafter = server.engine
        self.tamper = self.tamper_request = deliver
        self.sent = []

    def send(self, request):
        if self.connection is not None:
            self.sent.append(request)
            for copy, delay in self.tamper_request(request):
                super().send(copy, delay)

    def reply(self, reply):
        for copy, delay in self.tamper(reply) if self.connection is not None else ():
            super().reply(copy, delay)

    def forget(self):
        """Has the drafter lose all that it holds, between two of its steps."""
        self.server.inbox.put(functools.partial(self.drafter.drafter.forget, 0))

    def reconnect(self, connection):
        self.forget()
        self.connection = connection


class Simulation:
    """The test drives the target. By default its pass takes one second, whatever its size, and its host no time.

    `link` and `drafter` are the first of each. Drafters run by themselves from the first `step` on.
    """

    def __init__(
        self,
        mode,
        *,
        acceptance=0.8,
        draft_step=0.05,
        target_step=lambda nodes: 1.0,
        host_step=0.0,
        round_trip=0.0,
        batch=4,
        drafters=1,
        drafter_sizes=None,
        audit=False,
        options=None,
        overrides=PAPER,
        local_acceptance=0.8,
        local_step=0.05,
        turn_token=None,
        **sizes,
    ):
        options = EngineOptions(**options or {})
        buckets = tuple(2**power for power in range((4 * batch - 1).bit_length() + 1))
        config = SchedulerConfig(VOCAB, 1 << 15, 4, 1 << 15, batch, buckets[-1], 4, buckets)
        config = dataclasses.replace(config, **sizes)
        self.world = World()
        WORLDS.append(self.world)

        self.links = []
        draft_seconds = draft_step if callable(draft_step) else lambda _: draft_step
        for number in range(drafters):
            remote_config = dataclasses.replace(config, drafts=True, local=None, **drafter_sizes or {})
            runner = AuditedRunner(remote_config, self.world, draft_seconds, acceptance, audit)
            server = SimulatedServer(self.world, runner, None, options)
            self.links.append(FaultyLink(self.world, server, str(number), round_trip))
        if self.links:
            self.link = self.links[0]
            self.drafter = self.link.drafter
        self._unstarted = list(self.links)

        policy = ModePolicy(dataclasses.replace(overrides, mode=None if mode == "hybrid" else Mode(mode)), config)
        for bucket in config.buckets:
            policy.target_steps.seed(target_step(bucket), bucket)
        for requests in config.local_buckets if config.local else ():
            policy.local.passes.seed(local_step, requests)
        compression = Compression(options.draft_prompt_share, options.draft_prompt_cap)
        speculator = Speculator(self.links, policy, config, self.world.clock, compression)
        runner = AuditedRunner(config, self.world, target_step, local_acceptance, audit, host_step, local_step)
        self.target = Engine(runner, speculator, self.world.clock, options, turn_token)
        self.target.send_outputs = self._receive
        self.sessions = speculator.sessions
        self.stats = speculator.stats
        self.requests = []
        self.outputs = {}  # by request id
        self.committed = 0

    def add(self, prompt, new_tokens, engine=None, stop_ids=(), submission=0):
        sampling = SamplingMetadata(SamplingParams(), len(self.requests), len(prompt), frozenset(stop_ids))
        request = Request(len(self.requests), PagedSequence(list(prompt)), sampling, len(prompt) + new_tokens)
        request.submission = submission
        self.requests.append(request)
        (engine or self.target).add(request)
        for link in self.links:
            if link.drafter is engine:
                link.server.inbox.put(lambda: None)  # Wakes it.
        return request

    def submit(self, prompts, new_tokens):
        """As one submission, like a batch of prompts or the samples of one."""
        first = len(self.requests)
        return [self.add(prompt, new_tokens, submission=first + 1) for prompt in prompts]

    def fill(self):
        """A full batch of requests that won't end."""
        for index in range(self.target.runner.scheduler_config.max_running):
            self.add([index], 30_000)
        return self

    def step(self):
        """A round of the target, or a second of its idling."""
        while self._unstarted:
            self.world.spawn(self._unstarted.pop().server.serve)
        if not self.target.busy:
            self.world.sleep(1)
        self.target.step()

    def churn(self, rng, *, reused, own):
        """60 rounds of random arrivals and aborts. Returns the requests that were aborted.

        A prompt has under `reused` tokens of an earlier request's, and up to `own` new ones.
        """
        aborted = set()
        for _ in range(60):
            if rng.random() < 0.3:
                earlier = rng.choice(self.requests).sequence.tokens if self.requests else []
                prompt = earlier[: rng.randrange(reused)] + rng.choices(range(VOCAB), k=rng.randint(1, own))
                self.add(prompt, rng.randint(1, 28), stop_ids=rng.sample(range(VOCAB), rng.choice([0, 60])))
            if self.requests and rng.random() < 0.1:
                victim = rng.choice(self.requests[-6:])
                aborted |= set() if victim.finished else {victim}
                self.target.abort(victim)
            self.step()
        return aborted

    def rate(self, rounds):
        """The target's tokens a second over the next rounds."""
        committed, start = self.committed, self.world.now
        for _ in range(rounds):
            self.step()
        return (self.committed - committed) / (self.world.now - start)

    def _receive(self, outputs):
        for output in outputs:
            self.committed += len(output.tokens)
            self.outputs.setdefault(output.request_id, []).append(output)
