"""The leader's choices, as JSON. Followers build from these, so that every host compiles the same programs."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax.numpy as jnp

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.scheduler_config import LocalSource, SchedulerConfig
from spectre_jax.models.layers import Placement
from spectre_jax.parallel.mesh import make_mesh


class WorkerConfig(NamedTuple):
    placement: Placement
    scheduler_config: SchedulerConfig
    local_placement: Placement | None  # of a draft model or head on the same devices, which has kernels of its own


def write_worker_config(worker: WorkerConfig) -> str:
    def describe(placement: Placement) -> dict[str, Any]:
        kernels = {"attention": dataclasses.asdict(placement.attention), "matmul": dataclasses.asdict(placement.matmul)}
        return {"dtype": placement.dtype.name, "widens": placement.widens, **kernels}

    plan = {
        "tp_size": worker.placement.mesh.size,
        "target": describe(worker.placement),
        "local": worker.local_placement and describe(worker.local_placement),
        "config": dataclasses.asdict(worker.scheduler_config),
    }
    return json.dumps(plan)


def read_worker_config(text: str) -> WorkerConfig:
    plan = json.loads(text)
    mesh, config = make_mesh(plan["tp_size"]), plan["config"]

    def place(own: dict[str, Any]) -> Placement:
        kernels = (Backend(**own["attention"]), MatmulBackend(**own["matmul"]))
        return Placement(mesh, mesh.devices.flat[0].platform, jnp.dtype(own["dtype"]), *kernels, own["widens"])

    config |= {"buckets": tuple(config["buckets"]), "local": config["local"] and LocalSource(**config["local"])}
    return WorkerConfig(place(plan["target"]), SchedulerConfig(**config), plan["local"] and place(plan["local"]))
