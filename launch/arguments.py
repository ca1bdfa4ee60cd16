"""The command line. Flags take SGLang's names where it has one."""

import argparse
import dataclasses
import difflib
import importlib.metadata
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from launch.sglang_flags import add_reference_flags, translate
from spectre_jax.config.options import (
    ALGORITHMS,
    ATTENTION_BACKENDS,
    DTYPES,
    KV_CACHE_DTYPES,
    MODES,
    MOE_BACKENDS,
    PLACEMENTS,
    QUANTIZATIONS,
    EngineOptions,
)
from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.logs import LEVELS
from spectre_jax.server.options import HttpOptions
from spectre_jax.tools.preflight.hardware import HARDWARE

_TOOL_CALL_PARSERS = ("qwen", "qwen25", "hermes", "qwen3_coder")

SWEEP_MODES = ("plain", "ordinary", "parallel", "paper", "default")
SOURCE_MODES = ("local", "remote")  # one source alone, where there are two
Add = Callable[..., Any]


class CommandParser(argparse.ArgumentParser):
    def __init__(self, *, takes_sglang_flags: bool = False, **settings: Any) -> None:
        """With `takes_sglang_flags`, the result's `notes` say which of those had no effect."""
        super().__init__(**settings)
        self._takes_sglang_flags = takes_sglang_flags

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> tuple[Any, list[str]]:
        arguments = list(args or ())
        refusals: list[str] = []
        if self._takes_sglang_flags:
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
        pointer = " docs/migration.md has SGLang's flags." if self._takes_sglang_flags else ""
        return f"`{self.prog}` has no {flag}: {advice} --help lists ours.{pointer}"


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


def add_source_flags(add: Callable[..., Any]) -> None:
    add("--revision", help="a branch, tag or commit of a Hugging Face id")
    add("--json-model-override-args", metavar="JSON", help="settings that replace config.json's, such as rope_scaling")
    add("--quantization", choices=QUANTIZATIONS, help="int8 quantizes the weights; an FP8 checkpoint needs no flag")


def add_model_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    add = parser.add_argument_group("model").add_argument
    add("--model", "--model-path", required=required, help="a Hugging Face id, or a folder, converted or not")
    add_source_flags(add)
    add("--dtype", choices=DTYPES, help="auto is bfloat16; a CPU keeps such weights, and computes in float32")
    add("--kv-cache-dtype", choices=KV_CACHE_DTYPES, help="auto is --dtype; fp8_e4m3 takes a byte for each value")
    add("--attention-backend", choices=ATTENTION_BACKENDS, help="auto is pallas, or on a CPU its own kernel or xla")
    add("--moe-runner-backend", choices=MOE_BACKENDS, help="for experts and 8-bit weights; auto is as for attention")
    add("--fp8-activations", action="store_true", default=None, help="round an FP8 model's activations too, on a GPU")
    add("--context-length", type=int, metavar="N", help="(default: the model's, if the KV pool holds it)")


def add_ep_flag(add: Callable[..., Any]) -> None:
    add(
        "--ep-size",
        "--expert-parallel-size",
        "--ep",
        type=int,
        metavar="N",
        help="groups of devices that hold different experts; 1 splits each by width (default: the fastest)",
    )


