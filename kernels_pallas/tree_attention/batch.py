"""What each node of a step may attend to, and how nodes are grouped into tiles.

Shapes throughout this op:

    T  nodes in the step            H  query heads            D  head size
    S  sequences in the step        K  KV heads               G  = H / K, heads in a GQA group
    N  tiles                        Q  nodes in a tile        P  pages a sequence may hold
    W  32-bit words in a node's mask

The KV cache is `[pages, K, page_size, 2 * D]`: a key and its value lie side by side, so one copy fetches a
page, and a row fills a TPU's 128 lanes even at head size 64. A *position* is an index in one sequence's KV.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# Stands in for -inf, so that a row with nothing to see yet gives exp(0) rather than NaN.
MASKED = -1e30
RESIDENT_PAGES = 1 << 16  # entries of a page table that a TPU keeps in scalar memory, of which they take a quarter


class RaggedBatch(NamedTuple):
    """A step's nodes, packed sequence after sequence, with any padding at the end. All int32.

    A node sees every position below its `prefix`, and position `prefix + j` if bit `j` of its `ancestors` is set. A
    prefill or decode node needs no bits; a tree's nodes share a prefix and differ in their bits. A sliding
    window also hides every position below a node's `start`; see `windowed`.
    """

    node_counts: Array  # [S], 0 for an unused row
    page_table: Array  # [S, P], anything past a sequence's live pages
    prefix: Array  # [T]
    ancestors: Array  # [T], or [T, W] for trees of over 32 nodes, lowest bits first
    start: Array | None = None  # [T]


class Tiles(NamedTuple):
    """A batch cut into runs of at most Q nodes of one sequence. Live tiles come first."""

    num_live: Array  # []
    kv_len: Array  # [N], one past the last position that the tile sees; 0 for a dead tile
    sequence: Array  # [N], row of the page table
    page_table: Array  # [S, P]
    nodes: Array  # [N, Q], the node in each place
    prefix: Array  # [N, Q], 0 in an empty place
    ancestors: Array  # [N, Q, W], 0 in an empty place
    places: Array  # [T], where each node went, as an index into N * Q; out of range for padding
    start: Array | None  # [N, Q]

    @property
    def filled(self) -> Array:
        """`[N, Q]`: whether each place has a node. Those come first in a tile."""
        return self.nodes < len(self.places)

    @property
    def common_len(self) -> Array:
        """`[N]`: how many positions from 0 on every node of a tile sees. Those need no mask."""
        unmasked = self.prefix if self.start is None else jnp.where(self.start > 0, 0, self.prefix)
        return jnp.where(self.filled, unmasked, self.kv_len[:, None]).min(axis=1)


def windowed(batch: RaggedBatch, start: Array, page_size: int) -> RaggedBatch:
    """Hides from each node the positions below its `start [T]`, which may be negative.

    A sequence's pages that lie wholly below all its nodes' windows leave its page table, so no back end reads them.
    """
    num_seqs, width = batch.page_table.shape
    start = jnp.maximum(start, 0)
    sequence = (jnp.arange(len(start))[:, None] >= jnp.cumsum(batch.node_counts)).sum(axis=1)  # S for padding
    first_page = jnp.maximum(jnp.minimum(start, batch.prefix), 0) // page_size
    skipped = jnp.full(num_seqs, width - 1).at[sequence].min(first_page, mode="drop")
    page_table = jnp.take_along_axis(batch.page_table, skipped[:, None] + jnp.arange(width), axis=1, mode="clip")
    shift = skipped.at[sequence].get(mode="fill", fill_value=0) * page_size
    return RaggedBatch(batch.node_counts, page_table, batch.prefix - shift, batch.ancestors, start - shift)


def few_sequences(nodes: int) -> int:
    """Returns the most sequences for which a step of so many nodes has runs long enough for the largest tiles."""
    return max(1, nodes // 16)


def make_tiles(batch: RaggedBatch, tile_size: int) -> Tiles:
    """Cuts a batch into tiles. The result serves every layer of the step."""
    num_nodes, num_seqs = batch.prefix.shape[0], batch.node_counts.shape[0]
    max_tiles = min(num_nodes, (num_nodes + num_seqs * (tile_size - 1)) // tile_size)
    node_ends = jnp.cumsum(batch.node_counts)
    tile_counts = -(-batch.node_counts // tile_size)
    tile_ends = jnp.cumsum(tile_counts)

    tile = jnp.arange(max_tiles)
    sequence = jnp.minimum((tile[:, None] >= tile_ends).sum(axis=1), num_seqs - 1)
    tile_in_sequence = tile - (tile_ends - tile_counts)[sequence]
    first_node = (node_ends - batch.node_counts)[sequence] + tile_in_sequence * tile_size
    nodes = first_node[:, None] + jnp.arange(tile_size)
    filled = nodes < node_ends[sequence, None]
    nodes = jnp.where(filled, nodes, num_nodes)

    prefix = batch.prefix.at[nodes].get(mode="fill", fill_value=0)
    ancestors = batch.ancestors.reshape(num_nodes, -1).at[nodes].get(mode="fill", fill_value=0)
    places = jnp.full(num_nodes, nodes.size).at[nodes.ravel()].set(jnp.arange(nodes.size), mode="drop")
    reach = jnp.where(ancestors == 0, 0, 32 * jnp.arange(1, ancestors.shape[2] + 1) - lax.clz(ancestors))
    kv_len = (prefix + reach.max(axis=2)).max(axis=1)
    start = None if batch.start is None else batch.start.at[nodes].get(mode="fill", fill_value=0)
    return Tiles(tile_ends[-1], kv_len, sequence, batch.page_table, nodes, prefix, ancestors, places, start)


def visible(positions: Array, prefix: Array, words: Sequence[Array], *, has_start: bool) -> Array:
    """Computes the tree mask from a row's `words`, as `row_masks` gives them. The arrays broadcast together."""
    ancestors = words[:-1] if has_start else words
    offset, word = positions - prefix, ancestors[0]
    for index in range(1, len(ancestors)):
        word = jnp.where(offset >= 32 * index, ancestors[index], word)
    bit = (word >> (offset & 31)) & 1
    seen = (offset < 0) | ((offset < 32 * len(ancestors)) & (bit == 1))
    return seen & (positions >= words[-1]) if has_start else seen


