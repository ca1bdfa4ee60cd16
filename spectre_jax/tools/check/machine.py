"""What this machine is: its versions, and the rates that one of its devices reaches."""

import datetime
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp

from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.platform.kernel_cases.case import normal, seconds_per_call
from spectre_jax.tools.check.workload import Workload
from spectre_jax.tools.preflight.hardware import Hardware

_PACKAGES = re.compile(r"spectre.jax|jax.*|flax|libtpu|numpy|nvidia.(cublas|cudnn|nccl|cuda.nvcc).*")
_VARIABLES = re.compile(r"(XLA|JAX|NCCL|LIBTPU)_.*|CUDA_VISIBLE_DEVICES")
_DRIVER = Path("/proc/driver/nvidia/version")


def versions() -> Iterator[str]:
    """It doesn't start JAX, so a machine on which that fails has them too."""
    yield f"{datetime.date.today()}, {platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores"
    installed = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    yield ", ".join(sorted(each for each in installed if _PACKAGES.fullmatch(each.split()[0])))
    if _DRIVER.exists():
        yield _DRIVER.read_text().partition("\n")[0]
    yield from (f"{name}={value}" for name, value in sorted(os.environ.items()) if _VARIABLES.fullmatch(name))


def devices(runtime: RuntimeConfig) -> str:
    device = jax.local_devices()[0]
    memory = f", {limit / 1e9:.1f} GB each for JAX" if (limit := memory_limit()) else ""
    version = " ".join(device.client.platform_version.split())
    return f"{jax.local_device_count()} × {device.device_kind}{memory}, {version}, in {runtime.dtype}"


def memory_limit() -> int:
    """0 on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)


def measure(runtime: RuntimeConfig, workload: Workload) -> Hardware:
    """The bandwidth is that of the faster of two ways to read a matrix once."""
    dtype, side = runtime.dtype, workload.probe_side
    matrix, vector = normal((workload.probe_bytes // 4096 // dtype.itemsize, 4096), dtype), normal((4096,), dtype)
    ways = (lambda vector, matrix: (matrix * vector).sum(axis=1), lambda vector, matrix: matrix @ vector)
    bandwidth = matrix.nbytes / min(seconds_per_call(way, vector, matrix) for way in ways)
    square = normal((side, side), dtype)
    flops = 2 * side**3 / seconds_per_call(jnp.matmul, square, square)
    return Hardware(runtime.platform, jax.local_devices()[0].device_kind, memory_limit(), bandwidth, flops)