def add_engine_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    add_model_flags(parser, required=required)
    add = parser.add_argument_group("devices and hosts").add_argument
    add(
        "--tp-size",
        "--tensor-parallel-size",
        "--tp",
        type=int,
        metavar="N",
        help="devices to split the model over, on all hosts (default: 1)",
    )
    add_ep_flag(add)
    add("--cuda-graph-collectives", action="store_true", default=None, help="capture all-reduces in CUDA graphs too")
    add("--draft-tp-size", "--draft-tp", type=int, metavar="N", help="the same for a drafter process (default: 1)")
    add("--watchdog-timeout", type=float, metavar="SECONDS", help="that a step may take before we exit (default: 300)")
    add("--nnodes", type=int, metavar="N", help="hosts, each running this command (default: 1)")
    add("--node-rank", type=int, metavar="R", help="this host's number; 0 leads, and the others follow (default: 0)")
    add("--dist-init-addr", metavar="HOST:PORT", help="where the leader listens: on PORT and PORT + 1")
    add("--dist-token", metavar="TOKEN", help="shared by the hosts (default: $SPECTRE_DIST_TOKEN, or the API key)")
    add("--open-dist-port", action="store_true", default=None, help="let hosts join beyond loopback with no token")

    add = parser.add_argument_group("speculation").add_argument
    add_draft_model_flags(add)
    add("--draft-placement", choices=PLACEMENTS, help="auto is a process on a spare device, or else the target's own")
    add("--drafter", action="append", metavar="HOST:PORT", help="use a running drafter; may be given several times")
    add("--drafter-tls-ca", metavar="PEM", help="reach drafters by TLS, and trust these certificates")
    add("--drafter-plaintext", action="store_true", default=None, help="allow drafters beyond loopback with no TLS")
    add(
        "--draft-token",
        metavar="TOKEN",
        help="shared by a drafter and its targets (default: $SPECTRE_DRAFT_TOKEN, or the API key)",
    )
    add("--draft-prompt-share", type=float, metavar="F", help="of a prompt to send to a drafter (default: 1)")
    add("--draft-prompt-cap", type=int, metavar="N", help="the most prompt tokens to send (default: all that fit)")
    add("--mode", choices=MODES, help="(default: hybrid)")
    add_shape_flags(add)

    add = parser.add_argument_group("reuse between requests").add_argument
    add("--lookup-across-prompts", action="store_true", default=None, help="draft from any output: for one tenant only")
    add("--disable-radix-cache", action="store_true", default=None, help="reuse no other request's KV or output")
    add_memory_flags(parser)


def add_draft_model_flags(add: Callable[..., Any]) -> None:
    add("--draft-model", metavar="MODEL", help="a small model, or an EAGLE-3, DFlash or DSpark head")
    add(
        "--speculative-draft-model-path",
        "--speculative-draft-model",
        metavar="MODEL",
        help="the same, and always on the target's devices",
    )
    add("--speculative-algorithm", choices=ALGORITHMS, help="NGRAM is lookup alone; the others follow from the models")


def add_shape_flags(add: Callable[..., Any]) -> None:
    add("--speculative-num-steps", type=int, metavar="N", help="a draft's depth (default: tuned each round)")
    add(
        "--speculative-num-draft-tokens",
        type=int,
        metavar="N",
        help="positions verified for a request (default: tuned)",
    )
    add("--speculative-eagle-topk", type=int, metavar="N", help="the most children of a node; 1 verifies chains")
    add(
        "--speculative-branches", type=int, metavar="N", help="side branches drafted in a step; 0 is the paper's method"
    )


def add_memory_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("batching and memory").add_argument
    add("--max-running-requests", type=int, metavar="N", help="(default: 16 on a CPU, else 128)")
    add("--chunked-prefill-size", type=int, metavar="N", help="prompt tokens a step (default: CPU 128, H100 8192)")
    add("--max-total-tokens", type=int, metavar="N", help="the KV pool's size (default: from the memory at hand)")
    add("--page-size", type=int, metavar="N", help="tokens in a KV page (default: CPU 16, GPU 64, TPU 128)")
    add("--mem-fraction-static", type=float, metavar="F", help="for weights and KV (default: all that steps leave)")


def add_http_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("HTTP").add_argument
    add("--api-key", metavar="KEY", help="the bearer token that clients must send (default: $SPECTRE_API_KEY)")
    add(
        "--admin-api-key",
        metavar="KEY",
        help="the only key for the control routes (default: $SPECTRE_ADMIN_API_KEY; or else loopback only)",
    )
    add(
        "--allowed-hosts",
        nargs="+",
        default=(),
        metavar="NAME",
        help="public names of this server, and hosts of web pages that may use it, where it has no API key",
    )
    add("--served-model-name", metavar="NAME", help="the model's name in answers (default: --model)")
    add("--chat-template", metavar="FILE", help="a Jinja template, in place of the model's own")
    for name, meaning in (
        ("max_body_bytes", "in a request's body"),
        ("max_choices", "prompts times n, in one request"),
        ("max_messages", "in a conversation"),
        ("max_schema_bytes", "in a JSON schema"),
        ("max_queued_requests", "that may wait for room in the batch"),
    ):
        default = getattr(HttpOptions, name)
        add(f"--{name.replace('_', '-')}", type=int, default=default, metavar="N", help=f"{meaning} ({default})")
    add(
        "--client-timeout",
        type=float,
        default=HttpOptions.client_timeout,
        metavar="SECONDS",
        help=f"that an upload may stall, or a stream go unread ({HttpOptions.client_timeout:g})",
    )

    add = parser.add_argument_group("logs").add_argument
    add("--log-level", type=str.lower, choices=LEVELS, default=HttpOptions.log_level, help="(default: %(default)s)")
    add("--access-log", action="store_true", help="log a line for each request, but for polls of health and metrics")
    add(
        "--log-interval",
        type=float,
        default=HttpOptions.log_interval,
        metavar="SECONDS",
        help="between lines of statistics, while there is work (%(default)g)",
    )

    add = parser.add_argument_group("accepted for SGLang's command lines; all three are always on").add_argument
    add("--reasoning-parser", choices=("qwen3", "qwen3-thinking", "deepseek-r1"))
    add("--tool-call-parser", choices=_TOOL_CALL_PARSERS)
    add("--enable-metrics", action="store_true")


