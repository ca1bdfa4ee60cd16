"""Checks and times the kernels at start-up. One may be meeting its hardware for the first time, so none is trusted."""

import dataclasses
import logging
import math
import re
from pathlib import Path
from typing import Any, TypeVar

import jax

from kernels_pallas.digests import KERNELS, digest_of, digest_sources
from kernels_pallas.private_files import read_private, write_private
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.platform.host import NVIDIA_DRIVER, cache_folder, read_system_file
from spectre_jax.platform.kernel_cases.attention import attention_jobs
from spectre_jax.platform.kernel_cases.case import AutotuneJob, KernelCase
from spectre_jax.platform.kernel_cases.experts import expert_jobs
from spectre_jax.platform.kernel_cases.fusions import fusion_jobs

logger = logging.getLogger(__name__)

Kernel = TypeVar("Kernel")


def describe(kernel: Any) -> str:
    return f"{kernel} (interpreted)" if kernel.interpret else str(kernel)


def autotune_jobs(config: ModelConfig, options: EngineOptions, runtime: RuntimeConfig) -> dict[str, AutotuneJob]:
    """Returns the jobs by the field of `RuntimeConfig` that each fills. An op that is left to XLA has no job."""
    jobs: dict[str, AutotuneJob] = {}
    for find_jobs in (attention_jobs, fusion_jobs, expert_jobs):
        jobs |= find_jobs(config, options, runtime)
    if runtime.platform != "cpu":
        return jobs
    # An interpreter's speed says nothing, so there is nothing to choose between.
    return {
        field: dataclasses.replace(job, candidates=[dataclasses.replace(job.candidates[0], interpret=True)])
        for field, job in jobs.items()
    }


def choose_kernels(config: ModelConfig, options: EngineOptions, runtime: RuntimeConfig) -> RuntimeConfig:
    chosen = {field: autotune(job) for field, job in autotune_jobs(config, options, runtime).items()}
    return dataclasses.replace(runtime, **chosen)


def autotune(job: AutotuneJob) -> Any:
    """Returns the fastest candidate that agrees with the reference on this host's first device, and remembers it."""
    kind, record = jax.local_devices()[0].device_kind, _record_path(job)
    if remembered := [kernel for kernel in job.candidates if describe(kernel).encode() == read_private(record)]:
        logger.info("%s: %s, as checked before on %s", job.op, describe(remembered[0]), kind)
        return remembered[0]

    cases, times = job.sizes.cases(small=bool(job.candidates[0].interpret)), {}
    for kernel in job.candidates:
        name = describe(kernel)
        logger.info("checking %s: %s", job.op, name)  # Names the kernel, in case it takes the process down.
        try:
            times[kernel] = check_kernel(kernel, cases)
        except Exception as error:  # Compilers and drivers raise all sorts.
            reason = str(error) if isinstance(error, SpectreError) else f"{type(error).__name__}: {first_line(error)}"
            logger.error("KERNEL FAILED, and will not be used: %s, %s: %s. Please report this.", job.op, name, reason)
    if not times:
        raise SpectreError(f"no {job.op} kernel passed its check on {kind}; {job.advice}")
    best = fastest(times)
    logger.info("%s: %s, the fastest of %d that passed on %s", job.op, describe(best), len(times), kind)
    if len(times) == len(job.candidates):  # Otherwise the next start must report the failure again.
        try:
            write_private(record, describe(best).encode())
        except OSError as error:
            logger.warning("cannot write %s (%s), so the next start will check again", record, error.strerror)
    return best


def fastest(times: dict[Kernel, list[float]]) -> Kernel:
    """Returns the kernel whose times have the smallest product, so that each kind of step counts alike."""
    return min(times, key=lambda kernel: math.prod(times[kernel]))


def check_kernel(kernel: Any, cases: list[KernelCase]) -> list[float]:
    """Returns the kernel's seconds on each case. Raises SpectreError if its result is wrong."""
    for case in cases:
        if (error := case.error_of(case.result(kernel))) > case.tolerance:
            raise SpectreError(f"it is {error:.2g} off the reference on {case.name}, where {case.tolerance} is allowed")
    return [case.seconds(kernel) for case in cases]


def _record_path(job: AutotuneJob) -> Path:
    """Returns where a job's choice is kept. Another device, driver, JAX, kernel source or shape has another path."""
    device = jax.local_devices()[0]
    versions = (jax.__version__, device.client.platform_version, read_system_file(NVIDIA_DRIVER))
    digest = digest_of(job, versions, digest_sources(KERNELS))
    return cache_folder() / "kernels" / re.sub(r"\W+", "-", device.device_kind) / digest
