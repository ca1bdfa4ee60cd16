"""Sizes a model and its drafter for absent hardware and compiles their steps, by the same code that serving uses."""

import dataclasses
from typing import Any, NamedTuple

import jax

from spectre_jax.compile.compiler import compiling_once
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.engine.draft_layout import with_draft_layout
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.cheap import cheapen
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.models.drafters.loading import DraftConfig, build_local, layers_of
from spectre_jax.parallel.mesh import abstract_mesh, mesh_of
from spectre_jax.platform.autotuning import autotune_jobs, choose_rounding
from spectre_jax.platform.defaults import GPU_MEMORY_SHARE, runtime_config_for
from spectre_jax.runner.programs import local
from spectre_jax.runner.programs.program_set import Key, ProgramSet
from spectre_jax.runner.sizing import DoesNotFit, choose_scheduler_config, explaining_out_of_memory, fit_pool_to_steps
from spectre_jax.tools.preflight.hardware import DEVICE_COUNTS, HARDWARE, Hardware
from spectre_jax.tools.preflight.topology import absent_devices, hosts_of

_TPU_MEMORY_SHARE = 0.97  # The runtime keeps the rest.


class Plan(NamedTuple):
    """What serving would compile its programs for. The weights are abstract."""

    model: Decoder
    scheduler_config: SchedulerConfig
    drafter: LocalDrafter | None


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    hardware: Hardware
    model: Decoder  # with abstract weights
    scheduler_config: SchedulerConfig
    drafter: LocalDrafter | None  # on the same devices
    programs: dict[str, Any]  # the compiled "prefill" and "verify" passes, then the other programs of a step
    local_programs: dict[str, Any]  # the drafter's


def usable_bytes(hardware: Hardware) -> float:
    """Returns what JAX may allocate on a device."""
    return hardware.memory_bytes * (_TPU_MEMORY_SHARE if hardware.platform == "tpu" else GPU_MEMORY_SHARE)


def rehearse(
    config: ModelConfig,
    options: EngineOptions,
    hardware: Hardware,
    count: int,
    draft: DraftConfig | None = None,
    *,
    drafts: bool = False,
) -> Rehearsal:
    """Raises SpectreError if the models don't fit, which takes no compiler to find out, or don't compile."""
    model, sizes, drafter = plan(config, options, hardware, count, draft, drafts=drafts)
    try:
        with explaining_out_of_memory(), compiling_once():
            sizes = fit_pool_to_steps(model, options, sizes, drafter, usable_bytes(hardware))
            program_set = ProgramSet(model, sizes, drafter)
            groups = (_target_keys(program_set), local_keys(program_set))
            keys = dict.fromkeys(key for group in groups for key in group.values())
            compiled = program_set.compile(keys).result()
    except jax.errors.JaxRuntimeError as error:
        raise SpectreError(f"the steps don't compile for {hardware.name}: {first_line(error)}") from error
    programs, local_programs = ({name: compiled[key] for name, key in group.items()} for group in groups)
    return Rehearsal(hardware, model, sizes, drafter, programs, local_programs)


def plan(
    config: ModelConfig,
    options: EngineOptions,
    hardware: Hardware,
    count: int,
    draft: DraftConfig | None = None,
    *,
    drafts: bool = False,
) -> Plan:
    """Compiles nothing, so the steps' memory is an estimate. Raises SpectreError if the models don't fit.

    An engine that `drafts` does so for remote targets.
    """
    if not (options.speculation.enabled or drafts):
        options = dataclasses.replace(options, drafter="any:1")  # A target's steps, which verify drafts.
    try:
        sized = _size(config, draft, options, hardware, count, drafts)
    except DoesNotFit as error:
        raise SpectreError(f"{error}. {_what_would_fit(config, draft, options, drafts)}") from error

    portable = runtime_config_for(options, mesh_of(absent_devices(hardware, count)), hardware.platform)
    model = Decoder(config, with_first_kernels(config, options, portable))
    drafter = None
    if draft and sized.drafter is not None:
        laid_out = dataclasses.replace(portable, copies_mlps=sized.drafter.runtime.copies_mlps)
        own = with_first_kernels(draft, options, laid_out)
        own = choose_rounding(sized.drafter.as_model, options, own, lambda job: job.candidates[0])
        cheapen(drafter := build_local(draft, config, own), model)
    return Plan(model, sized.scheduler_config, drafter)


