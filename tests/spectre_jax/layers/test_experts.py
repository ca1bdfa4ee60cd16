import dataclasses
import re

import jax
import numpy as np
import pytest

from kernels_pallas.grouped_matmul.backend import MatmulBackend
from spectre_jax.config.options import EngineOptions
from spectre_jax.layers.experts import Experts
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from tests.support import forward
from tests.support.configs import QWEN3_235B
from tests.support.gpu import CARDS, matmul_grids


@pytest.fixture(scope="module")
def experts(moe_model):
    return forward.load(moe_model).blocks[0].experts


def test_padding_nodes_choose_no_expert(experts):
    x, live = np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32), np.arange(8) < 3
    run = jax.jit(lambda experts, x, live: experts(x, live))
    padded = np.asarray(run(experts, x, live))
    np.testing.assert_allclose(padded[:3], run(experts, x[:3], live[:3]), atol=1e-5)
    assert padded[:3].all()
    assert not padded[3:].any()


@pytest.mark.parametrize("tokens", [1, 64])
def test_on_a_cpu_no_instruction_computes_over_all_experts(experts, tokens):
    lowered = jax.jit(lambda experts, x: experts(x, x[:, 0] > 0)).lower(experts, np.zeros((tokens, 64), np.float32))
    text = lowered.compile().as_text()
    makers = re.findall(r"= f32\[16,64,(?:64|32)\]\S* ([\w-]+)\(", text)
    assert set(makers) == {"parameter", "get-tuple-element"}
    # The stacked weights are only passed on, until one expert's are sliced out.
    assert re.search(r"= f32\[1,64,64\]\S* dynamic-slice\(", text)
    assert not re.search(r"\[1024,(64|32)\]|\[16,64,\d+\]\S* dot\(", text)


@pytest.mark.gpu_kernel
@pytest.mark.parametrize(("drafter", "live"), [(None, 1), ("any:1", 8)])
def test_smallest_bucket_fills_a_gpu_with_the_fewest_splits_for_the_tokens_that_it_likely_has(drafter, live):
    """Each of 8 devices has an eighth of each of the 235B's experts, so a gate and up projection is 6 blocks of 64."""
    cores, options = 132, EngineOptions(drafter=drafter, tp_size=8, ep_size=1)
    runtime = runtime_config_for(options, abstract_mesh(8), "gpu")
    runtime = dataclasses.replace(runtime, matmul=MatmulBackend("gpu", card=CARDS["wgmma"], cores=cores))
    layer = Experts(runtime.sharded_sizes(parse_config(QWEN3_235B)), runtime)
    x = jax.ShapeDtypeStruct((8, 4096), runtime.dtype)
    gate_up, _ = matmul_grids(lambda layer, x: layer(x, x[:, 0] > 0), layer, x)
    chosen = np.argsort(np.random.default_rng(0).random((1000, live, 128)))[..., :8]
    live_tiles = np.mean([len(np.unique(step)) for step in chosen])
    assert live_tiles * (gate_up[1] - 6) < 2 * cores <= live_tiles * gate_up[1]
