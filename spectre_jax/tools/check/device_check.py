"""The script of `spectre check`: it measures the device, checks each kernel, and times a whole model."""

import dataclasses
import datetime
import functools
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from kernels_pallas.tree_attention.api import Backend
from spectre_jax.compile.jax_cache import enable_compile_cache
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import first_line
from spectre_jax.layers.runtime_config import KERNEL_TYPES, RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.autotuning import autotune_jobs, check_kernel, describe, fastest
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.devices import start_jax
from spectre_jax.platform.kernel_cases.attention import AttentionSizes
from spectre_jax.platform.kernel_cases.case import AutotuneJob, KernelCase, normal, seconds_per_call
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.tools.bench.timeline import IDLE_GOAL
from spectre_jax.tools.check import rivals
from spectre_jax.tools.check.serving import serve_batches
from spectre_jax.tools.check.step_times import TREE, longest_context, random_decoder, step_seconds
from spectre_jax.tools.check.supervisor import Run
from spectre_jax.tools.check.workload import Load, Workload, workload_for
from spectre_jax.tools.preflight.hardware import Hardware
from spectre_jax.tools.preflight.roofline import roofline

_PACKAGES = re.compile(r"spectre.jax|jax.*|flax|libtpu|numpy|nvidia.(cublas|cudnn|nccl|cuda.nvcc).*")
_VARIABLES = re.compile(r"(XLA|JAX|NCCL|LIBTPU)_.*|CUDA_VISIBLE_DEVICES")
_DRIVER = Path("/proc/driver/nvidia/version")

BANDWIDTH_GOAL = 0.86  # Ragged Paged Attention's published share, in decode

ROOFLINE_GOAL = 0.8  # a plain step, at batch 1
VERIFY_GOAL = 1.15  # an 8-node verify against a plain step, at batch 1


def check_device(run: Run, options: EngineOptions, workload: Workload | None = None) -> None:
    """A missed goal is only reported."""
    for line in versions():
        run.say(line)
    enable_compile_cache()
    start_jax({})
    run.confirm_usable = lambda: jnp.ones(8).sum().block_until_ready()
    runtime = runtime_config_for(options, make_mesh(options.tp_size))
    on_cpu, sizes = runtime.platform == "cpu", workload or workload_for(runtime.platform)
    run.say(devices(runtime))
    if on_cpu:
        run.say("This is no TPU or GPU: the kernels are interpreted and not timed, and the goals don't apply.")
    hardware = run.part("measuring the device", lambda: measure(runtime, sizes))
    bandwidth = None
    if hardware:
        bandwidth = hardware.bytes_per_second
        run.say(f"One device reads {bandwidth / 1e9:,.0f} GB/s, and multiplies at {hardware.flops / 1e12:.3g} TFLOP/s")

    passed = {field: check_job(run, job, bandwidth) for field, job in _jobs(sizes.dense, runtime).items()}
    attention = AttentionSizes.of(sizes.dense, options, runtime)
    compare_decode(run, attention, [] if on_cpu else passed["attention"], sizes.decode, bandwidth)
    chosen = {field: kernels[0] for field, kernels in passed.items() if kernels and not on_cpu}
    check_model(run, dataclasses.replace(runtime, **chosen), sizes, hardware)

    variants = [(sizes.sparse, "", False), (sizes.quantized, " of FP8 weights", False)]
    if runtime.platform == "gpu":
        variants.append((sizes.quantized, " with --fp8-activations", True))
    for config, variant, rounds in variants:
        for field, job in _jobs(config, runtime, fp8_activations=rounds).items():
            if field not in passed:
                check_job(run, job, bandwidth, variant)
    for field, job in _jobs(sizes.dense, dataclasses.replace(runtime, fp8_kv=True)).items():
        if field in ("attention", "rope"):
            check_job(run, _default_blocks(job), bandwidth, " with FP8 KV")


