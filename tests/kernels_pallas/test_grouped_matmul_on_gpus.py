"""What the GPU kernels fold in: the gather, the gate, splits of the depth and FP8 products. Against NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from kernels_pallas.grouped_matmul.api import MatmulBackend, grouped_matmul, matmul
from kernels_pallas.grouped_matmul.backend import gpu_candidates
from kernels_pallas.grouped_matmul.fp8 import FP8, widen_bits
from kernels_pallas.grouped_matmul.groups import make_groups, ungroup
from kernels_pallas.grouped_matmul.reference import reference_matmul, rounded_inputs
from tests.support.gpu import CARDS, exact_dtype, matmul_grids, on_gpu, wgmma_fp8_sums
from tests.support.sweeps import first_and_slow

jitted_groups = jax.jit(make_groups, static_argnums=(1, 2))
GPUS = {name: MatmulBackend("gpu", True, card=card) for name, card in CARDS.items()}
WITH_FP8 = [name for name, card in CARDS.items() if card.has_fp8]


@dataclasses.dataclass
class Case:
    """Two experts of four are here. Blocks of the inputs differ in size a hundredfold, and one is all zeros."""

    tokens: int = 20
    width: int = 128
    blocks: int = 3
    block: int = 32
    tile_rows: int = 16

    def __post_init__(self):
        rng, depth = np.random.default_rng(0), self.blocks * self.block
        sizes = 10 ** rng.uniform(-2, 0, (self.tokens, self.blocks, 1))
        sizes[0, 1] = 0
        self.inputs = (rng.normal(size=(*sizes.shape[:2], self.block)) * sizes).reshape(-1, depth).astype(exact_dtype())
        self.weights = (rng.normal(size=(2, self.width, depth)) * 30).astype(FP8)
        self.scales = (rng.uniform(0.2, 1, (2, self.blocks, self.width)) / 10 / np.sqrt(depth)).astype(np.float32)
        self.chosen = np.argsort(rng.random((self.tokens, 4)))[:, :2].astype(np.int32)
        self.groups = jitted_groups(self.chosen, 2, self.tile_rows)

    def expected(self, *, rounds, gated, on_wgmma=False):
        blocks = self.inputs.astype(np.float32).reshape(self.tokens, self.blocks, -1)
        if rounds:
            units = np.maximum(np.abs(blocks).max(axis=2, keepdims=True), np.float32(1e-10)) / np.float32(448)
            codes = (blocks / units).astype(FP8)
            blocks = codes.astype(np.float64) * units
        matrices = self.weights.astype(np.float64).swapaxes(1, 2) * self.scales.repeat(self.block, axis=1)
        every = blocks.reshape(self.tokens, -1) @ matrices
        if on_wgmma:
            sums = wgmma_fp8_sums(codes[None, :, None], self.weights.reshape(2, 1, self.width, self.blocks, -1))
            every = np.einsum("etwb,tb,ebw->etw", sums, units[..., 0], self.scales)
        outputs = every[self.chosen.clip(0, 1), np.arange(self.tokens)[:, None]] * (self.chosen < 2)[..., None]
        gate, up = np.split(outputs, 2, axis=2)
        return gate * scipy.special.expit(gate) * up if gated else outputs

    def check(self, backend, *, first):
        """The `first` of an expert's two products gathers, and is gated."""
        inputs = self.inputs if first else self.inputs[np.asarray(self.groups.tokens)]
        op = functools.partial(grouped_matmul, backend=backend, share=0.5, gather=first, gated=first)
        outputs = ungroup(jax.jit(op)(inputs, self.weights, self.groups, scales=self.scales), self.groups)
        on_card = jax.default_backend() == "gpu"
        on_wgmma = on_card and backend.fp8_products and backend.card and backend.card.product == "wgmma"
        expected = self.expected(rounds=backend.fp8_products, gated=first, on_wgmma=on_wgmma)
        # A card's results are bfloat16, which rounds to 0.4%, and a gate's can be rounded twice.
        np.testing.assert_allclose(np.asarray(outputs, np.float32), expected, atol=2e-5, rtol=1e-2 * on_card)


@pytest.mark.parametrize("first", [True, False], ids=["gathered and gated", "in tiles"])
@pytest.mark.parametrize("cores", [0, 4], ids=["whole", "split"])  # Three steps of the depth make two uneven splits.
@pytest.mark.parametrize("name", [*map(on_gpu, GPUS)])
def test_widening_kernel_matches_numpy(name, cores, first):
    Case().check(dataclasses.replace(GPUS[name], cores=cores), first=first)


@pytest.mark.parametrize("name", [*map(on_gpu, GPUS)])
def test_a_step_that_fits_one_tile_is_multiplied_where_it_lies(name):
    Case(tokens=8, block=64).check(GPUS[name], first=True)


@pytest.mark.parametrize("name", [on_gpu("wgmma")])
def test_tiles_past_the_first_band_are_multiplied(name):
    Case(tokens=170).check(GPUS[name], first=True)


@pytest.mark.parametrize("name", [*map(on_gpu, WITH_FP8)])
@pytest.mark.parametrize(
    ("tile_rows", "blocks", "cores"), [(128, 6, 0), (16, 3, 2)], ids=["ring refilled", "short and split"]
)
def test_fp8_products_match_numpy(name, tile_rows, blocks, cores):
    backend = dataclasses.replace(GPUS[name], block_outputs=128, cores=cores, fp8_products=True)
    Case(tokens=8 if cores else 150, blocks=blocks, block=128, tile_rows=tile_rows).check(backend, first=True)


