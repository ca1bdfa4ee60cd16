"""Sizes a model and its drafter for absent hardware and compiles their steps, by the same code that serving uses."""

import dataclasses
from typing import Any, NamedTuple

import jax

from spectre_jax.compile.compiler import Compilation, Key
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.loading import DraftConfig, LocalModel, build_local, layers_of
from spectre_jax.parallel.mesh import abstract_mesh, mesh_of
from spectre_jax.platform.autotuning import autotune_jobs
from spectre_jax.platform.defaults import GPU_MEMORY_SHARE, runtime_config_for
from spectre_jax.runner.layer_runs import is_in_runs
from spectre_jax.runner.sizing import DoesNotFit, choose_scheduler_config, explaining_out_of_memory
from spectre_jax.runner.step_memory import fit_pool_to_steps
from spectre_jax.tools.preflight.hardware import DEVICE_COUNTS, HARDWARE, Hardware
from spectre_jax.tools.preflight.topology import absent_devices

_TPU_MEMORY_SHARE = 0.97  # The runtime keeps the rest.


class Plan(NamedTuple):
    """What serving would compile its programs for. The weights are abstract."""

    model: Decoder
    scheduler_config: SchedulerConfig
    local: LocalModel | None


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    hardware: Hardware
    model: Decoder  # with abstract weights
    scheduler_config: SchedulerConfig
    local: LocalModel | None  # a drafter on the same devices
    programs: dict[str, Any]  # the compiled "prefill" and "verify" passes, then the other programs of a step
    local_programs: dict[str, Any]  # the drafter's


def usable_bytes(hardware: Hardware) -> float:
    """What JAX may allocate on a device."""
    return hardware.memory_bytes * (_TPU_MEMORY_SHARE if hardware.platform == "tpu" else GPU_MEMORY_SHARE)


def rehearse(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, count: int, draft: DraftConfig | None = None
) -> Rehearsal:
    """Raises SpectreError if the models don't fit, which takes no compiler to find out, or don't compile."""
    model, sizes, local = plan(config, options, hardware, count, draft)
    try:
        with explaining_out_of_memory():
            sizes = fit_pool_to_steps(model, options, sizes, local, usable_bytes(hardware))
            groups = (_target_keys(model, sizes), local_keys(sizes))
            keys = dict.fromkeys(key for group in groups for key in group.values())
            compiled = Compilation(model, sizes, local, keys).result()
    except jax.errors.JaxRuntimeError as error:
        raise SpectreError(f"the steps don't compile for {hardware.name}: {first_line(error)}") from error
    programs, local_programs = ({name: compiled[key] for name, key in group.items()} for group in groups)
    return Rehearsal(hardware, model, sizes, local, programs, local_programs)


def plan(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, count: int, draft: DraftConfig | None = None
) -> Plan:
    """Compiles nothing, so the steps' memory is an estimate. Raises SpectreError if the models don't fit."""
    if not options.speculates:
        options = dataclasses.replace(options, drafter="any:1")  # A target's steps, which verify drafts.
    try:
        scheduler_config = _config(config, draft, options, hardware, count)
    except DoesNotFit as error:
        raise SpectreError(f"{error}. {_what_would_fit(config, draft, options)}") from error

    portable = runtime_config_for(options, mesh_of(absent_devices(hardware, count)), hardware.platform)
    model = Decoder(config, with_first_kernels(config, options, portable))
    local = build_local(draft, config, with_first_kernels(layers_of(draft), options, portable)) if draft else None
    return Plan(model, scheduler_config, local)


def with_first_kernels(config: ModelConfig, options: EngineOptions, portable: RuntimeConfig) -> RuntimeConfig:
    """Serving would time the candidates, which takes the hardware."""
    kernels: dict[str, Any] = {
        field: job.candidates[0] for field, job in autotune_jobs(config, options, portable).items()
    }
    return dataclasses.replace(portable, **kernels)


def local_keys(config: SchedulerConfig) -> dict[str, Key]:
    """The drafter's largest programs."""
    if config.local is None:
        return {}
    # Trees narrow as the batch grows, so the most requests need not make the most rows.
    rows = {count: count * (config.local.block_size or config.local_width(count)) for count in config.local_buckets}
    requests = max(rows, key=lambda count: (rows[count], count))
    return {"local_draft": ("local_draft", requests), "local_extend": ("local_extend", config.step_nodes)}


def _target_keys(model: Decoder, config: SchedulerConfig) -> dict[str, Key]:
    """ "prefill" is the largest pass that is one program, and "long prefill" a run of layers of the largest of all."""
    rows = config.verified_rows
    whole = max(size for size in config.buckets if not is_in_runs(model, config, size))
    return {
        "prefill": ("forward", whole),
        **({"long prefill": ("layers", config.step_nodes)} if whole < config.step_nodes else {}),
        "verify": ("forward", rows),
        "logits": ("logits", rows),
        "sampling": ("sample", rows),
        "selection": ("select", config.candidate_bucket(config.max_running)),
        "layout": ("prepare", rows),
        "penalties": ("penalize", rows),
    }


def _config(
    config: ModelConfig, draft: DraftConfig | None, options: EngineOptions, hardware: Hardware, count: int
) -> SchedulerConfig:
    runtime = runtime_config_for(options, abstract_mesh(count), hardware.platform)
    local = build_local(draft, config, runtime) if draft else None
    return choose_scheduler_config(Decoder(config, runtime), options, usable_bytes(hardware), local=local)


def _what_would_fit(config: ModelConfig, draft: DraftConfig | None, options: EngineOptions) -> str:
    """The fewest devices of each kind that hold the weights and one whole context."""
    whole = dataclasses.replace(options, context_length=options.context_length or config.max_positions, ep_size=None)

    def fits(hardware: Hardware, count: int) -> bool:
        try:
            return bool(_config(config, draft, whole, hardware, count))
        except DoesNotFit:
            return False

    fewest = {kind: next((n for n in DEVICE_COUNTS if fits(each, n)), None) for kind, each in HARDWARE.items()}
    choices = ", ".join(f"{kind}:{count}" for kind, count in fewest.items() if count) or "none of the hardware we know"
    return f"With a context of {whole.context_length} tokens {'the pair' if draft else 'it'} would fit on {choices}"
