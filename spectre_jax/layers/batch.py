"""A forward pass's input: the tokens of many sequences in one flat, ragged batch.

Shapes are named as in `kernels_pallas.tree_attention.batch`. The functions take NumPy arrays on the host, and JAX
arrays on the device.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.gated_delta.batch import Runs
from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.layers.state import Pool


class ForwardBatch(NamedTuple):
    tokens: Array  # [T]
    positions: Array  # [T], for RoPE
    slot_mapping: Array  # [T], each token's KV slot; past the cache's end if its KV is not to be stored
    ragged: RaggedBatch
    runs: Runs | None = None  # for recurrent layers


def forward_batch(
    pool: Pool,
    page_table: Any,
    counts: Any,
    tokens: Any,
    kv_positions: Any,
    *,
    positions: Any = None,
    prefix: Any = None,
    ancestors: Any = None,
    stores: Any = True,
    runs: Runs | None = None,
) -> ForwardBatch:
    """Lays out `tokens [T]`, of which sequence i has the next `counts[i]`. The rest are padding.

    Where `stores` is true, a token's KV goes to `kv_positions [T]` in its sequence's pages. By default that is its
    position too, and it sees all that comes before. Tree nodes give their own `positions`, `prefix` and `ancestors`.
    """
    xp = _module_of(counts)
    sequence, _, live = unpack_counts(counts, len(tokens))
    positions = kv_positions if positions is None else positions
    prefix = positions + 1 if prefix is None else prefix
    ancestors = xp.zeros_like(positions) if ancestors is None else ancestors
    slot_mapping = kv_slots(pool, page_table, sequence, kv_positions, live & stores)
    ragged = RaggedBatch(counts, page_table, xp.where(live, prefix, 0), ancestors)
    return ForwardBatch(xp.where(live, tokens, 0), xp.where(live, positions, 0), slot_mapping, ragged, runs)


def whole_prompt(tokens: int) -> Runs:
    """Returns the runs of one sequence that starts from nothing, in slot 0."""
    zero = jnp.zeros(1, jnp.int32)
    return Runs(zero, zero, zero, zero + tokens, zero, jnp.full(tokens, -1))


def kv_slots(pool: Pool, page_table: Any, sequence: Any, positions: Any, live: Any) -> Any:
    """Returns the KV slot of each position, in the sequence that has that row of the page table."""
    xp = _module_of(page_table)
    page = page_table[sequence, xp.minimum(positions // pool.page_size, page_table.shape[1] - 1)]
    return xp.where(live, page * pool.page_size + positions % pool.page_size, pool.num_pages * pool.page_size)


def unpack_counts(counts: Any, size: int) -> tuple[Any, Any, Any]:
    """Packs runs of `counts [S]` into `size` places. Returns each place's run, its offset, and whether it is used."""
    place, starts = _module_of(counts).arange(size), run_starts(counts)
    run = (place[:, None] >= starts).sum(axis=1) - 1
    return run, place - starts[run], place < counts.sum()


def run_starts(counts: Any) -> Any:
    return counts.cumsum() - counts


def _module_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
