"""Sizes a model for absent hardware and compiles its steps, by the same code that serving uses."""

import dataclasses
from typing import Any

import jax

from spectre_jax.core.config import ModelConfig
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import abstract_mesh, mesh_of
from spectre_jax.preflight.hardware import DEVICE_COUNTS, HARDWARE, Hardware
from spectre_jax.preflight.topology import absent_devices
from spectre_jax.runtime import setup
from spectre_jax.runtime.autotuning import autotune_jobs
from spectre_jax.runtime.compiler import lowerings_for

_TPU_MEMORY_SHARE = 0.97  # The runtime keeps the rest.


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    hardware: Hardware
    model: Decoder  # with abstract weights
    scheduler_config: SchedulerConfig
    programs: dict[str, Any]  # the compiled "prefill" and "verify" passes, then the other programs of a step


def usable_bytes(hardware: Hardware) -> float:
    """What JAX may allocate on a device."""
    return hardware.memory_bytes * (_TPU_MEMORY_SHARE if hardware.platform == "tpu" else setup.GPU_MEMORY_SHARE)


def rehearse(config: ModelConfig, options: EngineOptions, hardware: Hardware, count: int) -> Rehearsal:
    """Raises SpectreError if the model doesn't fit, which takes no compiler to find out, or doesn't compile."""
    options = dataclasses.replace(options, drafter="any:1")  # A target's steps, which verify drafts.
    try:
        scheduler_config = _config(config, options, hardware, count)
    except setup.DoesNotFit as error:
        raise SpectreError(f"{error}. {_what_would_fit(config, options)}") from error

    placement = setup.place(options, mesh_of(absent_devices(hardware, count)), hardware.platform)
    kernels = {field: job.candidates[0] for field, job in autotune_jobs(config, options, placement).items()}
    model = Decoder(config, dataclasses.replace(placement, **kernels))
    rows, lowerings = scheduler_config.verified_rows, lowerings_for(model, scheduler_config)
    keys = {
        "prefill": ("forward", scheduler_config.step_nodes),
        "verify": ("forward", rows),
        "logits": ("logits", rows),
        "sampling": ("sample", rows),
        "selection": ("select", scheduler_config.candidate_bucket(scheduler_config.max_running)),
        "layout": ("prepare", rows),
        "penalties": ("penalize", rows),
    }
    try:
        with setup.explaining_out_of_memory():
            # One at a time, as in serving: libtpu has crashed when two threads compiled at once.
            compiled = {key: lowerings[key]().compile() for key in dict.fromkeys(keys.values())}
            return Rehearsal(hardware, model, scheduler_config, {name: compiled[key] for name, key in keys.items()})
    except jax.errors.JaxRuntimeError as error:
        raise SpectreError(f"the steps don't compile for {hardware.name}: {first_line(error)}") from error


def _config(config: ModelConfig, options: EngineOptions, hardware: Hardware, count: int) -> SchedulerConfig:
    model = Decoder(config, setup.place(options, abstract_mesh(count), hardware.platform))
    return setup.choose_scheduler_config(model, options, usable_bytes(hardware))


def _what_would_fit(config: ModelConfig, options: EngineOptions) -> str:
    """The fewest devices of each kind that hold the weights and one whole context."""
    whole = dataclasses.replace(options, context_length=options.context_length or config.max_positions)

    def fits(hardware: Hardware, count: int) -> bool:
        try:
            return bool(_config(config, whole, hardware, count))
        except setup.DoesNotFit:
            return False

    fewest = {kind: next((n for n in DEVICE_COUNTS if fits(each, n)), None) for kind, each in HARDWARE.items()}
    choices = ", ".join(f"{kind}:{count}" for kind, count in fewest.items() if count)
    return (
        f"With a context of {whole.context_length} tokens it would fit on {choices or 'none of the hardware we know'}"
    )
