"""The command line. Flags take SGLang's names where it has one.

The flags of the engine, of the HTTP server and of sampling come from the declarations of their options.
"""

import argparse
import dataclasses
import difflib
import importlib.metadata
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launch.sglang_flags import add_sglang_flags, translate
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.declarations import Option, declarations, value_type
from spectre_jax.core.params import SamplingParams
from spectre_jax.server.options import HttpOptions
from spectre_jax.tools.preflight.hardware import HARDWARE

SWEEP_MODES = ("plain", "ordinary", "parallel", "paper", "default")
SOURCE_MODES = ("local", "remote")  # one source of drafts alone, where there are two

_PRODUCT = """\
An LLM inference server in JAX for TPU, GPU and CPU, with SGLang's, OpenAI's and
Anthropic's APIs. It speeds up decoding by speculation, which changes no output:
drafts come from a small model here or on another server, a draft head, or lookup.

Start with `spectre serve --help` or `spectre generate --help`."""

_SERVE_EXAMPLES = """\
examples:
  spectre serve --model Qwen/Qwen3-8B
  spectre serve --model Qwen/Qwen3-32B --tp 4 --draft-model Qwen/Qwen3-0.6B

  # A small model serves its own users, and also drafts for a large one.
  spectre serve --model Qwen/Qwen3-0.6B --port 30001 --draft-port 50051
  spectre serve --model Qwen/Qwen3-32B --drafter 127.0.0.1:50051"""

_DRAFTING = declarations(EngineOptions)["open_draft_port"].group
_DRAFT_MODEL = ("draft_model", "speculative_draft_model_path", "speculative_algorithm")


class CommandParser(argparse.ArgumentParser):
    """Parses one command, and answers a flag that it doesn't know with what to do."""

    takes_sglang_flags = False  # If so, the result's `notes` say which of those had no effect.

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments = list(args or ())
        refusals: list[str] = []
        if self.takes_sglang_flags:
            arguments, notes, refusals = translate(arguments)
            self.set_defaults(notes=notes)
        parsed, rest = super().parse_known_args(arguments, namespace)
        refusals += [self._advice(word.partition("=")[0]) for word in rest if word.startswith("--")]
        if refusals:  # All at once, so that a long command is mended in one go.
            self.exit(2, "".join(f"spectre: error: {refusal}\n" for refusal in refusals))
        return parsed, rest

    def _advice(self, flag: str) -> str:
        known = list(self._option_string_actions)
        close = [each for each in known if each.startswith(flag)] or difflib.get_close_matches(flag, known, 1, 0.8)
        advice = f"did you mean {close[0]}?" if close else "leave it out."
        return f"`{self.prog}` has no {flag}: {advice} --help lists ours."

    def group(self, title: str | None) -> Any:
        """Returns the group of flags under this heading, which starts at its first use."""
        existing = next((group for group in self._action_groups if group.title == title), None)
        return existing or self.add_argument_group(title)

    def add_options(self, options: Any, *chosen: str | None, **helps: str) -> None:
        """Adds the flags of the `chosen` groups and fields of a dataclass, or else all. `helps` replace a field's."""
        for field in dataclasses.fields(options):
            declared: Option = field.metadata["option"]
            if declared.group and (not chosen or declared.group in chosen or field.name in chosen):
                settings = _flag_settings(field, declared)
                settings["help"] = helps.get(field.name, settings["help"])
                flag = "--" + field.name.replace("_", "-")
                self.group(declared.group).add_argument(flag, *declared.aliases, **settings)


