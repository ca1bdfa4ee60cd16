"""How long a model's steps take: as measured, or by preflight's roofline."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig, buckets_up_to, whole_words
from spectre_jax.engine.engine import kv_share
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.loading import DraftConfig, build_local
from spectre_jax.models.drafters.standalone import DraftModel
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.tools.bench.results import StepTable
from spectre_jax.tools.preflight.hardware import Hardware, parse_hardware
from spectre_jax.tools.preflight.rehearsal import usable_bytes
from spectre_jax.tools.preflight.roofline import Workload
from spectre_jax.tools.simulate.waits import WAIT_SECONDS, StepWaits, step_waits
from spectre_jax.weights.checkpoint import read_config


class Step(NamedTuple):
    """The size of one device call."""

    kind: str  # "prefill" or "decode"; on a drafter "chain" or "tree"; and for a local drafter "extend" or "draft"
    tokens: int  # after padding
    logit_rows: int
    sequences: int
    context: int  # the sequences' mean length


@dataclasses.dataclass(frozen=True)
class Cost:
    """One model's sizes and step times on its hardware."""

    scheduler_config: SchedulerConfig
    seconds: Callable[[Step], float]  # on the device
    host_seconds: float = 0.0  # for each round
    local_seconds: Callable[[Step], float] | None = None  # of one pass of a local drafter
    devices: int = 1
    kv_share: float = 0.0  # as in `PassCosts`
    blocks: bool = False  # whether a target's dispatch returns only when its pass has ended
    waits: StepWaits = dataclasses.field(default_factory=StepWaits)  # that `seconds` and `local_seconds` charge for


def measured(table: StepTable, options: EngineOptions) -> tuple[Cost, Cost | None]:
    """Returns a target's cost and any remote drafter's, from a sweep's times. Each has a pool of a million tokens."""
    running = max(options.max_running_requests or 1, table.max_running)
    draft_tokens = (options.speculation.draft_tokens or table.draft_tokens) if table.draft_tokens > 1 else 1
    context = options.context_length or 1 << 20
    buckets = buckets_up_to(max(table.prefill_chunk, running * draft_tokens, table.least_rows), table.buckets)
    scheduler_config = SchedulerConfig(0, context, 16, 1 << 16, running, table.prefill_chunk, draft_tokens, buckets)
    tree_nodes = max(table.tree_nodes, whole_words(draft_tokens))
    scheduler_config = dataclasses.replace(scheduler_config, tree_nodes=tree_nodes, least_rows=table.least_rows)

    def target(step: Step) -> float:
        return _look_up((step.kind == "prefill" and table.prefill) or table.decode, step.tokens)

    def drafter(step: Step) -> float:
        chain = _look_up(table.chain or table.tree, step.tokens)
        if step.kind == "prefill":
            return max(table.read_token * step.tokens, _look_up(table.chain or table.tree, 1))
        return _look_up(table.tree, step.tokens) if step.kind == "tree" and table.tree else chain

    def local(step: Step) -> float:
        assert table.local
        if step.kind == "extend" and table.local.drafter.reads_hidden_states:
            return 0.0  # The target's passes were timed with it.
        seconds = _look_up(table.local.passes, step.sequences)
        if step.kind == "draft" or step.tokens <= scheduler_config.verified_rows:
            return seconds
        # A draft model's reading of a prompt is not timed, and is taken to grow as the target's does.
        return seconds * target(step._replace(kind="prefill")) / _look_up(table.decode, step.sequences)

    remote = Cost(dataclasses.replace(scheduler_config, drafts=True), drafter) if table.has_remote else None
    if table.local:
        return Cost(dataclasses.replace(scheduler_config, local=table.local.drafter), target, 0.0, local), remote
    return Cost(scheduler_config, target), remote


def _look_up(seconds: Mapping[int, float], tokens: int) -> float:
    """Interpolates between the measured sizes. Past the last, time is taken to be proportional to size."""
    sizes = sorted(seconds)
    return float(np.interp(tokens, sizes, [seconds[size] for size in sizes])) * max(1.0, tokens / sizes[-1])


def from_roofline(
    model: str,
    hardware: str,
    options: EngineOptions,
    *,
    drafts: bool,
    efficiency: float,
    overhead: float,
    local: DraftConfig | None = None,
) -> Cost:
    """Returns a cost in which a step takes `overhead` seconds, plus its roofline divided by `efficiency`.

    Its all-reduces come on top, and on GPUs so do the host's waits in the programs that would run there.
    """
    device, count = parse_hardware(hardware)
    config, runtime = read_config(model, options), runtime_config_for(options, abstract_mesh(count), device.platform)
    decoder, source = Decoder(config, runtime), build_local(local, config, runtime) if local else None
    sizes = choose_scheduler_config(decoder, options, usable_bytes(device), drafts=drafts, local=source)
    waits = step_waits(config, sizes, count, local) if device.platform == "gpu" else StepWaits()
    seconds = _pass_seconds(decoder, device, efficiency, overhead + waits.target * WAIT_SECONDS)
    local_seconds = None
    if source is not None:
        local_seconds = _drafter_seconds(source, device, efficiency, overhead, config.num_layers, waits.local)
    return Cost(sizes, seconds, 0.0, local_seconds, count, kv_share(decoder), blocks=waits.target > 0, waits=waits)


def _pass_seconds(model: Decoder, device: Hardware, efficiency: float, overhead: float) -> Callable[[Step], float]:
    workload = Workload(model, device)

    def seconds(step: Step) -> float:
        sizes = {"sequences": step.sequences, "nodes": step.tokens, "sampled": step.logit_rows, "context": step.context}
        bounds = workload.seconds(**sizes)
        return overhead + max(bounds.values()) / efficiency + workload.collective_seconds(step.tokens)

    return seconds


def _drafter_seconds(
    drafter: LocalDrafter, device: Hardware, efficiency: float, overhead: float, target_layers: int, waits: int
) -> Callable[[Step], float]:
    """A drafter that needs only projections to extend its KV is so small that its overhead goes by its layers."""
    model = drafter.model if isinstance(drafter, DraftModel) else Decoder(drafter.as_model, drafter.runtime)
    layer_overhead, workload = overhead / target_layers, Workload(model, device)
    if drafter.extend_weights is not None:
        overhead = layer_overhead * model.config.num_layers
    whole_pass = _pass_seconds(model, device, efficiency, overhead)
    weights = (drafter.extend_weights or 0) // drafter.runtime.mesh.size
    reading = weights * drafter.runtime.dtype.itemsize / device.bytes_per_second

    def seconds(step: Step) -> float:
        if step.kind != "extend":
            return whole_pass(step) + waits * WAIT_SECONDS
        if not weights:
            return whole_pass(step)
        projecting = max(reading, 2 * weights * step.tokens / device.flops) / efficiency
        return layer_overhead + projecting + workload.collective_seconds(step.tokens, count=1)

    return seconds
