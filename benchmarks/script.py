"""What the benchmarks of a target and its drafter share: flags, prompts, cores and the exit status."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.tools.bench.datasets import read_dataset


def pair_parser(description: str | None, *, num_prompts: int, max_new_tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, help="a dataset, such as GSM8K's (default: our own few)")
    parser.add_argument("--category", help="only the prompts of this one, as in Spec-Bench")
    parser.add_argument("--num-prompts", type=int, default=num_prompts)
    parser.add_argument("--max-new-tokens", type=int, default=max_new_tokens)
    return parser


def chosen_prompts(args: argparse.Namespace) -> list[str]:
    if args.num_prompts < 1 or args.max_new_tokens < 2:
        raise InputError("there is nothing to time without one prompt and two new tokens")
    return [example.text for example in read_dataset(args.prompts, args.category)[: args.num_prompts]]


def run(main: Callable[[], bool]) -> None:
    """Exits with 1 if `main` says that a check failed, and 2 on an error."""
    try:
        sys.exit(0 if main() else 1)
    except SpectreError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
