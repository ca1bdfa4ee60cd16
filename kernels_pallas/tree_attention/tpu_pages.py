"""Streams a tile's live pages from HBM through two VMEM buffers, for the TPU kernel.

Each core takes its tiles in order. While one block of pages is being multiplied the next is in flight, also across the
boundary between two tiles, so only the first copy of a step is waited for in full.

The page table is read from scalar memory (SMEM), which holds 1 MiB. Columns that don't fit there stay in HBM, and
come in through a window as a long context reaches them.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.tree_attention.batch import RESIDENT_PAGES, Tiles

_WINDOW_PAGES = 1024  # a tile of a vector in HBM, and a multiple of any block's pages


@dataclasses.dataclass(frozen=True)
class Stream:
    """Core `c` takes tiles `c`, `c + cores`, and so on."""

    block: int
    cores: int
    resident: int  # columns of the page table in SMEM
    far: int  # the other columns, which start at a block and are padded to whole windows

    @classmethod
    def of(cls, page_table: Array, page_size: int, block: int, cores: int) -> "Stream":
        sequences, columns = page_table.shape
        if page_table.size <= RESIDENT_PAGES:
            return cls(block, cores, columns, 0)
        block_pages = block // page_size
        resident = RESIDENT_PAGES // sequences // block_pages * block_pages
        return cls(block, cores, resident, pl.cdiv(columns - resident, _WINDOW_PAGES) * _WINDOW_PAGES)

    def scalars(self, tiles: Tiles) -> tuple[Array, ...]:
        """Returns what is prefetched into SMEM. Each core's last tile is followed by a dead one."""
        padding = (0, -len(tiles.kv_len) % self.cores + self.cores)
        kv_lens = jnp.pad(tiles.kv_len, padding)
        blocks = -(-kv_lens.reshape(-1, self.cores) // self.block)
        blocks_before = (jnp.cumsum(blocks, axis=0) - blocks).ravel()  # Its parity says which buffer comes next.
        near = jnp.pad(tiles.page_table[:, : self.resident].ravel(), (0, 1))  # An operand can't be empty.
        return kv_lens, jnp.pad(tiles.sequence, padding), blocks_before, near

    def far_table(self, tiles: Tiles) -> Array | None:
        others = tiles.page_table[:, self.resident :]
        return jnp.pad(others, ((0, 0), (0, self.far - others.shape[1]))).ravel() if self.far else None

    def scratch(self, cache: Array) -> tuple[Any, ...]:
        buffers = pltpu.VMEM((2, cache.shape[1], self.block, cache.shape[3]), cache.dtype)
        return buffers, pltpu.SemaphoreType.DMA((2,)), pltpu.SMEM((_WINDOW_PAGES,), jnp.int32)

    def for_each_block(
        self,
        tile: Array,
        scalars: Any,
        cache: Any,
        far_table: Any,
        scratch: Any,
        absorb: Callable[[Array, Array], None],
    ) -> None:
        """Calls `absorb(first position, buffer)` for each block. Past the tile's last page, a buffer holds junk."""
        (kv_lens, sequences, blocks_before, page_table), (buffers, semaphores, window) = scalars, scratch
        page_size, resident, far = cache.shape[2], self.resident, self.far
        block_pages, num_blocks, following = (
            self.block // page_size,
            pl.cdiv(kv_lens[tile], self.block),
            tile + self.cores,
        )

        def transfer(tile: Array, index: Array | int, buffer: Array | int, *, wait: bool) -> None:
            """Starts, or waits for, the copies of one block's live pages. A dead tile has none."""
            first, sequence = index * block_pages, sequences[tile]
            in_window = lax.rem(jnp.maximum(first - resident, 0), _WINDOW_PAGES)

            if far and not wait:  # Blocks are started in order, so the window only ever moves on.

                @pl.when((first >= resident) & (in_window == 0) & (kv_lens[tile] > 0))
                def move_window() -> None:
                    start = pl.multiple_of(sequence * far + first - resident, _WINDOW_PAGES)
                    pltpu.sync_copy(far_table.at[pl.ds(start, _WINDOW_PAGES)], window)

            def page_at(offset: Array) -> Array | int:
                if wait:
                    return 0  # A wait needs only the copy's size.
                if not far:
                    return page_table[sequence * resident + first + offset]
                near = page_table[jnp.where(first < resident, sequence * resident + first + offset, 0)]
                return jnp.where(first < resident, near, window[in_window + offset])

            @pl.loop(0, jnp.minimum(block_pages, pl.cdiv(kv_lens[tile], page_size) - first))
            def copy_page(page: Array) -> None:
                copy = pltpu.make_async_copy(
                    cache.at[page_at(page)],
                    buffers.at[buffer, :, pl.ds(pl.multiple_of(page * page_size, page_size), page_size)],
                    semaphores.at[buffer],
                )
                if wait:
                    copy.wait()
                else:
                    copy.start()

        pl.when(tile < self.cores)(functools.partial(transfer, tile, 0, 0, wait=False))
        # A tile that sees nothing has no last block, during which the next tile's first would be fetched.
        pl.when(num_blocks == 0)(lambda: transfer(following, 0, lax.rem(blocks_before[tile], 2), wait=False))

        @pl.loop(0, num_blocks)
        def stream_block(index: Array) -> None:
            buffer, last = lax.rem(blocks_before[tile] + index, 2), index == num_blocks - 1
            transfer(jnp.where(last, following, tile), jnp.where(last, 0, index + 1), 1 - buffer, wait=False)
            transfer(tile, index, buffer, wait=True)
            absorb(index * self.block, buffer)
