"""The messages that start and end the HTTP process. They share a channel with the engine's."""

import dataclasses

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.engine.ipc.client import Hardware
from spectre_jax.weights.checkpoint import Checkpoint

FLUSH_SECONDS = 3  # for the last answers to reach their clients, once the process is to end
CUT_SHORT = "the server shut down before the request had finished"


@dataclasses.dataclass(frozen=True)
class Loaded:
    """Says that the engine is warm, and describes its model."""

    options: EngineOptions
    checkpoint: Checkpoint
    scheduler_config: SchedulerConfig
    hardware: Hardware


@dataclasses.dataclass(frozen=True)
class Serving:
    """Answers `Loaded`, once the HTTP process lets requests in."""


@dataclasses.dataclass(frozen=True)
class Drain:
    """Tells the HTTP process to refuse new requests, give the others this long, and exit."""

    seconds: float
