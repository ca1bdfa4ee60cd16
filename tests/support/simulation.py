"""The real engine, on both sides, with a made-up model, link and clock."""

import dataclasses
import heapq
import itertools
import random

from spectre_jax.core.batch import RunnerOutput, SchedulerConfig
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import Request, SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.engine.engine import Engine
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.remote.compression import Compression
from spectre_jax.speculation.speculator import Speculator

VOCAB = 1000
PAPER = Overrides(draft_tokens=4, fan=1, width=0, looks_up=False)


def next_token(seed, position, previous):
    return hash((seed, position, previous)) // 7 % VOCAB


def plain_decoding(request):
    tokens = request.sequence.tokens[: request.sampling.prompt_len]
    while len(tokens) < request.max_len:
        tokens.append(next_token(request.sampling.seed, len(tokens), tokens[-1]))
    return tokens


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class FakeRunner:
    """Keeps tokens where the KV would be. With `audit`, each read checks that a sequence's pages hold its tokens."""

    def __init__(self, config, clock, seconds, acceptance=1.0, audit=False):
        self.scheduler_config, self.clock, self.seconds, self.acceptance, self.audit = (
            config,
            clock,
            seconds,
            acceptance,
            audit,
        )
        self.memory, self.calls, self.coin = {}, [], random.Random(0)

    def run(self, segments, meanwhile=lambda: None):
        nodes = sum(segment.nodes for segment in segments)
        assert 0 < nodes <= self.scheduler_config.step_nodes
        assert len(segments) <= self.scheduler_config.max_running
        assert sum(1 + len(each.draft) for each in segments if each.sampling) <= self.scheduler_config.verified_rows
        meanwhile()
        self._spend(self.seconds(nodes), segments)
        results = []
        for segment in segments:
            sequence, result, tree = segment.sequence, [], segment.draft
            assert len(sequence.pages) * self.scheduler_config.page_size >= segment.end + len(tree)
            while segment.sampling:
                previous = result[-1] if result else sequence.tokens[-1]
                result.append(next_token(segment.sampling.seed, segment.end + len(result), previous))
                if (-1, result[-1]) not in zip(tree.parents, tree.tokens, strict=True):
                    break
                tree = tree.pruned(nodes=len(tree), depth=len(tree), vocab_size=VOCAB, after=result[-1:])
            self._write(sequence, sequence.tokens[sequence.computed : segment.end] + result[:-1])
            results.append(RunnerOutput(result))
        return results

    def draft(self, jobs):
        self._spend(max(steps for *_, steps in jobs) * self.seconds(len(jobs)), "draft")
        drafts = []
        for sequence, sampling, steps in jobs:
            assert sequence.num_uncomputed == 1
            tokens = sequence.tokens[-1:]
            first = len(sequence.tokens) + sampling.skipped
            for position in range(first, first + steps):
                wrong = self.coin.random() >= self.acceptance
                tokens.append((next_token(sampling.seed, position, tokens[-1]) + wrong) % VOCAB)
            self._write(sequence, tokens[:-1])
            drafts.append(tokens[1:])
        return drafts

    def grow(self, expansions):
        """If its first guess is wrong, each of the others is right with 0.6 of that one's chance."""
        rows, second = sum(len(expansion.nodes) for expansion in expansions), 0.6 * self.acceptance
        assert 0 < rows <= self.scheduler_config.scored_rows
        self._spend(self.seconds(rows), "grow")
        chances = [self.acceptance, *((1 - self.acceptance) * second * (1 - second) ** rank for rank in range(3))]
        guesses = []
        for sequence, sampling, _, nodes in expansions:
            assert sequence.num_uncomputed == 1
            for node in nodes:
                self._write_node(sequence, sampling, node)
                right = next_token(sampling.seed, len(sequence.tokens) + sampling.skipped + node.depth, node.token)
                (rank,) = self.coin.choices(range(5), [*chances, max(0, 1 - sum(chances))])
                guesses.append([((right + at - rank) % VOCAB, chance) for at, chance in enumerate(chances)])
        return guesses

    def move(self, moves):
        if self.audit:
            size = self.scheduler_config.page_size
            self.memory.update({divmod(new, size): self.memory[divmod(old, size)] for old, new in moves})

    def _write_node(self, sequence, sampling, node):
        """The slots in its mask must hold a path that this model could have guessed."""
        if self.audit:
            self._write(sequence, [])
            size, root = self.scheduler_config.page_size, sequence.computed
            slots = [root + slot for slot in range(node.slot + 1) if node.mask >> slot & 1]
            cells = [(sequence.pages[slot // size], slot % size) for slot in slots]
            self.memory[cells[-1]] = node.token
            path = [self.memory[cell] for cell in cells]
            assert (len(path), path[0], slots[-1]) == (node.depth + 1, sequence.tokens[-1], root + node.slot)
            for position, (parent, child) in enumerate(itertools.pairwise(path), root + 1 + sampling.skipped):
                assert (child - next_token(sampling.seed, position, parent) + 4) % VOCAB < 8

    def _spend(self, seconds, what):
        self.calls.append((self.clock.now, self.clock.now + seconds, what))
        self.clock.now += seconds

    def _write(self, sequence, tokens):
        if self.audit:
            size = self.scheduler_config.page_size
            cells = [(sequence.pages[slot // size], slot % size) for slot in range(sequence.computed + len(tokens))]
            assert [self.memory[cell] for cell in cells[: sequence.computed]] == sequence.tokens[: sequence.computed]
            self.memory.update(zip(cells[sequence.computed :], tokens, strict=True))


def deliver(message):
    return [(message, 0.0)]


class SimulatedLink:
    """Runs a drafter on a clock of its own, which follows the target's.

    `tamper` and `tamper_order` may change a reply or an order, and return its copies with their delays.
    """

    def __init__(self, address, drafter, clock, round_trip):
        self.address, self.drafter, self.clock, self.round_trip = address, drafter, clock, round_trip
        self.connection, self.context_length = 1, drafter.runner.scheduler_config.context_length
        self.tamper = self.tamper_order = deliver
        self.orders, self._outbound, self._inbound, self._ties = [], [], [], itertools.count()
        self._remote = drafter.runner.clock

    def send(self, order):
        if self.connection is not None:
            self.orders.append(order)
            self._post(self._outbound, self.clock, self.tamper_order(order))

    def receive(self, timeout):
        deadline = self.clock.now + timeout
        while self._run_drafter(min(deadline, self._inbound[0][0]) if self._inbound else deadline):
            pass
        if self._inbound and self._inbound[0][0] <= deadline:
            arrival, _, reply = heapq.heappop(self._inbound)
            self.clock.now = max(self.clock.now, arrival)
            return reply, arrival
        self.clock.now = deadline
        return None

    def catch_up(self):
        while self._run_drafter(self.clock.now):
            pass

    def reconnect(self, connection):
        self.drafter.drafter.forget(0)
        self.connection, self._outbound, self._inbound = connection, [], []

    def _run_drafter(self, until):
        """Does the next thing that the drafter would start by then, if there is one."""
        remote = self._remote
        if not self.drafter.busy:
            remote.now = max(remote.now, min(until, self._outbound[0][0]) if self._outbound else until)
        if self._outbound and self._outbound[0][0] <= remote.now <= until:
            order = heapq.heappop(self._outbound)[-1]
            self.drafter.drafter.submit(0, order, lambda reply: self._post(self._inbound, remote, self.tamper(reply)))
        elif self.drafter.busy and remote.now <= until:
            self.drafter.step()
        else:
            return False
        return True

    def _post(self, queue, clock, copies):
        for message, delay in copies:
            heapq.heappush(queue, (clock.now + self.round_trip / 2 + delay, next(self._ties), message))


class Simulation:
    """By default a target pass takes one second, whatever its size. `link` and `drafter` are the first of each."""

    def __init__(
        self,
        mode,
        *,
        acceptance=0.8,
        draft_step=0.05,
        target_step=lambda nodes: 1.0,
        round_trip=0.0,
        batch=4,
        drafters=1,
        drafter_sizes=None,
        audit=False,
        options=None,
        overrides=PAPER,
        **sizes,
    ):
        options = EngineOptions(**options or {})
        buckets = tuple(2**power for power in range((4 * batch - 1).bit_length() + 1))
        config = dataclasses.replace(
            SchedulerConfig(VOCAB, 1 << 15, 4, 1 << 15, batch, buckets[-1], 4, buckets), **sizes
        )
        self.clock, self.links = Clock(), []
        draft_seconds = draft_step if callable(draft_step) else lambda _: draft_step
        for number in range(drafters):
            remote, remote_limits = Clock(), dataclasses.replace(config, drafts=True, **drafter_sizes or {})
            runner = FakeRunner(remote_limits, remote, draft_seconds, acceptance, audit)
            self.links.append(SimulatedLink(str(number), Engine(runner, None, remote, options), self.clock, round_trip))
        if self.links:
            self.link, self.drafter = self.links[0], self.links[0].drafter
        policy = ModePolicy(dataclasses.replace(overrides, mode=None if mode == "hybrid" else Mode(mode)), config)
        for bucket in config.buckets:
            policy.target_steps.seed(target_step(bucket), bucket)
        compression = Compression(options.draft_prompt_share, options.draft_prompt_cap)
        speculator = Speculator(self.links, policy, config, self.clock, compression)
        self.target = Engine(FakeRunner(config, self.clock, target_step, audit=audit), speculator, self.clock)
        self.sessions, self.stats, self.requests, self.committed = speculator.sessions, speculator.stats, [], 0
        self.target.send_outputs = self._count

    def _count(self, outputs):
        self.committed += sum(len(output.tokens) for output in outputs)

    def add(self, prompt, new_tokens, engine=None):
        sampling = SamplingMetadata(SamplingParams(), len(self.requests), len(prompt))
        request = Request(len(self.requests), PagedSequence(list(prompt)), sampling, len(prompt) + new_tokens)
        self.requests.append(request)
        (engine or self.target).add(request)
        return request

    def fill(self):
        """A full batch of requests that won't end."""
        for index in range(self.target.runner.scheduler_config.max_running):
            self.add([index], 30_000)
        return self

    def step(self):
        """A round of the target, or a second of its idling."""
        if not self.target.busy:
            self.clock.now += 1
        self.target.step()
        self.target._send_updates()  # Else the next round would, and a round's tokens would count late.
        for link in self.links:
            link.catch_up()

    def rate(self, rounds):
        """The target's tokens a second over the next rounds."""
        committed, start = self.committed, self.clock.now
        for _ in range(rounds):
            self.step()
        return (self.committed - committed) / (self.clock.now - start)
