"""The portable back end, in two forms.

On a CPU, the loops' trip counts are the live tiles and their live pages. A GPU's host would wait to learn each count,
so the *static* form takes all tiles at once and loops over the whole page table, skipping what no tile reaches.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import Tiles, row_masks, visible

_BLOCK_SLOTS = 128
_STATIC_BLOCK_SLOTS = 2048  # A skipped block still costs a launch.
_STATIC_BYTES = 256 << 20  # of a block's KV and scores, for all tiles


def attend(packed: Array, group: int, cache: Array, tiles: Tiles, *, static: bool) -> Array:
    num_tiles, kv_heads, rows, head_dim = packed.shape
    page_size, columns = cache.shape[2], tiles.page_table.shape[1]
    slot_bytes = num_tiles * kv_heads * (2 * head_dim * packed.dtype.itemsize + 4 * rows)
    slots = min(_STATIC_BLOCK_SLOTS, _STATIC_BYTES // slot_bytes, columns * page_size) if static else _BLOCK_SLOTS
    block_pages = max(1, slots // page_size)
    block = block_pages * page_size
    prefix, words = row_masks(tiles, group, rows)

    def absorb_block(tile: Array, index: Array, running: softmax.Running) -> softmax.Running:
        kv_len = tiles.kv_len[tile]
        own = jnp.minimum(index * block_pages + jnp.arange(block_pages), (kv_len - 1) // page_size)
        pages = cache.at[tiles.page_table[tiles.sequence[tile], own]].get(mode="clip")
        kv = pages.swapaxes(0, 1).reshape(kv_heads, block, 2 * head_dim).astype(packed.dtype)
        positions = index * block + jnp.arange(block)
        values = jnp.where(positions[:, None] < kv_len, kv[..., head_dim:], 0)
        row_words = list(words[tile][..., None])
        mask = visible(positions, prefix[tile][:, None], row_words, has_start=tiles.start is not None)
        return softmax.absorb(running, packed[tile], kv[..., :head_dim], values, mask)

    def absorb_in_all_tiles(index: Array, running: softmax.Running) -> softmax.Running:
        def absorb(running: softmax.Running) -> softmax.Running:
            return jax.vmap(absorb_block, (0, None, 0))(jnp.arange(num_tiles), index, running)

        return lax.cond(index * block < tiles.kv_len.max(), absorb, lambda running: running, running)

    def attend_tile(tile: Array, out: Array) -> Array:
        blocks, nothing = -(-tiles.kv_len[tile] // block), softmax.start(packed.shape[1:])
        _, total, weighted = lax.fori_loop(0, blocks, lambda *args: absorb_block(tile, *args), nothing)
        return out.at[tile].set(softmax.finish(total, weighted).astype(out.dtype))

    if not static:
        return lax.fori_loop(0, tiles.num_live, attend_tile, jnp.zeros_like(packed))
    _, total, weighted = lax.fori_loop(0, -(-columns // block_pages), absorb_in_all_tiles, softmax.start(packed.shape))
    return softmax.finish(total, weighted).astype(packed.dtype)
