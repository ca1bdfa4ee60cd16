"""Every kernel that the check at start-up would run on a GPU compiles for it."""

import functools

import jax
import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import mesh_of, sharding
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.kernel_cases import attention
from spectre_jax.platform.kernel_cases.case import repeated
from spectre_jax.platform.kernel_cases.fusions import fusion_jobs
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.topology import absent_devices
from tests.support.configs import QWEN3_32B
from tests.support.kernel_cases import abstract_cases


def timing_loops(hardware, kv_cache_dtype):
    """Each kernel with a case, and their loop as compiled for the absent device. The cases go round the kernels."""
    config = parse_config(QWEN3_32B | {"num_attention_heads": 8, "num_key_value_heads": 1})
    options, mesh = EngineOptions(kv_cache_dtype=kv_cache_dtype), mesh_of(absent_devices(*parse_hardware(hardware)))
    runtime = runtime_config_for(options, mesh, "gpu")
    jobs = attention.attention_jobs(config, options, runtime) | fusion_jobs(config, options, runtime)
    for job in jobs.values():
        kernels, cases = [kernel for kernel in job.candidates if kernel.name != "xla"], abstract_cases(job)
        for turn in range(max(len(kernels), len(cases))):
            kernel, (case, args) = kernels[turn % len(kernels)], cases[-1 - turn % len(cases)]
            args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)), args)
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):  # Tells Pallas what the device is.
                loop = jax.jit(functools.partial(repeated, functools.partial(case.op, kernel), 12), donate_argnums=0)
                state = list(args[: 1 + case.in_place])
                text = loop.lower(state, *args[len(state) :]).compile().as_text()
            yield kernel, case, args, hlo.instructions(text)


@pytest.mark.parametrize(
    ("hardware", "kv_cache_dtype"),
    [("h100:1", "auto"), ("h100:1", "fp8_e4m3"), ("a100:1", "fp8_e4m3"), ("b200:1", "fp8_e4m3")],
)
def test_every_candidate_compiles_in_a_loop_that_never_waits_for_the_host(hardware, kv_cache_dtype, monkeypatch):
    monkeypatch.setattr(attention, "_KV_BYTES", 1 << 20)
    for kernel, case, args, instructions in timing_loops(hardware, kv_cache_dtype):
        assert all("known_trip_count" in each.rest for each in instructions if each.op == "while"), (kernel, case.name)
        if case.in_place:
            assert not any(each.op == "copy" and args[1].size in each.sizes for each in instructions), case.name
        assert any(each.op == "custom-call" and kernel.name in each.rest for each in instructions), (kernel, case.name)
