"""`spectre generate`."""

import argparse
import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator

from launch.answer_file import AnswerFile, Row
from launch.arguments import engine_options, sampling_params
from launch.command import on_lost_peer
from spectre_jax import logs
from spectre_jax.config.options import EngineOptions, parse_overrides
from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import build_engine
from spectre_jax.frontend.generation import Generation, stream
from spectre_jax.frontend.jobs import check_length
from spectre_jax.frontend.meter import Meter
from spectre_jax.tools.bench.datasets import Example, fit, read_dataset
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.fingerprint import full_fingerprint
from spectre_jax.weights.tokenizer import Tokenizer

logger = logging.getLogger("spectre_jax.generate")

# Format 1 hashes these. Any other counts only where it is set, so that a new option leaves stored hashes valid.
_HASHED_PARAMS = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "max_new_tokens", "min_new_tokens", "stop", "stop_token_ids"),
    *("ignore_eos", "frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias", "logprobs"),
    "json_schema",
)
_ROW_FIELDS = ("text", "output_ids", "finish_reason", "prompt_tokens", "cached_tokens", "spec_verify_ct", "logprobs")


def run(args: argparse.Namespace) -> None:
    options, params = engine_options(args), sampling_params(args)
    if (args.output or args.category) and not args.input:
        raise InputError(f"--{'output' if args.output else 'category'} goes with --input")
    examples = read_dataset(args.input, args.category) if args.input else [Example(args.prompt)]
    if options.max_running_requests is None and len(examples) == 1:
        options = dataclasses.replace(options, max_running_requests=1)  # Fewer programs to compile.

    with contextlib.ExitStack() as stack:
        file, checked = None, None
        if args.output:
            settings = _settings(args, options, params)
            file = stack.enter_context(AnswerFile(args.output, [example.prompt for example in examples], *settings))
            if file.done:
                print(f"{args.output} has {len(file.done)} of the {len(examples)} answers already.", file=sys.stderr)
            if file.has_older_rows:
                logger.warning(
                    "some of them are from an earlier release, which did not record --json-model-override-args, "
                    "--dtype, --kv-cache-dtype or --context-length: give the same as then"
                )
            if file.has_rows_without_fingerprint:
                logger.warning("some of them don't record their weights: %s must be the same as then", args.model)
            if file.fingerprints:  # Another model is refused before it loads, and even if nothing is left to answer.
                checked = open_checkpoint(args.model, options)
                file.use_checkpoint(full_fingerprint(checked))
        todo = [index for index in range(len(examples)) if not (file and index in file.done)]
        if not todo:
            return
        prompts: list[list[int]] = []

        def encode(tokenizer: Tokenizer, context_length: int) -> None:
            for example in fit([examples[index] for index in todo], tokenizer, context_length, params.max_new_tokens):
                prompts.append(example.encode(tokenizer, raw=args.raw))
                with example.named():
                    check_length(prompts[-1], context_length)

        served = build_engine(args.model, options, progress=True, precheck=encode, on_lost_host=on_lost_peer)
        stack.callback(served.close)
        if file and served.checkpoint != checked:
            file.use_checkpoint(full_fingerprint(served.checkpoint))
        meter = Meter()
        generations = meter.watch(stream(served, [(prompt, params) for prompt in prompts]))
        rows = (_row(todo[each.index], examples, each) for each in generations if each.finish_reason)
        if file:
            with logs.progress("answering", len(examples), "prompts", done=len(file.done)) as advance:
                for row in rows:
                    file.append(row)
                    advance(1)
        elif args.input:
            _print_in_order(rows)
        else:
            _write_text(generations)
        print(meter.summary(served.loop.engine.stats), file=sys.stderr)


def _settings(args: argparse.Namespace, options: EngineOptions, params: SamplingParams) -> tuple[object, object]:
    """Returns all that changes the answers by more than rounding, and the part that the first release recorded."""
    values, defaults = dataclasses.asdict(params), dataclasses.asdict(SamplingParams())
    sampling = {name: value for name, value in values.items() if name in _HASHED_PARAMS or value != defaults[name]}
    older = [args.model, options.revision, options.quantization, args.raw, sampling]
    overrides = parse_overrides(options.json_model_override_args)
    return [*older, overrides, options.dtype, options.kv_cache_dtype, options.context_length], older


def _write_text(generations: Iterator[Generation]) -> None:
    shown = 0
    for generation in generations:
        print(generation.stream.text[shown:], end="", flush=True)
        shown = len(generation.stream.text)
    print(flush=True)


def _row(index: int, examples: list[Example], generation: Generation) -> Row:
    completion = generation.completion()
    fields = {name: getattr(completion, name) for name in _ROW_FIELDS}
    return {"index": index, "prompt": examples[index].prompt, **fields}


def _print_in_order(rows: Iterator[Row]) -> None:
    finished, printed = {}, 0
    for row in rows:
        finished[row["index"]] = row
        while printed in finished:
            print(json.dumps(finished.pop(printed), ensure_ascii=False), flush=True)
            printed += 1