def _flag_settings(field: dataclasses.Field[Any], declared: Option) -> dict[str, Any]:
    """Returns argparse's settings. A flag that is left out parses as None, so that the field's own default applies."""
    if field.default is False:
        return {"action": "store_true", "default": None, "help": declared.help}
    kind, default = value_type(field), declared.flag.get("default", field.default)
    adds_default = default not in (None, ()) and "(default" not in declared.help
    return {
        "type": kind if kind in (int, float) else None,
        "choices": declared.choices or None,
        "metavar": declared.metavar or {int: "N", float: "F"}.get(kind),
        "help": declared.help + (f" (default: {default})" if adds_default else ""),
        **declared.flag,
    }


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a script that used one would break when a later flag made it ambiguous.
    style: dict[str, Any] = {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("spectre", description=_PRODUCT, **style)
    parser.add_argument("--version", action="version", version=importlib.metadata.version("spectre-jax"))
    commands = parser.add_subparsers(title="commands", dest="command", required=True, parser_class=CommandParser)
    for name, summary, add_flags in (
        ("serve", "serve a model over HTTP", _serve),
        ("generate", "answer a prompt, or a file of them", _generate),
        ("convert", "turn a Hugging Face checkpoint into an Orbax one", _convert),
        ("preflight", "compile a model for hardware that you don't have, and see if it fits", _preflight),
        ("check", "check and time this machine, and write a report", _check),
        ("bench", "measure a server, or sweep our modes", _bench),
        ("compare", "compare a server's tokens with a reference's", _compare),
        ("trace", "record answers, and how often a drafter guesses them, for `simulate`", _trace),
        ("simulate", "predict speed on a simulated clock", _simulate),
    ):
        command = commands.add_parser(name, help=summary, description=summary, add_help=False, **style)
        add_flags(command)
        command.group("help").add_argument("-h", "--help", action="help", help="show this message, and exit")
    return parser


def given_fields(args: argparse.Namespace, options: type) -> dict[str, Any]:
    """Returns the fields of a dataclass that the command line sets."""
    names = {field.name for field in dataclasses.fields(options)}
    return {name: value for name, value in vars(args).items() if name in names and value is not None}


def engine_options(args: argparse.Namespace) -> EngineOptions:
    return EngineOptions(**given_fields(args, EngineOptions))


def http_options(args: argparse.Namespace) -> HttpOptions:
    keys: dict[str, Any] = {name: os.environ.get(f"SPECTRE_{name.upper()}") for name in ("api_key", "admin_api_key")}
    return HttpOptions(**keys | given_fields(args, HttpOptions))


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    given = given_fields(args, SamplingParams)
    asks_to_sample = any(declarations(SamplingParams)[name].implies_sampling for name in given)
    return SamplingParams(**{"temperature": 1.0 if asks_to_sample else 0.0, **given})


def _serve(parser: CommandParser) -> None:
    parser.usage, parser.description = "%(prog)s --model MODEL [flags]", _SERVE_EXAMPLES
    parser.takes_sglang_flags = True
    _model_flag(parser)
    add = parser.group("HTTP").add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=30000, help="the port to listen on (default: %(default)s)")
    _engine_flags(parser)
    add = parser.group(_DRAFTING).add_argument
    add("--draft-port", type=int, metavar="PORT", help="also draft for other servers, over gRPC on this port")
    add("--draft-host", metavar="HOST", help="the address that this port listens on (default: --host)")
    parser.add_options(EngineOptions, _DRAFTING)
    parser.add_options(HttpOptions)
    add_sglang_flags(parser)


