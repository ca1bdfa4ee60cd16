"""The gated delta op, as the GPU compiler makes it for each card."""

import functools
import re

import jax
import pytest

from kernels_pallas.gated_delta.api import XLA_DELTA, DeltaKernel, Sizes, gated_delta, make_plan, move_log
from spectre_jax.compile.options import compiler_options
from spectre_jax.config.options import EngineOptions
from spectre_jax.parallel.mesh import lowering_for, mesh_of, sharding
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import HARDWARE
from spectre_jax.tools.preflight.topology import absent_devices
from spectre_jax.tools.preflight.waits import host_work
from tests.support.delta import EPS, abstract_step

QWEN_27B = Sizes(key_heads=16, group=3, key_dim=128, value_dim=128, taps=4)
QWEN_397B_ON_8 = Sizes(key_heads=2, group=4, key_dim=128, value_dim=128, taps=4)
SLOTS = 5003  # The 27B's states and its log of values then each take over 4 GiB.
GPU = DeltaKernel("gpu")
CHUNKED = DeltaKernel("gpu", long_chain=256)
CARDS = ["a100", "h100", "b200"]


def run_layers(kernel, states, qkvz, ba, weights, ragged, runs):
    plan = make_plan(ragged, runs, kernel)
    layers = [gated_delta(qkvz, ba, weights, each, plan, eps=EPS, kernel=kernel) for each in states]
    outputs, states = zip(*layers, strict=True)
    return move_log(list(states), runs.slot, runs.source, kernel), outputs


def lowered_for(card, kernel, sizes, layers, *step):
    mesh, args = mesh_of(absent_devices(HARDWARE[card], 1)), abstract_step(sizes, "bfloat16", *step, slots=SLOTS)
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh)), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), lowering_for(mesh):
        options = compiler_options(runtime_config_for(EngineOptions(), mesh, "gpu"), {})
        function = jax.jit(functools.partial(run_layers, kernel), donate_argnums=0, compiler_options=options)
        return function.lower([args[3]] * layers, *args[:3], *args[4:])


def copied_states(text):
    return [each for each in hlo.instructions(text) if each.op == "copy" and max(each.sizes) > SLOTS * 1024 * 8]


@pytest.mark.parametrize("card", CARDS)
def test_the_kernels_compile_in_place_with_offsets_of_64_bits(card, kernel_dumps):
    """A log of 33 cells has a stride that no other constant has, so that it can be found in the PTX."""
    assert not copied_states(lowered_for(card, GPU, QWEN_27B, 1, 128, 32, 33).compile().as_text())
    strides = dict.fromkeys(["prepare", "walk", "finish"], (16 * 33 * 1024, 2)) | {"recur": (48 * 128 * 128, 4)}
    for kernel, (stride, itemsize) in strides.items():
        ptx = kernel_dumps(f"gated_delta_{kernel}*.ptx")
        by_stride = set(re.findall(rf"(\w+\.\S+)\s.*, (?:{stride}|{stride * itemsize})\b", ptx))
        assert by_stride, kernel
        assert all(re.fullmatch(r"(mul|mad)\.(wide\.[su]32|lo\.[su]64)", each) for each in by_stride), by_stride


@pytest.mark.parametrize("card", ["h100"])
@pytest.mark.parametrize("sizes", [QWEN_27B, QWEN_397B_ON_8])
def test_a_prefill_in_chunks_compiles_in_place_and_never_waits_for_the_host(card, sizes, kernel_dumps):
    lowered = lowered_for(card, CHUNKED, sizes, 1, 1000, 8, 32)
    assert not copied_states(lowered.compile().as_text())
    assert "wgmma" in kernel_dumps("gated_delta_prefill*.ptx")
    assert host_work(lambda: lowered).waits == 0


@pytest.mark.parametrize("card", ["h100"])
def test_a_layer_adds_four_device_operations_up_to_512_nodes(card):
    texts = [lowered_for(card, CHUNKED, QWEN_397B_ON_8, layers, 512, 2, 160).compile().as_text() for layers in (1, 2)]
    one, two = (len(hlo.device_operations(text)) for text in texts)
    assert two - one == 4


@pytest.mark.parametrize("card", ["h100"])
def test_xlas_form_never_waits_for_the_host_or_copies_the_state(card):
    lowered = lowered_for(card, XLA_DELTA, QWEN_27B, 1, 8, 2, 32)
    assert host_work(lambda: lowered).waits == 0
    assert not copied_states(lowered.compile().as_text())
