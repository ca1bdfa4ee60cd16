"""Serves batches through the whole engine, and times the device's steps without asking the engine."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import math
import queue
import time
from collections.abc import Iterator
from typing import Any

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Batch, Call
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import EngineOutput, PagedSequence, Request, SamplingMetadata
from spectre_jax.engine.engine import Engine
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.models.decoder import Decoder
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.programs import passes
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.results import PendingStep
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.runner.worker import ModelWorker
from spectre_jax.tools.bench.timeline import Pace, TimedStep, steady_pace
from spectre_jax.tools.check.workload import Load

_QWEN3_SAMPLING = SamplingParams(temperature=0.6, top_k=20, top_p=0.95)


@dataclasses.dataclass(slots=True)
class _Watch:
    queued: float
    decodes: int
    seen_by_watcher: concurrent.futures.Future[float]
    seen_by_engine: float = math.inf


class _TimedWorker(ModelWorker):
    pass_queued = 0.0

    def call(self, call: Call) -> Any:
        if call.program == passes.logits.name:  # It comes straight after the pass.
            self.pass_queued = time.monotonic()
        return super().call(call)


class _WatchedRunner(ModelRunner):
    """A step is ready when either of two threads first sees it so.

    The watcher sees a step that ends while the engine is busy. When both wait, the engine may win the GIL, and keep it
    through the very gap that is being measured.
    """

    def __init__(self, worker: _TimedWorker, watcher: concurrent.futures.Executor) -> None:
        super().__init__(worker)
        self._watcher = watcher
        self._watches: dict[Batch, _Watch] = {}
        self._worker = worker

    def dispatch(self, batch: Batch) -> PendingStep:
        step = super().dispatch(batch)
        seen = self._watcher.submit(self._time_when_ready, step)
        self._watches[batch] = _Watch(self._worker.pass_queued, len(batch.decodes), seen)
        return step

    def wait(self, step: PendingStep) -> None:
        self._watches[step.batch].seen_by_engine = self._time_when_ready(step)

    def timeline(self) -> list[TimedStep]:
        return [
            TimedStep(watch.queued, min(watch.seen_by_watcher.result(), watch.seen_by_engine), watch.decodes)
            for watch in list(self._watches.values())
        ]

    def _time_when_ready(self, step: PendingStep) -> float:
        super().wait(step)
        return time.monotonic()


def serve_batches(model: Decoder, load: Load) -> Iterator[tuple[int, Pace]]:
    """Decodes plainly, with Qwen3's sampling settings. A batch is smaller than asked if its KV doesn't fit."""
    config, numbers = _scheduler_config(model, load), itertools.count()
    with concurrent.futures.ThreadPoolExecutor(1) as watcher:
        runner = _WatchedRunner(_TimedWorker(ProgramSet(model, config)), watcher)
        runner.warm_up()
        with contextlib.closing(EngineLoop(Engine(runner, None, time.monotonic))) as loop:
            for batch in dict.fromkeys(min(batch, config.max_running) for batch in load.batches):
                earlier = len(runner.timeline())
                _run_to_the_end(loop, [_request(next(numbers), load) for _ in range(batch)])
                yield batch, steady_pace(runner.timeline()[earlier:], batch)


def _scheduler_config(model: Decoder, load: Load) -> SchedulerConfig:
    """Leaves room for every request to its end, so that none is preempted, and has few buckets to compile."""
    longest, most = load.context + load.new_tokens, max(load.batches)
    options = EngineOptions(
        max_running_requests=most,
        chunked_prefill_size=most,
        context_length=longest,
        mem_fraction_static=0.8,  # The earlier checks may have left the memory in pieces.
    )
    config = choose_scheduler_config(model, options)
    fitting = min(most, config.num_pages // math.ceil(longest / config.page_size))
    buckets = tuple(sorted({config.bucket(min(batch, fitting)) for batch in load.batches}))
    return dataclasses.replace(config, max_running=fitting, prefill_chunk=fitting, buckets=buckets)


def _request(index: int, load: Load) -> Request:
    """Its context's KV is left as zeros, which take as long to read and spare the prefill."""
    sequence = PagedSequence([index] * load.context, load.context - 1)
    sampling = SamplingMetadata(_QWEN3_SAMPLING, seed=index, prompt_len=load.context)
    return Request(index, sequence, sampling, load.context + load.new_tokens)


def _run_to_the_end(loop: EngineLoop, requests: list[Request]) -> None:
    events: queue.SimpleQueue[list[EngineOutput] | SpectreError] = queue.SimpleQueue()
    loop.send_outputs = events.put
    loop.on_stop = events.put
    loop.submit(requests)
    running = len(requests)
    while running:
        event = events.get()
        if isinstance(event, SpectreError):
            raise event
        for output in event:
            if output.error:
                raise output.error
            running -= output.finish_reason is not None
