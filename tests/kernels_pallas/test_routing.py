"""Every back end against a loop in NumPy. The GPU kernels run in their interpreter, with race detection."""

import functools

import jax
import numpy as np
import pytest
import scipy.special

from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.routing.api import route
from kernels_pallas.routing.reference import reference_routing
from kernels_pallas.routing.sizes import RoutingSizes
from tests.support.gpu import on_gpu
from tests.support.sweeps import slow

BACKENDS = {
    "reference": reference_routing,
    "xla": functools.partial(route, kernel=XLA),
    "gpu": functools.partial(route, kernel=Kernel("gpu", interpret=True)),
}
SHAPES = {  # tokens, all experts, and sizes
    "one token": (1, 8, RoutingSizes(2, True, 8, 16)),
    "odd sizes": (41, 11, RoutingSizes(3, False, 4, 4)),
    "one block in several tiles": (16, 40, RoutingSizes(8, True, 20, 2)),
    "two blocks in one tile": (32, 128, RoutingSizes(8, True, 64, 32)),
    "many blocks": (288, 16, RoutingSizes(4, True, 6, 16)),
    "many experts": (24, 512, RoutingSizes(10, True, 256, 16)),
}


def build(tokens, experts, skew, seed):
    """Scores are coarse, so there are ties. A dead token's are NaN."""
    rng = np.random.default_rng(seed)
    scores = np.round(4 * (rng.normal(size=(tokens, experts)) + skew * rng.normal(size=experts))) / 8
    live = rng.random(tokens) < 0.8
    return np.where(live[:, None], scores, np.nan).astype(np.float32), live


def check(run, scores, live, first, sizes):
    groups, shares = jax.tree.map(np.asarray, run(scores, live, np.int32(first), sizes))
    chosen = np.argsort(-scores, kind="stable")[:, : sizes.per_token]
    expected = np.take_along_axis(scipy.special.softmax(scores, axis=1), chosen, axis=1)
    if sizes.normalise:
        expected /= expected.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(shares[live], expected[live], rtol=1e-5)

    tokens, experts, rows = [], [], np.full(chosen.shape, len(groups.tokens))
    for expert in range(sizes.experts_here):
        for token, choice in np.argwhere((chosen == first + expert) & live[:, None]):
            if len(scores) <= sizes.tile_rows:  # Each token has its own row of the tile.
                tokens += [0] * (len(experts) * sizes.tile_rows + token - len(tokens))
            rows[token, choice] = len(tokens)
            tokens.append(token)
        tokens += [0] * (-len(tokens) % sizes.tile_rows)
        experts += [expert] * (len(tokens) // sizes.tile_rows - len(experts))
    assert groups.num_live == len(experts)
    assert groups.experts.tolist() == experts + [sizes.experts_here - 1] * (len(groups.experts) - len(experts))
    assert groups.tokens.tolist() == tokens + [0] * (len(groups.tokens) - len(tokens))
    np.testing.assert_array_equal(groups.rows, rows)


@pytest.mark.parametrize("shape", [name if name.startswith("odd") else slow(name) for name in SHAPES])
@pytest.mark.parametrize("name", ["reference", "xla", on_gpu("gpu")])
def test_back_end_matches_a_numpy_loop(name, shape):
    (tokens, experts, sizes), run = SHAPES[shape], jax.jit(BACKENDS[name], static_argnums=3)
    for seed, skew in enumerate([0, 0, 1, 10]):
        for first in range(0, experts, sizes.experts_here):  # The last device's experts may be padding.
            check(run, *build(tokens, experts, skew, seed), first, sizes)


@pytest.mark.slow
@pytest.mark.gpu_kernel
def test_live_token_with_scores_of_nan_stays_within_the_tiles():
    scores, sizes = np.full((16, 6), np.nan, np.float32), RoutingSizes(3, True, 6, 16)
    groups, _ = BACKENDS["gpu"](scores, np.ones(16, bool), np.int32(0), sizes)
    assert groups.num_live == 3
    assert sorted(np.ravel(groups.rows)) == list(range(48))
