"""How long a model's steps take: as measured, or by preflight's roofline."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from spectre_jax.bench.step_table import StepTable
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.preflight.hardware import parse_hardware
from spectre_jax.preflight.rehearsal import usable_bytes
from spectre_jax.preflight.roofline import Workload
from spectre_jax.runtime import setup
from spectre_jax.weights.checkpoint import read_config


class Step(NamedTuple):
    kind: str  # "prefill" or "decode"; on a drafter "chain" or "tree"; and for a local source "extend" or "draft"
    rows: int  # after padding
    sampled: int
    sequences: int
    context: int  # their mean


@dataclasses.dataclass(frozen=True)
class Cost:
    """One model on its hardware."""

    scheduler_config: SchedulerConfig
    seconds: Callable[[Step], float]  # on the device
    host_seconds: float = 0.0  # for each round
    local_seconds: Callable[[Step], float] | None = None  # of one pass of a source on the same devices


def measured(table: StepTable, options: EngineOptions) -> tuple[Cost, Cost]:
    """A target's and its drafter's. Each has a pool of a million tokens."""
    running, buckets = max(options.max_running_requests or 1, table.max_running), list(table.buckets)
    draft_tokens, context = options.draft_tokens or table.draft_tokens, options.context_length or 1 << 20
    while buckets[-1] < max(table.prefill_chunk, running * draft_tokens):
        buckets.append(2 * buckets[-1])
    scheduler_config = SchedulerConfig(
        0, context, 16, 1 << 16, running, table.prefill_chunk, draft_tokens, tuple(buckets)
    )

    def target(step: Step) -> float:
        return _look_up((step.kind == "prefill" and table.prefill) or table.decode, step.rows)

    def drafter(step: Step) -> float:
        chain = _look_up(table.chain or table.tree, step.rows)
        if step.kind == "prefill":
            return max(table.read_token * step.rows, _look_up(table.chain or table.tree, 1))
        return _look_up(table.tree, step.rows) if step.kind == "tree" and table.tree else chain

    return Cost(scheduler_config, target), Cost(dataclasses.replace(scheduler_config, drafts=True), drafter)


def _look_up(seconds: Mapping[int, float], rows: int) -> float:
    """Between two measured sizes time is taken to be linear, and past the last, proportional."""
    sizes = sorted(seconds)
    return float(np.interp(rows, sizes, [seconds[size] for size in sizes])) * max(1.0, rows / sizes[-1])


def from_roofline(
    model: str, hardware: str, options: EngineOptions, *, drafts: bool, efficiency: float, overhead: float
) -> Cost:
    """A step takes `overhead` seconds, plus its roofline divided by `efficiency`."""
    device, count = parse_hardware(hardware)
    decoder = Decoder(read_config(model, options), setup.place(options, abstract_mesh(count), device.platform))
    scheduler_config = setup.choose_scheduler_config(decoder, options, usable_bytes(device), drafts=drafts)
    workload = Workload(decoder, device)

    def seconds(step: Step) -> float:
        bounds = workload.seconds(sequences=step.sequences, nodes=step.rows, sampled=step.sampled, context=step.context)
        return overhead + max(bounds.values()) / efficiency

    return Cost(scheduler_config, seconds)
