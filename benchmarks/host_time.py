"""The host's work for one step.

python -m benchmarks.host_time

It is the CPU time of the engine's thread, whether the device waits for it or not. The thread that decodes the
drafter's replies is shown apart. The models are tiny.

A tiny target's pass ends before its drafter's reply, so rounds would not overlap. Unless `--serial` is given, the
engine is made to overlap them, as it would with a drafter that keeps up.
"""

import argparse
import contextlib
import math
import random
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.http_streams import TINY_SIZES
from benchmarks.script import run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import check_int
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import RunningEngine, build_engine
from spectre_jax.engine.engine import Engine
from spectre_jax.frontend.generation import stream
from tests.support.checkpoints import write_checkpoint

_NEW_TOKENS = 60
_PARALLEL = {"mode": "parallel", "speculative_num_draft_tokens": 4}
_CASES: dict[str, dict[str, Any]] = {
    "plain": {"mode": "plain"},
    "chains": _PARALLEL | {"speculative_branches": 0},
    "trees": _PARALLEL | {"speculative_eagle_topk": 4, "speculative_branches": 3},
}


class Turn(NamedTuple):
    engine_seconds: float
    link_seconds: float
    tokens_per_pass: float


def _link_seconds() -> float:
    """Returns the CPU time of the threads that receive a drafter's replies."""
    idents = [thread.ident for thread in threading.enumerate() if thread.name == "spectre-link"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in idents if ident)


def _take_turn(target: RunningEngine, batch: int) -> Turn:
    """Decodes one batch, and returns the medians over the steps in which all of it ran."""
    engine = target.loop.engine
    step, samples = engine.step, []

    def timed_step() -> None:
        link_start, start = _link_seconds(), time.thread_time()
        step()
        seconds = time.thread_time() - start
        if engine.status().running == batch:
            samples.append((seconds, _link_seconds() - link_start))

    target.loop.flush_cache().result()  # Prompts repeat, and must not be looked up.
    vars(engine)["step"] = timed_step
    params = SamplingParams(temperature=0, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    prompts = [(random.Random(seed).choices(range(256), k=4), params) for seed in range(batch)]
    finished = [each for each in stream(target, prompts) if each.finish_reason]
    del vars(engine)["step"]
    on_engine, on_link = map(statistics.median, zip(*samples, strict=True))
    passes = sum(each.completion().spec_verify_ct for each in finished)
    return Turn(on_engine, on_link, batch * (_NEW_TOKENS - 1) / passes)


def _pin_overlap(engine: Engine, overlaps: bool) -> None:
    """Makes the engine overlap every round that it can, or none."""

    def can_run_ahead(_: object) -> bool:
        if overlaps and engine.speculator:
            engine.speculator._remote.wait_until(math.inf, engine.stats)
        return overlaps and engine.scheduler.reserve_ahead()

    engine._can_run_ahead = can_run_ahead  # type: ignore[method-assign, assignment]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=list(_CASES))
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 128])
    parser.add_argument("--serial", action="store_true", help="never overlap rounds")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    check_int("--batches", min(args.batches), 1)
    check_int("--turns", args.turns, 1)

    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint(Path(folder, "large"), **TINY_SIZES)
        drafter = write_checkpoint(Path(folder, "small"), noise=0.04, **TINY_SIZES)
        sizes: dict[str, Any] = {"max_running_requests": max(args.batches), "chunked_prefill_size": 512}
        for case in args.cases:
            options = EngineOptions(draft_model=drafter, **sizes, **_CASES[case])
            with contextlib.closing(build_engine(model, options)) as target:
                _pin_overlap(target.loop.engine, not args.serial)
                _take_turn(target, 1)  # Untimed, as a warm-up.
                for batch in args.batches:
                    turns = [_take_turn(target, batch) for _ in range(args.turns)]
                    on_engine, on_link, tokens = map(statistics.median, zip(*turns, strict=True))
                    times = f"engine {on_engine * 1e3:.2f} ms, link {on_link * 1e3:.2f} ms"
                    print(f"{case}, batch {batch}: {times}, {tokens:.2f} tokens a pass", flush=True)
    return True


if __name__ == "__main__":
    run(main)