def pack_queries(queries: Array, tiles: Tiles, kv_heads: int, rows: int) -> Array:
    """Lays a tile's nodes and a GQA group's heads along one axis, so that they share each read of a page.

    `[T, H, D]` to `[N, K, rows, D]`. Rows past Q * G are padding.
    """
    num_tiles, tile_size = tiles.nodes.shape
    _, heads, head_dim = queries.shape
    group = heads // kv_heads
    packed = queries.at[tiles.nodes].get(mode="clip").reshape(num_tiles, tile_size, kv_heads, group, head_dim)
    packed = packed.swapaxes(1, 2).reshape(num_tiles, kv_heads, tile_size * group, head_dim)
    return jnp.pad(packed, ((0, 0), (0, 0), (0, rows - tile_size * group), (0, 0)))


def row_masks(tiles: Tiles, group: int, rows: int) -> tuple[Array, Array]:
    """Returns each packed row's prefix `[N, rows]`, and its words `[N, W, rows]`: its ancestors, then any start.

    Rows without a node see nothing.
    """

    def per_row(per_node: Array) -> Array:
        padding = (0, rows - per_node.shape[-1] * group)
        return jnp.pad(jnp.repeat(per_node, group, axis=-1), [*[(0, 0)] * (per_node.ndim - 1), padding])

    words = tiles.ancestors if tiles.start is None else jnp.dstack([tiles.ancestors, tiles.start])
    return per_row(tiles.prefix), per_row(words.swapaxes(1, 2))


def unpack_rows(packed: Array, tiles: Tiles, heads: int) -> Array:
    """Undoes `pack_queries`: `[N, K, rows, D]` to `[T, H, D]`, with zeros for padding nodes."""
    num_tiles, kv_heads, _, head_dim = packed.shape
    tile_size, group = tiles.nodes.shape[1], heads // kv_heads
    per_node = packed[:, :, : tile_size * group].reshape(num_tiles, kv_heads, tile_size, group, head_dim)
    per_node = per_node.swapaxes(1, 2).reshape(num_tiles * tile_size, heads, head_dim)
    return per_node.at[tiles.places].get(mode="fill", fill_value=0)
