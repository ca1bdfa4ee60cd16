"""The flags of `spectre bench`, `compare`, `trace` and `simulate`."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from launch.engine_flags import add_draft_model_flags, add_engine_flags, add_shape_flags
from spectre_jax.config.options import PLACEMENTS
from spectre_jax.core.errors import InputError

SWEEP_MODES = ("plain", "ordinary", "parallel", "paper", "default")
SOURCE_MODES = ("local", "remote")  # one source alone, where there are two
Add = Callable[..., Any]


def add_evidence_commands(commands: Any) -> None:
    for name, summary, add_flags in (
        ("bench", "measure a server, or sweep our modes", _bench),
        ("compare", "compare a server's tokens with a reference's", _compare),
        ("trace", "record how well a drafter guesses, for `simulate`", _trace),
        ("simulate", "predict speed on a simulated clock", _simulate),
    ):
        add_flags(commands.add_parser(name, help=summary, allow_abbrev=False))


def shared_settings(args: argparse.Namespace) -> dict[str, int | float]:
    """The flags that a sweep's report keeps, for `simulate`."""
    names = ("speculative_num_steps", "speculative_num_draft_tokens", "speculative_eagle_topk", "speculative_branches")
    settings = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    return settings | ({"background_rate": args.background_rate} if args.background_rate else {})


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
