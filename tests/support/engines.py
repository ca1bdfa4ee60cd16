"""Real engines, at sizes that compile quickly."""

import contextlib
import dataclasses
import functools
import random
import time
from unittest import mock

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.request import PagedSequence
from spectre_jax.engine.build import build_engine
from spectre_jax.frontend.generation import stream
from spectre_jax.runner import sizing
from spectre_jax.runner.model_runner import ModelRunner
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import RoundStats

SMALL = dict(max_running_requests=4, chunked_prefill_size=16, speculative_num_draft_tokens=4)
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
TUNED = dict(speculative_num_draft_tokens=None, speculative_branches=None)


class CompiledOnDemand(dict):
    """Stands in for a `Compilation`, and for its result."""

    def __init__(self, compile_keys):
        self._compile_keys = compile_keys

    def __missing__(self, key):
        self.update(self._compile_keys([key]).result())
        return self[key]

    def __bool__(self):
        return True

    def result(self, **_):
        return self

    def close(self):
        pass


@contextlib.contextmanager
def compiling_on_demand():
    """An engine that is built in here skips its warm-up, and compiles only the programs that the test comes to use."""
    compile_keys = ProgramSet.compile

    def compile_later(programs, keys=None):
        return CompiledOnDemand(functools.partial(compile_keys, programs))

    def constant(seconds, sizes):
        return lambda runner: dict.fromkeys(getattr(runner.scheduler_config, sizes), seconds)

    times = dict(time_passes=constant(1e-3, "buckets"), time_local_passes=constant(1e-4, "local_buckets"))
    with (
        mock.patch.object(ProgramSet, "compile", compile_later),
        mock.patch.multiple(ModelRunner, warm_up=lambda _: None, **times),
    ):
        yield


@contextlib.contextmanager
def taking_any_link():
    """An engine that is built in here has room for remote trees, though its options name no remote drafter."""
    with mock.patch.object(sizing, "SchedulerConfig", lambda **sizes: SchedulerConfig(**sizes | dict(has_remote=True))):
        yield


def deploy(model, draft_port=None, warm=None, **options):
    """An engine is `warm`, as a user's is, by default only where a slow step could change what it does."""
    address, options = None if draft_port is None else ("127.0.0.1", draft_port), EngineOptions(**SMALL | options)
    if warm is None:
        warm = address or options.drafter or (options.speculation.enabled and options.mode != "ordinary")
    with contextlib.nullcontext() if warm else compiling_on_demand():
        return build_engine(model, options, draft_address=address)


@contextlib.contextmanager
def pair(target_model, draft_model, drafter_options=None, warm=True, **options):
    """A target and its drafter, over gRPC but in this process, so that a test can look inside both.

    It uses the paper's method, unless `options` has TUNED. A pair that isn't `warm` needs a patient target.
    """
    with contextlib.closing(deploy(draft_model, draft_port=0, warm=warm, **drafter_options or {})) as drafter:
        options = dict(mode="ordinary", drafter=f"127.0.0.1:{drafter.draft_port}", speculative_branches=0) | options
        with contextlib.closing(deploy(target_model, warm=warm, **options)) as target:
            yield target, drafter


def set_mode(target, mode):
    """Returns fresh statistics for what follows.

    A tiny target is no slower than its drafter or its host, so the hybrid would decode plainly. It is given the
    times of a real pair instead.
    """
    policy, engine = target.policy, target.loop.engine
    policy.overrides = dataclasses.replace(policy.overrides, mode=None if mode == "hybrid" else Mode(mode))
    drafters = engine.speculator.drafters
    times = [(policy.target_steps, "estimate", 0.01), (drafters, "step_seconds", 0.001), (drafters, "round_trip", 0)]
    times += [(timings, "estimate", 0.001) for timings in policy.host_steps.values()]
    for owner, method, seconds in times:
        vars(owner).pop(method, None)
        if mode == "hybrid":
            setattr(owner, method, lambda *_, seconds=seconds: seconds)
    stats = engine.stats = engine.speculator.stats = RoundStats()
    return stats


def complete(deployment, jobs):
    finished = {g.index: g.completion() for g in stream(deployment, jobs) if g.finish_reason}
    return [finished[index] for index in range(len(jobs))]


def answers(deployment, jobs):
    """All that must not depend on speculation."""
    return [(c.output_ids, c.text, c.finish_reason, c.prompt_tokens) for c in complete(deployment, jobs)]


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def assert_every_page_free(*deployments):
    for engine in (deployment.loop.engine for deployment in deployments):
        eventually(lambda engine=engine: not engine.busy and engine.pool.free_pages == engine.pool.num_pages, 20)


@contextlib.contextmanager
def pool_of(engine, pages):
    """Leaves an idle engine only so many pages. A pool of another size would need programs of its own."""
    eventually(lambda: not engine.busy)
    ballast = PagedSequence([])
    assert engine.pool.reserve(ballast, (engine.pool.num_pages - pages) * engine.runner.scheduler_config.page_size)
    try:
        yield
    finally:
        eventually(lambda: not engine.busy)
        engine.pool.release(ballast)
