"""Where a step makes the host wait, and what XLA captures in CUDA graphs, by the compiler's own dump."""

import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from kernels_pallas.kernel import XLA
from spectre_jax.compile.options import compiler_options
from spectre_jax.config.model import is_head
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import TENSOR, mesh_of, sharding, spec
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight.hardware import HARDWARE, parse_hardware
from spectre_jax.tools.preflight.launches import smallest
from spectre_jax.tools.preflight.rehearsal import cut_short, plan
from spectre_jax.tools.preflight.topology import absent_devices
from spectre_jax.tools.preflight.waits import HostWork, host_work
from tests.support.configs import EAGLE3_HEAD, QWEN3_06B, QWEN3_32B, QWEN3_235B, dflash2_head, dflash_head, dspark_head
from tests.support.sweeps import exhaustive

# The target, its local drafter, and whether it drafts for others. One with neither verifies a remote drafter's trees.
ENGINES = {
    "dense": (QWEN3_32B, None, False),
    "MoE": (QWEN3_235B | {"num_hidden_layers": 1}, None, False),
    "remote drafter": (QWEN3_06B, None, True),
    "local 0.6B": (QWEN3_32B, QWEN3_06B, False),
    "EAGLE-3": (QWEN3_32B, EAGLE3_HEAD, False),
    "DFlash": (QWEN3_32B, dflash_head(QWEN3_32B), False),
    "DSpark": (QWEN3_32B, dspark_head(QWEN3_32B), False),
    "DFlash2": (QWEN3_32B, dflash2_head(QWEN3_32B), False),
}
# With pools of one size, engines have most of their programs in common.
ONE_POOL = EngineOptions(max_total_tokens=8192, context_length=8192)


def programs_of(engine, hardware, options=ONE_POOL):
    target, draft, drafts = ENGINES[engine]
    draft = draft and (parse_head_config(draft) if is_head(draft) else parse_config(draft))
    whole = plan(parse_config(target), options, *parse_hardware(hardware), draft, drafts=drafts)
    return ProgramSet(*cut_short(whole, layers=1))


@pytest.fixture(scope="module")
def count_once():
    """Returns `host_work`, for which programs that lower to the same text are compiled only once."""
    counted = {}

    def count(lowered):
        key = lowered.as_text()
        if key not in counted:
            counted[key] = host_work(lambda: lowered)
        return counted[key]

    return count


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("hardware", "engine"),
    [
        *(pytest.param("h100:8", engine, marks=pytest.mark.xdist_group("waits on 8")) for engine in [*ENGINES][:-1]),
        exhaustive("h100:8", "DFlash2"),
        *(pytest.param("h100:1", engine, marks=pytest.mark.xdist_group("waits on 1")) for engine in [*ENGINES][:2]),
        *(exhaustive("h100:1", engine) for engine in [*ENGINES][2:]),
    ],
)
def test_no_program_makes_the_host_wait(hardware, engine, count_once):
    programs = programs_of(engine, hardware)
    lowerings = {name: lowering() for name, lowering in smallest(programs).items()}
    assert all(lowered.in_avals for lowered in lowerings.values())  # It fails if a constant has become an argument.
    work = {name: count_once(lowered) for name, lowered in lowerings.items()}
    assert work.keys() == {name for name, _ in programs.lowerings}
    # For larger arrays XLA may call a library that no graph can hold, and so leave the conditional around it outside.
    for (name, bucket), lowering in programs.largest().items():
        if "stablehlo.case" in lowerings[name].as_text():
            work[f"{name} ({bucket})"] = count_once(lowering())
    assert all(each.graphs + each.launches for each in work.values())  # A dump that was misread would show no wait.
    waiting = {name: each for name, each in work.items() if each.waits}
    assert not waiting, "\n".join(f"{name}: {each}" for name, each in waiting.items())


@pytest.mark.parametrize("engine", ["local 0.6B", exhaustive("DFlash2")])
def test_drafter_with_8_bit_weights_reads_those_and_makes_the_host_wait_for_nothing(engine):
    programs = programs_of(engine, "h100:1", dataclasses.replace(ONE_POOL, speculative_draft_model_quantization="int8"))
    lowering = programs.lowerings["local_draft" if engine == "DFlash2" else "local_deepen", 1]
    lowered = lowering()
    assert f"tensor<151936x{programs.context.drafter.as_model.hidden_size}xi8>" in lowered.as_text()
    assert host_work(lambda: lowered) == HostWork(graphs=1)


