"""The host's cores, memory, system files and cache folder."""

import os
from pathlib import Path

NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")  # JAX reports only the version of its own CUDA.


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spectre-jax"


def read_system_file(path: Path) -> str:
    """Returns the text of a file under /proc or /sys, or "" on a machine that lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
