"""Every kernel that the check at start-up would run on a GPU compiles for it, at a real model's shapes."""

import functools

import jax
import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import lowering_for, mesh_of, sharding
from spectre_jax.platform.autotuning import autotune_jobs, gpu_of
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.kernel_cases.case import repeated
from spectre_jax.platform.kernel_cases.rounding import rounding_jobs
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import HARDWARE
from spectre_jax.tools.preflight.topology import absent_devices
from tests.support.configs import FP8, QWEN3_06B, QWEN3_32B, QWEN3_235B, QWEN35_397B
from tests.support.kernel_cases import abstract_cases, compiled_for

ATTENTION, EXPERTS = dict(moe_runner_backend="xla"), dict(attention_backend="xla")
MODELS = {  # the config, its devices and the options
    "attention": (QWEN3_32B, 1, ATTENTION),
    "attention with FP8 KV": (QWEN3_235B, 4, ATTENTION | dict(kv_cache_dtype="fp8_e4m3")),
    "experts": (QWEN3_235B, 8, EXPERTS),
    "FP8 experts": (QWEN3_235B | FP8, 8, EXPERTS),
    "FP8 activations": (QWEN3_235B | FP8, 4, EXPERTS | dict(fp8_activations=True)),
    "int8": (QWEN3_32B, 1, EXPERTS | dict(quantization="int8")),
}

pytestmark = pytest.mark.parametrize("card", ["a100", "h100", "b200"])


def jobs_on(card, raw, devices, options):
    options, mesh = EngineOptions(**options), mesh_of(absent_devices(HARDWARE[card], devices))
    config = parse_config(raw).quantized(options.quantization)
    return autotune_jobs(config, options, runtime_config_for(options, mesh, "gpu"))


def timing_loops(card, jobs):
    """Each kernel with a case, and their loop as compiled for the absent device. The cases go round the kernels."""
    mesh = mesh_of(absent_devices(HARDWARE[card], 1))
    for job in jobs.values():
        kernels, cases = [kernel for kernel in job.candidates if kernel.name != "xla"], abstract_cases(job)
        for turn in range(max(len(kernels), len(cases))):
            kernel, (case, args) = kernels[turn % len(kernels)], cases[-1 - turn % len(cases)]
            args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)), args)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), lowering_for(mesh):
                loop = jax.jit(functools.partial(repeated, functools.partial(case.op, kernel), 12), donate_argnums=0)
                state = list(args[: 1 + case.in_place])
                lowered = loop.lower(state, *args[len(state) :])
            yield kernel, case, args, hlo.instructions(lowered.compile().as_text())


@pytest.mark.parametrize("model", MODELS)
def test_every_candidate_compiles_in_a_loop_that_never_waits_for_the_host(card, model):
    jobs = jobs_on(card, *MODELS[model])
    assert jobs
    for kernel, case, args, instructions in timing_loops(card, jobs):
        assert all("known_trip_count" in each.rest for each in instructions if each.op == "while"), (kernel, case.name)
        if case.in_place:
            assert not any(each.op == "copy" and args[1].size in each.sizes for each in instructions), case.name
        assert any(each.op == "custom-call" and "mosaic_gpu" in each.rest for each in instructions), (kernel, case.name)


@pytest.mark.parametrize(
    ("op", "tightest", "kv_dtype"),
    [("attention", "long branches", "auto"), ("attention", "long branches", "fp8_e4m3"), ("routing", "1 of 8", "auto")],
)
def test_heads_of_256_and_routing_to_512_experts_spill_no_registers(card, op, tightest, kv_dtype):
    job = jobs_on(card, QWEN35_397B, 8, dict(kv_cache_dtype=kv_dtype))[op]
    ((case, args),) = [(case, args) for case, args in abstract_cases(job) if case.name.startswith(tightest)]
    for kernel in (kernel for kernel in job.candidates if kernel.name != "xla"):
        text = compiled_for(mesh_of(absent_devices(HARDWARE[card], 1)), functools.partial(case.op, kernel), *args)
        assert "mosaic_gpu" in text  # `kernel_dumps` looks for spills afterwards.


@pytest.mark.exhaustive
def test_cases_that_decide_on_a_drafters_8_bits_compile(card):
    runtime = runtime_config_for(EngineOptions(), mesh_of(absent_devices(HARDWARE[card], 1)), "gpu")
    jobs = rounding_jobs(parse_config(QWEN3_06B), runtime, gpu_of(runtime), forced=False, interpret=False)
    assert len(jobs) == 2
    for _, _, _, instructions in timing_loops(card, jobs):
        assert any(each.op == "custom-call" and "mosaic_gpu" in each.rest for each in instructions)


@pytest.mark.parametrize("asked", [False, True])
def test_only_kernels_with_the_same_arithmetic_are_timed_against_each_other(card, asked):
    kernels = jobs_on(card, QWEN3_235B | FP8, 8, dict(fp8_activations=asked))["matmul"].candidates
    assert len(kernels) > 1
    assert {kernel.fp8_products for kernel in kernels} == {asked and card != "a100"}