def http_options(args: argparse.Namespace) -> HttpOptions:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(HttpOptions)}
    for name in ("api_key", "admin_api_key"):
        if given[name] is None:
            given[name] = os.environ.get(f"SPECTRE_{name.upper()}")
    return HttpOptions(**given)


def add_evidence_commands(commands: Any) -> None:
    for name, summary, add_flags in (
        ("bench", "measure a server, or sweep our modes", _bench),
        ("compare", "compare a server's tokens with a reference's", _compare),
        ("trace", "record how well a drafter guesses, for `simulate`", _trace),
        ("simulate", "predict speed on a simulated clock", _simulate),
    ):
        add_flags(commands.add_parser(name, help=summary, allow_abbrev=False))


def sweep_modes(given: Sequence[str] | None, *, local: bool, remote: bool) -> list[str]:
    """Those to run with these sources of drafts."""
    possible = [*SWEEP_MODES, *(SOURCE_MODES if local and remote else ())]
    if not remote:
        possible.remove("parallel")
    if impossible := [mode for mode in given or () if mode not in possible]:
        needs = "a remote drafter" if impossible[0] == "parallel" else "both a remote drafter and a shared one"
        raise InputError(f"the mode {impossible[0]} needs {needs}")
    usual = ["plain", *(SOURCE_MODES if remote else ()), "default"] if local else SWEEP_MODES
    return list(dict.fromkeys(given or usual))


def _bench(parser: argparse.ArgumentParser) -> None:
    server = parser.add_mutually_exclusive_group(required=True).add_argument
    server("--url", help="a running server")
    server("--sweep", action="store_true", help="start --model with its drafter, and run each mode")
    add = parser.add_argument
    add("--api", choices=("generate", "completions", "chat"), default="generate", help="(default: %(default)s)")
    add("--flush-cache", action="store_true", help="before each repeat, as a sweep always does")
    add("--pin", action="store_true", help="in a sweep on a CPU, give each model one core")
    _client_flags(add)
    _dataset_flags(parser.add_argument_group("prompts").add_argument)
    add = parser.add_argument_group("load").add_argument
    _load_flags(add, "1; in a sweep, 1 4 16")
    add("--request-rate", type=float, metavar="R", help="Poisson arrivals a second (default: as the cap allows)")
    add("--temperature", type=float, help="(default: 0)")
    add("--background-url", metavar="URL", help="the drafter's HTTP port, for --background-rate")
    _report_flags(parser.add_argument_group("reports").add_argument)
    add_engine_flags(parser, required=False)


def _compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", help="the server under test")
    reference = parser.add_mutually_exclusive_group(required=True).add_argument
    reference("--reference-url", metavar="URL")
    reference("--reference-file", type=Path, metavar="F.json", help="a recording, which has its own prompts")
    add("--record", type=Path, metavar="F.json", help="a new file for the reference's answers")
    add("--reference-api-key", metavar="KEY", help="(default: $SPECTRE_REFERENCE_API_KEY)")
    _client_flags(add)
    _dataset_flags(add)
    add("--num-prompts", type=int, metavar="N", help="the dataset's first (default: all)")
    add("--max-new-tokens", type=int, metavar="N", help="(default: 256)")
    add("--max-concurrency", type=int, metavar="N", help="(default: 8, or the recording's)")
    add("--tolerance", type=float, default=0.25, metavar="GAP", help="the widest near-tie (default: %(default)s)")
    _report_flags(add)


