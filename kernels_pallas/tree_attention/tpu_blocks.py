"""Folds one block of KV into a tile's softmax on a TPU, in two forms.

The overlapped form follows what tpu-inference's Ragged Paged Attention does to reach the roofline. The serial one is
slower, and stays until a TPU's compiler has seen the other.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from kernels_pallas.products import einsum
from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import visible

LANES = 128
_CHUNK_SLOTS = 512  # of one product. A decode's scores then stay in registers.
_PRODUCTS_IN_A_TURN = 4  # or more. Only within a turn of a loop can the compiler overlap them.


@dataclasses.dataclass(frozen=True)
class Block:
    """A block of KV in VMEM, and the tile that attends to it."""

    buffers: Any  # [2, K, block, 2 * D]
    buffer: Array
    first: Array  # position
    kv_len: Array
    common_len: Array
    queries: Any  # [K, rows, D]
    prefix: Any  # [rows, 1]
    words: Any  # [W, rows, 1]
    has_start: bool
    running: tuple[Any, Any, Any]  # the softmax state of every head

    def mask(self, rows: int, start: Array | int, slots: int) -> Array:
        positions = self.first + start + lax.broadcasted_iota(jnp.int32, (1, slots), 1)
        words = [self.words[word, :rows] for word in range(self.words.shape[0])]
        return visible(positions, self.prefix[:rows], words, has_start=self.has_start)

    def widened(self, kv: Array) -> Array:
        return kv if kv.dtype == self.queries.dtype else kv.astype(jnp.float32).astype(self.queries.dtype)

    def without_junk(self, values: Array, start: Array | int) -> Array:
        """Selects in float32, which works on the generations whose vector unit has no bfloat16."""
        live = self.first + start + lax.broadcasted_iota(jnp.int32, values.shape, 0) < self.kv_len
        return jnp.where(live, values.astype(jnp.float32), 0.0).astype(values.dtype)


def absorb_in_series(block: Block, rows: int) -> None:
    _, kv_heads, slots, width = block.buffers.shape

    @pl.loop(0, kv_heads)
    def absorb_head(head: Array) -> None:
        kv = block.widened(block.buffers[block.buffer, head])
        keys, values = kv[:, : width // 2], block.without_junk(kv[:, width // 2 :], 0)
        peak, total, weighted = (ref[head, :rows] for ref in block.running)
        mask = block.mask(rows, 0, slots)
        after = softmax.absorb((peak, total, weighted), block.queries[head, :rows], keys, values, mask)
        for ref, value in zip(block.running, after, strict=True):
            ref[head, :rows] = value


def absorb_overlapped(block: Block, rows: int) -> None:
    """Does one product's softmax on the vector unit while the matrix unit weighs the values of the one before.

    A row's peak and total fill all 128 lanes, so neither needs a broadcast. At head size 64, nothing is sliced in
    mid-lane: the queries are padded with zeros, and both products take the keys and values together.
    """
    (_, kv_heads, slots, kv_width), width = block.buffers.shape, block.queries.shape[2]
    peaks, totals, weighted = block.running
    chunk = min(slots, _CHUNK_SLOTS)
    span = min(pl.cdiv(_PRODUCTS_IN_A_TURN, kv_heads), slots // chunk)  # chunks in a turn
    scale = (kv_width // 2) ** -0.5 * math.log2(math.e)  # In base 2, a weight takes one multiplication less.

    def load(head: int, start: Array, column: int) -> Array:
        own = pl.ds(pl.multiple_of(start, chunk), chunk)
        return block.widened(block.buffers[block.buffer, head, own, pl.ds(column, width)])

    def across(lanes: Array, columns: int) -> Array:
        return jnp.concatenate([lanes] * (columns // LANES), axis=1)

    def weigh(head: int, start: Array, mask: Array | None) -> tuple[Array, Array]:
        scores = einsum("rd,sd->rs", block.queries[head, :rows], load(head, start, 0)) * scale
        scores = scores if mask is None else jnp.where(mask, scores, -jnp.inf)
        peak = peaks[head, :rows]
        new_peak = jnp.maximum(peak, scores.max(axis=1, keepdims=True))
        weights, shrink = jnp.exp2(scores - across(new_peak, chunk)), jnp.exp2(peak - new_peak)
        peaks[head, :rows] = new_peak
        totals[head, :rows] = shrink * totals[head, :rows] + weights.sum(axis=1, keepdims=True)
        return weights.astype(block.queries.dtype), shrink

    def absorb(starts: list[Array], mask: Array | None) -> None:
        def add(head: int, start: Array, weights: Array, shrink: Array) -> None:
            values = load(head, start, kv_width - width)
            values = values if mask is None else block.without_junk(values, start)
            product = einsum("rs,sd->rd", weights, values)
            weighted[head, :rows] = across(shrink, width) * weighted[head, :rows] + product

        waiting = None
        for head, start in ((head, start) for start in starts for head in range(kv_heads)):
            before, waiting = waiting, (head, start, *weigh(head, start, mask))
            if before:
                add(*before)
        assert waiting
        add(*waiting)

    # The mask costs as much as the softmax, and only the last chunks need it.
    turns = lax.div(jnp.clip(block.common_len - block.first, 0, slots), span * chunk)
    pl.loop(0, turns)(lambda turn: absorb([(turn * span + each) * chunk for each in range(span)], None))
    live_chunks = pl.cdiv(jnp.minimum(block.kv_len - block.first, slots), chunk)
    pl.loop(turns * span, live_chunks)(lambda index: absorb([index * chunk], block.mask(rows, index * chunk, chunk)))
