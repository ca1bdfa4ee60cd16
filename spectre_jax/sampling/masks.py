"""Carries a grammar's masks to the device, a bit for each token, and applies them to the logits."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

_MASKS_PER_CALL = 32  # A whole batch's would be megabytes, for what is often one request.


def pack_masks(masks: list[tuple[int, np.ndarray]], rows: int, vocab_size: int) -> np.ndarray:
    """Returns a flat table in which each line is a logit row's number and then its mask. Padding is out of range."""
    words = -(-vocab_size // 32)
    table = np.full((min(rows, _MASKS_PER_CALL), 1 + words), rows, np.int32)
    for line, (row, mask) in zip(table, masks, strict=False):
        line[0], line[1:] = row, mask[:words].view(np.int32)
    return table.ravel()


def apply_masks(logits: Array, buffer: Array) -> Array:
    table = buffer.reshape(min(len(logits), _MASKS_PER_CALL), -1)
    rows, tokens = logits.at[table[:, 0]], jnp.arange(logits.shape[1])
    allowed = table.at[:, 1 + tokens // 32].get(mode="clip") >> (tokens % 32) & 1
    return rows.set(jnp.where(allowed, rows.get(mode="clip"), -jnp.inf), mode="drop")


def mask_chunks(masks: list[tuple[int, np.ndarray]], rows: int, vocab_size: int) -> Iterator[np.ndarray]:
    """Packs logit rows' masks into buffers of one shape."""
    for start in range(0, len(masks), _MASKS_PER_CALL):
        yield pack_masks(masks[start : start + _MASKS_PER_CALL], rows, vocab_size)
