"""The GPU's chunked prefill against the plain recurrence in float64. For speed, the conv is left out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kernels_pallas.gated_delta.api import Sizes, state_shapes
from kernels_pallas.gated_delta.state import Log
from tests.support.delta import assert_close
from tests.support.gpu import on_gpu

NODES, SLOTS = 262, 4


def random_tokens(sizes, rng):
    """The second chunk repeats a key with little decay, after one huge decay. That breaks the less careful solves."""
    heads, group, key_dim, value_dim, _ = sizes
    q, k = rng.normal(size=(2, NODES, heads, key_dim))
    g, beta = -(rng.random((NODES, heads, group)) ** 4) / 8, rng.random((NODES, heads, group))
    k[64:128], g[64:128], beta[64:128] = k[64] + 1e-3 * k[64:128], -1e-4, 0.98
    g[66, :, 0] = -3e4
    q, k = (each / np.linalg.norm(each, axis=2, keepdims=True) for each in (q, k))
    return [np.float32(each) for each in (q, k, rng.normal(size=(NODES, heads, group, value_dim)), g, beta)]


def recurrence(matrices, chains, saves, tokens):
    matrices, outputs = np.float64(matrices), []
    for slot, chain in chains.items():
        own = matrices[slot]
        for node in chain:
            q, k, v, g, beta = (each[node] for each in tokens)
            own *= np.exp(g)[..., None, None]
            own += np.einsum("hk,hrv->hrkv", k, beta[..., None] * (v - np.einsum("hk,hrkv->hrv", k, own)))
            outputs.append(np.einsum("hk,hrkv->hrv", q, own))
            if node in saves:
                matrices[saves[node]] = own
    return matrices, np.stack(outputs)


def in_chunks(sizes, matrices, chains, saves, tokens):
    from kernels_pallas.gated_delta.gpu_prefill import recur_in_chunks
    from kernels_pallas.gated_delta.gpu_recurrence import Operands
    from kernels_pallas.gated_delta.gpu_tables import Sequence

    q, k, v, g, beta = tokens
    slot, first, end = np.int32([(slot, chain.start, chain.stop) for slot, chain in chains.items()]).T
    ones, zeros = np.ones_like(slot), np.zeros_like(slot)
    sequences = Sequence(slot, slot, ones, ones, zeros, first, end, end, zeros, ())
    new = Log(v.reshape(NODES, sizes.key_heads, -1), np.concatenate([k, g, beta], axis=2))
    log = jax.tree.map(jnp.zeros_like, state_shapes(sizes, "float32", SLOTS, 0, 1).log)
    pulled = [np.zeros((1, *sizes[:2], each), np.float32) for each in sizes[2:4]]

    @jax.jit
    def run(matrices, q, new, saves, sequences):
        matrices = jax.new_ref(matrices)
        o = recur_in_chunks(sizes, Operands(matrices, log, q, new, *pulled, saves), sequences, 64, True)
        return jax.freeze(matrices), o

    return run(matrices, q, new, np.int32([saves.get(node, -1) for node in range(NODES)]), sequences)


@pytest.mark.parametrize(
    ("sizes", "chains", "saves", "spoilt"),
    [
        on_gpu(Sizes(1, 2, 128, 32, 4), {1: range(62, 193), 0: range(193, 195)}, {127: 2}, 193, id="whole chunks"),
        on_gpu(Sizes(1, 1, 64, 32, 4), {0: range(128), 1: range(128, 256)}, {20: 2, 191: 3}, 250, id="a save, a NaN"),
    ],
)
def test_long_chains_equal_the_plain_recurrence(sizes, chains, saves, spoilt):
    rng = np.random.default_rng(0)
    tokens, matrices = random_tokens(sizes, rng), np.float32(rng.normal(size=(SLOTS, *sizes[:4])))
    tokens[2][spoilt] = np.nan
    expected, outputs = recurrence(matrices, chains, saves, tokens)
    matrices, o = in_chunks(sizes, matrices, chains, saves, tokens)
    assert_close(o[np.concatenate(list(chains.values()))], outputs, 1e-4)
    assert_close(matrices, expected, 1e-4)
