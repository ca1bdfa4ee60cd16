"""No Triton kernel takes an array that its offsets can't reach. Only shapes are traced here."""

import jax
import jax.numpy as jnp
import pytest

from kernels_pallas.grouped_matmul.api import MatmulBackend, matmul
from kernels_pallas.kernel import Kernel
from kernels_pallas.kv_cache.api import move_kv, rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.api import Backend, tree_attention
from kernels_pallas.tree_attention.batch import RaggedBatch, make_tiles

ONE = jnp.ones(1, jnp.int32)
PAGE = (8, 64, 256)  # 128 Ki elements, as in Qwen3-8B


def store(cache):
    rotation = Rotation(jnp.ones((1, 64)), jnp.ones((1, 64)), None, None, 0.0)
    return rope_and_store(jnp.ones((1, 8, 2, 128), jnp.bfloat16), cache, ONE, rotation, Kernel("triton"), None, 0)


def move(cache):
    return move_kv([cache], ONE, ONE, Kernel("triton"))


def attend(cache):
    tiles = make_tiles(RaggedBatch(ONE, ONE[None], ONE, ONE), 1)
    return tree_attention(jnp.ones((1, 8, 128), jnp.bfloat16), cache, tiles, Backend("triton"))


def multiply(cache):
    weights = cache.reshape(-1, 8192)
    return matmul(jnp.ones((16, 8192), jnp.bfloat16), weights, jnp.ones((64, len(weights))), MatmulBackend("triton"))


@pytest.mark.parametrize("op", [store, move, attend, multiply])
def test_bytes_between_2_and_4_gib_are_refused(op):
    def trace(pages):
        return jax.eval_shape(op, jax.ShapeDtypeStruct((pages, *PAGE), jnp.float8_e4m3fn))

    assert all(trace(pages) is not None for pages in (2**14, 2**15 + 1))
    for pages in (2**14 + 1, 2**15):
        with pytest.raises(ValueError, match="can't address 2 to 4 GiB"):
            trace(pages)
