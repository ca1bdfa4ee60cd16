"""Our plain decoding of any model against that of `transformers`, in float32 and in bfloat16.

python -m benchmarks.random_pair /tmp/pair --hybrid --no-target
python -m benchmarks.plain_decoding --model /tmp/pair/drafter

Every engine has all the cores, and decodes greedily. They take turns on each prompt, which is of random tokens.
"""

import argparse
import collections
import contextlib
import functools
import random
import time

import torch
import transformers

from benchmarks.compare_engines import Generate, hugging_face, stamped_answer
from benchmarks.script import run
from spectre_jax.config.options import EngineOptions
from spectre_jax.engine.build import build_engine


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--num-prompts", type=int, default=4)
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    args = parser.parse_args()
    options = EngineOptions(mode="plain", context_length=args.prompt_tokens + args.max_new_tokens + 1)
    with contextlib.closing(build_engine(args.model, options)) as engine:
        engines: dict[str, Generate] = {"ours": functools.partial(stamped_answer, engine)}
        engines |= {
            f"transformers, {dtype}": hugging_face(
                transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, dtype)), None
            )
            for dtype in ("float32", "bfloat16")
        }
        answers = collections.defaultdict[str, list[list[int]]](list)
        prefill, decode = (collections.defaultdict[str, float](float) for _ in range(2))
        for number in range(args.num_prompts):
            prompt = random.Random(number).choices(range(engine.scheduler_config.vocab_size), k=args.prompt_tokens)
            for name in list(engines)[:: -1 if number % 2 else 1]:
                start = time.monotonic()
                tokens, times = zip(*engines[name](prompt, args.max_new_tokens), strict=True)
                answers[name].append(list(tokens))
                prefill[name] += times[0] - start
                decode[name] += times[-1] - times[0]

    rates = {name: sum(len(each) - 1 for each in answers[name]) / decode[name] for name in engines}
    for name, rate in rates.items():
        print(
            f"{name}: decodes {rate:.2f} tokens/s, and ours is {rates['ours'] / rate:.2f}x that | prefills "
            f"{args.num_prompts * args.prompt_tokens / prefill[name]:.0f} tokens/s | "
            f"{'the same' if answers[name] == answers['ours'] else 'other'} tokens"
        )
    return answers["ours"] == answers["transformers, float32"]


if __name__ == "__main__":
    run(main)