@pytest.mark.skipif(exact_dtype() != "float32", reason="in bfloat16 it rounds the scaled operands again")
def test_xla_can_round_inputs_as_the_kernel_does():
    Case().check(MatmulBackend("xla", fp8_products=True), first=True)


@pytest.mark.slow
@pytest.mark.skipif(exact_dtype() != "float32", reason="the figures are for float32 inputs")
def test_the_model_of_wgmmas_sums_gives_what_an_h100_gave():
    case = Case(tokens=8, width=128, blocks=3, block=128)
    measured = {(0, 0, 43): -0.151827976, (1, 1, 0): -0.333618283, (1, 1, 1): 0.031569816, (1, 1, 5): -0.004410574}
    modelled, exact = (case.expected(rounds=True, gated=True, on_wgmma=each) for each in (True, False))
    assert all(abs(modelled[at] - value) < 1e-7 < 2e-5 < abs(exact[at] - value) for at, value in measured.items())


@pytest.mark.parametrize("name", [*map(on_gpu, WITH_FP8)])
def test_a_tokens_fp8_product_does_not_depend_on_the_size_of_its_step(name):
    """Otherwise verifying drafts would change the output."""
    case, backend = Case(tokens=130), dataclasses.replace(GPUS[name], cores=2, fp8_products=True)
    product = jax.jit(lambda inputs: matmul(inputs, case.weights[0], case.scales[0], backend))
    few, many = (np.asarray(product(case.inputs[:count])[:3], np.float32) for count in (3, 130))
    np.testing.assert_allclose(few, many, atol=2e-6, rtol=0 if exact_dtype() == "float32" else 2**-7)


def test_reference_models_the_rounding_of_inputs():
    case = Case()
    actual = reference_matmul(
        rounded_inputs(case.inputs, 32), jnp.asarray(case.weights), case.chosen, jnp.asarray(case.scales), gated=True
    )
    np.testing.assert_allclose(actual, case.expected(rounds=True, gated=True), atol=2e-5, rtol=0)
    assert np.abs(actual - case.expected(rounds=False, gated=True)).max() > 1e-2


def test_every_finite_fp8_code_widens_exactly_without_the_instruction():
    bits = np.setdiff1d(np.arange(-128, 128), [-1, 127]).astype(np.int8)
    np.testing.assert_array_equal(jax.jit(widen_bits)(bits), bits.view(FP8).astype(np.float32))


def grid_of(function, *shapes):
    (grid,) = matmul_grids(function, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    return grid


H100_CORES = 132
DEFAULT = gpu_candidates(9.0, H100_CORES, rounds=True)[0]
# Of qkv, out, gate and up, and down: the outputs and inputs on one device.
DENSE_SHAPES = {
    "Qwen3-32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
    "Qwen3-32B on 8 devices": [(1280, 5120), (5120, 1024), (6400, 5120), (5120, 3200)],
    "Qwen3-235B on 4 devices": [(2304, 4096), (4096, 2048)],
    "Qwen3-235B on 8 devices": [(1280, 4096), (4096, 1024)],
}


@pytest.mark.gpu_kernel
@pytest.mark.parametrize("tokens", first_and_slow([8, 32, 64]))
@pytest.mark.parametrize("model", DENSE_SHAPES)
def test_a_decode_has_two_programs_for_each_sm_in_every_dense_matrix(model, tokens):
    for width, depth in DENSE_SHAPES[model]:
        shapes = ((tokens, depth), jnp.bfloat16), ((width, depth), FP8), ((depth // 128, width), jnp.float32)
        assert np.prod(grid_of(functools.partial(matmul, backend=DEFAULT), *shapes)) >= 2 * H100_CORES


@pytest.mark.slow
@pytest.mark.gpu_kernel
@pytest.mark.parametrize(("rows", "live"), [(8, 1), (8, 8), (16, 16), (64, 64)])
@pytest.mark.parametrize("ep_size", [2, 8])
def test_a_decode_has_two_live_programs_for_each_sm_in_the_235bs_experts(ep_size, rows, live):
    here, width, rng = 128 // ep_size, 1536 * ep_size // 8, np.random.default_rng(0)
    chosen = np.argsort(rng.random((1000, live, 128)))[..., :8]
    live_tiles = np.mean([len(np.intersect1d(step, range(here))) for step in chosen])
    groups = jitted_groups(np.zeros((rows, 8), np.int32), here, 16)
    for outputs, depth, first in ((2 * width, 4096, True), (4096, width, False)):

        def op(inputs, weights, scales, first=first):
            guesses = dict(share=8 / 128, live_tokens=live)
            return grouped_matmul(inputs, weights, groups, DEFAULT, scales, **guesses, gather=first, gated=first)

        inputs = ((rows if first else len(groups.tokens), depth), jnp.bfloat16)
        grid = grid_of(op, inputs, ((here, outputs, depth), FP8), ((here, depth // 128, outputs), jnp.float32))
        assert live_tiles * grid[1] >= 2 * H100_CORES
