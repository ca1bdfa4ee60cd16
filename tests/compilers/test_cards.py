"""Real models' layers, as the GPU compiler makes them for each card and each format of weights and KV."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.gpu.card import cards_for
from kernels_pallas.grouped_matmul.api import MatmulBackend, grouped_matmul, matmul
from kernels_pallas.grouped_matmul.backend import gpu_candidates
from kernels_pallas.grouped_matmul.groups import make_groups
from kernels_pallas.kernel import Kernel
from kernels_pallas.kv_cache.api import move_kv, rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.api import Backend, tree_attention
from kernels_pallas.tree_attention.batch import RaggedBatch, make_tiles
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import mesh_of
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight.hardware import HARDWARE
from spectre_jax.tools.preflight.launches import Launches, smallest
from spectre_jax.tools.preflight.rehearsal import plan, with_layers
from spectre_jax.tools.preflight.topology import absent_devices
from spectre_jax.tools.preflight.waits import host_work
from tests.support.configs import FP8, QWEN3_32B, QWEN3_235B
from tests.support.kernel_cases import compiled_for

PRODUCTS = {"a100": "mma", "h100": "wgmma", "b200": "tcgen05"}
FORMATS = {  # what the config gains, and the options
    "bfloat16": ({}, {}),
    "FP8 with FP8 KV": (FP8, dict(kv_cache_dtype="fp8_e4m3")),
    "int8": ({}, dict(quantization="int8")),
}
Shape = jax.ShapeDtypeStruct

pytestmark = pytest.mark.parametrize("card", PRODUCTS)


def model_in(name, raw, **more):
    settings, options = FORMATS[name]
    options = EngineOptions(**options, **more)
    return parse_config(raw | settings).quantized(options.quantization), options


def compiled_on(card, function, *shapes):
    return compiled_for(mesh_of(absent_devices(HARDWARE[card], 1)), function, *shapes)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("raw", "devices", "most"), [(QWEN3_32B, 1, 13), (QWEN3_235B, 8, 20)], ids=["dense", "MoE"])
def test_a_layer_is_few_device_operations(card, name, raw, devices, most):
    launches = Launches.count(*model_in(name, raw), HARDWARE[card], devices)
    print(f"\n{card}, {name}: {launches}")
    assert launches.rows == 64
    assert 7 <= launches.per_layer <= most  # Four products, two norms and attention can't be fewer.


@pytest.mark.parametrize(
    ("name", "backend"), [*((name, "auto") for name in FORMATS), ("FP8 with FP8 KV", "xla")], ids=str
)
def test_no_pass_makes_the_host_wait(card, name, backend):
    """With `xla` a pass is what it would be if every kernel failed its check."""
    config, options = model_in(name, QWEN3_235B, attention_backend=backend, moe_runner_backend=backend)
    programs = ProgramSet(*plan(with_layers(config, 1), options, HARDWARE[card], 8))
    lowerings = [smallest(programs)[each] for each in ("forward_short", programs.commits[0].name)]
    for lowering in [*lowerings, programs.lowerings["forward", 512]]:
        lowered = lowering()
        work = host_work(lambda lowered=lowered: lowered)
        assert (work.waits, work.graphs > 0) == (0, True), lowering.program.name
    kernels = [
        f"tree_attention_{PRODUCTS[card]}",
        f"grouped_matmul_{PRODUCTS[card]}",
        "routing_gpu",
        "add_and_norm_gpu",
    ]
    assert [kernel in lowered.as_text() for kernel in kernels] == [backend == "auto"] * len(kernels)


def test_no_kernel_is_handed_a_slice_by_its_address(card):
    """Mosaic GPU refuses, at run time, an input that isn't aligned to 256 bytes."""
    config, options = model_in("bfloat16", QWEN3_235B)
    lowering = ProgramSet(*plan(with_layers(config, 1), options, HARDWARE[card], 8)).lowerings["forward", 160]
    text = lowering().compile().as_text()
    assert "mosaic_gpu" in text
    assert not re.search("dynamic.slice.fusion|address_computation", text)


