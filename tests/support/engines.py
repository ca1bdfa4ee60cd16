"""Real engines, at sizes that compile quickly."""

import contextlib
import dataclasses
import random
import time

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.request import PagedSequence
from spectre_jax.engine.build import build_engine
from spectre_jax.frontend.generation import stream
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.proposer import RoundStats

SMALL = dict(max_running_requests=4, chunked_prefill_size=16, speculative_num_draft_tokens=4)
SMALL_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
TUNED = dict(speculative_num_draft_tokens=None, speculative_branches=None)


def deploy(model, draft_port=None, **options):
    address = None if draft_port is None else ("127.0.0.1", draft_port)
    return build_engine(model, EngineOptions(**SMALL | options), draft_address=address)


@contextlib.contextmanager
def pair(target_model, draft_model, drafter_options=None, **options):
    """A target and its drafter, over gRPC but in this process, so that a test can look inside both.

    It uses the paper's method, unless `options` has TUNED.
    """
    with contextlib.closing(deploy(draft_model, draft_port=0, **drafter_options or {})) as drafter:
        options = dict(mode="ordinary", drafter=f"127.0.0.1:{drafter.draft_port}", speculative_branches=0) | options
        with contextlib.closing(deploy(target_model, **options)) as target:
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
