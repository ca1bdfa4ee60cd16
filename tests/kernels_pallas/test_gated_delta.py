"""The gated delta op against its token-by-token reference. The Pallas kernels run in their interpreters."""

import jax
import pytest

from kernels_pallas.gated_delta import api, xla
from kernels_pallas.gated_delta.api import Sizes
from kernels_pallas.kernel import XLA
from tests.support.delta import EPS, Layer, jitted_op, random_steps

ODD = Sizes(key_heads=2, group=3, key_dim=12, value_dim=10, taps=4)


@jax.jit(static_argnums=0)
def static_op(kernel, qkvz, ba, weights, state, ragged, runs):
    """Runs the form that XLA's back end takes on a GPU."""
    return xla.gated_delta(qkvz, ba, weights, state, api.make_plan(ragged, runs, kernel), eps=EPS, static=True)


@pytest.mark.parametrize("step", [jitted_op, static_op], ids=["cpu", "static"])
@pytest.mark.parametrize(
    ("log_size", "drafter", "dtype"), [(1, False, "float32"), (32, False, "bfloat16"), (160, True, "float32")]
)
def test_random_steps_equal_the_reference(step, log_size, drafter, dtype):
    random_steps(Layer(XLA, ODD, dtype, log_size=log_size, nodes=104, step=step), 40, drafter=drafter)