def _generate(parser: CommandParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("prompt", nargs="?", help="the text to answer")
    source("--input", type=Path, metavar="FILE", help='a dataset to answer, such as lines of {"prompt": ...}')
    add = parser.add_argument
    add("--output", type=Path, metavar="F.jsonl", help="a file for the answers to --input; run again to resume")
    add("--category", help="answer only the rows of --input that have this category, as in Spec-Bench")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    _model_flag(parser)
    parser.add_options(SamplingParams)
    _engine_flags(parser)


def _convert(parser: CommandParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a Hugging Face id, or a folder")
    add("destination", metavar="DST", help="a new folder; run the command again to resume")
    add("--overwrite", action="store_true", help="replace a converted checkpoint at DST")
    add("--verify", action="store_true", help="compare the logits with those of transformers")
    parser.add_options(EngineOptions, "model")


def _preflight(parser: CommandParser) -> None:
    add = parser.add_argument
    add("--hardware", required=True, metavar="KIND:DEVICES", help=f"what to compile for; KIND is {', '.join(HARDWARE)}")
    add("--json", action="store_true", help="print the report as JSON")
    add("--drafts", action="store_true", help="try a server that also drafts for others, as with `serve --draft-port`")
    _model_flag(parser)
    parser.add_options(
        EngineOptions,
        "model",
        "types and kernels",
        "ep_size",
        *_DRAFT_MODEL,
        "speculative_draft_model_quantization",
        "batching and memory",
    )


def _check(parser: CommandParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, metavar="FILE", help="a new file for the report (default: spectre-check-DATE-TIME.txt)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="the limit for the whole check (default: 600)")
    parser.add_options(EngineOptions, "tp_size", tp_size="devices for the timed steps (default: 1)")


def _bench(parser: CommandParser) -> None:
    server = parser.add_mutually_exclusive_group(required=True).add_argument
    server("--url", help="measure this running server")
    server("--sweep", action="store_true", help="start --model with any drafter, and run each mode")
    add = parser.add_argument
    apis = ("generate", "completions", "chat")
    add("--api", choices=apis, default="generate", help="the route to call (default: %(default)s)")
    add("--flush-cache", action="store_true", help="empty the prefix cache before each repeat, as a sweep always does")
    add("--pin", action="store_true", help="in a sweep on a CPU, give each model one core")
    _client_flags(parser)
    _dataset_flags(parser)
    add = _load_flags(parser, "1; in a sweep, 1 4 16")
    add("--request-rate", type=float, metavar="R", help="Poisson arrivals a second (default: as the cap allows)")
    add("--temperature", type=float, help="the temperature of every request (default: 0)")
    add("--background-url", metavar="URL", help="the drafter's HTTP port, for --background-rate")
    _report_flags(parser)
    _model_flag(parser, required=False)
    _engine_flags(parser)


def _compare(parser: CommandParser) -> None:
    add = parser.add_argument
    add("--url", help="the server under test")
    reference = parser.add_mutually_exclusive_group(required=True).add_argument
    reference("--reference-url", metavar="URL", help="the server to compare it with")
    reference("--reference-file", type=Path, metavar="F.json", help="or a recording, which has its own prompts")
    add("--record", type=Path, metavar="F.json", help="a new file for the reference's answers")
    add("--reference-api-key", metavar="KEY", help="the reference's key (default: $SPECTRE_REFERENCE_API_KEY)")
    _client_flags(parser)
    add("--num-prompts", type=int, metavar="N", help="take the dataset's first N prompts (default: all)")
    add("--max-new-tokens", type=int, metavar="N", help="the most tokens in an answer (default: 256)")
    add("--max-concurrency", type=int, metavar="N", help="requests in flight (default: 8, or the recording's)")
    add("--tolerance", type=float, default=0.25, metavar="GAP", help="the widest near-tie (default: %(default)s)")
    _dataset_flags(parser)
    _report_flags(parser)


def _trace(parser: CommandParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="F.json", help="a new file for the trace")
    add("--num-prompts", type=int, default=32, metavar="N", help="take the dataset's first N prompts (default: 32)")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="every answer's length (default: 128)")
    add("--temperature", type=float, default=0.0, help="the temperature of every answer (default: 0)")
    _dataset_flags(parser)
    _model_flag(parser)
    _engine_flags(parser)


def _simulate(parser: CommandParser) -> None:
    drafts = parser.add_mutually_exclusive_group().add_argument
    drafts("--trace", type=Path, metavar="F.json", help="answers and drafts that `spectre trace` recorded")
    drafts("--acceptance", type=float, metavar="P", help="or assume that the drafter's top token is right this often")
    add = parser.add_argument
    add("--prompt-tokens", type=int, metavar="N", help="each prompt's length, with --acceptance (default: 1024)")
    times = parser.add_mutually_exclusive_group(required=True).add_argument
    times("--times", type=Path, metavar="F.json", help="step times from the report of `spectre bench --sweep`")
    times("--hardware", metavar="KIND:DEVICES", help="or from the roofline of --model on this hardware")

    add = parser.group("with --hardware").add_argument
    add("--model", "--model-path", help="the target, of which only config.json is read")
    add("--remote-model", metavar="MODEL", help="a remote drafter, beside a shared --draft-model")
    add("--remote-acceptance", type=float, metavar="P", help="that drafter's --acceptance (default: the same)")
    add("--draft-hardware", metavar="KIND:DEVICES", help="a remote drafter's (default: one of the target's kind)")
    add("--efficiency", type=float, metavar="F", help="the share of the roofline that a step reaches (default: 0.7)")
    add("--step-overhead-ms", type=float, metavar="MS", help="added to each step of either model (default: 1)")
    placement = "where --draft-model runs; auto is a process for a model, and shared for a head"
    shape = declarations(EngineOptions)["speculative_num_steps"].group
    parser.add_options(EngineOptions, *_DRAFT_MODEL, "draft_placement", shape, draft_placement=placement)
    running = "the largest batch; a smaller one can verify larger drafts (default: the largest of --batch-sizes)"
    parser.add_options(EngineOptions, "cuda_graph_collectives", "kv_cache_dtype")
    parser.add_options(EngineOptions, "max_running_requests", max_running_requests=running)

    add = _load_flags(parser, "the sweep's, or 1 4 16 64 128")
    add("--host-ms", type=float, default=0.0, metavar="MS", help="a target's host work for a round (default: 0)")
    add("--round-trip-ms", type=float, metavar="MS", help="the link's latency (default: as measured, or 0.5)")
    add("--targets", type=int, default=1, metavar="N", help="target servers, each under the same load (default: 1)")
    add("--drafters", type=int, default=1, metavar="N", help="drafters that the targets share (default: 1)")
    _report_flags(parser)


def _model_flag(parser: CommandParser, *, required: bool = True) -> None:
    add = parser.group("model").add_argument
    add("--model", "--model-path", required=required, help="a Hugging Face id, or a folder, converted or not")


def _engine_flags(parser: CommandParser) -> None:
    """Adds every engine flag but those of a draft port, which only `serve` can open."""
    parser.add_options(EngineOptions, *{each.group for each in declarations(EngineOptions).values()} - {_DRAFTING})


def _client_flags(parser: CommandParser) -> None:
    add = parser.add_argument
    add("--api-key", metavar="KEY", help="the server's key (default: $SPECTRE_API_KEY)")
    add("--tokenizer", metavar="MODEL", help="what encodes the prompts (default: the one that the server names)")
    add("--timeout", type=float, default=1800, metavar="S", help="the longest silence to wait out (default: 1800)")


def _dataset_flags(parser: CommandParser) -> None:
    add = parser.group("prompts").add_argument
    add("--dataset", type=Path, metavar="PATH", help="a file of prompts (default: 16 of our own)")
    add("--category", help="take only the rows that have this category, as in Spec-Bench")
    add("--raw", action="store_true", help="send the text without the chat template")


def _load_flags(parser: CommandParser, batches: str) -> Any:
    """Returns the function that adds further flags to the group."""
    add = parser.group("load").add_argument
    caps = f"caps on concurrency, to run in turn (default: {batches})"
    add("--batch-sizes", "--max-concurrency", type=int, nargs="+", metavar="N", help=caps)
    add("--modes", nargs="+", choices=SWEEP_MODES + SOURCE_MODES, help="the modes to sweep (default: all that apply)")
    add("--max-new-tokens", type=int, metavar="N", help="every answer's length (default: 128)")
    add("--num-prompts", type=int, metavar="N", help="requests in a repeat, at least a batch (default: two batches)")
    add("--repeats", type=int, metavar="N", help="times to run each case (default: 3 measured, 1 simulated)")
    add("--warmup-requests", type=int, metavar="N", help="requests to send before any is timed (default: 1)")
    add("--background-rate", type=float, metavar="R", help="requests a second of the drafter's own users")
    return add


def _report_flags(parser: CommandParser) -> None:
    add = parser.group("reports").add_argument
    add("--output", type=Path, metavar="F.json", help="a new file for the report")
    add("--html", type=Path, metavar="F.html", help="a new file for the report as a page")
