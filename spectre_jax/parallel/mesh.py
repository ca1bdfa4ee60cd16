"""The mesh, and the one table that says which logical axes are split over it."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from spectre_jax.core.errors import InputError

TENSOR = "tensor"

# Megatron's layout: a block's first matmul is split by output and its second by input, which leaves one
# all-reduce after attention and one after the MLP.
_RULES = {"heads": TENSOR, "mlp": TENSOR, "experts": TENSOR, "vocab": TENSOR, "hidden": None, None: None}


def spec(*axes: str | None) -> PartitionSpec:
    return PartitionSpec(*(_RULES[axis] for axis in axes))


def sharding(mesh: Mesh | AbstractMesh, *axes: str | None) -> NamedSharding:
    """Splits an array by its logical axes. With no axes, every device gets a copy."""
    return NamedSharding(mesh, spec(*axes))


def make_mesh(tp_size: int) -> Mesh:
    """Builds a mesh with an equal number of devices from each host."""
    devices, hosts = jax.devices(), jax.process_count()
    if len(kinds := {device.device_kind for device in devices}) > 1:
        raise InputError(f"a model's devices must be of one kind, not {' and '.join(sorted(kinds))}")
    chosen = []
    for host in range(hosts):
        own, platform = [device for device in devices if device.process_index == host], devices[0].platform
        if len(own) < tp_size // hosts:
            where = f" on host {host}, which must give {tp_size // hosts}" if hosts > 1 else ""
            hint = "; JAX_NUM_CPU_DEVICES makes virtual ones" if platform == "cpu" else ""
            raise InputError(f"tp_size is {tp_size}, but JAX sees {len(own)} {platform} device(s){where}{hint}")
        chosen += own[: tp_size // hosts]
    if devices[0].platform == "tpu" and tp_size == len(devices):
        return mesh_of(mesh_utils.create_device_mesh((tp_size,), chosen).tolist())  # Neighbours on the torus.
    return mesh_of(chosen)


def mesh_of(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), (TENSOR,))


def abstract_mesh(size: int) -> AbstractMesh:
    return AbstractMesh((size,), (TENSOR,), axis_types=(AxisType.Auto,))


def is_absent(device: Any) -> bool:
    """Tells whether a device can only be compiled for, as in preflight."""
    return device not in jax.devices()


def lowering_for(mesh: Mesh | AbstractMesh) -> contextlib.AbstractContextManager[Any]:
    """Mosaic GPU writes for the default device's generation, and assumes Hopper if that is a CPU."""
    if isinstance(mesh, Mesh) and (device := mesh.devices.flat[0]).platform == "gpu" and is_absent(device):
        return jax.default_device(device)
    return contextlib.nullcontext()