@pytest.mark.parametrize("tokens", [8, 1024], ids=["decode", "prefill"])
def test_fp8_activations_multiply_in_fp8_on_cards_that_can(card, tokens, kernel_dumps):
    backend = gpu_candidates(HARDWARE[card].chip.capability, 132, rounds=True)[0]
    shapes = Shape((tokens, 25600), "bfloat16"), Shape((5056, 25600), "float8_e4m3fn"), Shape((200, 5056), "float32")
    compiled_on(card, functools.partial(matmul, backend=backend), *shapes)

    products = set(re.findall(r"(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync)\.\S+", kernel_dumps("grouped_matmul*.ptx")))
    expected = {
        "a100": r"mma\..*\.bf16\.bf16\.f32",
        "h100": r"wgmma\..*\.e4m3\.e4m3",
        "b200": r"tcgen05\.mma\..*f8f6f4" if tokens > 8 else r"mma\..*\.e4m3\.e4m3\.f32",
    }
    assert products
    assert all(re.fullmatch(expected[card], each) for each in products)


@pytest.mark.parametrize(("gibibytes", "dtype"), [(2.25, "float8_e4m3fn"), (4.25, "float8_e4m3fn"), (8.5, "bfloat16")])
def test_offsets_into_large_arrays_have_64_bits(card, gibibytes, dtype, kernel_dumps):
    """A page and an expert have sizes that no other constant has, so that their strides can be found in the PTX."""
    page, expert, itemsize = (37, 64, 256), (37 * 64, 4096), jnp.dtype(dtype).itemsize
    fastest = cards_for(HARDWARE[card].chip.capability)[0]

    def store_move_attend_and_multiply(cache, qkv, slot, tokens, weights, scales, chosen):
        one, rotation = jnp.ones(1, jnp.int32), Rotation(jnp.ones((1, 64)), jnp.zeros((1, 64)), None, None, 0.0)
        cache, _ = rope_and_store(qkv, cache, slot, rotation, Kernel("gpu"), None, 0)
        (cache,) = move_kv([cache], slot, slot - 1, Kernel("gpu"))
        tiles, groups = make_tiles(RaggedBatch(one, slot[None], one, one), 1), make_groups(chosen, len(weights), 16)
        attended = tree_attention(qkv[:, :, 0], cache, tiles, Backend("gpu", card=fastest))
        return attended, grouped_matmul(
            tokens, weights, groups, MatmulBackend("gpu", card=fastest), scales, gather=True
        )

    strides = page[0] * page[1] * page[2], expert[0] * expert[1]
    pages, experts = (int(gibibytes * 2**30) // (stride * itemsize) for stride in strides)
    shapes = [Shape((pages, *page), dtype), Shape((1, 37, 2, 128), "bfloat16"), Shape((1,), "int32")]
    shapes += [Shape((8, 4096), "bfloat16"), Shape((experts, *expert), dtype)]
    shapes += [Shape((experts, 32, expert[0]), "float32") if itemsize == 1 else None, Shape((8, 2), "int32")]
    compiled_on(card, store_move_attend_and_multiply, *shapes)

    kernels = dict.fromkeys(["rope_and_store", "move_kv", "tree_attention"], strides[0]) | {
        "grouped_matmul": strides[1]
    }
    for kernel, stride in kernels.items():
        ptx = kernel_dumps(f"{kernel}*.ptx")
        by_stride = set(re.findall(rf"(\w+\.\S+)\s.*, (?:{stride}|{stride * itemsize})\b", ptx))
        if fastest.has_tma and kernel in ("tree_attention", "grouped_matmul"):
            # TMA takes an index for each axis, and multiplies it by a descriptor's 64-bit stride.
            assert re.search(r"cp\.async\.bulk\.tensor\.[3-5]d", ptx)
            assert not by_stride, kernel
        else:
            assert by_stride, kernel
            assert all(re.fullmatch(r"(mul|mad)\.(wide\.[su]32|lo\.[su]64)", each) for each in by_stride), by_stride


def test_a_kernel_that_spills_would_be_found(card, kernel_dumps):
    from kernels_pallas.add_and_norm.gpu import add_and_norm

    row = Shape((3, 1 << 16), "float32")
    compiled_on(
        card, lambda x, y, weight: add_and_norm(x, y, weight, 1e-6, False), row, row, Shape((1 << 16,), "float32")
    )
    assert re.search(r"[1-9]\d* bytes spill stores", kernel_dumps("*.ptxas", keep=False))
