"""The leader's choices, as JSON. Followers build from these, so that every host compiles the same programs."""

import dataclasses
import json

import jax.numpy as jnp

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.batch import Limits
from spectre_jax.models.layers import Placement
from spectre_jax.parallel.mesh import make_mesh


def write_blueprint(placement: Placement, limits: Limits) -> str:
    parts = {"attention": placement.attention, "matmul": placement.matmul, "limits": limits}
    plain = {
        "tp_size": placement.mesh.size,
        "dtype": placement.dtype.name,
        "widens": placement.widens,
    }
    return json.dumps(plain | {name: dataclasses.asdict(part) for name, part in parts.items()})  # type: ignore[call-overload]


def read_blueprint(text: str) -> tuple[Placement, Limits]:
    """The arguments of `write_blueprint`."""
    plan = json.loads(text)
    mesh, kernels = make_mesh(plan["tp_size"]), (Backend(**plan["attention"]), MatmulBackend(**plan["matmul"]))
    placement = Placement(mesh, mesh.devices.flat[0].platform, jnp.dtype(plan["dtype"]), *kernels, plan["widens"])
    return placement, Limits(**plan["limits"] | {"buckets": tuple(plan["limits"]["buckets"])})
