"""Sweeps of targets and drafters under load. The engines are real; the models, the links and the clock are not."""

import contextlib
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import EngineOutput, PagedSequence, Request, SamplingMetadata
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.speculator import Speculator
from spectre_jax.tools.bench.contenders import overrides_for
from spectre_jax.tools.bench.results import WARMUP_TOKENS, Method, Run, Sample, figures, speculation_figures
from spectre_jax.tools.simulate.costs import Cost, Step
from spectre_jax.tools.simulate.runner import SimulatedRunner
from spectre_jax.tools.simulate.server import SimulatedLink, SimulatedServer
from spectre_jax.tools.simulate.trace import Replay, Trace
from spectre_jax.tools.simulate.world import World


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The simulated servers: how many there are, what their steps cost, and the load on the drafters."""

    target: Cost
    drafter: Cost | None = None  # a remote one
    # The target as it would be started with no drafter, and with only the remote one. Each leaves more room for KV.
    plain_target: Cost | None = None
    remote_target: Cost | None = None
    round_trip: float = 0.0
    targets: int = 1
    drafters: int = 1  # Targets are assigned to them round robin.
    background_rate: float = 0.0  # requests a second, from each drafter's own users

    @property
    def devices(self) -> int:
        return self.targets * self.target.devices + (self.drafters * self.drafter.devices if self.drafter else 0)

    @property
    def has_drafter(self) -> bool:
        return bool(self.drafter or self.target.scheduler_config.local)

    def for_mode(self, mode: str) -> Self:
        """Leaves out the drafters that a mode of a sweep does not use."""
        target = {"plain": self.plain_target, "remote": self.remote_target}.get(mode) or self.target
        target = dataclasses.replace(target, host_seconds=self.target.host_seconds)
        return dataclasses.replace(self, target=target, drafter=None if mode == "local" else self.drafter)


class Pod:
    def __init__(
        self, layout: Layout, trace: Trace, overrides: Overrides | None, new_tokens: int, remote: Trace | None = None
    ) -> None:
        """Without `overrides`, the targets decode plainly. `remote` has other draft tokens for the same answers."""
        self.world = World()
        self.background: list[Sample] = []
        self._trace, self._new_tokens, self._unused_token = trace, new_tokens, trace.vocab_size
        if remote:
            self._unused_token = max(self._unused_token, remote.vocab_size)
        self._ids = itertools.count()
        self._receivers: dict[int, Callable[[EngineOutput], None]] = {}  # by request id
        self._drafters = [
            self._start(self._runner(cost, remote or trace), None)
            for cost in [layout.drafter] * layout.drafters
            if cost
        ]
        self._targets = [self._target(layout, number, overrides) for number in range(layout.targets)]
        for number, drafter in enumerate(self._drafters if layout.background_rate else ()):
            self.world.spawn(
                functools.partial(self._send_background, drafter, layout.background_rate, random.Random(number))
            )

    @property
    def drafter_busy_seconds(self) -> float:
        """Returns the device time that a drafter has used so far, as a mean over the drafters."""
        return sum(each.runner.busy_seconds for each in self._drafters) / max(1, len(self._drafters))

    @property
    def preemptions(self) -> float:
        """Counts the requests that have lost their KV so far, as a mean over the targets."""
        return sum(each.engine.status().preemptions for each in self._targets) / len(self._targets)

    def status(self) -> dict[str, Any]:
        """Returns the fields of the first target's `Status`."""
        return vars(self._targets[0].engine.status())

    def history(self, since: float) -> dict[str, Any]:
        return self._targets[0].engine.history(since)

    def load(self, answers: range, concurrency: int, new_tokens: int | None = None) -> list[Sample]:
        """Has each target serve these of the trace's answers, `concurrency` at a time, from an empty prefix cache."""
        samples: list[Sample] = []

        def send_next(server: SimulatedServer, queue: Iterator[int], finished: Sample | None = None) -> None:
            samples.extend([finished] if finished else [])
            if (index := next(queue, None)) is not None:
                self._send(server, index, new_tokens or self._new_tokens, functools.partial(send_next, server, queue))

        for number, server in enumerate(self._targets):
            server.engine.flush_cache()
            queue = (index + number * len(answers) for index in answers)
            for _ in range(concurrency):
                send_next(server, queue)
        self.world.run(until=lambda: len(samples) == len(answers) * len(self._targets))
        return samples

    def _runner(self, cost: Cost, trace: Trace) -> SimulatedRunner:
        config = dataclasses.replace(cost.scheduler_config, vocab_size=self._unused_token + MAX_FAN)
        model = Replay(trace, self._unused_token)
        return SimulatedRunner(model, dataclasses.replace(cost, scheduler_config=config), self.world)

    def _target(self, layout: Layout, number: int, overrides: Overrides | None) -> SimulatedServer:
        runner, speculator = self._runner(layout.target, self._trace), None
        if overrides:
            config = runner.scheduler_config
            policy = ModePolicy(overrides, config)
            for tokens in config.buckets:  # They are timed with no context, as in a warm-up.
                policy.target_steps.seed(layout.target.seconds(Step("decode", tokens, tokens, 0, 0)), tokens)
            if policy.local:
                for requests in config.local_buckets:
                    policy.local.passes.seed(runner.local_pass_seconds(requests), requests)
            drafters = self._drafters and [self._drafters[number % len(self._drafters)]]
            links = [SimulatedLink(self.world, drafter, number, layout.round_trip) for drafter in drafters]
            speculator = Speculator(links, policy, config, self.world.clock)
        return self._start(runner, speculator)

    def _start(self, runner: SimulatedRunner, speculator: Speculator | None) -> SimulatedServer:
        server = SimulatedServer(self.world, runner, speculator, EngineOptions())
        server.engine.send_outputs = self._deliver
        self.world.spawn(server.serve)
        return server

    def _deliver(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            self._receivers[output.request_id](output)

    def _send_background(self, drafter: SimulatedServer, rate: float, draw: random.Random) -> None:
        for index in itertools.count():
            self.world.sleep(draw.expovariate(rate))
            self._send(drafter, index, self._new_tokens, self.background.append)

    def _send(self, server: SimulatedServer, index: int, new_tokens: int, done: Callable[[Sample], None]) -> None:
        lap, answer = divmod(index, len(self._trace.answers))
        prompt, sample = list(self._trace.answers[answer].prompt), Sample(start=self.world.now)
        tenant = b"lap %d" % lap  # Or a short trace would find its prompts cached, and its answers looked up.

        def emit(output: EngineOutput) -> None:
            sample.passes = 0 if sample.passes is None else sample.passes + 1
            sample.advance(self.world.now, sample.tokens + len(output.tokens))
            if output.finish_reason:
                done(sample)

        sampling = SamplingMetadata(SamplingParams(), index, len(prompt))
        request = Request(next(self._ids), PagedSequence(prompt, tenant=tenant), sampling, len(prompt) + new_tokens)
        self._receivers[request.id] = emit
        server.inbox.put(functools.partial(server.engine.add, request))


def predict(
    layout: Layout,
    trace: Trace,
    method: Method,
    modes: Sequence[str],
    batches: list[int],
    overrides: Overrides,
    remote: Trace | None = None,
) -> Iterator[Run]:
    """Yields a run for each batch size and mode. `remote` is the remote drafter's trace, if it has its own."""
    for batch, turns in method.turns(batches).items():
        for mode in modes:
            config = layout.target.scheduler_config
            chosen = None if mode == "plain" or config.draft_tokens == 1 else overrides_for(mode, overrides, config)
            used = layout.for_mode(mode)
            pod = Pod(used, trace, chosen, method.max_new_tokens, remote)
            with contextlib.closing(pod.world):
                yield _run(pod, used, method, turns, Run(mode=mode, batch=batch))


def _run(pod: Pod, layout: Layout, method: Method, turns: list[range], run: Run) -> Run:
    sizes = layout.target.scheduler_config
    devices = layout.targets * layout.target.devices if run.mode == "plain" else layout.devices
    pod.load(method.warmup, run.batch, min(WARMUP_TOKENS, method.max_new_tokens))
    for numbers in turns:
        start, busy, preemptions = pod.world.now, pod.drafter_busy_seconds, pod.preemptions
        pod.background.clear()
        before = pod.status()
        found = figures(pod.load(numbers, run.batch), pod.background)
        found |= speculation_figures(before, pod.status(), len(numbers) * method.max_new_tokens)
        found["throughput_per_device"] = found["throughput"] / devices
        found["kv_tokens"] = sizes.num_pages * sizes.page_size
        found["preemptions"] = pod.preemptions - preemptions
        found["throughput"] /= layout.targets  # It is reported for each target.
        if layout.drafter:
            found["drafter_busy"] = (pod.drafter_busy_seconds - busy) / (pod.world.now - start)
        run.add(found, pod.history(start))
    return run
