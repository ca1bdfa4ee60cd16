"""A key or value that isn't finite, stored and then attended to. It spoils exactly the nodes that see it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.kv_cache.api import rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.api import Backend, attend_packed
from kernels_pallas.tree_attention.batch import RaggedBatch, make_tiles
from tests.support.gpu import CARDS, on_gpu
from tests.support.sweeps import slow

GPU = Kernel("gpu", True)
BACKENDS = {
    "xla": (Backend("xla"), XLA),
    "tpu": (Backend("tpu", True), Kernel("tpu", True)),
    "static xla": (Backend("xla", static=True), XLA),
    **{name: (Backend("gpu", True, card=card), GPU) for name, card in CARDS.items()},
}
# A chain of 4, and then a tree: nodes 4 and 5 are siblings, 6 is below 4, and 7 below 5.
BATCH = RaggedBatch(*map(np.int32, ([8], [[1]], [1, 2, 3, 4, 4, 4, 4, 4], [0, 0, 0, 0, 0b1, 0b10, 0b101, 0b1010])))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def store_and_attend(backend, kernel, kv_dtype, qkv):
    tiles, angles = make_tiles(jax.tree.map(jnp.asarray, BATCH), 8), jnp.zeros((8, 32))
    cache, rotation = jnp.full((2, 1, 64, 128), jnp.nan, kv_dtype), Rotation(angles + 1, angles, None, None, 0.0)
    cache, packed = rope_and_store(qkv, cache, 64 + jnp.arange(8), rotation, kernel, tiles, backend.rows(tiles, 2))
    return attend_packed(packed, 2, cache, tiles, backend, kernel if kernel == GPU else XLA)


@pytest.mark.parametrize("kv_dtype", ["float8_e4m3fn", slow("bfloat16")])
@pytest.mark.parametrize("name", ["xla", slow("tpu"), slow("static xla"), *map(on_gpu, CARDS)])
def test_only_the_nodes_that_see_the_slot_are_spoiled(name, kv_dtype):
    backend, kernel = BACKENDS[name]
    qkv = np.random.default_rng(0).normal(size=(8, 1, 4, 64)).astype(jnp.bfloat16)
    clean = np.asarray(store_and_attend(backend, kernel, kv_dtype, qkv), float)
    assert np.isfinite(clean).all()

    for node, spoiled in ((2, [2, 3, 4, 5, 6, 7]), (4, [4, 6]), (7, [7])):
        for part, value in ((-1, np.nan), (-1, np.inf), (-2, np.nan), (-2, -np.inf)):
            broken, expected = qkv.copy(), clean.copy()
            broken[node, 0, part, 40] = value
            expected[spoiled] = np.nan
            np.testing.assert_array_equal(
                np.asarray(store_and_attend(backend, kernel, kv_dtype, broken), float), expected
            )
