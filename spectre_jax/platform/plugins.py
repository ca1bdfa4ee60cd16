"""Starts JAX's back end. Where JAX would only warn and go on without its accelerator, this raises an error."""

import importlib.metadata
import importlib.util
import logging
import pkgutil
import re
import sys
from pathlib import Path

import jax

from kernels_pallas.gpu.card import OLDEST_JAX
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.platform.host import NVIDIA_DRIVER, read_system_file

_DEVICE_FILES = Path("/dev")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_TPUS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v3 to 7x. Google's disks and NICs have others.
_CUDA13_DRIVER = 580
_GPU_PYTHON = (3, 12)  # No jax for Python 3.11 is new enough.
_ON_CPU = "To run on the CPU, set JAX_PLATFORMS=cpu"


def wanted() -> set[str]:
    """Returns the names of the plugins that JAX would try."""
    if jax.config.values["jax_platforms"] == "cpu":
        return set()
    names = {"libtpu" for _ in importlib.metadata.distributions(name="libtpu")}
    names |= {plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")}
    if namespace := importlib.util.find_spec("jax_plugins"):
        names |= {module.name for module in pkgutil.iter_modules(namespace.submodule_search_locations)}
    return names


def start_backend() -> None:
    """Starts JAX. It may run on the CPU only if JAX_PLATFORMS says so, or if nothing suggests an accelerator."""
    failures, log = _Failures(), logging.getLogger("jax._src.xla_bridge")
    log.addHandler(failures)
    try:
        platform = jax.devices()[0].platform
    except (RuntimeError, AssertionError) as error:  # The second is for JAX_PLATFORMS=cuda with no GPU in sight.
        reason = failures.reason or (first_line(error) if isinstance(error, RuntimeError) else "it found no device")
        raise SpectreError(f"JAX cannot start: {reason.rstrip('.')}. {advice()}") from error
    finally:
        log.removeHandler(failures)
    if platform == "gpu" and jax.__version_info__ < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        raise SpectreError(f"GPUs need jax {oldest} or later, not {jax.__version__}. {advice()}")
    if platform != "cpu" or jax.config.values["jax_platforms"]:
        return
    if plugins := wanted():
        reason = (failures.reason or "it found no device").rstrip(".")
        raise SpectreError(f"JAX's plugin {' or '.join(sorted(plugins))} did not start: {reason}. {advice()}")
    if _has_gpu() or _has_tpu():
        found = "an NVIDIA GPU" if _has_gpu() else "a TPU"
        raise SpectreError(f"this machine has {found}, and JAX has no plugin for it. {advice()}")


def advice() -> str:
    """Returns what to install or set, for a user whose accelerator did not start."""
    driver = _driver_version()
    if _has_tpu() or "libtpu" in wanted():
        remedy = "Run pip install '.[tpu]' in the spectre-jax checkout, and end any other process that holds the TPU"
        return f"{remedy}. {_ON_CPU}"
    if driver is None:
        remedy = (
            "Install NVIDIA's driver, and in the spectre-jax checkout run pip install '.[cuda]' "
            f"for driver {_CUDA13_DRIVER} or later, or pip install '.[cuda12]' for an older one"
        )
    else:
        extra, other = ("cuda", "cuda12") if driver >= _CUDA13_DRIVER else ("cuda12", "cuda13")
        remedy = f"For NVIDIA's driver {driver}, run pip install '.[{extra}]' in the spectre-jax checkout"
        if f"xla_{other}" in wanted():
            remedy += f", after pip uninstall jax-{other}-plugin jax-{other}-pjrt"
    if sys.version_info < _GPU_PYTHON:
        remedy = f"A GPU needs Python 3.12 or later, so first make a new environment: python3.12 -m venv DIR. {remedy}"
    return f"{remedy}. {_ON_CPU}"


class _Failures(logging.Handler):
    """Keeps the error of a plugin that failed to load, which JAX only logs."""

    reason = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and record.exc_info[1]:
            self.reason = first_line(record.exc_info[1])


def _has_gpu() -> bool:
    return any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _has_tpu() -> bool:
    googles = [each for each in _PCI_DEVICES.glob("*") if read_system_file(each / "vendor") == _GOOGLE]
    return any(read_system_file(each / "device") in _TPUS for each in googles)


def _driver_version() -> int | None:
    match = re.search(r"\b(\d{3})\.\d+", read_system_file(NVIDIA_DRIVER))
    return int(match[1]) if match else None
