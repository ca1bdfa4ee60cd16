"""Times the first tokens of many samples of one prompt, against the first token of one sample.

The two take turns, each on a prompt that is not cached. It fails if the ratio of their medians is above 1.3.

python -m benchmarks.shared_prefill
python -m benchmarks.shared_prefill --page-size 128 --chunked-prefill-size 1024
"""

import argparse
import contextlib
import random
import statistics
import time

from benchmarks.script import run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import check_int
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import RunningEngine, build_engine
from spectre_jax.frontend.generation import stream

_GOAL = 1.3


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--page-size", type=int)
    parser.add_argument("--chunked-prefill-size", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    return parser.parse_args()


def _seconds(engine: RunningEngine, prompt: list[int], samples: int) -> float:
    jobs = [(prompt, SamplingParams(temperature=1.0, seed=seed, max_new_tokens=1)) for seed in range(samples)]
    start = time.perf_counter()
    for _ in stream(engine, jobs):
        pass
    return time.perf_counter() - start


def main() -> bool:
    args = _arguments()
    check_int("--repeats", args.repeats, 1)
    check_int("--samples", args.samples, 2)
    options = EngineOptions(
        max_running_requests=args.samples, page_size=args.page_size, chunked_prefill_size=args.chunked_prefill_size
    )
    rng = random.Random(0)
    times: dict[int, list[float]] = {1: [], args.samples: []}
    with contextlib.closing(build_engine(args.model, options)) as engine:
        config = engine.scheduler_config
        for _ in range(args.repeats):
            for samples, seconds in times.items():
                prompt = rng.choices(range(config.vocab_size), k=args.prompt_tokens)
                seconds.append(_seconds(engine, prompt, samples))
    one, many = map(statistics.median, times.values())
    print(
        f"{args.samples} samples of {args.prompt_tokens} tokens: {many / one:.2f}x | {many:.3f} s, and {one:.3f} s for"
        f" one | pages of {config.page_size}, chunks of {config.prefill_chunk}"
    )
    return many / one <= _GOAL


if __name__ == "__main__":
    run(main)
