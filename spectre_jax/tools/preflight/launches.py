"""What a GPU and its host launch in a decode step, counted in programs for a model that is cut short."""

import dataclasses
import functools
from typing import Self

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.runner.programs.program import Lowering
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight.hardware import Hardware
from spectre_jax.tools.preflight.hlo import Instruction, device_operations
from spectre_jax.tools.preflight.rehearsal import Plan, cut_short, plan, with_layers
from spectre_jax.tools.preflight.waits import HostWork, host_work_of_all

_ROWS = 64
# Two depths tell a layer's operations from those of the pass. XLA merges a lone layer's with the pass's own.
_SHALLOW, _DEEP = 2, 4


@dataclasses.dataclass(frozen=True)
class Launches:
    """Kernels, library calls, copies and collectives in the forward pass, on each device."""

    rows: int  # of the step that was compiled
    per_layer: float  # with experts, if the model has any
    outside_layers: float
    per_recurrent_layer: float | None = None  # in a hybrid, whose `per_layer` is for those with attention

    @classmethod
    def count(cls, config: ModelConfig, options: EngineOptions, hardware: Hardware, devices: int) -> Self:
        operations = functools.partial(forward_operations, config, options, hardware, devices)
        rows, shallow = operations(_SHALLOW, _SHALLOW)

        def each_adds(layers: int, recurrent: int) -> float:
            return (len(operations(layers, recurrent)[1]) - len(shallow)) / (_DEEP - _SHALLOW)

        per_layer, per_recurrent = each_adds(_DEEP, _SHALLOW), each_adds(_SHALLOW, _DEEP) if config.delta_net else None
        return cls(rows, per_layer, len(shallow) - _SHALLOW * (per_layer + (per_recurrent or 0)), per_recurrent)

    def in_pass(self, config: ModelConfig) -> float:
        in_recurrent = (config.num_layers - config.attention_layers) * (self.per_recurrent_layer or 0)
        return self.outside_layers + config.attention_layers * self.per_layer + in_recurrent


@dataclasses.dataclass(frozen=True)
class StepPrograms:
    """What the host does to run each of an engine's programs, in its smallest bucket."""

    layers: int  # the most that each model was left with. The counts are not scaled to its real depth.
    buckets: dict[str, int]
    host_work: dict[str, HostWork]

    @classmethod
    def count(cls, planned: Plan) -> Self:
        lowerings = smallest(ProgramSet(*cut_short(planned, _SHALLOW)))
        return cls(_SHALLOW, {name: each.bucket for name, each in lowerings.items()}, host_work_of_all(lowerings))


def smallest(programs: ProgramSet) -> dict[str, Lowering]:
    """Returns each program's smallest bucket, by name. That is the one for a single request's step, if it has one."""
    keys = programs.lowerings
    return {name: keys[min(key for key in keys if key[0] == name)] for name in dict.fromkeys(key[0] for key in keys)}


def forward_operations(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, devices: int, layers: int, recurrent: int
) -> tuple[int, list[Instruction]]:
    """Returns the bucket nearest to 64, and what its pass launches in a model that `with_layers` has cut."""
    planned = plan(with_layers(config, layers, recurrent), options, hardware, devices)
    rows = min(planned.scheduler_config.buckets, key=lambda bucket: abs(bucket - _ROWS))
    programs = ProgramSet(*planned)
    return rows, device_operations(programs.lowerings[programs.passes[rows][0].name, rows]().compile().as_text())
