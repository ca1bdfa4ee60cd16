"""The choice of back end for an op that has no sizes to tune."""

import dataclasses
from typing import Any, Literal


class Unsupported(ValueError):
    """The inputs are sound, but this back end has no kernel for their sizes or types."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Names a back end. `xla` is plain JAX, which compiles everywhere. No back end falls back to another."""

    name: Literal["xla", "tpu", "gpu"]
    interpret: Any = False  # True, or a Pallas interpreter's parameters, to run a kernel on the CPU

    def __str__(self) -> str:
        return self.name


XLA = Kernel("xla")
