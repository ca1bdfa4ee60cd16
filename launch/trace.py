"""`spectre trace`."""

import argparse

from launch.arguments import engine_options
from spectre_jax.core.errors import check_int
from spectre_jax.core.params import SamplingParams
from spectre_jax.tools.bench.datasets import read_dataset
from spectre_jax.tools.bench.files import new_file
from spectre_jax.tools.simulate.recording import record


def run(args: argparse.Namespace) -> None:
    check_int("num_prompts", args.num_prompts, 1)
    check_int("max_new_tokens", args.max_new_tokens, 2)
    examples = read_dataset(args.dataset, args.category)[: args.num_prompts]
    params = SamplingParams(temperature=args.temperature, max_new_tokens=args.max_new_tokens)
    with new_file(args.output) as file:
        trace = record(args.model, engine_options(args), examples, params, raw=args.raw)
        print(trace.model_dump_json(), file=file)
    tokens = len(trace.answers) * trace.new_tokens
    if trace.acceptance is None:
        print(f"Recorded {tokens} tokens with no drafter. They can simulate lookup, or plain decoding.")
    elif trace.head:
        for name, tallies in (("depth", trace.head.by_depth), ("rank", trace.head.by_rank)):
            print(f"Accepted, by {name}: " + ", ".join(f"{each.accepted}/{each.tried}" for each in tallies))
    else:
        print(f"The drafter's first guess was right for {trace.acceptance:.1%} of {tokens} tokens.")
