"""`spectre simulate`."""

import argparse
import contextlib
import dataclasses
from collections.abc import Sequence

from launch.arguments import given_fields
from launch.evidence_flags import SWEEP_MODES, shared_settings
from launch.reports import ReportFiles
from spectre_jax.bench.files import read_model
from spectre_jax.bench.method import Method, check_batches
from spectre_jax.bench.results import Figure, Report
from spectre_jax.bench.tables import as_text
from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.simulation import costs
from spectre_jax.simulation.pod import Layout
from spectre_jax.simulation.prediction import predict
from spectre_jax.simulation.trace import Trace
from spectre_jax.speculation.policy.tuner import Overrides

_ROOFLINE_FLAGS = ("model", "draft_model", "draft_hardware", "efficiency", "step_overhead_ms")
_MOST_ASSUMED_ANSWERS = 1024


def run(args: argparse.Namespace) -> None:
    sweep = args.times and read_model(args.times, Report, "a report from `spectre bench --sweep`")
    for name, value in (sweep.settings if sweep else {}).items():
        if getattr(args, name, 0) is None:
            setattr(args, name, value)
    settings, args.background_rate = shared_settings(args), args.background_rate or 0.0
    _check_flags(args)
    trace = args.trace and Trace.read(args.trace)
    method = sweep.method if sweep else Method(repeats=1, max_new_tokens=trace.new_tokens if trace else 128)
    method = dataclasses.replace(method, request_rate=None, **given_fields(args, Method))
    batches = check_batches(args.batch_sizes or ([each.batch for each in sweep.runs] if sweep else [1, 4, 16, 64, 128]))
    trace = trace or _assumed_trace(args, method, batches)
    if method.max_new_tokens > trace.new_tokens:
        raise InputError(f"the trace's answers have only {trace.new_tokens} tokens: lower --max-new-tokens")

    longest = max(len(answer.prompt) for answer in trace.answers) + method.max_new_tokens
    context = longest + 2 * MAX_NODES  # Without room for drafts, the drafter would get a compressed prompt.
    shape = {name: value for name, value in vars(args).items() if name.startswith("speculative_")}
    options = EngineOptions(drafter="simulated:1", max_running_requests=max(batches), context_length=context, **shape)
    layout, times = _from_sweep(args, sweep, options) if sweep else _from_roofline(args, options)
    layout = dataclasses.replace(
        layout,
        target=dataclasses.replace(layout.target, host_seconds=args.host_ms / 1e3),
        round_trip=layout.round_trip if args.round_trip_ms is None else args.round_trip_ms / 1e3,
        targets=args.targets,
        drafters=args.drafters,
        background_rate=args.background_rate,
    )
    about = {
        "simulated": f"{args.targets} target(s) on {args.drafters} drafter(s), each with {args.background_rate:g} "
        "requests a second of its own; tokens/s are for each target",
        "acceptance": f"{trace.acceptance:.1%} of first guesses ({trace.source})",
        "step times": f"{times}; a round trip of {1e3 * layout.round_trip:.2g} ms",
        "load": f"{method.max_new_tokens} new tokens, in a context of up to {longest}",
    }
    with contextlib.ExitStack() as stack:
        files, modes = ReportFiles(args, stack), list(dict.fromkeys(["plain", *(args.modes or SWEEP_MODES)]))
        runs = list(predict(layout, trace, method, modes, batches, Overrides.of(options)))
        report = Report(format=1, kind="simulated", about=about, method=method, settings=settings, runs=runs)
        report.add_speed_ups()
        if sweep and (sweep.method, sweep.settings, 1) == (method, settings, args.targets):
            _set_against(report, sweep)
        files.write(report)
        print(as_text(report))


def _check_flags(args: argparse.Namespace) -> None:
    if args.hardware and not (args.model and args.draft_model):
        raise InputError("--hardware needs --model and --draft-model")
    if args.times and any(getattr(args, name) is not None for name in _ROOFLINE_FLAGS):
        raise InputError("the models and the roofline's flags go with --hardware, not with --times")
    if args.trace and args.prompt_tokens is not None:
        raise InputError("--prompt-tokens goes with --acceptance; a trace has its own prompts")
    check_int("targets", args.targets, 1, 1024)
    check_int("drafters", args.drafters, 1, args.targets)
    bounds: Sequence[tuple[str, float, float]] = (
        *(("acceptance", 0, 1), ("efficiency", 0.01, 1), ("prompt_tokens", 1, 1 << 20)),
        *(("step_overhead_ms", 0, 1e6), ("round_trip_ms", 0, 1e6), ("background_rate", 0, 1e4)),
        ("host_ms", 0, 1e6),
    )
    for name, low, high in bounds:
        if getattr(args, name) is not None:
            check_number(name, getattr(args, name), low, high)


def _assumed_trace(args: argparse.Namespace, method: Method, batches: list[int]) -> Trace:
    answers = min(method.prompts_needed(batches), _MOST_ASSUMED_ANSWERS)
    return Trace.assumed(args.acceptance, answers, args.prompt_tokens or 1024, method.max_new_tokens)


def _from_sweep(args: argparse.Namespace, sweep: Report, options: EngineOptions) -> tuple[Layout, str]:
    if not (table := sweep.step_times):
        raise InputError(f"{args.times} has no step times: they come from a sweep with a mode that drafts")
    target, drafter = costs.measured(table, options)
    where = f"measured, for {sweep.about.get('model')} on {sweep.about.get('hardware')}"
    return Layout(target=target, drafter=drafter, round_trip=table.round_trip), where


def _from_roofline(args: argparse.Namespace, options: EngineOptions) -> tuple[Layout, str]:
    efficiency, overhead = args.efficiency or 0.7, 1.0 if args.step_overhead_ms is None else args.step_overhead_ms
    draft_hardware = args.draft_hardware or f"{args.hardware.partition(':')[0]}:1"
    seats = max(128, (options.max_running_requests or 1) * -(-args.targets // args.drafters))
    own = EngineOptions(max_running_requests=seats, context_length=options.context_length)
    target, drafter = (
        costs.from_roofline(model, hardware, each, drafts=each is own, efficiency=efficiency, overhead=overhead / 1e3)
        for model, hardware, each in ((args.model, args.hardware, options), (args.draft_model, draft_hardware, own))
    )
    where = f"{args.model} on {args.hardware} and {args.draft_model} on {draft_hardware}"
    assumed = f"assumed to reach {efficiency:.0%} of the roofline, plus {overhead:g} ms a step"
    return Layout(target=target, drafter=drafter, round_trip=0.5e-3), f"{where}, {assumed}"


def _set_against(report: Report, sweep: Report) -> None:
    seats = sweep.step_times.max_running if sweep.step_times else 0  # A simulation seats the whole batch.
    for each in (each for each in report.runs if each.batch <= seats):
        if (measured := sweep.find(each.mode, each.batch)) and (speed := measured.figures.get("throughput")):
            each.figures["against_measured"] = Figure(repeats=[each.figures["throughput"].mean / speed.mean])
