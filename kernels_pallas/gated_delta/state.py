"""A layer's weights, and what it keeps between steps. Shapes are named in `batch.py`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

L2_EPS = 1e-6  # of the norms of queries and keys, whatever the model's own epsilon is
LANES = 128  # A cell's gates are padded to this, so that a TPU's rows and a GPU's warps divide it.
_ALIGNMENT = 8  # values, which in bfloat16 make a GPU's widest load


class Sizes(NamedTuple):
    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def values(self) -> int:
        """Returns the number of a key head's value channels."""
        return self.group * self.value_dim

    @property
    def channels(self) -> int:
        """Returns C, the number of a key head's channels that pass through the conv."""
        return 2 * self.key_dim + self.values

    @property
    def projected(self) -> int:
        """Returns the number of a key head's columns in `qkvz`."""
        return self.channels + self.values

    @property
    def joined(self) -> int:
        """Returns that number when b and a follow z. It is padded, so that each head's columns stay aligned."""
        return self.projected + -(-2 * self.group // _ALIGNMENT) * _ALIGNMENT

    @property
    def gates(self) -> int:
        """Returns the room for a key head's gates in a cell."""
        return -(-2 * self.group // LANES) * LANES


class Weights(NamedTuple):
    conv: Array  # [K, taps, C], the last tap for the token itself
    a_log: Array  # [K, R], float32
    dt_bias: Array  # [K, R], float32
    norm: Array  # [Dv]


class Log(NamedTuple):
    """What the plain recurrence and later convs need of each token. None of it depends on a state.

    Each array has the shape of a KV cache whose pages are the slots.
    """

    values: Any  # [M, K, L, R * Dv + C]: the token's values, and then its input to the conv
    keys: Any  # [M, K, L, Dk + gates], float32: its normed key, each value head's g, and then each one's beta


class State(NamedTuple):
    """One layer's slots, and then its snapshots. Every array has its key heads on axis 1."""

    matrices: Any  # [M + snapshots, K, R, Dk, Dv], float32
    windows: Any  # [M + snapshots, K, taps - 1, C], the conv's inputs before each state, oldest first
    log: Log

    @property
    def sizes(self) -> Sizes:
        return Sizes._make([*self.matrices.shape[1:], 1 + self.windows.shape[2]])

    @property
    def log_size(self) -> int:
        return int(self.log.keys.shape[2])


def state_shapes(sizes: Sizes, dtype: DTypeLike, slots: int, snapshots: int, log_size: int) -> State:
    heads, group, key_dim, value_dim, taps = sizes
    if not 2 <= taps <= 32 or log_size < 1:
        raise ValueError(f"the op needs a conv of 2 to 32 taps and a log of 1 cell or more, not {taps} and {log_size}")
    return State(
        jax.ShapeDtypeStruct((slots + snapshots, heads, group, key_dim, value_dim), jnp.float32),
        jax.ShapeDtypeStruct((slots + snapshots, heads, taps - 1, sizes.channels), dtype),
        Log(
            jax.ShapeDtypeStruct((slots, heads, log_size, sizes.values + sizes.channels), dtype),
            jax.ShapeDtypeStruct((slots, heads, log_size, key_dim + sizes.gates), jnp.float32),
        ),
    )
