"""`spectre preflight`."""

import argparse
import dataclasses
import json
import math
import sys
from typing import TYPE_CHECKING

from launch.arguments import engine_options
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.tools.preflight.hardware import isolate_from_hardware, parse_hardware
from spectre_jax.weights.checkpoint import read_config

if TYPE_CHECKING:
    from spectre_jax.models.drafters.loading import DraftConfig
    from spectre_jax.tools.preflight.report import Report


def run(args: argparse.Namespace) -> None:
    hardware, count = parse_hardware(args.hardware)
    options = engine_options(argparse.Namespace(**vars(args), tp_size=count))
    config = read_config(args.model, options)
    isolate_from_hardware()
    # These import JAX, which must find the environment as it is now.
    from spectre_jax.engine.draft_placement import declared_head
    from spectre_jax.tools.preflight.launches import Launches, StepPrograms
    from spectre_jax.tools.preflight.rehearsal import Plan, rehearse
    from spectre_jax.tools.preflight.report import Report

    options, own_head = declared_head(options, config)
    draft = _read_drafter(options.draft_model, config, options, args.model) if options.draft_model else own_head
    models = f"{args.model} with {options.draft_model or 'its MTP head'}" if draft else args.model
    print(f"Trying {models} for {args.hardware}. Nothing runs: its steps are only compiled.", file=sys.stderr)
    rehearsal = rehearse(config, options, hardware, count, draft, drafts=args.drafts)
    if hardware.platform == "gpu":
        planned = Plan(rehearsal.model, rehearsal.scheduler_config, rehearsal.drafter)
        report = Report.of(rehearsal, Launches.count(config, options, hardware, count), StepPrograms.count(planned))
    else:  # A TPU runs a whole program without its host.
        report = Report.of(rehearsal)
    print(json.dumps(dataclasses.asdict(report), indent=2) if args.json else report.text())
    _advise(report, config, options)


def _read_drafter(name: str, target: ModelConfig, options: EngineOptions, target_name: str) -> "DraftConfig":
    from spectre_jax.engine.draft_placement import check_drafter
    from spectre_jax.models.drafters.loading import read_draft_config

    draft = read_draft_config(name)
    check_drafter(draft, target, options, name, target_name)
    if flag := options.speculation.process_flag:
        raise InputError(f"preflight puts {name} on its target's devices, and {flag} is for a drafter process")
    return draft


def _advise(report: "Report", config: ModelConfig, options: EngineOptions) -> None:
    """Names the largest --mem-fraction-static, if the steps have no room or the KV pool cuts the context short."""
    step_bytes = report.step_bytes + (report.drafter.step_bytes if report.drafter else 0)
    fraction = 1 - step_bytes / report.usable_bytes - 0.01
    if report.spare_bytes < 0:
        raise SpectreError(
            f"the largest step is {-report.spare_bytes / 1e9:.2f} GB short on each device: it would fit with "
            f"--mem-fraction-static {fraction:.2f}, or with a lower --max-running-requests or --chunked-prefill-size"
        )
    fraction = math.floor(100 * fraction) / 100
    is_cut = report.kv_tokens < (options.context_length or config.max_positions)
    if is_cut and not options.max_total_tokens and fraction > (options.mem_fraction_static or 1):
        print(f"For a longer context, there is room for --mem-fraction-static {fraction:.2f}.", file=sys.stderr)
