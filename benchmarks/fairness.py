"""Times a short request that arrives behind a long prompt, or behind many samples, over HTTP.

The large request runs alone and with the short one, in turns. It fails unless the short one's first token takes at
most a tenth of the large one's time, and the large one is at most a tenth slower for it.

python -m benchmarks.fairness
"""

import argparse
import concurrent.futures
import contextlib
import random
import statistics
import time

from benchmarks.script import run
from benchmarks.server_process import ServerProcess
from spectre_jax.core.errors import check_int

_GOAL = 0.1
_SHORT_TOKENS = 8
_ARRIVAL = 0.2  # of the large request's time, after which the short one is sent


def _arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other flags go to the server.",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=8000, help="of the long prompt")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--sample-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    return parser.parse_known_args()


def _seconds(server: ServerProcess, prompt_tokens: int, samples: int = 1, new_tokens: int = 1) -> float:
    """Times one request. Its prompt is random, so none of it is cached."""
    settings = {"n": samples, "max_new_tokens": new_tokens, "top_k": 20, "ignore_eos": True}
    body = {"input_ids": random.choices(range(256), k=prompt_tokens), "sampling_params": settings}
    start = time.perf_counter()
    server.call("/generate", body)
    return time.perf_counter() - start


def _compare(server: ServerProcess, title: str, large: tuple[int, ...], repeats: int) -> bool:
    turns = []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for _ in range(repeats):
            alone = _seconds(server, *large)
            running = pool.submit(_seconds, server, *large)
            time.sleep(_ARRIVAL * alone)
            short = _seconds(server, _SHORT_TOKENS)
            turns.append((alone, running.result(), short))
    alone, beside, short = map(statistics.median, zip(*turns, strict=True))
    print(
        f"{title}: the short one takes {short:.3f} s, {short / beside:.3f} of its {beside:.2f} s"
        f" | that is {beside / alone:.2f}x its {alone:.2f} s alone",
        flush=True,
    )
    return short <= _GOAL * beside and beside <= (1 + _GOAL) * alone


def main() -> bool:
    args, flags = _arguments()
    check_int("--repeats", args.repeats, 1)
    cases = {
        f"A prompt of {args.prompt_tokens} tokens": (args.prompt_tokens,),
        f"{args.samples} samples of {args.sample_tokens} tokens": (_SHORT_TOKENS, args.samples, args.sample_tokens),
    }
    with contextlib.closing(ServerProcess("--model", args.model, *flags)) as server:
        _seconds(server, _SHORT_TOKENS)
        met = [_compare(server, title, large, args.repeats) for title, large in cases.items()]
    return all(met)


if __name__ == "__main__":
    run(main)
