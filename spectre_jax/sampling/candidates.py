"""Finds each row's highest logits exactly, without sorting the vocabulary or moving it between devices."""

import math

import jax.numpy as jnp
from jax import Array, lax

Axis = str | tuple[()]  # A collective over no axes changes nothing.


def first_token(logits: Array, axis: Axis) -> Array | int:
    """Returns the id of this shard's first column."""
    return lax.axis_index(axis) * logits.shape[1] if axis else 0


def top_logits(logits: Array, count: int, axis: Axis = ()) -> tuple[Array, Array]:
    """Returns the `count` highest logits `[R, count]` over all shards, in falling order, and their token ids.

    A narrower vocabulary gives all that it has. Ties come in any order, a NaN comes out as +inf, and the id of a
    -inf means nothing.
    """
    values, columns = _top_by_blocks(logits, count)
    ids = columns + first_token(logits, axis)
    if not axis or lax.axis_size(axis) == 1:
        return values, ids
    # Packed together, so that there is one collective.
    packed = jnp.stack([lax.bitcast_convert_type(values, jnp.int32), ids])
    bits, ids = lax.all_gather(packed, axis, axis=2, tiled=True)
    values, places = _top(lax.bitcast_convert_type(bits, jnp.float32), count)
    return values, jnp.take_along_axis(ids, places, axis=1)


def _top_by_blocks(logits: Array, count: int) -> tuple[Array, Array]:
    """Searches only the `count` blocks with the highest maxima, since `lax.top_k` may sort its whole input."""
    rows, width = logits.shape
    # At this size the two stages have about as much to sort as each other.
    size = 2 ** round(math.log2(width / count) / 2)
    if size < 4:
        return _top(logits, count)
    padded = jnp.pad(logits, ((0, 0), (0, -width % size)), constant_values=-jnp.inf)
    blocks = padded.reshape(rows, -1, size)
    # A CPU's `max` may skip a NaN, which a sum never does.
    maxima = jnp.where(jnp.isnan(blocks.sum(axis=2)), jnp.inf, blocks.max(axis=2))
    _, best_blocks = _top(maxima, count)
    shortlist = jnp.take_along_axis(blocks, best_blocks[:, :, None], axis=1, mode="clip")
    values, places = _top(shortlist.reshape(rows, -1), count)
    return values, jnp.take_along_axis(best_blocks, places // size, axis=1) * size + places % size


def _top(values: Array, count: int) -> tuple[Array, Array]:
    # `lax.top_k` ranks a NaN by its sign bit, which could hide it.
    return lax.top_k(jnp.where(jnp.isnan(values), jnp.inf, values), min(count, values.shape[1]))
