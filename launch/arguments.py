"""The command line. Flags take SGLang's names where it has one."""

import argparse
import dataclasses
import importlib.metadata
from pathlib import Path
from typing import Any

from launch.command_parser import CommandParser
from launch.engine_flags import (
    add_draft_model_flags,
    add_engine_flags,
    add_ep_flag,
    add_memory_flags,
    add_model_flags,
    add_source_flags,
)
from launch.evidence_flags import add_evidence_commands
from launch.reference_flags import add_reference_flags
from launch.serve_flags import add_http_flags
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.tools.preflight.hardware import HARDWARE


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break when a later flag made it ambiguous.
    parser = argparse.ArgumentParser("spectre", description="An LLM server with a remote drafter.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=importlib.metadata.version("spectre-jax"))
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)

    generate = commands.add_parser("generate", help="answer a prompt, or a file of them", allow_abbrev=False)
    source = generate.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?")
    source.add_argument("--input", type=Path, metavar="FILE", help='a dataset, such as lines of {"prompt": ...}')
    generate.add_argument(
        "--output", type=Path, metavar="F.jsonl", help="for the answers to --input; run again to resume"
    )
    generate.add_argument("--category", help="only the rows of --input that have this one, as in Spec-Bench")
    generate.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    _add_sampling_flags(generate)
    add_engine_flags(generate)

    serve = commands.add_parser(
        "serve", help="serve HTTP, and drafts with --draft-port", allow_abbrev=False, takes_sglang_flags=True
    )
    serve.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    serve.add_argument("--port", type=int, default=30000, help="(default: %(default)s)")
    add_http_flags(serve)
    _add_lending_flags(serve)
    add_engine_flags(serve)
    add_reference_flags(serve)

    convert = commands.add_parser(
        "convert", help="turn a Hugging Face checkpoint into an Orbax one", allow_abbrev=False
    )
    convert.add_argument("source", metavar="SRC", help="a Hugging Face id, or a folder")
    convert.add_argument("destination", metavar="DST", help="a new folder; run the command again to resume")
    convert.add_argument("--overwrite", action="store_true", help="replace a converted checkpoint at DST")
    convert.add_argument("--verify", action="store_true", help="compare the logits with those of transformers")
    add_source_flags(convert.add_argument)

    preflight = commands.add_parser(
        "preflight", help="compile a model for hardware that you don't have, and see if it fits", allow_abbrev=False
    )
    preflight.add_argument("--hardware", required=True, metavar="KIND:DEVICES", help=f"KIND is {', '.join(HARDWARE)}")
    preflight.add_argument("--json", action="store_true", help="print the report as JSON")
    add_ep_flag(preflight.add_argument)
    add_model_flags(preflight)
    add_draft_model_flags(preflight.add_argument_group("a drafter on the model's own devices").add_argument)
    add_memory_flags(preflight)

    check = commands.add_parser("check", help="check and time this machine, and write a report", allow_abbrev=False)
    check.add_argument(
        "--tp-size",
        "--tensor-parallel-size",
        "--tp",
        type=int,
        metavar="N",
        help="devices for the timed steps (default: 1)",
    )
    check.add_argument("--output", type=Path, metavar="FILE", help="the report (default: spectre-check-DATE-TIME.txt)")
    check.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for all of it (default: 600)")
    add_evidence_commands(commands)
    return parser


def engine_options(args: argparse.Namespace) -> EngineOptions:
    return EngineOptions(**given_fields(args, EngineOptions))


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    given = given_fields(args, SamplingParams)
    asks_to_sample = given.keys() & {"top_k", "top_p", "min_p", "seed"}
    return SamplingParams(**{"temperature": 1.0 if asks_to_sample else 0.0, **given})


def given_fields(args: argparse.Namespace, options: type) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(options)}
    return {name: value for name, value in vars(args).items() if name in names and value is not None}


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sampling").add_argument
    add("--max-new-tokens", type=int, default=256, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, help="(default: 0, which is greedy; 1 with any of the next four)")
    add("--top-k", type=int)
    add("--top-p", type=float)
    add("--min-p", type=float)
    add("--seed", type=int, help="the same seed gives the same tokens in every mode")
    add("--stop", action="append", metavar="TEXT", help="may be given several times")
    add("--ignore-eos", action="store_true")


def _add_lending_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("drafting for targets").add_argument
    add("--draft-port", type=int, help="also draft for targets, over gRPC on this port")
    add("--draft-host", help="where that port listens (default: --host)")
    add("--open-draft-port", action="store_true", default=None, help="let anyone use it beyond loopback, with no token")
    add("--draft-tls-cert", metavar="PEM", help="turns TLS on for that port")
    add("--draft-tls-key", metavar="PEM")
    add("--draft-priority-steps", type=int, metavar="K", help="draft steps for each round of our own (default: 10)")
    add("--draft-load-limit", type=int, metavar="N", help="refuse draft work above N requests of our own")
