"""`spectre simulate`."""

import argparse
import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence

from launch.arguments import given_fields
from launch.reports import ReportFiles, describe_command, shared_settings, sweep_modes
from spectre_jax import logs
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.engine.draft_placement import check_drafter, declared_head, must_share
from spectre_jax.models.drafters.loading import read_draft_config
from spectre_jax.platform.bandwidth import ALL_REDUCE_SECONDS
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.tools.bench.files import read_model
from spectre_jax.tools.bench.results import Figure, Method, Report, as_text, check_batches
from spectre_jax.tools.bench.servers import NOT_REPORTED
from spectre_jax.tools.preflight.roofline import HOST_LAUNCH_SECONDS
from spectre_jax.tools.simulate import costs
from spectre_jax.tools.simulate.pod import Layout, predict
from spectre_jax.tools.simulate.trace import Trace
from spectre_jax.tools.simulate.waits import WAIT_SECONDS
from spectre_jax.weights.checkpoint import read_config

_ROOFLINE_FLAGS = (
    *("model", "draft_model", "speculative_draft_model_path", "speculative_algorithm", "draft_placement"),
    *("remote_model", "remote_acceptance", "draft_hardware", "efficiency", "step_overhead_ms"),
    "cuda_graph_collectives",
)
_MOST_ASSUMED_ANSWERS = 1024
_NEEDS_MODELS = "--hardware needs --model and --draft-model, unless the model has an MTP head"
_OWN_HEAD = "its MTP head"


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
    trace = trace or _assumed_trace(args.acceptance, args, method, batches)
    remote = None if args.remote_acceptance is None else _assumed_trace(args.remote_acceptance, args, method, batches)
    if method.max_new_tokens > trace.new_tokens:
        raise InputError(f"the trace's answers have only {trace.new_tokens} tokens: lower --max-new-tokens")

    longest = max(len(answer.prompt) for answer in trace.answers) + method.max_new_tokens
    context = longest + 2 * MAX_NODES  # Without room for drafts, the drafter would get a compressed prompt.
    drafter = "simulated:1" if sweep or args.remote_model else None
    flags = given_fields(args, EngineOptions)
    options = EngineOptions(**flags, drafter=drafter, max_running_requests=max(batches), context_length=context)
    layout, times = _from_sweep(args, sweep, options) if sweep else _from_roofline(args, options)
    layout = dataclasses.replace(
        layout,
        target=dataclasses.replace(layout.target, host_seconds=args.host_ms / 1e3),
        round_trip=layout.round_trip if args.round_trip_ms is None else args.round_trip_ms / 1e3,
        targets=args.targets,
        drafters=args.drafters,
        background_rate=args.background_rate,
    )
    has_local = layout.target.scheduler_config.local is not None
    modes = sweep_modes(args.modes and ["plain", *args.modes], local=has_local, remote=layout.drafter is not None)
    drafters = f"on {args.drafters} drafter(s), each with {args.background_rate:g} requests a second of its own"
    about = {
        **_subject(args, sweep),
        "simulated": f"{args.targets} target(s) {drafters if layout.drafter else 'with no remote drafter'}; "
        "tokens/s are for each target, and per device counts those of every drafter in use",
        "acceptance": f"{trace.acceptance:.1%} of first guesses ({trace.source})"
        + (f", and {remote.acceptance:.1%} of the remote drafter's" if remote else ""),
        "step times": times + (f"; a round trip of {1e3 * layout.round_trip:.2g} ms" if layout.drafter else ""),
        **_charges(layout, on_roofline=not sweep),
        "load": f"{method.max_new_tokens} new tokens, in a context of up to {longest}",
        **describe_command(args),
    }
    with contextlib.ExitStack() as stack:
        files = ReportFiles(args, stack)
        runs = []
        with logs.progress("simulating", len(modes) * len(batches), "runs") as advance:
            for each in predict(layout, trace, method, modes, batches, Overrides.of(options), remote):
                runs.append(each)
                advance(1)
        report = Report(format=1, kind="simulated", about=about, method=method, settings=settings, runs=runs)
        report.add_speed_ups()
        if sweep and (sweep.method, sweep.settings, 1) == (method, settings, args.targets):
            _set_against(report, sweep)
        files.write(report)
        print(as_text(report))


def _subject(args: argparse.Namespace, sweep: Report | None) -> dict[str, str]:
    if sweep:
        return {name: sweep.about.get(name, NOT_REPORTED) for name in ("model", "drafter", "hardware", "dtype")}
    drafters = (args.draft_model or args.speculative_draft_model_path or _OWN_HEAD, args.remote_model)
    quantization = read_config(args.model, EngineOptions()).quantization
    return {
        "model": args.model,
        "drafter": ", ".join(filter(None, drafters)),
        "hardware": args.hardware,
        "dtype": "bfloat16" + (f", with weights in {quantization.dtype}" if quantization else ""),
    }


def _charges(layout: Layout, *, on_roofline: bool) -> dict[str, str]:
    """Says what the steps were charged for besides the roofline. Measured times hold all of that already."""
    target, drafter, lines = layout.target, layout.drafter, {}
    if on_roofline and max(target.devices, drafter.devices if drafter else 1) > 1:
        lines["collectives"] = (
            f"an assumed {1e6 * ALL_REDUCE_SECONDS:g} us for an all-reduce within a host, plus its bytes on the wire; "
            f"on GPUs, two launches of {1e6 * HOST_LAUNCH_SECONDS:g} us more, unless CUDA graphs capture it"
        )
    counts = {
        "in the target's step, so that its dispatch returns only when the pass has ended": target.waits.target,
        "in a pass of the local drafter": target.waits.local,
        "in a step of the remote drafter": drafter.waits.target if drafter else 0,
    }
    if places := [f"{count} {where}" for where, count in counts.items() if count]:
        lines["host's waits"] = f"charged an assumed {1e6 * WAIT_SECONDS:g} us each: {'; '.join(places)}"
    return lines


