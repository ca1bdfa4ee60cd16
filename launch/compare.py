"""`spectre compare`."""

import argparse
import asyncio
import contextlib
import os

from launch.reports import ReportFiles, describe_command
from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.tools.bench import servers
from spectre_jax.tools.bench.client import Client
from spectre_jax.tools.bench.comparison import Question, Recording, compare, side
from spectre_jax.tools.bench.datasets import fit, read_dataset
from spectre_jax.tools.bench.files import new_file


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    with contextlib.ExitStack() as stack:
        files = ReportFiles(args, stack)
        record = args.record and stack.enter_context(new_file(args.record))
        reference = Recording.read(args.reference_file) if args.reference_file else asyncio.run(_ask_reference(args))
        if record:
            print(reference.model_dump_json(), file=record, flush=True)
        if not args.url:
            print(f"Recorded {len(reference.answers)} answers of {side(reference).describe()}")
            return 0
        if args.max_new_tokens not in (None, reference.max_new_tokens):
            raise InputError(f"{args.reference_file} was recorded with --max-new-tokens {reference.max_new_tokens}")
        if args.reference_file and args.dataset and _texts(args) != [each.text for each in reference.questions]:
            raise InputError(f"{args.reference_file} was recorded with other prompts; leave out --dataset to use those")
        comparison = compare(asyncio.run(_ask_ours(args, reference)), reference, args.tolerance)
        comparison.about |= describe_command(args)
        files.write(comparison)
        print(*(f"{name}: {value}" for name, value in comparison.about.items()), "", sep="\n")
        print(*(each.describe() for each in comparison.divergences), *comparison.summary(), sep="\n")
        for warning in comparison.warnings:
            print(f"WARNING: {warning}")
        return 0 if comparison.agree else 1


def _check_flags(args: argparse.Namespace) -> None:
    if not (args.url or args.record) or (args.reference_file and args.record):
        raise InputError("give --url to compare, or --record with --reference-url to keep the reference's answers")
    if not args.url and (args.output or args.html):
        raise InputError("--output and --html go with --url")
    if args.reference_file and not args.dataset and (args.num_prompts or args.category):
        raise InputError("a recording is compared whole, without --num-prompts or --category")
    if args.reference_file and (args.raw or args.tokenizer):
        raise InputError("a recording has its own token ids, so --raw and --tokenizer don't apply")
    check_number("tolerance", args.tolerance, 0, 100)
    for name in ("num_prompts", "max_new_tokens", "max_concurrency"):
        if getattr(args, name) is not None:
            check_int(name, getattr(args, name), 1)


def _texts(args: argparse.Namespace) -> list[str]:
    return [example.text for example in read_dataset(args.dataset, args.category)[: args.num_prompts]]


def _our_client(args: argparse.Namespace) -> Client:
    return Client(args.url, args.api_key or os.environ.get("SPECTRE_API_KEY"), args.timeout)


async def _ask_reference(args: argparse.Namespace) -> Recording:
    examples = read_dataset(args.dataset, args.category)[: args.num_prompts]
    key = args.reference_api_key or os.environ.get("SPECTRE_REFERENCE_API_KEY")
    async with Client(args.reference_url, key, args.timeout) as reference:
        contexts = []
        if args.url:  # Asked first, so that a wrong --url doesn't wait for all of the reference's answers.
            async with _our_client(args) as ours:
                tokenizer = await ours.tokenizer(args.tokenizer)
                contexts.append(await servers.context_length(ours))
        else:
            tokenizer = await reference.tokenizer(args.tokenizer)
        contexts.append(await servers.context_length(reference))
        new_tokens = args.max_new_tokens or 256
        context = min(filter(None, contexts), default=None)
        fitted = fit(examples, tokenizer, context, new_tokens) if context else examples
        questions = [
            Question(
                place=os.path.basename(each.place),
                text=each.text,
                input_ids=sent.encode(tokenizer, raw=args.raw),
                solution=each.answer,
            )
            for each, sent in zip(examples, fitted, strict=True)
        ]
        return await Recording.make(reference, questions, new_tokens, args.max_concurrency or 8)


async def _ask_ours(args: argparse.Namespace, reference: Recording) -> Recording:
    """Asks our server the reference's questions. It waits until now in case the two share a machine."""
    async with _our_client(args) as ours:
        concurrency = args.max_concurrency or reference.concurrency
        return await Recording.make(ours, reference.questions, reference.max_new_tokens, concurrency)
