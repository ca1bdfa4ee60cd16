"""Devices that aren't there, for the real compilers to compile for."""

import importlib.metadata
import importlib.util
from typing import Any

import jax
from jax.experimental import topologies

from kernels_pallas.gpu.card import OLDEST_JAX
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.tools.preflight.hardware import Hardware

# What every card that we know has in common.
_LIMITS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_RESERVED_SHARED_BYTES = 1 << 10  # CUDA's own, in each block


def hosts_of(devices: int) -> int:
    return max(1, devices // 8)


def absent_devices(hardware: Hardware, count: int) -> list[Any]:
    hosts, cuda = hosts_of(count), _installed_cuda()
    if hardware.platform == "tpu":
        platform, advice = "tpu", "the tpu extra, though no device: run pip install '.[tpu]'"
        installed = importlib.util.find_spec("libtpu") is not None
        description = {"topology_name": f"{hardware.name}:{hardware.slices[hosts.bit_length() - 1]}"}
    else:
        platform = "cuda"
        advice = "a CUDA extra, though no device: run pip install '.[cuda]', or '.[cuda12]' for drivers before 580,"
        advice = f"Python 3.12 or later, and {advice}"
        installed = cuda is not None and jax.__version_info__ >= OLDEST_JAX
        description = {"topology": f"1x{hosts}x8", "target_config": _gpu_config(hardware, cuda)}
    if not installed:
        raise SpectreError(f"compiling for {hardware.name} needs {advice} in the spectre-jax checkout")
    try:
        return topologies.get_topology_desc(platform=platform, **description).devices[:count]
    except (RuntimeError, NotImplementedError) as error:
        raise SpectreError(f"the installed compiler doesn't know {hardware.name}: {first_line(error)}") from error


def _installed_cuda() -> str | None:
    """The version of CUDA that we take the driver to have, which is one that suits the installed plugin."""
    names = [plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins") if "cuda" in plugin.name]
    if not names:
        return None
    return "12.8.0" if all("cuda12" in name for name in names) else "13.0.0"


def _gpu_config(hardware: Hardware, cuda: str | None) -> str:
    """Returns what XLA would read from the card."""
    chip = hardware.chip
    assert chip
    features = "ACCELERATED_FEATURES" if chip.capability >= 9 else "NONE"
    card = {
        "cuda_compute_capability": f"{{ major: {chip.capability} feature_extension: {features} }}",
        "core_count": chip.cores,
        "fpus_per_core": chip.fpus_per_core,
        "clock_rate_ghz": chip.clock_ghz,
        "l2_cache_size": chip.l2_bytes,
        "shared_memory_per_core": chip.shared_bytes_per_core,
        "shared_memory_per_block_optin": chip.shared_bytes_per_core - _RESERVED_SHARED_BYTES,
        # XLA plans for 80% of the size that it is told, and logs an error past that. We check the fit ourselves.
        "device_memory_size": int(hardware.memory_bytes / 0.8),
        "memory_bandwidth": int(hardware.bytes_per_second),
        # The versions decide what CUDA graphs may capture, and the links which all-reduce runs.
        "driver_version": f'"{cuda}"',
        "runtime_version": f'"{cuda}"',
        "device_interconnect_info": f"{{ active_links: {chip.nvlinks} }}",
    }
    fields = " ".join(f"{name}: {value}" for name, value in (_LIMITS | card).items())
    return f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{hardware.name}"'
