"""How much more memory this process can take before the kernel would kill something."""

import contextlib
import math
import re
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, its statistics, and those of them that can't be reclaimed: in cgroups v2, and in v1.
_LIMITS = (
    ("memory.max", "memory.stat", ("anon", "shmem")),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
)


def free_host_bytes() -> float:
    """Infinite where the system doesn't say."""
    bounds = [math.inf]
    with contextlib.suppress(OSError, KeyError):
        bounds.append(1024 * _counters(_MEMINFO)["MemAvailable"])
    for limit, statistics, held in _LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
            counters = _counters(_CGROUP / statistics)
            bounds.append(int((_CGROUP / limit).read_text()) - sum(counters.get(name, 0) for name in held))
    return min(bounds)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):?\s+(\d+)", file.read_text(), re.MULTILINE)}
