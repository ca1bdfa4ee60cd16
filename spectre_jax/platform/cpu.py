"""Decides whether a model on a CPU runs on our own kernels, which keep its weights as small as they are stored."""

import dataclasses
import logging
import math
from pathlib import Path

from kernels_pallas.cpu import library
from kernels_pallas.packed_matmul.api import INT8_PER_WORD
from kernels_pallas.tree_attention.api import Backend
from kernels_pallas.tree_attention.cpu import HEAD_UNIT
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.drafters.loading import DraftCheckpoint, layers_of
from spectre_jax.platform.host import cache_folder, cores
from spectre_jax.weights.inventory import has_bfloat16_matrices

logger = logging.getLogger(__name__)

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def with_cpu_kernels(checkpoint: DraftCheckpoint, options: EngineOptions, runtime: RuntimeConfig) -> RuntimeConfig:
    """Returns `runtime` set to use the CPU's kernels if they can hold the weights exactly, or else as it is."""
    if runtime.platform != "cpu" or not _suits_kernels(checkpoint, options):
        return runtime
    try:
        load_cpu_kernels()
    except SpectreError as error:
        logger.warning("%s. %s runs in float32 instead, which is slower and takes more memory", error, checkpoint.name)
        return runtime
    config = layers_of(checkpoint.config)
    if options.attention_backend == "auto" and not runtime.fp8_kv and not config.head_dim % HEAD_UNIT:
        runtime = dataclasses.replace(runtime, attention=Backend("cpu"))
    return dataclasses.replace(
        runtime, packs_bfloat16=_is_bfloat16(checkpoint), packs_int8=bool(config.quantization), widens=False
    )


def has_fast_int8() -> bool:
    """Tells whether the kernel multiplies int8 faster than bfloat16. With AVX2, widening costs more than it saves."""
    return library.supported()[0].name == "avx512"


def runs_on_cpu_kernels(checkpoint: DraftCheckpoint, options: EngineOptions) -> bool:
    """Tells whether this checkpoint would use the CPU's kernels if it ran on a CPU."""
    if not _suits_kernels(checkpoint, options):
        return False
    try:
        load_cpu_kernels()
    except SpectreError:
        return False
    return True


def describe_weights(runtime: RuntimeConfig) -> str:
    if not runtime.packs:
        return runtime.dtype.name
    stored = "int8" if runtime.packs_int8 or runtime.int8_layers else "bfloat16"
    return f"{runtime.dtype} from {stored} weights ({library.supported()[0].name} kernel)"


def load_cpu_kernels() -> None:
    try:
        library.load(cache_folder() / "kernels", kernel_threads())
    except library.Unavailable as error:
        raise SpectreError(f"cannot build the CPU's kernels ({error})") from error


def kernel_threads() -> int:
    """Returns the number of cores that the process may use, within a container's quota."""
    try:
        quota, period = _CPU_QUOTA.read_text().split()
        return min(cores(), math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):  # The quota may be "max".
        return cores()


def _suits_kernels(checkpoint: DraftCheckpoint, options: EngineOptions) -> bool:
    if (options.dtype, options.moe_runner_backend) != ("auto", "auto"):
        return False
    config = layers_of(checkpoint.config)
    if config.quantization:
        return config.quantization.dtype == "int8" and not config.scale_block % INT8_PER_WORD
    return _is_bfloat16(checkpoint)


def _is_bfloat16(checkpoint: DraftCheckpoint) -> bool:
    """Tells whether the matrices are bfloat16. Before a download the config decides, and the loader corrects it."""
    if checkpoint.on_hub:
        return checkpoint.declares_dtype("bfloat16")
    return has_bfloat16_matrices(checkpoint.tensors())
