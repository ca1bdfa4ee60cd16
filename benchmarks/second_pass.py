"""Answers some prompts twice, with two seeds, by lookup alone, and compares tokens and speed with plain decoding.

The first pass has only its own text and other prompts' answers to draft from. The second has the first's answers too.

python -m benchmarks.second_pass
python -m benchmarks.second_pass --temperatures 0 0.6 1 --prompts gsm8k_test.jsonl
"""

import argparse
import contextlib
import dataclasses
import itertools
from pathlib import Path

from benchmarks.contenders import Contenders
from benchmarks.script import chosen_prompts, run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.frontend.chat import encode_question
from spectre_jax.frontend.generation import stream
from spectre_jax.frontend.meter import Meter
from spectre_jax.speculation.proposer import RoundStats

_MODES = ("plain", "ngram")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompts", type=Path, help="a dataset, such as GSM8K's (default: our own few)")
    parser.add_argument("--category", help="only the prompts of this one, as in Spec-Bench")
    parser.add_argument("--num-prompts", type=int, default=3)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.6], help="at 0, the answers repeat")
    return parser.parse_args()


def _pass(contenders: Contenders, jobs: list[tuple[list[int], SamplingParams]], title: str) -> bool:
    """The modes take turns on each prompt, so that a noisy machine slows them alike. Prefill is not timed."""
    meters, same = {mode: Meter() for mode in _MODES}, True
    for number, job in enumerate(jobs):
        outputs = []
        for mode in _MODES[:: -1 if number % 2 else 1]:
            contenders.use(mode, RoundStats(), keep_answers=True)
            *_, generation = meters[mode].watch(stream(contenders.target, [job]))
            outputs.append(generation.output_ids)
        same &= outputs[0] == outputs[1]

    plain, lookup = meters["plain"], meters["ngram"]
    ratio = f"{lookup.rate / plain.rate:.2f}x" if plain.rate else "-"
    print(
        f"{title}: {ratio} | {lookup.tokens} tokens | {lookup.rate:.2f} tokens/s, and {plain.rate:.2f} plain"
        f" | {lookup.tokens_per_pass:.2f} tokens per pass",
        flush=True,
    )
    return same


def main() -> bool:
    args = _arguments()
    settings = [SamplingParams(temperature=each, max_new_tokens=args.max_new_tokens) for each in args.temperatures]
    texts, seeds, same = chosen_prompts(args), itertools.count(1), True
    # Small chunks mean fewer buckets, for a shorter wait.
    options = EngineOptions(speculative_algorithm="NGRAM", max_running_requests=1, chunked_prefill_size=32)
    with contextlib.ExitStack() as stack:
        contenders = Contenders(args.model, options, stack)
        prompts = [encode_question(contenders.target.tokenizer, text) for text in texts]
        for run_number, params in enumerate(settings):
            salt = str(run_number)  # No temperature drafts from another's answers.
            for name in ("first", "second"):
                jobs = [(prompt, dataclasses.replace(params, seed=next(seeds), cache_salt=salt)) for prompt in prompts]
                same &= _pass(contenders, jobs, f"Temperature {params.temperature}, {name} pass")
    print("The tokens are the same." if same else "TOKENS DIFFER")
    return same


if __name__ == "__main__":
    run(main)