def cut_short(planned: Plan, layers: int) -> Plan:
    """Returns the same engine with at most so many `layers` of each kind in each model, to compile quickly."""
    model, sizes, drafter = planned
    target = with_layers(model.config, min(layers, model.config.num_layers))
    model = Decoder(target, model.runtime)
    if drafter is not None:
        draft = drafter.config
        own = with_layers(layers_of(draft), min(layers, layers_of(draft).num_layers))
        if isinstance(draft, HeadConfig):  # It reads as many of the target's layers as before, some of them twice.
            taps = tuple(index % target.num_layers for index in range(len(drafter.feature_layers)))
            draft = dataclasses.replace(draft, layers=own, masks=draft.masks[: own.num_layers], taps=taps)
        else:
            draft = own
        cheapen(drafter := build_local(draft, target, drafter.runtime), model)
    return Plan(model, sizes, drafter)


def with_layers(config: ModelConfig, layers: int, recurrent: int | None = None) -> ModelConfig:
    """Returns a model with so many attention layers. If it has experts, all its layers do.

    A hybrid gets `recurrent` layers before those, by default as many.
    """
    net = config.delta_net and dataclasses.replace(config.delta_net, layers=tuple(range(recurrent or layers)))
    layers += len(net.layers) if net else 0
    mixture = config.mixture and dataclasses.replace(config.mixture, layers=tuple(range(layers)))
    return dataclasses.replace(config, num_layers=layers, mixture=mixture, delta_net=net)


def with_first_kernels(config: DraftConfig, options: EngineOptions, portable: RuntimeConfig) -> RuntimeConfig:
    """Takes each op's first candidate, since timing them as serving does takes the hardware."""
    kernels: dict[str, Any] = {
        field: job.candidates[0] for field, job in autotune_jobs(config, options, portable).items()
    }
    return dataclasses.replace(portable, **kernels)


def local_keys(programs: ProgramSet) -> dict[str, Key]:
    """Returns the bucket that needs the most memory for each of the local drafter's programs, by name."""
    config, keys = programs.config, {}
    for (name, bucket), lowering in programs.largest().items():
        if local.DRAFTER_STATE not in lowering.program.reads:
            continue
        keys[name] = (name, bucket)
        if tuple(lowering.program.buckets(config)) == config.local_buckets:
            # Trees narrow as the batch grows, so the most requests need not make the largest pass.
            keys[name] = (name, max(config.local_buckets, key=lambda count: (config.local_pass_size(count)[0], count)))
    return keys


def _target_keys(programs: ProgramSet) -> dict[str, Key]:
    """Returns the largest bucket of each of the target's programs, by name.

    The pass that is one program is there twice: as "prefill" at its largest, and as "verify".
    """
    largest = programs.largest()
    keys = {key[0]: key for key, lowering in largest.items() if local.DRAFTER_STATE not in lowering.program.reads}
    rows, prefill = programs.config.verified_rows, keys.pop("forward", None) or keys.pop("forward_short")
    return {"prefill": prefill, "verify": (programs.passes[rows][0].name, rows), **keys}


def _size(
    config: ModelConfig, draft: DraftConfig | None, options: EngineOptions, hardware: Hardware, count: int, drafts: bool
) -> Plan:
    """Plans on an abstract mesh, which takes no compiler."""
    runtime = runtime_config_for(options, abstract_mesh(count), hardware.platform)
    model, memory, drafter = Decoder(config, runtime), usable_bytes(hardware), None
    if draft:
        speed, hosts = hardware.bytes_per_second, hosts_of(count)
        own = with_draft_layout(
            runtime, draft, model, options, bytes_per_second=speed, hosts=hosts, device_bytes=memory
        )
        drafter = build_local(draft, config, own)
    return Plan(model, choose_scheduler_config(model, options, memory, drafts=drafts, local=drafter), drafter)


def _what_would_fit(config: ModelConfig, draft: DraftConfig | None, options: EngineOptions, drafts: bool) -> str:
    """Names the fewest devices of each kind that hold the weights and one whole context."""
    whole = dataclasses.replace(options, context_length=options.context_length or config.max_positions, ep_size=None)

    def fits(hardware: Hardware, count: int) -> bool:
        try:
            return bool(_size(config, draft, whole, hardware, count, drafts))
        except DoesNotFit:
            return False

    fewest = {kind: next((n for n in DEVICE_COUNTS if fits(each, n)), None) for kind, each in HARDWARE.items()}
    choices = ", ".join(f"{kind}:{count}" for kind, count in fewest.items() if count) or "none of the hardware we know"
    return f"With a context of {whole.context_length} tokens {'the pair' if draft else 'it'} would fit on {choices}"
