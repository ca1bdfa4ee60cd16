"""Every kernel that a TPU would try at start-up lowers for each generation, and fits its memories. None is compiled."""

import functools
import math

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.autotuning import autotune_jobs
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.tools.check.workload import with_delta_net
from tests.support.configs import FP8, QWEN3_06B, QWEN3_32B, QWEN3_235B, dflash_head
from tests.support.kernel_cases import SMEM_BYTES, abstract_cases, equations, scalar_bytes

# Their cores, and MiB of VMEM for each, from JAX's tpu_info.py.
CHIPS = {"TPU v5 lite": (1, 128), "TPU v5": (2, 64), "TPU v6 lite": (1, 128), "TPU7x": (1, 64)}
DEFAULT_VMEM = 16 << 20  # the least that a kernel gets without asking
NARROW_HEADS = QWEN3_06B | dict(head_dim=64, num_attention_heads=32, num_key_value_heads=32)
WINDOWED = dflash_head(QWEN3_32B, 1) | dict(
    layer_types=["sliding_attention"], sliding_window=2048, use_sliding_window=True
)
MODELS = {
    "TPU v5 lite": (parse_config(NARROW_HEADS), 8, {}),
    "TPU v5": (parse_config(QWEN3_32B), 1, {}),
    "TPU v6 lite": (parse_head_config(WINDOWED), 4, {}),
    "TPU7x": (
        parse_config(QWEN3_235B | FP8 | dict(max_position_embeddings=262_144)),
        8,
        dict(kv_cache_dtype="fp8_e4m3"),
    ),
}


def jobs_for(config, devices, **options):
    options = EngineOptions(**options)
    return autotune_jobs(config, options, runtime_config_for(options, abstract_mesh(devices), "tpu"))


def vector_bytes(call):
    """Of a kernel's scratch, and of two of each block, padded to tiles of 128 lanes by 32 bytes."""
    total, refs = 0, [var.aval for var in call.params["jaxpr"].invars]
    for index, ref in enumerate(refs):
        if not any(space in str(ref.memory_space).lower() for space in ("smem", "any", "semaphore")):
            *outer, rows, lanes = (1, *ref.shape)
            is_scratch = index >= len(refs) - call.params["grid_mapping"].num_scratch_operands
            padded = -(-rows * ref.dtype.itemsize // 32) * 32 * -(-lanes // 128) * 128
            total += math.prod(outer) * padded * (1 if is_scratch else 2)
    return total


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
def test_kernels_lower_and_leave_a_quarter_of_vmem_for_temporaries(chip):
    """Each chip takes every candidate and case of one model, and the default kernels' prefill of the others."""
    (cores, mebibytes), checked = CHIPS[chip], set()
    mesh = AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(chip, cores, "tpu"))
    for own, (config, devices, options) in MODELS.items():
        for job in jobs_for(config, devices, **options).values():
            kernels, cases = [each for each in job.candidates if each.name == "tpu"], abstract_cases(job)
            turns = [(kernels[turn % len(kernels)], cases[-1 - turn % len(cases)]) for turn in range(len(cases))]
            prefills = [(kernels[0], each) for each in cases if each[0].name == "prefill"]
            for kernel, (case, args) in prefills + turns * (own == chip):
                with jax.sharding.use_abstract_mesh(mesh):
                    traced = jax.jit(functools.partial(case.op, kernel)).trace(*args)
                    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
                for call in (each for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "pallas_call"):
                    name, limit = call.params["name"], call.params["compiler_params"].vmem_limit_bytes or DEFAULT_VMEM
                    assert 0 < vector_bytes(call) <= 0.75 * limit <= 0.75 * (mebibytes << 20), (kernel, case.name)
                    assert scalar_bytes(call) <= SMEM_BYTES // 2, (kernel, case.name)
                    if name == "tree_attention_tpu":
                        assert call.params["grid_mapping"].grid[:-1] == (2,) * (cores == 2)
                    checked.add(name)
    assert checked >= {"tree_attention_tpu", "tree_attention_tpu_serial", "write_kv_tpu"}


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "devices", "case"), [("TPU v5", 1, 1), ("TPU v5 lite", 8, 0), ("TPU7x", 4, 2)])
def test_the_gated_delta_kernel_lowers_and_fits(chip, devices, case):
    job = jobs_for(with_delta_net(parse_config(QWEN3_32B), key_heads=16, value_heads=48), devices)["delta"]
    (kernel,), (case, args) = job.candidates, abstract_cases(job)[case]
    with jax.sharding.use_abstract_mesh(
        AbstractMesh((1,), ("x",), abstract_device=AbstractDevice(chip, CHIPS[chip][0], "tpu"))
    ):
        traced = jax.jit(functools.partial(case.op, kernel)).trace(*args)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()
    (call,) = (each for each in equations(traced.jaxpr.jaxpr) if each.primitive.name == "pallas_call")
    limit = call.params["compiler_params"].vmem_limit_bytes
    assert 0 < vector_bytes(call) <= 0.75 * limit <= 0.75 * (CHIPS[chip][1] << 20)
    assert scalar_bytes(call) <= SMEM_BYTES // 2


@pytest.mark.parametrize(("context", "overflows"), [(40_960, False), (262_144, True)])
def test_a_page_table_past_scalar_memory_is_tried_only_for_a_model_that_can_have_one(context, overflows):
    job = jobs_for(parse_config(QWEN3_32B | dict(max_position_embeddings=context)), 8)["attention"]
    assert any(batch.page_table.size > 1 << 16 for _, (_, _, batch) in abstract_cases(job)) == overflows


@pytest.mark.parametrize(("raw", "has_window"), [(dflash_head(QWEN3_32B, 1), False), (WINDOWED, True)])
def test_a_sliding_window_is_tried_only_for_a_head_that_has_one(raw, has_window):
    job = jobs_for(parse_head_config(raw), 8)["attention"]
    assert any(batch.start is not None for _, (_, _, batch) in abstract_cases(job)) == has_window
