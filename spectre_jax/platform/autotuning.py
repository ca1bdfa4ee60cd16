"""Checks and times the kernels at start-up. One may be meeting its hardware for the first time, so none is trusted."""

import contextlib
import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from kernels_pallas.digests import KERNELS, digest_of, digest_sources
from kernels_pallas.gpu.card import cards_for
from kernels_pallas.kernel import Unsupported
from kernels_pallas.private_files import read_private, write_private
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.layers.runtime_config import ROUNDING_FIELDS, RuntimeConfig
from spectre_jax.models.drafters.loading import DraftConfig, layers_of
from spectre_jax.platform.cpu import has_fast_int8
from spectre_jax.platform.crash_marker import CrashMarker
from spectre_jax.platform.host import NVIDIA_DRIVER, cache_folder, read_system_file
from spectre_jax.platform.kernel_cases.attention import AttentionSizes, attention_jobs
from spectre_jax.platform.kernel_cases.case import AutotuneJob, Gpu, KernelCase, wants_kernel
from spectre_jax.platform.kernel_cases.delta import delta_jobs
from spectre_jax.platform.kernel_cases.experts import expert_jobs
from spectre_jax.platform.kernel_cases.fusions import fusion_jobs
from spectre_jax.platform.kernel_cases.rounding import UNROUNDED, rounding_jobs

logger = logging.getLogger(__name__)

Kernel = TypeVar("Kernel")


def describe(kernel: Any) -> str:
    return f"{kernel} (interpreted)" if kernel.interpret else str(kernel)


def gpu_of(runtime: RuntimeConfig) -> Gpu | None:
    if runtime.platform != "gpu":
        return None
    device = runtime.mesh.devices.flat[0]
    return Gpu(float(device.compute_capability), device.core_count)


def autotune_jobs(model: DraftConfig, options: EngineOptions, runtime: RuntimeConfig) -> dict[str, AutotuneJob]:
    """Returns the jobs by the field of `RuntimeConfig` that each fills. An op that is left to XLA has no job."""
    config, gpu, interpret = layers_of(model), gpu_of(runtime), runtime.platform == "cpu"
    jobs: dict[str, AutotuneJob] = {}
    if gpu and not cards_for(gpu.capability):
        logger.warning("NO KERNELS: they need an Ampere card or newer. XLA's code runs instead, and is much slower")
        return jobs
    if wants_kernel(options.attention_backend, runtime.platform):
        sizes = AttentionSizes.of(model, options, runtime)
        with _unless_unsupported("attention"):
            jobs |= attention_jobs(sizes, gpu, interpret=interpret) | fusion_jobs(
                config, sizes, gpu, interpret=interpret
            )
    if (config.mixture or config.quantization) and wants_kernel(options.moe_runner_backend, runtime.platform):
        with _unless_unsupported("the grouped matmul"):
            jobs |= expert_jobs(config, options, runtime, gpu, interpret=interpret)
    if config.delta_net and wants_kernel(options.attention_backend, runtime.platform):
        with _unless_unsupported("the gated delta rule"):
            jobs |= delta_jobs(config, runtime, gpu, interpret=interpret)
    if not interpret:
        return jobs
    # An interpreter's speed says nothing, so there is nothing to choose between.
    return {field: dataclasses.replace(job, candidates=job.candidates[:1]) for field, job in jobs.items()}


@contextlib.contextmanager
def _unless_unsupported(op: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        logger.warning("NO KERNEL for %s: %s. XLA's code runs instead, and is much slower", op, error)


def choose_kernels(model: DraftConfig, options: EngineOptions, portable: RuntimeConfig) -> RuntimeConfig:
    """Replaces XLA's back ends in `portable`. Each stays if no kernel of its op passes."""
    chosen = {field: autotune(job) for field, job in autotune_jobs(model, options, portable).items()}
    return dataclasses.replace(portable, **{field: kernel for field, kernel in chosen.items() if kernel})


def choose_rounding(
    drafter: ModelConfig, options: EngineOptions, runtime: RuntimeConfig, pick: Callable[[AutotuneJob], Any]
) -> RuntimeConfig:
    """Returns a drafter's `runtime`, with a kernel for each part of it that is to have 8-bit weights."""
    choice, gpu, on_cpu = options.speculative_draft_model_quantization, gpu_of(runtime), runtime.platform == "cpu"
    if choice == "unquant" or (choice == "auto" and options.dtype == "float32"):
        return runtime
    chosen: dict[str, Any]
    if wants_kernel(options.moe_runner_backend, runtime.platform) and not (gpu and not cards_for(gpu.capability)):
        jobs = rounding_jobs(drafter, runtime, gpu, forced=choice == "int8", interpret=on_cpu)
        chosen = {field: pick(job) for field, job in jobs.items() if choice == "int8" or not on_cpu}
    elif choice == "int8" or (runtime.packs and has_fast_int8()):
        chosen = dict.fromkeys(ROUNDING_FIELDS, runtime.matmul)
    else:
        return runtime
    return dataclasses.replace(runtime, **{field: kernel for field, kernel in chosen.items() if kernel != UNROUNDED})


def autotune(job: AutotuneJob) -> Any:
    """Returns the fastest candidate that agrees with the reference on this host's first device, and remembers it.

    Returns None if none agrees.
    """
    kind, record = jax.local_devices()[0].device_kind, _record_path(job)
    if remembered := [kernel for kernel in job.candidates if describe(kernel).encode() == read_private(record)]:
        logger.info("%s: %s, as checked before on %s", job.op, describe(remembered[0]), kind)
        return remembered[0]

    cases, times = functools.cache(lambda: job.sizes.cases(small=bool(job.candidates[0].interpret))), {}
    for index, kernel in enumerate(job.candidates):
        name, marker = describe(kernel), CrashMarker(record.with_suffix(f".{index}.checking"))
        logger.info("checking %s: %s", job.op, name)  # Names the kernel, in case it takes the process down.
        try:
            with marker.guarding():
                times[kernel] = check_kernel(kernel, cases())
        except Exception as error:  # Compilers and drivers raise all sorts.
            reason = str(error) if isinstance(error, SpectreError) else f"{type(error).__name__}: {first_line(error)}"
            logger.error("KERNEL FAILED, and will not be used: %s, %s: %s. Please report this.", job.op, name, reason)
            if not _is_device_usable():
                marker.condemn()
                raise SpectreError(f"{job.op} by {name} left the device unusable; the next start skips it") from error
    if not times:
        logger.error("NO KERNEL PASSED for %s on %s. XLA's code runs instead, and is much slower.", job.op, kind)
        return None
    best = fastest(times)
    logger.info("%s: %s, the fastest of %d that passed on %s", job.op, describe(best), len(times), kind)
    if len(times) == len(job.candidates):  # Otherwise the next start must report the failure again.
        try:
            write_private(record, describe(best).encode())
        except OSError as error:
            logger.warning("cannot write %s (%s), so the next start will check again", record, error.strerror)
    return best


def _is_device_usable() -> bool:
    """After an illegal address, nothing more runs on a GPU in that process."""
    try:
        return bool(jnp.ones(8).sum())
    except jax.errors.JaxRuntimeError:
        return False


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