@pytest.mark.parametrize(("engine", "hardware", "collectives"), [("dense", "h100:1", False), ("MoE", "h100:8", True)])
def test_a_whole_pass_is_one_graph(engine, hardware, collectives):
    programs = programs_of(engine, hardware, EngineOptions(cuda_graph_collectives=collectives, context_length=8192))
    assert host_work(programs.lowerings["forward_short", 8]) == HostWork(graphs=1)


def work_of(function, *, size=1024, **options):
    """Compiles `function(x [size], n)` for each of 8 H100s, with the options that an engine's programs get."""
    mesh = mesh_of(absent_devices(HARDWARE["h100"], 8))
    runtime = runtime_config_for(EngineOptions(**options), mesh)
    x = jax.ShapeDtypeStruct((8 * size,), jnp.float32, sharding=sharding(mesh, "vocab"))
    n = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding(mesh))
    on_each = runtime.on_each_device(function, (spec("vocab"), spec()), spec("vocab"))
    return host_work(lambda: jax.jit(on_each, compiler_options=compiler_options(runtime, {})).lower(x, n))


NCCL_SIZE = 1 << 22  # XLA has a kernel of its own only for smaller all-reduces.


def summed(x):
    return lax.psum(x, TENSOR)


def summed_if(x, n):
    return lax.cond(n > 0, summed, jnp.cos, x)


def sorted_if(x, n):
    return lax.cond(n > 0, jnp.sort, jnp.cos, x)


def test_conditional_that_holds_a_collective_is_a_wait():
    work = work_of(summed_if, size=NCCL_SIZE)
    assert (work.conditionals, work.loops, work.launches) == (1, 0, 1)


def test_loop_of_unknown_trip_count_is_a_wait():
    work = work_of(lambda x, n: lax.fori_loop(0, n, lambda _, x: jnp.cumsum(x), x))
    assert (work.conditionals, work.loops) == (0, 1)


def test_loop_of_known_trip_count_is_no_wait_but_launches_on_each_trip():
    work = work_of(lambda x, _: lax.fori_loop(0, 18, lambda _, x: summed(jnp.sin(x)), x), size=NCCL_SIZE)
    assert (work.waits, work.launches) == (0, 18)


def test_waits_inside_loops_are_found():
    def nested(x, n):
        def trip(_, x):
            return lax.fori_loop(0, n, lambda i, x: summed_if(x, i), jnp.sin(x))

        return lax.fori_loop(0, 5, trip, x)

    work = work_of(nested, size=NCCL_SIZE)
    assert (work.conditionals, work.loops) == (5, 5)


def test_lone_conditional_between_collectives_is_captured():
    def between(x, n):
        ranked = sorted_if(lax.all_gather(x, TENSOR).max(axis=0), n)
        return lax.all_gather(ranked, TENSOR).max(axis=0)

    work = work_of(between)
    assert (work.waits, work.launches) == (0, 2)


def test_collectives_are_captured_on_request():
    assert work_of(summed_if, size=NCCL_SIZE, cuda_graph_collectives=True) == HostWork(graphs=1)
    assert work_of(summed_if, cuda_graph_collectives=True) == HostWork(graphs=1)  # by XLA's own kernel


def test_capturing_collectives_keeps_what_the_users_flags_capture():
    script = (
        "from tests.compilers.conftest import *; from tests.compilers.test_cuda_graphs import *;"
        "loop = lambda x, n: lax.fori_loop(0, n, lambda i, x: jnp.cumsum(x), summed(x));"
        "print(work_of(loop, size=NCCL_SIZE, cuda_graph_collectives=True))"
    )
    flags = {"XLA_FLAGS": "--xla_gpu_enable_command_buffer=+WHILE"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | flags, text=True)
    assert printed.strip() == str(HostWork(graphs=1))


def test_moving_kv_without_our_kernel_is_no_wait():
    model, sizes, _ = cut_short(plan(parse_config(QWEN3_32B), ONE_POOL, *parse_hardware("h100:8")), layers=2)
    programs = ProgramSet(Decoder(model.config, dataclasses.replace(model.runtime, rope=XLA)), sizes)
    assert host_work(smallest(programs)[programs.commits[0].name]) == HostWork(graphs=1)