def _jobs(config: ModelConfig, runtime: RuntimeConfig, *, fp8_activations: bool = False) -> dict[str, AutotuneJob]:
    page_size = 32 if jax.default_backend() == "cpu" else None  # The TPU's kernel takes no smaller with FP8.
    options = EngineOptions(
        attention_backend="pallas", moe_runner_backend="pallas", page_size=page_size, fp8_activations=fp8_activations
    )
    return autotune_jobs(config, options, runtime)


def _default_blocks(job: AutotuneJob) -> AutotuneJob:
    firsts = {kernel.name: kernel for kernel in reversed(job.candidates)}
    return dataclasses.replace(job, candidates=[kernel for kernel in job.candidates if kernel in firsts.values()])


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


def check_job(run: Run, job: AutotuneJob, bandwidth: float | None, variant: str = "") -> list[Any]:
    """Returns the candidates that agree with the reference, the one that serving would choose first."""
    interpreted, title = bool(job.candidates[0].interpret), f"{job.op}{variant}"
    trials = functools.cache(lambda: job.sizes.trials(small=interpreted))

    def check(kernel: Any) -> list[float]:
        times = check_kernel(kernel, trials())
        run.say(f"  {describe(kernel)} agrees")
        for trial, seconds in () if interpreted else zip(trials(), times, strict=True):
            run.say(f"    {_row(trial.name, trial, seconds, bandwidth)}")
        return times

    run.say(f"\n{title[0].upper()}{title[1:]}, against the reference")
    results = {each: run.part(f"{title}, {describe(each)}", functools.partial(check, each)) for each in job.candidates}
    passed = {kernel: times for kernel, times in results.items() if times}
    return sorted(passed, key=lambda kernel: kernel != fastest(passed))


def compare_decode(
    run: Run, sizes: AttentionSizes, kernels: Sequence[Backend], load: Load, bandwidth: float | None
) -> None:
    (sequences,) = load.batches
    trial = functools.cache(lambda: sizes.trial("decode", [load.context - 1] * sequences, 1))

    def show(name: str, measure: Callable[[KernelCase], float]) -> None:
        run.say(f"  {_row(name, trial(), measure(trial()), bandwidth)}")

    def show_rival(name: str, measure: Callable[[KernelCase], float]) -> None:
        try:
            show(name, measure)
        except Exception as error:  # Serving doesn't need it, so it is no failure.
            run.confirm_usable()
            run.say(f"  {name} did not run: {first_line(error)}")

    run.say(f"\nDecode attention, {sequences} × {load.context} tokens. The goal is {BANDWIDTH_GOAL:.0%}.")
    for kernel in (*kernels, Backend("xla")):
        name, measure = f"ours, {describe(kernel)}", functools.partial(KernelCase.seconds, backend=kernel)
        run.part(f"decode attention, {name}", functools.partial(show, name, measure))
    for name, (lay_out, attend) in rivals.jax_attentions(jax.default_backend()).items():
        run.part(name, functools.partial(show_rival, name, functools.partial(_time_rival, lay_out, attend)))


def _row(name: str, trial: KernelCase, seconds: float, bandwidth: float | None) -> str:
    rate = trial.bytes_read / seconds
    share = f"{rate / bandwidth:6.0%} of the bandwidth" if bandwidth else ""
    return f"{name:<48}{seconds * 1e6:10.1f} µs{rate / 1e9:8.0f} GB/s{share}"


def _time_rival(lay_out: Callable[..., Any], attend: Callable[..., jax.Array], trial: KernelCase) -> float:
    queries, cache, batch = trial.args
    theirs = dataclasses.replace(
        trial,
        op=jax.jit(lambda _, *args: attend(*args), static_argnums=0),
        args=(queries, *jax.jit(lay_out)(cache, batch)),
    )
    if (error := trial.error_of(theirs.op(None, *theirs.args))) > 2 * trial.tolerance:  # They round more often.
        raise ValueError(f"it is {error:.2g} off the reference")
    return theirs.seconds(None)


