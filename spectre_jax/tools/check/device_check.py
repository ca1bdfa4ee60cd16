"""The check's script. What matters most comes first, should the time run out."""

import dataclasses

import jax
import jax.numpy as jnp

from spectre_jax.compile.jax_cache import enable_compile_cache
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.autotuning import autotune_jobs
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.devices import start_jax
from spectre_jax.platform.kernel_cases.attention import AttentionSizes
from spectre_jax.platform.kernel_cases.case import AutotuneJob
from spectre_jax.tools.check import machine
from spectre_jax.tools.check.kernel_check import check_job, compare_decode
from spectre_jax.tools.check.model_check import check_model
from spectre_jax.tools.check.supervisor import Run
from spectre_jax.tools.check.workload import Workload, workload_for


def check_device(run: Run, options: EngineOptions, workload: Workload | None = None) -> None:
    """A missed goal is only reported."""
    for line in machine.versions():
        run.say(line)
    enable_compile_cache()
    start_jax({})
    run.confirm_usable = lambda: jnp.ones(8).sum().block_until_ready()
    runtime = runtime_config_for(options, make_mesh(options.tp_size))
    on_cpu, sizes = runtime.platform == "cpu", workload or workload_for(runtime.platform)
    run.say(machine.devices(runtime))
    if on_cpu:
        run.say("This is no TPU or GPU: the kernels are interpreted and not timed, and the goals don't apply.")
    hardware = run.part("measuring the device", lambda: machine.measure(runtime, sizes))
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
