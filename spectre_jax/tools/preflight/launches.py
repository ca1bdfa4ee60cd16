"""How many operations a GPU launches in a decode step, counted in programs for a model that is cut short."""

import dataclasses
from typing import Self

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight.hardware import Hardware
from spectre_jax.tools.preflight.hlo import Instruction, device_operations
from spectre_jax.tools.preflight.rehearsal import plan

_ROWS = 64
# Two depths tell a layer's operations from those of the pass. XLA merges a lone layer's with the pass's own.
_SHALLOW, _DEEP = 2, 4


@dataclasses.dataclass(frozen=True)
class Launches:
    """Kernels, library calls, copies and collectives in the forward pass, on each device."""

    rows: int  # of the step that was compiled
    per_layer: float  # with experts, if the model has any
    outside_layers: float

    @classmethod
    def count(cls, config: ModelConfig, options: EngineOptions, hardware: Hardware, devices: int) -> Self:
        rows, shallow = forward_operations(config, options, hardware, devices, _SHALLOW)
        _, deep = forward_operations(config, options, hardware, devices, _DEEP)
        per_layer = (len(deep) - len(shallow)) / (_DEEP - _SHALLOW)
        return cls(rows, per_layer, outside_layers=len(shallow) - _SHALLOW * per_layer)

    def in_pass(self, layers: int) -> float:
        return self.outside_layers + layers * self.per_layer


def forward_operations(
    config: ModelConfig, options: EngineOptions, hardware: Hardware, devices: int, layers: int
) -> tuple[int, list[Instruction]]:
    """Returns the bucket nearest to 64, and what its pass launches in a model of so many `layers`."""
    mixture = config.mixture and dataclasses.replace(config.mixture, layers=tuple(range(layers)))
    planned = plan(dataclasses.replace(config, num_layers=layers, mixture=mixture), options, hardware, devices)
    rows = min(planned.scheduler_config.buckets, key=lambda bucket: abs(bucket - _ROWS))
    return rows, device_operations(ProgramSet(*planned).lowerings["forward", rows]().compile().as_text())