def check_model(run: Run, runtime: RuntimeConfig, workload: Workload, hardware: Hardware | None) -> None:
    config = _fitting(workload.dense, runtime, workload.steps)
    model = functools.cache(lambda: random_decoder(config, runtime))
    kernels = ", ".join(f"{field} by {describe(getattr(runtime, field))}" for field in KERNEL_TYPES)
    run.say(f"\nA random {workload.name} with {config.num_layers} layers, on {runtime.mesh.size} device(s)")
    run.say(f"  {kernels}")

    run.say(
        f"\nSteps at a context of {workload.steps.context}, each waited for. The goal at batch 1 is {VERIFY_GOAL}×."
    )
    run.part("steps", lambda: _time_steps(run, model(), workload.steps, hardware))
    run.say(
        f"\nThe whole engine, {workload.served.new_tokens} tokens from a context of {workload.served.context}. "
        f"The goals are {ROOFLINE_GOAL:.0%} of the roofline at batch 1, and at most {IDLE_GOAL:.0%} idle."
    )
    run.part("serving", lambda: _serve(run, model(), workload.served, hardware))
    if runtime.mesh.size > 1 and runtime.platform == "gpu":
        run.say("\nThe same steps with --cuda-graph-collectives")
        captured = jax.tree.structure(Decoder(config, dataclasses.replace(runtime, graph_collectives=True)))
        run.part(
            "steps with --cuda-graph-collectives",
            lambda: _time_steps(run, jax.tree.unflatten(captured, jax.tree.leaves(model())), workload.steps, hardware),
        )
    elif jax.local_device_count() > runtime.mesh.size == 1:
        run.say(f"  With --tp {jax.local_device_count()} it would time the collectives too.")


def _fitting(config: ModelConfig, runtime: RuntimeConfig, load: Load) -> ModelConfig:
    """With few enough layers that the weights and the steps' KV leave room for the steps."""
    memory, tokens = memory_limit(), max(load.batches) * longest_context(load.batches, load.context)

    def needed(model: Decoder) -> float:
        return bytes_per_device(model) + tokens * model.kv_bytes_per_token / runtime.mesh.size

    while memory and config.num_layers > 1 and needed(Decoder(config, runtime)) > 0.8 * memory:
        config = dataclasses.replace(config, num_layers=config.num_layers // 2)
    return config


def _time_steps(run: Run, model: Decoder, load: Load, hardware: Hardware | None) -> None:
    for batch, (plain, verify) in step_seconds(model, load.batches, load.context).items():
        timed = functools.partial(_against_roofline, model, hardware, batch, load.context)
        run.say(f"  batch {batch:<3} plain {timed(1, plain)}")
        run.say(f"    8-node verify {timed(1 + len(TREE), verify)}, {verify / plain:.2f}× the plain step")


def _serve(run: Run, model: Decoder, load: Load, hardware: Hardware | None) -> None:
    for batch, pace in serve_batches(model, load):
        step = _against_roofline(model, hardware, batch, load.context + load.new_tokens // 2, 1, pace.step_seconds)
        run.say(f"  batch {batch:<3}{batch / pace.step_seconds:10,.1f} tokens/s, {step}, {pace.idle_share:.1%} idle")


def _against_roofline(
    model: Decoder, hardware: Hardware | None, batch: int, context: int, nodes: int, seconds: float
) -> str:
    if hardware is None:
        return f"{seconds * 1e3:.2f} ms"
    least = roofline("", model, hardware, sequences=batch, nodes=batch * nodes, sampled=batch * nodes, context=context)
    share = least.milliseconds / 1e3 / seconds
    return f"{seconds * 1e3:.2f} ms, {share:.0%} of the {least.bound} roofline of {least.milliseconds:.2f} ms"
