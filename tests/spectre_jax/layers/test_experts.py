import re

import jax
import numpy as np
import pytest

from tests.support import forward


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
