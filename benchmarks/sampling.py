"""What sampling and a repetition penalty cost, on a model so small that little else does.

python -m benchmarks.sampling

The model is a random Qwen3 with the real vocabulary. The settings take turns, and speeds leave out prefill.
"""

import argparse
import dataclasses
import random
import statistics
import tempfile
import time

from spectre_jax import LLM, SamplingParams
from tests.support.checkpoints import write_checkpoint

VOCAB_SIZE = 151_936
SHORT_CONTEXT = 8
GREEDY = SamplingParams(temperature=0, ignore_eos=True)
SAMPLED = dataclasses.replace(GREEDY, temperature=0.6, top_k=20, top_p=0.95, seed=0)
PENALIZED = dataclasses.replace(GREEDY, repetition_penalty=1.1)


def decode_rate(llm: LLM, prompts: list[list[int]], params: SamplingParams, steps: int) -> float:
    """Returns tokens a second, less the prefill, which is timed by a run that stops at its first token."""

    def seconds(new_tokens: int) -> float:
        start = time.perf_counter()
        llm.generate(prompts, dataclasses.replace(params, max_new_tokens=new_tokens))
        return time.perf_counter() - start

    return len(prompts) * steps / (seconds(1 + steps) - seconds(1))


def compare(llm: LLM, args: argparse.Namespace, context: int, name: str, params: SamplingParams) -> None:
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB_SIZE), k=context) for _ in range(args.batch)]
    # This puts the prompts in the prefix cache, so that the prefill to take off is short and steady.
    llm.generate(prompts, dataclasses.replace(GREEDY, max_new_tokens=1))
    greedy, other = [], []
    for _ in range(args.turns):
        greedy.append(decode_rate(llm, prompts, GREEDY, args.steps))
        other.append(decode_rate(llm, prompts, params, args.steps))
    ratio = statistics.median(ours / base for ours, base in zip(other, greedy, strict=True))
    print(f"At batch {args.batch} and a context of {context}:")
    print(f"  greedy: {statistics.median(greedy):.0f} tokens/s")
    print(f"  {name}: {statistics.median(other):.0f} tokens/s, {ratio:.2f}x greedy")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=2000, help="for the repetition penalty")
    parser.add_argument("--steps", type=int, default=48, help="decode steps in each turn")
    parser.add_argument("--turns", type=int, default=5)
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("every option must be at least 1")
    longest = max(args.context, SHORT_CONTEXT) + args.steps + 2
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=longest)
        with LLM(folder, max_running_requests=args.batch, progress=False) as llm:
            compare(llm, args, SHORT_CONTEXT, "temperature 0.6, top-k 20, top-p 0.95", SAMPLED)
            compare(llm, args, args.context, "repetition penalty 1.1", PENALIZED)


if __name__ == "__main__":
    main()
