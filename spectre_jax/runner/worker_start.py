"""Starts a host's worker from the leader's choices, so that every host compiles the same programs."""

import contextlib
import dataclasses
import json
import logging
from typing import Any, NamedTuple

import jax.numpy as jnp

from kernels_pallas.gpu.card import Card
from kernels_pallas.grouped_matmul.backend import MatmulBackend
from spectre_jax.config.scheduler import LocalDrafterConfig, SchedulerConfig
from spectre_jax.layers.runtime_config import KERNEL_TYPES, ROUNDING_FIELDS, RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.cheap import cheapen, cheapen_model
from spectre_jax.models.drafters.loading import DraftCheckpoint, build_local, load_local
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.cpu import load_cpu_kernels
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.worker import ModelWorker
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.loader import load_decoder

logger = logging.getLogger(__name__)

Models = tuple[Decoder, LocalDrafter | None]
_KERNELS = KERNEL_TYPES | dict.fromkeys(ROUNDING_FIELDS, MatmulBackend)


class WorkerConfig(NamedTuple):
    runtime: RuntimeConfig
    scheduler_config: SchedulerConfig
    local_runtime: RuntimeConfig | None  # of a draft model or head on the same devices, which has kernels of its own


def write_worker_config(worker: WorkerConfig) -> str:
    def describe(runtime: RuntimeConfig) -> dict[str, Any]:
        fields = {name: value for name, value in vars(runtime).items() if name != "mesh"}
        kernels = {name: dataclasses.asdict(fields[name]) for name in _KERNELS if fields[name]}
        return fields | kernels | {"dtype": runtime.dtype.name}

    plan = {
        "tp_size": worker.runtime.mesh.size,
        "target": describe(worker.runtime),
        "local": worker.local_runtime and describe(worker.local_runtime),
        "config": dataclasses.asdict(worker.scheduler_config),
    }
    return json.dumps(plan)


def read_worker_config(text: str) -> WorkerConfig:
    plan = json.loads(text)
    mesh, config = make_mesh(plan["tp_size"]), plan["config"]

    def read_runtime(own: dict[str, Any]) -> RuntimeConfig:
        for name in filter(own.get, _KERNELS):
            if card := own[name].get("card"):
                own[name]["card"] = Card(**card)
            own[name] = _KERNELS[name](**own[name])
        own["dtype"] = jnp.dtype(own["dtype"])
        return RuntimeConfig(mesh, **own)

    config |= {"buckets": tuple(config["buckets"]), "local": config["local"] and LocalDrafterConfig(**config["local"])}
    return WorkerConfig(
        read_runtime(plan["target"]),
        SchedulerConfig(**config),
        plan["local"] and read_runtime(plan["local"]),
    )


def start_worker(
    target: Checkpoint, draft: DraftCheckpoint | None, plan: WorkerConfig, *, progress: bool
) -> ModelWorker:
    """Compiling needs only the weights' shapes, so it goes on while they load.

    `draft` is loaded only if the leader has placed it on the target's devices.
    """
    if any(runtime and runtime.packs for runtime in (plan.runtime, plan.local_runtime)):
        load_cpu_kernels()  # A follower has yet to.
    model, local = expected = abstract_models(target, draft, plan.runtime, plan.local_runtime)
    with contextlib.closing(ProgramSet(model, plan.scheduler_config, local).compile()) as compilation:
        model, local = loaded = _load_models(target, draft, plan, progress=progress)
        # A checkpoint may hold an output layer, though its config says that the embedding serves as one. Or it may
        # not be bfloat16, though its config says so.
        is_as_expected = _configs(loaded) == _configs(expected)
        executables = compilation.result(progress=progress) if is_as_expected else None
    return ModelWorker(ProgramSet(model, plan.scheduler_config, local), executables, progress=progress)


def abstract_models(
    target: Checkpoint, draft: DraftCheckpoint | None, runtime: RuntimeConfig, local_runtime: RuntimeConfig | None
) -> Models:
    local = build_local(draft.config, target.config, local_runtime) if draft and local_runtime else None
    return _cheapened(Decoder(target.config, runtime), local)


def _cheapened(model: Decoder, local: LocalDrafter | None) -> Models:
    cheapen_model(model)  # Only the runtime of a model that does nothing but draft has the kernels for that.
    if local is not None:
        cheapen(local, model)
    return model, local


def _configs(models: Models) -> list[object]:
    return [(model.config, model.runtime) for model in models if model is not None]


def _load_models(target: Checkpoint, draft: DraftCheckpoint | None, plan: WorkerConfig, *, progress: bool) -> Models:
    model = load_decoder(target, plan.runtime, progress=progress)
    if not (draft and plan.local_runtime):
        return _cheapened(model, None)
    logger.info("%s drafts on the target's own devices", draft.name)
    return _cheapened(model, load_local(draft, target.config, plan.local_runtime, progress=progress))
