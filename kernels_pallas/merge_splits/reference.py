"""The definition of the op, in plain XLA. It is also the portable back end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import MASKED


class States(NamedTuple):
    """Each split's online softmax, in float32."""

    peaks: Array  # [splits, ...]
    totals: Array  # [splits, ...]
    weighted: Array  # [splits, ..., D]


def gated(outputs: Array, gates: Array | None) -> Array:
    """Multiplies `outputs [..., run, D]` by the sigmoid of the last `run` rows of `gates [..., any, D]`, if any."""
    if gates is None:
        return outputs
    return (outputs * jax.nn.sigmoid(gates[..., -outputs.shape[-2] :, :].astype(jnp.float32))).astype(outputs.dtype)


def reference_merge(states: States, rows: Array, counts: Array, run: int) -> Array:
    splits, size = len(states.peaks), states.peaks.size
    split = jnp.arange(splits)[:, None, None]
    index = jnp.where(split < counts[:, None], split * (size // splits) + rows[:, None] + jnp.arange(run), size)

    def gather(state: Array, otherwise: float) -> Array:
        return state.reshape(size, -1).at[index].get(mode="fill", fill_value=otherwise)

    peak = gather(states.peaks, MASKED)
    shrink = jnp.exp(peak - peak.max(axis=0))
    total, weighted = ((shrink * gather(state, 0)).sum(axis=0) for state in (states.totals, states.weighted))
    return softmax.finish(total, weighted)
