"""The grouped matmul and routing, as the GPU compiler makes them for each card."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.grouped_matmul.api import matmul
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import mesh_of
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.kernel_cases.experts import expert_jobs
from spectre_jax.tools.preflight.hardware import HARDWARE
from spectre_jax.tools.preflight.topology import absent_devices
from tests.support.configs import FP8, QWEN3_235B
from tests.support.kernel_cases import abstract_cases, compiled_for

NARROW = parse_config(QWEN3_235B | FP8 | dict(hidden_size=256, moe_intermediate_size=128))


def jobs_on(kind, fp8_activations=True):
    """And a function that compiles for that card."""
    mesh = mesh_of(absent_devices(HARDWARE[kind], 1))
    options = EngineOptions(fp8_activations=fp8_activations)
    return expert_jobs(NARROW, options, runtime_config_for(options, mesh, "gpu")), functools.partial(compiled_for, mesh)


@pytest.mark.parametrize("asked", [False, True])
@pytest.mark.parametrize("kind", ["h100", "b200", "a100"])
def test_only_kernels_with_the_same_arithmetic_are_timed_against_each_other(kind, asked):
    kernels = jobs_on(kind, asked)[0]["matmul"].candidates
    assert len(kernels) > 1
    assert {kernel.fp8_products for kernel in kernels} == {asked and kind != "a100"}


def test_experts_that_the_kernels_cannot_address_are_refused_before_they_load():
    mesh = mesh_of(absent_devices(HARDWARE["b200"], 1))
    config = parse_config(QWEN3_235B | FP8 | dict(moe_intermediate_size=3072))  # 3 GiB of gate and up
    with pytest.raises(InputError, match="use a larger --tp"):
        expert_jobs(config, EngineOptions(), runtime_config_for(EngineOptions(), mesh, "gpu"))


@pytest.mark.parametrize("tokens", [8, 1024], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("kind", "product"),
    [("h100", r"wgmma\..*\.e4m3\.e4m3"), ("b200", r"tcgen05\.mma\..*f8f6f4"), ("a100", r"mma\..*\.bf16\.bf16\.f32")],
    ids=["h100", "b200", "a100"],
)
def test_fp8_activations_multiply_in_fp8_on_cards_that_can(kind, product, tokens, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    jobs, compiled = jobs_on(kind)
    shapes = ((tokens, 25600), jnp.bfloat16), ((5120, 25600), jnp.float8_e4m3fn), ((200, 5120), jnp.float32)
    down = functools.partial(matmul, backend=jobs["matmul"].candidates[0])  # Qwen3-32B's
    compiled(
        down, *(jax.ShapeDtypeStruct(*each) for each in shapes), xla_dump_to=str(tmp_path), xla_dump_emitter_re="ptx"
    )

    ptx = "".join(file.read_text() for file in tmp_path.glob("*.ptx"))
    products = re.findall(r"(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\.\S+", ptx)
    assert products
    assert all(re.fullmatch(product, each) for each in products)


@pytest.mark.parametrize(
    ("kind", "op", "fp8_activations"),
    [
        ("h100", "routing", False),
        ("h100", "matmul", False),
        *((kind, "matmul", True) for kind in ("h100", "a100", "b200")),
    ],
)
def test_the_default_kernels_compile_on_their_cases_in_fp8(kind, op, fp8_activations):
    jobs, compiled = jobs_on(kind, fp8_activations)
    kernel = jobs[op].candidates[0]
    for case, args in abstract_cases(jobs[op]):
        assert f"{op}_{kernel.name}" in compiled(functools.partial(case.op, kernel), *args), case.name