def _check_flags(args: argparse.Namespace) -> None:
    if args.hardware and not args.model:
        raise InputError(_NEEDS_MODELS)
    if args.times and any(getattr(args, name) is not None for name in _ROOFLINE_FLAGS):
        raise InputError("the models and the roofline's flags go with --hardware, not with --times")
    if args.trace and args.prompt_tokens is not None:
        raise InputError("--prompt-tokens goes with --acceptance; a trace has its own prompts")
    if args.remote_acceptance is not None and (args.trace or not args.remote_model):
        raise InputError("--remote-acceptance goes with --acceptance and --remote-model")
    check_int("targets", args.targets, 1, 1024)
    check_int("drafters", args.drafters, 1, args.targets)
    bounds: Sequence[tuple[str, float, float]] = (
        *(("acceptance", 0, 1), ("efficiency", 0.01, 1), ("prompt_tokens", 1, 1 << 20)),
        *(("step_overhead_ms", 0, 1e6), ("round_trip_ms", 0, 1e6), ("background_rate", 0, 1e4)),
        *(("host_ms", 0, 1e6), ("remote_acceptance", 0, 1)),
    )
    for name, low, high in bounds:
        if getattr(args, name) is not None:
            check_number(name, getattr(args, name), low, high)


def _assumed_trace(acceptance: float, args: argparse.Namespace, method: Method, batches: list[int]) -> Trace:
    answers = min(method.prompts_needed(batches), _MOST_ASSUMED_ANSWERS)
    return Trace.assumed(acceptance, answers, args.prompt_tokens or 1024, method.max_new_tokens)


def _from_sweep(args: argparse.Namespace, sweep: Report, options: EngineOptions) -> tuple[Layout, str]:
    if not (table := sweep.step_times):
        raise InputError(f"{args.times} has no step times: they come from a sweep with a mode that drafts")
    target, drafter = costs.measured(table, options)
    devices = re.match(r"\d+", sweep.about.get("hardware", ""))  # The sweep's drafter is taken to have had one.
    target = dataclasses.replace(target, devices=max(1, int(devices[0])) if devices else 1)
    where = f"measured, for {sweep.about.get('model')} on {sweep.about.get('hardware')}"
    return Layout(target=target, drafter=drafter, round_trip=table.round_trip), where


def _from_roofline(args: argparse.Namespace, options: EngineOptions) -> tuple[Layout, str]:
    efficiency, overhead = args.efficiency or 0.7, 1.0 if args.step_overhead_ms is None else args.step_overhead_ms
    roofline = functools.partial(costs.from_roofline, efficiency=efficiency, overhead=overhead / 1e3)
    config, name = read_config(args.model, options), options.draft_model or _OWN_HEAD
    options, own_head = declared_head(options, config)
    if not (options.draft_model or own_head):
        raise InputError(_NEEDS_MODELS)
    draft = own_head or read_draft_config(name)
    if not own_head:
        check_drafter(draft, config, options, name, args.model)
    is_shared = must_share(draft, options)
    target = roofline(args.model, args.hardware, options, drafts=False, local=draft if is_shared else None)
    alone = functools.partial(roofline, args.model, args.hardware, drafts=False)
    plain = alone(dataclasses.replace(options, mode="plain"))
    where = f"{args.model} with {name} on {args.hardware}" if is_shared else f"{args.model} on {args.hardware}"

    drafter = None
    if remote := args.remote_model if is_shared else name:
        draft_hardware = args.draft_hardware or f"{args.hardware.partition(':')[0]}:1"
        max_running = max(128, (options.max_running_requests or 1) * -(-args.targets // args.drafters))
        own = EngineOptions(
            max_running_requests=max_running,
            context_length=options.context_length,
            cuda_graph_collectives=options.cuda_graph_collectives,
        )
        drafter = roofline(remote, draft_hardware, own, drafts=True)
        where += f" and {remote} on {draft_hardware}"
    elif args.draft_hardware or args.background_rate or args.round_trip_ms is not None or args.drafters > 1:
        raise InputError(f"{name} shares the target's devices, so a remote drafter's flags need --remote-model")
    assumed = f"assumed to reach {efficiency:.0%} of the roofline, plus {overhead:g} ms a step"
    without_local = alone(options) if is_shared and drafter else None
    layout = Layout(target=target, drafter=drafter, plain_target=plain, remote_target=without_local, round_trip=0.5e-3)
    return layout, f"{where}, {assumed}"


def _set_against(report: Report, sweep: Report) -> None:
    # A simulation runs the whole batch at once, so only batches that the sweep's server had room for compare.
    max_running = sweep.step_times.max_running if sweep.step_times else 0
    for each in (each for each in report.runs if each.batch <= max_running):
        if (measured := sweep.find(each.mode, each.batch)) and (speed := measured.figures.get("throughput")):
            each.figures["against_measured"] = Figure(repeats=[each.figures["throughput"].mean / speed.mean])
