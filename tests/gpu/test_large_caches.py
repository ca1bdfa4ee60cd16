"""The last page of a layer's cache, on either side of the sizes at which 32-bit offsets end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.kernel import Kernel
from kernels_pallas.kv_cache.api import move_kv, rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.api import Backend, tree_attention
from kernels_pallas.tree_attention.batch import RaggedBatch, make_tiles
from tests.support.gpu import CARDS

PAGE = (8, 64, 256)


@pytest.mark.parametrize("name", CARDS)
def test_a_value_is_stored_moved_and_read_in_the_last_page(name):
    @functools.partial(jax.jit, donate_argnums=0)
    def round_trip(cache, qkv):
        one, first = jnp.ones(1, jnp.int32), jnp.int32([(len(cache) - 1) * PAGE[1]])
        rotation = Rotation(jnp.ones((1, 64)), jnp.zeros((1, 64)), None, None, 0.0)
        cache, _ = rope_and_store(qkv, cache, first + 63, rotation, Kernel("gpu"), None, 0)
        (cache,) = move_kv([cache], first + 63, first, Kernel("gpu"))
        tiles = make_tiles(RaggedBatch(one, first[None] // PAGE[1], one, 0 * one), 1)
        return cache, tree_attention(qkv[:, :, 0], cache, tiles, Backend("gpu", card=CARDS[name]))

    qkv = np.random.default_rng(0).integers(1, 8, (1, 8, 2, 128)).astype(jnp.bfloat16)  # exact in FP8
    for dtype, gibibytes in (("float8_e4m3fn", 2), ("float8_e4m3fn", 4.25), ("bfloat16", 4), ("bfloat16", 4.25)):
        pages = int(gibibytes * 2**30) // (np.prod(PAGE) * jnp.dtype(dtype).itemsize)
        cache, attended = round_trip(jnp.zeros((pages, *PAGE), dtype), qkv)
        np.testing.assert_array_equal(attended, qkv[:, :, 1])  # A node that sees one slot gets its value.
        np.testing.assert_array_equal(np.asarray(cache[-1, :, 0], float), qkv.reshape(8, 256).astype(float))
        del cache
