"""The op's definition: one token at a time, in NumPy, rounding where `transformers` does.

A node's output is that of `step`, run from the start of its sequence along its path.
"""

from typing import NamedTuple

import numpy as np

from kernels_pallas.gated_delta.state import L2_EPS, Sizes, Weights


class Past(NamedTuple):
    """All that a layer remembers of a sequence."""

    matrices: np.ndarray  # [K, R, Dk, Dv]
    window: np.ndarray  # [K, taps - 1, C]


def empty(sizes: Sizes) -> Past:
    return Past(np.zeros(sizes[:4]), np.zeros((sizes.key_heads, sizes.taps - 1, sizes.channels)))


def step(past: Past, qkvz: np.ndarray, ba: np.ndarray, weights: Weights, eps: float) -> tuple[np.ndarray, Past]:
    """Takes a token's `qkvz [K, C + R * Dv]` and `ba [K, 2 * R]`. Returns its output `[K, R * Dv]`, in float64."""
    heads, group, key_dim, value_dim = past.matrices.shape
    conv, a_log, dt_bias, norm = (np.asarray(each).astype(np.float64) for each in weights)

    def rounded(values: np.ndarray) -> np.ndarray:
        return values.astype(qkvz.dtype).astype(np.float64)

    inputs, z = np.split(qkvz.astype(np.float64), [conv.shape[2]], axis=1)
    window = np.concatenate([past.window, inputs[:, None]], axis=1)
    mixed = rounded((window * conv).sum(axis=1))
    q, k, v = np.split(rounded(mixed * _sigmoid(mixed)), [key_dim, 2 * key_dim], axis=1)
    q, k = (each / np.sqrt((each * each).sum(axis=1, keepdims=True) + L2_EPS) for each in (q, k))
    b, a = np.split(ba.astype(np.float64), 2, axis=1)
    beta, g = rounded(_sigmoid(b)), -np.exp(a_log) * np.logaddexp(0, a + dt_bias)

    matrices = past.matrices * np.exp(g)[..., None, None]
    u = beta[..., None] * (v.reshape(heads, group, value_dim) - np.einsum("hrkv,hk->hrv", matrices, k))
    matrices += k[:, None, :, None] * u[:, :, None]
    o = rounded(np.einsum("hrkv,hk->hrv", matrices, q / np.sqrt(key_dim)))

    normed = rounded(norm * rounded(o / np.sqrt((o * o).mean(axis=2, keepdims=True) + eps)))
    return rounded(normed.reshape(z.shape) * z * _sigmoid(z)), Past(matrices, window[:, 1:])


def _sigmoid(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))
