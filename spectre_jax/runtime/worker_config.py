"""The leader's choices, as JSON. Followers build from these, so that every host compiles the same programs."""

import dataclasses
import json

import jax.numpy as jnp

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.models.layers import Placement
from spectre_jax.parallel.mesh import make_mesh


def write_worker_config(placement: Placement, config: SchedulerConfig) -> str:
    parts = {"attention": placement.attention, "matmul": placement.matmul, "config": config}
    plain = {
        "tp_size": placement.mesh.size,
        "dtype": placement.dtype.name,
        "widens": placement.widens,
    }
    return json.dumps(plain | {name: dataclasses.asdict(part) for name, part in parts.items()})  # type: ignore[call-overload]


def read_worker_config(text: str) -> tuple[Placement, SchedulerConfig]:
    """The arguments of `write_worker_config`."""
    plan = json.loads(text)
    mesh, kernels = make_mesh(plan["tp_size"]), (Backend(**plan["attention"]), MatmulBackend(**plan["matmul"]))
    placement = Placement(mesh, mesh.devices.flat[0].platform, jnp.dtype(plan["dtype"]), *kernels, plan["widens"])
    return placement, SchedulerConfig(**plan["config"] | {"buckets": tuple(plan["config"]["buckets"])})
