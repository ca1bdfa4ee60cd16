"""Runs long chains on Hopper's tensor cores, handing the state over from chunk to chunk.

It is `gpu_recurrence`'s kernel with another way through a chain. The nodes before a chain's first chunk and after its
last take the plain recurrence, and so does a chunk with a save inside it or a value that isn't finite.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernels_pallas.gated_delta.gpu_chunks import CHUNK, Chunks, make_chunks, parts, store_parts
from kernels_pallas.gated_delta.gpu_recurrence import Chain, Operands, launch_recurrence, program_width, recur
from kernels_pallas.gated_delta.gpu_tables import Sequence, split_long
from kernels_pallas.gated_delta.state import Sizes
from kernels_pallas.gpu.card import Card
from kernels_pallas.gpu.copies import Ring, ring_barriers, shared
from kernels_pallas.gpu.layouts import Layout, store
from kernels_pallas.gpu.tensor_cores import publish

_HOPPER = Card(9.0, "wgmma")


def recur_in_chunks(sizes: Sizes, operands: Operands, sequences: Sequence, shortest: int, interpret: Any) -> Array:
    """Does what `recur` does, in chunks for the chains of `shortest` nodes or more.

    They have a launch of their own, since its shared memory leaves room for only one program on an SM.
    """
    short, long = split_long(sequences, shortest, len(operands.q))
    chunks = make_chunks(sizes, operands.q, operands.new, operands.saves, long, interpret)
    o, width = jax.new_ref(recur(sizes, operands, short, interpret)), program_width(sizes)

    def buffer(*shape: int) -> Any:
        return shared((1, *shape), jnp.bfloat16, widest=2 * width)

    scratch = [
        [[buffer(*each.shape[-2:]) for each in group] for group in _fetched(chunks)],
        [buffer(2 * rows, width) for rows in (sizes.key_dim, CHUNK)],
        plgpu.SMEM((sizes.key_dim, width + 8), jnp.float32),  # The padding spreads rows over the banks.
        [ring_barriers(1, len(group), 1) for group in _fetched(chunks)],
    ]
    launch_recurrence("prefill", sizes, _run_chain, long, (), interpret, scratch)(operands, long, o, chunks)
    return jax.freeze(o)


def _fetched(chunks: Chunks) -> list[list[Any]]:
    """Returns the operands that a chunk needs early, and then the others. One group arrives while the other is used."""
    return [[chunks.k, chunks.q], [chunks.solved, chunks.scores, chunks.k_transposed]]


def _product(left: Any, right: Any, row: int = 0) -> Array:
    """Multiplies 64 rows of `left` by `right`, in shared memory. The low parts' product is too small to matter."""

    def multiply(accumulator: Any) -> Array:
        for first, second in ((1, 0), (0, 1), (0, 0)):
            plgpu.wgmma(accumulator, parts(left)[first].at[pl.ds(row, CHUNK)], parts(right)[second])
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((CHUNK, right.shape[1]), jnp.float32))


def _staged(ref: Any, values: Array) -> Any:
    store_parts(ref, values)
    publish(_HOPPER)
    return ref


def _run_chain(
    chain: Chain, matrix: Array, chunks: Chunks, fetched: Any, staging: Any, parked: Any, barriers: Any
) -> Array:
    first, head, member = lax.div(chain.first + CHUNK - 1, CHUNK), chain.head, chain.member
    count, layout = lax.div(chain.tail, CHUNK) - first, Layout.of_product(CHUNK, matrix.shape[1])
    parked = parked.at[:, pl.ds(0, matrix.shape[1])]

    def copies(buffers: Any, sources: Any, step: Array, stage: Array) -> Any:
        own = first + step, head, member
        return [
            (each.at[own[: each.ndim - 2]], buffer.at[stage]) for each, buffer in zip(sources, buffers, strict=True)
        ]

    rings = [
        Ring(_HOPPER, own, 1, 1, count, len(buffers), functools.partial(copies, buffers, sources))
        for own, buffers, sources in zip(barriers, fetched, _fetched(chunks), strict=True)
    ]

    def release(ring: Ring, step: Array) -> None:
        ring.meet()
        ring.release(step)

    def as_chunk(step: Array, usable: Array, matrix: Array) -> Array:
        # The index is 0. If the compiler knew that, it would compute all addresses before the loop, and spill them.
        early, (solved, scores, k_transposed), (state, right) = (
            [each.at[usable - 1] for each in group] for group in (*fetched, staging)
        )
        own, nodes = (first + step, head, member), pl.ds((first + step) * CHUNK, CHUNK)
        from_start, to_end = (layout.load_per_row(each.at[own]) for each in (chunks.from_start, chunks.to_end))
        v, kept = layout.load(chain.values.at[nodes]), chunks.from_start[*own, CHUNK - 1]
        store(parked, matrix)  # The products need its registers, and another layout.
        _staged(state, Layout.of_product(*parked.shape).load(parked))
        rings[0].wait(step)
        recalled, asked = (layout.across(from_start) * _product(each, state) for each in early)
        release(rings[0], step)

        surprise = _staged(right, v.astype(jnp.float32) - recalled)
        rings[1].wait(step)
        u = _product(solved, surprise)
        store(chain.o.at[nodes], (asked + _product(scores, _staged(right, u))).astype(chain.o.dtype))
        lasting = _staged(right, layout.across(to_end) * u)
        for row in range(0, len(matrix), CHUNK):
            rows = parked.at[pl.ds(row, CHUNK)]
            store(rows, kept * layout.load(rows) + _product(k_transposed, lasting, row))
        release(rings[1], step)

        matrix = chain.layout.load(parked)
        chain.save_after((first + step + 1) * CHUNK - 1, matrix)
        return matrix

    def by_token(step: Array, _: Array, matrix: Array) -> Array:
        for ring in rings:
            ring.wait(step)
            release(ring, step)
        return chain.fold((first + step) * CHUNK, (first + step + 1) * CHUNK, matrix)

    def advance(step: Array, matrix: Array) -> Array:
        usable = chunks.usable[first + step, head]
        return jnp.asarray(lax.cond(usable > 0, as_chunk, by_token, step, usable, matrix))

    for ring in rings:
        ring.start()
    matrix = lax.fori_loop(0, count, advance, chain.fold(chain.first, first * CHUNK, matrix))
    return chain.fold((first + count) * CHUNK, chain.tail, matrix)
