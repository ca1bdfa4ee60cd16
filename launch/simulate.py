"""`spectre simulate`."""

import argparse
import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence

from launch.arguments import given_fields
from launch.reports import ReportFiles, describe_command, name_drafters, shared_settings, sweep_modes
from spectre_jax import logs
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.engine.draft_placement import check_drafter, declared_head, must_share
from spectre_jax.models.drafters.loading import DraftConfig, read_draft_config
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
    *("cuda_graph_collectives", "kv_cache_dtype"),
)
_MOST_ASSUMED_ANSWERS = 1024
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
    trace = trace or _assumed_trace(args.acceptance or 0.0, args, method, batches)
    remote = None if args.remote_acceptance is None else _assumed_trace(args.remote_acceptance, args, method, batches)
    if method.max_new_tokens > trace.new_tokens:
        raise InputError(f"the trace's answers have only {trace.new_tokens} tokens: lower --max-new-tokens")

    longest = max(len(answer.prompt) for answer in trace.answers) + method.max_new_tokens
    context = longest + 2 * MAX_NODES  # Without room for drafts, the drafter would get a compressed prompt.
    drafter = "simulated:1" if sweep or args.remote_model else None
    flags = given_fields(args, EngineOptions)
    flags.setdefault("max_running_requests", max(batches))
    options = EngineOptions(**flags, drafter=drafter, context_length=context)
    layout, times = _from_sweep(args, sweep, options) if sweep else _from_roofline(args, options)
    layout = dataclasses.replace(
        layout,
        target=dataclasses.replace(layout.target, host_seconds=args.host_ms / 1e3),
        round_trip=layout.round_trip if args.round_trip_ms is None else args.round_trip_ms / 1e3,
        targets=args.targets,
        drafters=args.drafters,
        background_rate=args.background_rate,
    )
    modes = _modes(args, layout, trace)
    drafters = f"on {args.drafters} drafter(s), each with {args.background_rate:g} requests a second of its own"
    about = {
        **_subject(args, sweep, options, layout),
        "simulated": f"{args.targets} target(s) {drafters if layout.drafter else 'with no remote drafter'}; "
        "tokens/s are for each target, and per device counts those of every drafter in use",
        **_drafts(args, layout, trace, remote),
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


def _modes(args: argparse.Namespace, layout: Layout, trace: Trace) -> list[str]:
    """Returns the modes to simulate, and refuses flags that say too little or too much about the drafts."""
    config, remote = layout.target.scheduler_config, layout.drafter is not None
    speculates = config.draft_tokens > 1
    given = args.modes and ["plain", *args.modes]
    modes = sweep_modes(given, local=config.local is not None, remote=remote, speculates=speculates)
    if not remote and (
        args.draft_hardware or args.background_rate or args.round_trip_ms is not None or args.drafters > 1
    ):
        raise InputError("there is no remote drafter, so its flags need --remote-model, or a sweep that had one")
    if not speculates and args.acceptance is not None:
        raise InputError("--acceptance needs a drafter: give --draft-model, or a model that has an MTP head")
    if not speculates or modes == ["plain"]:
        return modes
    if not layout.has_drafter and not args.trace:
        raise InputError("lookup drafts from real text, so it needs --trace")
    if layout.has_drafter and not args.trace and args.acceptance is None:
        raise InputError("a drafter needs --trace or --acceptance")
    if layout.has_drafter and trace.acceptance is None:
        raise InputError(f"{args.trace} was recorded with no drafter, so it can simulate only lookup or plain decoding")
    return modes


def _subject(args: argparse.Namespace, sweep: Report | None, options: EngineOptions, layout: Layout) -> dict[str, str]:
    if sweep:
        return {name: sweep.about.get(name, NOT_REPORTED) for name in ("model", "drafter", "hardware", "dtype")}
    own = name_drafters(options, local=layout.target.scheduler_config.local is not None)
    quantization = read_config(args.model, EngineOptions()).quantization
    weights = f", with weights in {quantization.dtype}" if quantization else ""
    return {
        "model": args.model,
        "drafter": ", ".join(filter(None, [*own, args.remote_model])) or "none",
        "hardware": args.hardware,
        "dtype": f"bfloat16{weights}"
        + ("" if options.kv_cache_dtype == "auto" else f", KV in {options.kv_cache_dtype}"),
    }


def _drafts(args: argparse.Namespace, layout: Layout, trace: Trace, remote: Trace | None) -> dict[str, str]:
    """Says where the answers and the draft tokens come from."""
    if not layout.has_drafter or trace.acceptance is None or not (args.trace or args.acceptance is not None):
        return {"answers": trace.source if args.trace else "made up"}
    kind = "; drawn at the head's measured rates by depth and rank" if trace.head else ""
    others = f", and {remote.acceptance:.1%} of the remote drafter's" if remote else ""
    return {"acceptance": f"{trace.acceptance:.1%} of first guesses ({trace.source}{kind}){others}"}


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
        raise InputError("--hardware needs --model")
    if args.times and any(getattr(args, name) is not None for name in _ROOFLINE_FLAGS):
        raise InputError("the models and the roofline's flags go with --hardware; --times has the sweep's own")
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
        raise InputError(
            f"{args.times} has no step times: they come from a sweep, with a mode that uses any remote drafter"
        )
    target, drafter = costs.measured(table, options)
    devices = re.match(r"\d+", sweep.about.get("hardware", ""))  # The sweep's drafter is taken to have had one.
    target = dataclasses.replace(target, devices=max(1, int(devices[0])) if devices else 1)
    where = f"measured, for {sweep.about.get('model')} on {sweep.about.get('hardware')}"
    without_local = dataclasses.replace(target.scheduler_config, local=None)
    alone = dataclasses.replace(target, scheduler_config=without_local)
    return Layout(
        target=target, drafter=drafter, plain_target=alone, remote_target=alone, round_trip=table.round_trip
    ), where


def _from_roofline(args: argparse.Namespace, options: EngineOptions) -> tuple[Layout, str]:
    efficiency, overhead = args.efficiency or 0.7, 1.0 if args.step_overhead_ms is None else args.step_overhead_ms
    roofline = functools.partial(costs.from_roofline, efficiency=efficiency, overhead=overhead / 1e3)
    config, name = read_config(args.model, options), options.draft_model or _OWN_HEAD
    options, own_head = declared_head(options, config)
    draft: DraftConfig | None = own_head
    if options.draft_model:
        draft = read_draft_config(name)
        check_drafter(draft, config, options, name, args.model)
    is_shared = draft is not None and must_share(draft, options)
    target = roofline(args.model, args.hardware, options, drafts=False, local=draft if is_shared else None)
    alone = functools.partial(roofline, args.model, args.hardware, drafts=False)
    plain = alone(dataclasses.replace(options, mode="plain"))
    where = f"{args.model} with {name} on {args.hardware}" if is_shared else f"{args.model} on {args.hardware}"

    drafter = None
    if remote := args.remote_model or (None if is_shared else options.draft_model):
        draft_hardware = args.draft_hardware or f"{args.hardware.partition(':')[0]}:1"
        max_running = max(128, (options.max_running_requests or 1) * -(-args.targets // args.drafters))
        own = dataclasses.replace(
            options.for_drafter(), max_running_requests=max_running, context_length=options.context_length
        )
        drafter = roofline(remote, draft_hardware, own, drafts=True)
        where += f" and {remote} on {draft_hardware}"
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
