"""The host's waits, in small functions whose answer follows from how XLA's GPU runtime runs them."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import PartitionSpec

from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import TENSOR, abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import choose_scheduler_config
from spectre_jax.tools.host_waits import CONDITIONAL, LOOP, ends_a_pass, host_waits, programs_on_gpus, waits_in
from tests.support.configs import QWEN3_06B


def unknown_trips(x):
    return lax.fori_loop(0, x[0], lambda _, x: x + 1, x)


def known_trips(unroll=1):
    return lambda x: lax.fori_loop(0, 8, lambda _, x: x + 1, x, unroll=unroll)


def maybe(function):
    return lambda x: lax.cond(x[0] > 0, function, lambda x: x, x)


def total(x):
    return lax.psum(x, TENSOR)


def gathered(x):
    return lax.all_gather(x, TENSOR)[0]


def in_a_kernel(x):
    def kernel(given, result):
        result[...] = unknown_trips(given[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def by_platform(**branches):
    return lambda x: lax.platform_dependent(x, **branches)


@pytest.mark.parametrize(
    ("function", "devices", "expected"),
    [
        (unknown_trips, 1, [LOOP]),
        (jax.jit(unknown_trips), 1, [LOOP]),
        (known_trips(), 1, []),
        (total, 8, []),
        (maybe(jnp.negative), 8, []),
        (maybe(known_trips()), 1, [CONDITIONAL]),
        (maybe(known_trips(unroll=4)), 1, [CONDITIONAL]),
        (maybe(known_trips(unroll=True)), 1, []),
        (maybe(unknown_trips), 1, [CONDITIONAL, LOOP]),
        (maybe(total), 1, []),
        (maybe(total), 8, [CONDITIONAL]),
        (maybe(maybe(gathered)), 8, [CONDITIONAL, CONDITIONAL]),
        (maybe(in_a_kernel), 1, []),
        (by_platform(cuda=unknown_trips, default=jnp.negative), 1, [LOOP]),
        (by_platform(cpu=jnp.negative, default=unknown_trips), 1, [LOOP]),
        (maybe(by_platform(cuda=jnp.negative, default=unknown_trips)), 1, []),
    ],
)
def test_host_waits_at_unknown_trips_and_at_branches_that_no_graph_can_hold(function, devices, expected):
    whole = PartitionSpec()
    on_each = jax.shard_map(function, mesh=abstract_mesh(devices), in_specs=whole, out_specs=whole, check_vma=False)
    traced = jax.jit(on_each).trace(jax.ShapeDtypeStruct((8,), jnp.int32))
    assert waits_in(traced.jaxpr.jaxpr, devices) == expected


def test_a_pass_would_wait_in_the_loops_of_a_cpus_attention_but_does_not_on_a_gpu():
    options = EngineOptions(max_running_requests=4, context_length=64)
    config = dataclasses.replace(parse_config(QWEN3_06B), num_layers=1)
    runtime = runtime_config_for(options, abstract_mesh(8), "gpu")
    portable = Decoder(config, dataclasses.replace(runtime, attention=Backend("xla")))
    sizes = choose_scheduler_config(portable, options, 80e9)
    name, on_gpus = min(
        (each for each in programs_on_gpus(config, sizes, 8).items() if ends_a_pass(each[1].program)),
        key=lambda each: each[1].bucket,
    )
    assert host_waits(on_gpus) == []
    assert LOOP in host_waits(ProgramSet(portable, sizes).lowerings[name, on_gpus.bucket])
