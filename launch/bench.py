"""`spectre bench`."""

import argparse
import asyncio
import contextlib
import dataclasses
import math
import os
import sys
from collections.abc import Callable
from typing import Any

from launch.arguments import engine_options, given_fields
from launch.reports import ReportFiles, describe_command, name_drafters, shared_settings, sweep_modes
from launch.sweep_server import SweepServer
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.tools.bench import servers
from spectre_jax.tools.bench.client import Client
from spectre_jax.tools.bench.datasets import Example, read_dataset
from spectre_jax.tools.bench.load import Background, Driver
from spectre_jax.tools.bench.results import Method, Report, Run, StepTable, as_text, check_batches

_BACKGROUND_PROMPTS = 256
_ALWAYS_DRAFT = ("ordinary", "parallel")


def run(args: argparse.Namespace) -> None:
    _check_flags(args)
    method = Method(**given_fields(args, Method))
    batches = check_batches(args.batch_sizes or ([1, 4, 16] if args.sweep else [1]))
    examples = read_dataset(args.dataset, args.category)
    needed = method.prompts_needed(batches)
    examples = examples[: max(needed, _BACKGROUND_PROMPTS * bool(args.background_url))]
    modes = ["server"]
    about = {"prompts": f"{args.dataset.name if args.dataset else 'built in'}; {method.describe()}"}
    if needed > len(examples):
        about["caution"] = f"{len(examples)} prompts serve {needed} requests, so some may be cached or looked up"
    if args.background_url:
        about["the drafter's own users"] = f"{args.background_rate:g} requests a second"
    about |= describe_command(args)
    report = Report(format=1, kind="measured", about=about, method=method, settings=shared_settings(args))
    histories: list[dict[str, Any]] = []

    with contextlib.ExitStack() as stack:
        files, server = ReportFiles(args, stack), None
        if args.sweep:
            options = _sweep_options(args, max(batches))
            server = SweepServer(args.model, options, args.pin, stack)
            own = name_drafters(options, local=server.has_local)
            report.about["drafter"] = ", ".join([*own, *options.speculation.drafters]) or "none"
            speculates = server.sizes["draft_tokens"] > 1
            modes = sweep_modes(args.modes, local=server.has_local, remote=server.has_remote, speculates=speculates)
        report.runs = [Run(mode=mode, batch=batch) for batch in batches for mode in modes]
        try:
            asyncio.run(_measure(args, server, examples, report, histories.append))
        finally:  # What an error or an interruption leaves is still reported.
            if any(each.figures for each in report.runs):
                report.add_speed_ups()
                report.step_times = _step_times(server, histories) if server else None
                files.write(report)
                print(as_text(report))
    if errors := [error for each in report.runs for error in each.errors]:
        raise SpectreError(f"the figures are incomplete: {errors[0]}")


def _step_times(server: SweepServer, histories: list[dict[str, Any]]) -> StepTable | None:
    """Returns None if a drafter was never timed, since a simulation would then take the sweep to have had none."""
    table = StepTable.of(server.sizes | server.tuned_times, histories)
    return table if table and table.has_remote == server.has_remote else None


def _check_flags(args: argparse.Namespace) -> None:
    draft_model = args.draft_model or args.speculative_draft_model_path
    if args.url and (args.model or args.modes or args.pin or given_fields(args, EngineOptions)):
        raise InputError("the model's flags, --modes and --pin go with --sweep; the server at --url has its own")
    if args.sweep and not args.model:
        raise InputError("--sweep needs --model")
    if args.mode:
        raise InputError("a sweep takes --modes, not --mode")
    if args.pin and args.drafter and not draft_model:
        raise InputError("--pin can't give a core to a drafter that runs already: use --draft-model")
    if not 0 <= (args.background_rate or 0) < math.inf or bool(args.background_url) != bool(args.background_rate):
        raise InputError("--background-url and a --background-rate above 0 go together")
    if args.raw and args.api == "chat":
        raise InputError("--api chat always uses the chat template, so it can't be --raw")


def _sweep_options(args: argparse.Namespace, largest_batch: int) -> EngineOptions:
    options = engine_options(args)
    return dataclasses.replace(options, max_running_requests=options.max_running_requests or largest_batch)


async def _describe(report: Report, driver: Driver, background: Background | None) -> None:
    """Adds what the server says of itself to the report, without replacing what a sweep already knows."""
    described = await servers.describe(driver.client)
    if described["model"] == servers.NOT_REPORTED:
        described["model"] = driver.model
    report.about = described | report.about
    if background:
        report.about["the drafter's own users"] += f", of {background.model}"
    if driver.cut_prompts:
        report.about["prompts"] += f"; {driver.cut_prompts} cut in the middle to fit the context"


def _add_pool(run: Run, before: tuple[int, int], after: tuple[int, int], server: SweepServer) -> None:
    preemptions = after[1] - before[1]
    run.add({"kv_tokens": after[0], "preemptions": preemptions}, run.history)
    if preemptions and server.has_local and run.mode in ("plain", "remote"):
        run.warn("KV ran short, and a server without the local drafter would have a larger pool: time one with --url")


async def _measure(
    args: argparse.Namespace,
    server: SweepServer | None,
    examples: list[Example],
    report: Report,
    keep_history: Callable[[dict[str, Any]], None],
) -> None:
    """Runs every repeat. The modes take turns in each, so that a noisy machine slows them alike."""
    method, key = report.method, args.api_key or os.environ.get("SPECTRE_API_KEY")
    async with contextlib.AsyncExitStack() as stack:

        async def driver_for(url: str) -> Driver:
            client = await stack.enter_async_context(Client(url, key, args.timeout))
            tokenizer = args.tokenizer or args.model
            return await Driver.open(client, args.api, examples, method, tokenizer, args.raw)

        driver, background = await driver_for(server.url if server else args.url), None
        if args.background_url:
            background = Background(await driver_for(args.background_url), args.background_rate)
        await _describe(report, driver, background)
        if server and args.pin:
            report.about["hardware"] += ", a core for each model" if server.has_remote else ", on one core"
        for batch, turns in method.turns(list(dict.fromkeys(each.batch for each in report.runs))).items():
            for turn, numbers in enumerate(turns):
                for each in [each for each in report.runs if each.batch == batch][:: -1 if turn % 2 else 1]:
                    print(f"batch {batch}, repeat {turn + 1} of {method.repeats}: {each.mode}", file=sys.stderr)
                    if server:
                        server.use(each.mode)
                    if not turn:
                        await driver.warm_up(batch)
                    if server or args.flush_cache:
                        await driver.client.flush_cache()
                    before = await servers.pool_status(driver.client) if server else None
                    await driver.repeat(each, numbers, background, asks_server=not server)
                    if server and before:
                        _add_pool(each, before, await servers.pool_status(driver.client), server)
                    needs_drafter = server and not server.has_local and each.mode in _ALWAYS_DRAFT
                    if needs_drafter and each.history and not each.history["errands"]:
                        each.errors.append(f"no drafter answered, so {each.mode} decoded plainly")
                    if each.history:
                        keep_history(each.history)
                    if server:
                        server.read_tuned_times()