def _trace(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, required=True, metavar="F.json", help="a new file")
    _dataset_flags(add)
    add("--num-prompts", type=int, default=32, metavar="N", help="the dataset's first (default: %(default)s)")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0, help="(default: 0)")
    add_engine_flags(parser)


def _simulate(parser: argparse.ArgumentParser) -> None:
    guesses = parser.add_mutually_exclusive_group(required=True).add_argument
    guesses("--trace", type=Path, metavar="F.json", help="from `spectre trace`")
    guesses("--acceptance", type=float, metavar="P", help="or assume that the drafter's first guess holds this often")
    parser.add_argument("--prompt-tokens", type=int, metavar="N", help="with --acceptance (default: 1024)")
    times = parser.add_mutually_exclusive_group(required=True).add_argument
    times("--times", type=Path, metavar="F.json", help="step times from the report of `spectre bench --sweep`")
    times("--hardware", metavar="KIND:DEVICES", help="or from the roofline of --model on this hardware")

    add = parser.add_argument_group("with --hardware").add_argument
    add("--model", "--model-path", help="only its config.json is read")
    add_draft_model_flags(add)
    add("--draft-placement", choices=PLACEMENTS, help="auto is a process for a model, and shared for a head")
    add("--remote-model", metavar="MODEL", help="a remote drafter, beside a shared --draft-model")
    add("--remote-acceptance", type=float, metavar="P", help="its --acceptance (default: the same)")
    add("--draft-hardware", metavar="KIND:DEVICES", help="(default: one device of the target's kind)")
    add("--efficiency", type=float, metavar="F", help="the share of the roofline that a step reaches (default: 0.7)")
    add("--step-overhead-ms", type=float, metavar="MS", help="added to each step of either model (default: 1)")

    add = parser.add_argument_group("the pod and its load").add_argument
    add("--host-ms", type=float, default=0.0, metavar="MS", help="a target's host work for a round (default: 0)")
    add("--round-trip-ms", type=float, metavar="MS", help="of the link (default: as measured, or 0.5)")
    add("--targets", type=int, default=1, metavar="N", help="each under the same load (default: 1)")
    add("--drafters", type=int, default=1, metavar="N", help="that the targets share (default: 1)")
    _load_flags(add, "the sweep's, or 1 4 16 64 128")
    add_shape_flags(add)
    _report_flags(parser.add_argument_group("reports").add_argument)


def _client_flags(add: Add) -> None:
    add("--api-key", metavar="KEY", help="(default: $SPECTRE_API_KEY)")
    add("--tokenizer", metavar="MODEL", help="(default: the one that the server names)")
    add("--timeout", type=float, default=1800, metavar="S", help="the longest silence (default: %(default)s)")


def _dataset_flags(add: Add) -> None:
    add("--dataset", type=Path, metavar="PATH", help="(default: 16 prompts of our own)")
    add("--category", help="only the rows of this one, as in Spec-Bench")
    add("--raw", action="store_true", help="without the chat template")


def _load_flags(add: Add, batches: str) -> None:
    add(
        "--batch-sizes",
        "--max-concurrency",
        type=int,
        nargs="+",
        metavar="N",
        help=f"caps on concurrency, to run in turn (default: {batches})",
    )
    add("--modes", nargs="+", choices=SWEEP_MODES + SOURCE_MODES, help="of a sweep (default: all that apply)")
    add("--max-new-tokens", type=int, metavar="N", help="every answer's length (default: 128)")
    add("--num-prompts", type=int, metavar="N", help="in a repeat; never fewer than the batch (default: two batches)")
    add("--repeats", type=int, metavar="N", help="(default: 3 measured, 1 simulated)")
    add("--warmup-requests", type=int, metavar="N", help="(default: 1)")
    add("--background-rate", type=float, metavar="R", help="requests a second of the drafter's own users")


def _report_flags(add: Add) -> None:
    add("--output", type=Path, metavar="F.json", help="a new file for the report")
    add("--html", type=Path, metavar="F.html", help="a new file for the report as a page")
