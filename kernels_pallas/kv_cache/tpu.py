"""The TPU kernel, which writes KV by pages. XLA's scatter would write one row of one head at a time.

A DMA moves whole tiles of rows, so the kernel reads a block of a page, overlays the new rows, and writes it back. A
*run* is a stretch of consecutive nodes that go to consecutive slots of one block: up to a page in a prefill, and one
request's nodes in a decode or verify. The copies of many runs are in flight together.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

_SMALL_BLOCK = 32  # slots: a tile of 8-bit values
_SMALL_STEP = 512  # nodes, up to which most runs are short
_MOST_NODES = 8192  # of one call, whose table of runs must fit scalar memory
_BUFFER_BYTES = 6 << 20
_MOST_RUNS_AT_ONCE = 32


class _Runs(NamedTuple):
    """A step's runs in the order of their KV slots, live ones first. Each field is int32 `[T]`."""

    slot: Any  # the run's first
    node: Any  # the run's first
    length: Any
    leader: Any  # the first run in the same block


def _find_runs(slots: Array, block: int, capacity: int) -> tuple[Array, _Runs]:
    """Returns the number of live runs, and the runs. They are the same in every layer, so XLA finds them once."""
    index = jnp.arange(len(slots))
    slots, nodes = lax.sort_key_val(slots, index)
    live = slots < capacity
    new_block = (index == 0) | (slots // block != jnp.roll(slots, 1) // block)
    new_run = live & (new_block | (slots != jnp.roll(slots, 1) + 1) | (nodes != jnp.roll(nodes, 1) + 1))
    leaders = lax.cummax(jnp.where(new_block, jnp.cumsum(new_run) - 1, 0))
    # Sorting stands in for a scatter, which is slow on a TPU.
    starts, slots, nodes, leaders = lax.sort((jnp.where(new_run, index, live.sum()), slots, nodes, leaders))
    return new_run.sum(keepdims=True), _Runs(slots, nodes, jnp.diff(starts, append=live.sum()), leaders)


def _kernel(
    # Scalars, prefetched into SMEM.
    num_runs: Any,  # [1]
    slots: Any,
    nodes: Any,
    lengths: Any,
    leaders: Any,
    # In HBM.
    kv: Any,  # [K, padded T, 2 * D]
    _: Any,  # the cache, as an input
    cache: Any,  # [pages, K, page_size, 2 * D]
    # Scratch.
    windows: Any,  # [runs at once, K, 2 * block, 2 * D], each holding a run's nodes somewhere
    blocks: Any,  # [runs at once, K, block, 2 * D]
    semaphores: Any,  # [2]
) -> None:
    at_once, kv_heads, block, width = blocks.shape
    page_size = cache.shape[2]

    def aligned(row: Array, size: int) -> Any:
        return pl.ds(pl.multiple_of(lax.div(row, block) * block, block), size)

    @pl.loop(0, pl.cdiv(num_runs[0], at_once))
    def write_some(turn: Array) -> None:
        first = turn * at_once
        for_each_run = pl.loop(0, jnp.minimum(at_once, num_runs[0] - first))

        def buffer_of(index: Array) -> Array:
            """Runs in one block share a buffer, or the later write would undo the earlier."""
            return jnp.maximum(leaders[first + index] - first, 0)

        def transfer(index: Array, *, back: bool, wait: bool) -> None:
            def copy(source: Any, destination: Any, semaphore: int) -> None:
                dma = pltpu.make_async_copy(source, destination, semaphores.at[semaphore])
                if wait:
                    dma.wait()
                else:
                    dma.start()

            slot = slots[first + index]
            ends = (cache.at[lax.div(slot, page_size), :, aligned(lax.rem(slot, page_size), block)], blocks.at[index])
            pl.when(buffer_of(index) == index)(lambda: copy(ends[back], ends[not back], 0))
            if not back:
                copy(kv.at[:, aligned(nodes[first + index], 2 * block)], windows.at[index], 1)

        def overlay(index: Array) -> None:
            offset, buffer = lax.rem(slots[first + index], block), buffer_of(index)
            shift = lax.rem(offset - lax.rem(nodes[first + index], block) + 2 * block, 2 * block)
            rows = lax.broadcasted_iota(jnp.int32, (block, width), 0)
            is_new = (rows >= offset) & (rows < offset + lengths[first + index])

            @pl.loop(0, kv_heads)
            def overlay_head(head: Array) -> None:
                # Rotating and selecting take 32-bit values.
                new = pltpu.roll(windows[index, head].astype(jnp.float32), shift, 0)[:block]
                old = blocks[buffer, head].astype(jnp.float32)
                blocks[buffer, head] = jnp.where(is_new, new, old).astype(blocks.dtype)

        for wait in (False, True):
            for_each_run(functools.partial(transfer, back=False, wait=wait))
        for_each_run(overlay)
        for wait in (False, True):
            for_each_run(functools.partial(transfer, back=True, wait=wait))


def write_kv(cache: Array, slots: Array, kv: Array, interpret: Any) -> Array:
    """Stores `kv [T, K, 2 * D]` at `slots [T]`."""
    for first in range(0, len(slots), _MOST_NODES):
        own = slice(first, first + _MOST_NODES)
        cache = _write_some(cache, slots[own], kv[own], interpret)
    return cache


def _write_some(cache: Array, slots: Array, kv: Array, interpret: Any) -> Array:
    pages, kv_heads, page_size, width = cache.shape
    block = min(page_size, _SMALL_BLOCK) if len(slots) <= _SMALL_STEP else page_size
    run_bytes = 3 * kv_heads * block * width * cache.dtype.itemsize
    at_once = max(1, min(_MOST_RUNS_AT_ONCE, _BUFFER_BYTES // run_bytes))
    num_runs, runs = _find_runs(slots, block, pages * page_size)
    by_head = jnp.pad(kv.swapaxes(0, 1), ((0, 0), (0, block + -len(slots) % block), (0, 0)))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(cache.shape, cache.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1 + len(runs),
            grid=(1,),
            in_specs=[in_hbm, in_hbm],
            out_specs=in_hbm,
            scratch_shapes=[
                *(pltpu.VMEM((at_once, kv_heads, rows, width), cache.dtype) for rows in (2 * block, block)),
                pltpu.SemaphoreType.DMA((2,)),
            ],
        ),
        input_output_aliases={2 + len(runs): 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=interpret,
        name="write_kv_tpu",
    )(num_runs, *runs, by_head, cache)
