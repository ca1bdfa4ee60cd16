"""The portable back end: XLA loops whose trip counts are the live tiles and their live pages."""

import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.tree_attention import softmax
from kernels_pallas.tree_attention.batch import Tiles, row_masks, visible

_BLOCK_SLOTS = 128


def attend(packed: Array, group: int, cache: Array, tiles: Tiles) -> Array:
    *_, rows, head_dim = packed.shape
    _, kv_heads, page_size, _ = cache.shape
    block_pages = max(1, _BLOCK_SLOTS // page_size)
    block = block_pages * page_size
    prefix, words = row_masks(tiles, group, rows)

    def attend_tile(tile: Array, out: Array) -> Array:
        kv_len, tile_queries = tiles.kv_len[tile], packed[tile]

        def absorb_block(index: Array, running: softmax.Running) -> softmax.Running:
            columns = jnp.minimum(index * block_pages + jnp.arange(block_pages), (kv_len - 1) // page_size)
            pages = cache.at[tiles.page_table[tiles.sequence[tile], columns]].get(mode="clip")
            kv = pages.swapaxes(0, 1).reshape(kv_heads, block, 2 * head_dim).astype(packed.dtype)
            positions = index * block + jnp.arange(block)
            values = jnp.where(positions[:, None] < kv_len, kv[..., head_dim:], 0)
            mask = visible(
                positions, prefix[tile][:, None], list(words[tile][..., None]), has_start=tiles.start is not None
            )
            return softmax.absorb(running, tile_queries, kv[..., :head_dim], values, mask)

        _, total, weighted = lax.fori_loop(0, -(-kv_len // block), absorb_block, softmax.start(packed.shape[1:]))
        return out.at[tile].set(softmax.finish(total, weighted).astype(out.dtype))

    return lax.fori_loop(0, tiles.num_live, attend_tile, jnp.zeros_like(packed))
