"""The child of `host_time`, which runs against either checkout. It answers each batch size with a line of JSON."""

import json
import math
import random
import statistics
import sys
import threading
import time

from spectre_jax import LLM, SamplingParams

_NEW_TOKENS = 60


def link_seconds() -> float:
    """The CPU time of the threads that receive a drafter's replies."""
    idents = [thread.ident for thread in threading.enumerate() if thread.name == "spectre-link"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in idents if ident)


def measure(llm: LLM, batch: int) -> dict[str, float]:
    """Medians over the steps that have a full batch."""
    engine = llm._deployment.loop.engine
    step, samples = engine.step, []

    def timed_step() -> None:
        link_start, start = link_seconds(), time.thread_time()
        step()
        seconds = time.thread_time() - start
        if engine.status().running == batch:
            samples.append((seconds, link_seconds() - link_start))

    llm._deployment.loop.flush_cache().result()  # Prompts repeat, and must not be looked up.
    vars(engine)["step"] = timed_step
    prompts = [random.Random(seed).choices(range(256), k=4) for seed in range(batch)]
    completions = llm.generate(prompts, SamplingParams(temperature=0, max_new_tokens=_NEW_TOKENS, ignore_eos=True))
    del vars(engine)["step"]
    on_engine, on_link = map(statistics.median, zip(*samples, strict=True))
    tokens = batch * (_NEW_TOKENS - 1) / sum(each.spec_verify_ct for each in completions)
    return {"engine": on_engine, "link": on_link, "tokens": tokens}


def pin_overlap(llm: LLM, overlaps: bool) -> None:
    """It changes nothing in an engine that can't overlap rounds."""
    engine = llm._deployment.loop.engine

    def can_run_ahead(_: object) -> bool:
        if overlaps and engine.speculator:
            engine.speculator._remote.wait_until(math.inf, engine.stats)
        return overlaps and engine.scheduler.reserve_ahead()

    vars(engine)["_can_run_ahead"] = can_run_ahead


def main() -> None:
    options = json.loads(sys.argv[1])
    overlaps = options.pop("overlaps")
    with LLM(**options, progress=False) as llm:
        pin_overlap(llm, overlaps)
        for line in sys.stdin:
            print(json.dumps(measure(llm, int(line))), flush=True)


if __name__ == "__main__":
    main()
