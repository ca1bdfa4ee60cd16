"""The check at start-up. A kernel may meet its hardware for the first time here, so none is taken on trust."""

import dataclasses
import hashlib
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax

import kernels_pallas
from kernels_pallas.grouped_matmul import api as grouped_matmul
from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention import api as tree_attention
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.config import ModelConfig
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.core.options import EngineOptions
from spectre_jax.models.layers import Placement
from spectre_jax.parallel.split import Split
from spectre_jax.runtime import setup
from spectre_jax.runtime.kernel_trials import AttentionSizes, MatmulSizes, Trial

logger = logging.getLogger(__name__)

Kernel = TypeVar("Kernel", Backend, MatmulBackend)


@dataclasses.dataclass(frozen=True)
class AutotuneJob:
    """The kernels that could serve one op."""

    op: str
    flag: str  # that chooses the portable back end instead
    sizes: AttentionSizes | MatmulSizes
    candidates: list[Any]


def describe(kernel: Backend | MatmulBackend) -> str:
    block = kernel.block_slots if isinstance(kernel, Backend) else kernel.block_outputs
    return kernel.name + (f" in blocks of {block}" if block else "") + (" (interpreted)" if kernel.interpret else "")


def autotune_jobs(config: ModelConfig, options: EngineOptions, placement: Placement) -> dict[str, AutotuneJob]:
    """By the field of `Placement` that each one fills. An op that runs on XLA has none."""
    platform, shards, found = placement.platform, placement.mesh.size, dict[str, AutotuneJob]()
    split = Split.of(config, shards)

    def wants_kernel(choice: str) -> bool:
        return choice != "xla" and (choice, platform) != ("auto", "cpu")

    def enter(field: str, op: str, flag: str, sizes: Any, candidates: Sequence[Kernel]) -> None:
        if platform == "cpu":  # An interpreter's speed says nothing, so there is nothing to choose between.
            candidates = [dataclasses.replace(candidates[0], interpret=True)]
        found[field] = AutotuneJob(op, flag, sizes, list(candidates))

    if wants_kernel(options.attention_backend):
        names = _attention_kernels(options.attention_backend, placement)
        page_size = setup.page_size_for(options, platform)
        kv_heads, head_dim, dtype = split.kv_heads // shards, config.head_dim, placement.dtype
        try:
            Backend(names[-1]).check(head_dim, page_size, dtype)
        except ValueError as error:
            raise InputError(f"{error}; --attention-backend xla takes any") from error
        kernels = [
            one for name in names for one in tree_attention.candidates(name, head_dim, page_size, kv_heads, dtype)
        ]
        sizes = AttentionSizes(split.heads // shards, kv_heads, head_dim, page_size, dtype)
        enter("attention", "attention", "--attention-backend", sizes, kernels)

    if (config.mixture or config.quantization) and wants_kernel(options.moe_runner_backend):
        mixture, weight_dtype = config.mixture, config.quantization.dtype if config.quantization else None
        experts, per_token = (mixture.num_experts, mixture.per_token) if mixture else (1, 1)
        hidden, width = config.hidden_size, mixture.width if mixture else split.mlp_width // shards
        matmuls = grouped_matmul.candidates("triton" if platform == "gpu" else "tpu")
        try:
            matmuls[0].check(hidden, width, *[config.scale_block] * bool(weight_dtype))
        except ValueError as error:
            raise InputError(f"{error}; --moe-runner-backend xla takes any") from error
        shapes = MatmulSizes(experts, per_token, hidden, width, placement.dtype, weight_dtype, config.scale_block)
        enter("matmul", "grouped matmul", "--moe-runner-backend", shapes, matmuls)
    return found


def _attention_kernels(choice: str, placement: Placement) -> list[tree_attention.Name]:
    """The last one takes the most shapes."""
    if choice == "triton":
        if placement.platform == "tpu":
            raise InputError("the triton kernel needs a GPU")
        return ["triton"]
    if placement.platform != "gpu":
        return ["tpu"]
    # Only Hopper has wgmma: older cards lack it, and Blackwell has replaced it.
    return ["hopper", "triton"] if placement.mesh.devices.flat[0].compute_capability == "9.0" else ["triton"]


def choose_kernels(config: ModelConfig, options: EngineOptions, placement: Placement) -> Placement:
    chosen = {field: autotune(job) for field, job in autotune_jobs(config, options, placement).items()}
    return dataclasses.replace(placement, **chosen)


def autotune(job: AutotuneJob) -> Any:
    """The fastest candidate that agrees with the reference, on this host's first device."""
    kind, record = jax.local_devices()[0].device_kind, _record_path(job)
    if remembered := [kernel for kernel in job.candidates if describe(kernel) == _read(record)]:
        logger.info("%s: %s, as checked before on %s", job.op, describe(remembered[0]), kind)
        return remembered[0]

    trials = job.sizes.trials(small=bool(job.candidates[0].interpret))
    times = {kernel: seconds for kernel in job.candidates if (seconds := try_kernel(job.op, kernel, trials))}
    if not times:
        advice = f"{job.flag} xla needs none"
        if isinstance(job.sizes, MatmulSizes) and "float8" in str(job.sizes.weight_dtype):
            advice += ", and --quantization int8 needs no FP8"
        if job.candidates[0].name == "hopper":  # After an illegal address, nothing runs in that process.
            advice += f", and {job.flag} triton may pass on its own"
        raise SpectreError(f"no {job.op} kernel passed its check on {kind}; {advice}")
    best = fastest(times)
    logger.info("%s: %s, the fastest of %d that passed on %s", job.op, describe(best), len(times), kind)
    if len(times) == len(job.candidates):  # Otherwise the next start must report the failure again.
        _write(record, describe(best))
    return best


def fastest(times: dict[Kernel, list[float]]) -> Kernel:
    """By the product of its times, so that each kind of step counts alike."""
    return min(times, key=lambda kernel: math.prod(times[kernel]))


def try_kernel(op: str, kernel: Any, trials: list[Trial]) -> list[float] | None:
    """Its seconds on each trial. If it is wrong or won't run, None, and an error in the log."""
    logger.info("checking %s: %s", op, describe(kernel))  # Names the kernel, should it take the process down.
    try:
        errors = ((trial, trial.error_of(trial.op(kernel, *trial.args))) for trial in trials)
        wrong = next(((trial, error) for trial, error in errors if error > trial.tolerance), None)
        if not wrong:
            return [trial.seconds(kernel) for trial in trials]
        reason = f"it is {wrong[1]:.2g} off the reference on {wrong[0].name}, where {wrong[0].tolerance} is allowed"
    except Exception as error:  # Compilers and drivers raise all sorts.
        reason = f"{type(error).__name__}: {first_line(error)}"
    logger.error("KERNEL FAILED, and will not be used: %s, %s: %s. Please report this.", op, describe(kernel), reason)
    return None


def _record_path(job: AutotuneJob) -> Path:
    """Another device, driver, JAX, kernel source or shape needs another check."""
    device = jax.local_devices()[0]
    digest = hashlib.sha256(repr((job, jax.__version__, device.client.platform_version)).encode())
    digest.update(str(_read(Path("/proc/driver/nvidia/version"))).encode())  # JAX gives only its own CUDA's.
    for source in sorted(Path(kernels_pallas.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return setup.cache_folder() / "kernels" / re.sub(r"\W+", "-", device.device_kind) / digest.hexdigest()[:32]


def _read(record: Path) -> str | None:
    try:
        return record.read_text(errors="replace")
    except OSError:
        return None


def _write(record: Path, choice: str) -> None:
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(choice)
    except OSError as error:
        logger.warning("cannot write %s (%s), so the next start will check again", record, error.strerror)
