"""The TPU's back end: a kernel for all that touches the state, between XLA's work on each token.

The step's nodes are cut into aligned tiles, and those into *pieces*, which each lie in one sequence and end at any
save. A program takes one piece and some key heads. A sequence's state stays in VMEM from its first piece to its last,
while the next sequence's arrives and the one before leaves.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from kernels_pallas.gated_delta import rule
from kernels_pallas.gated_delta.batch import MAX_SAVES
from kernels_pallas.gated_delta.plan import Plan
from kernels_pallas.gated_delta.state import State, Weights
from kernels_pallas.gated_delta.tokens import (
    counted_loop,
    gated_norm,
    packed_keys,
    prepare,
    remember,
    rows,
    select,
    walk_tails,
)

_TILE = 32  # nodes. The solve's work for each grows with their number, and the MXU's loads of the state shrink.
_MOST_HEADS = 8  # key heads of a program
_VMEM_BYTES = 48 << 20


class _Pieces(NamedTuple):
    """Each field is int32, with an entry for each piece. Those from `source` on are of its sequence."""

    begin: Any
    stop: Any
    save: Any
    source: Any
    slot: Any
    folded: Any
    folds: Any
    first: Any
    tail: Any
    end: Any
    rank: Any  # among the live sequences


def _find_pieces(plan: Plan) -> tuple[Array, _Pieces]:
    """Returns the number of pieces, and the pieces. They are the same in every layer, so XLA finds them once."""
    runs, node, live_nodes = plan.runs, jnp.arange(len(plan.sequence)), plan.end[-1]
    begins = (node % _TILE == 0) | (node == rows(plan.first, plan.sequence)) | (jnp.roll(runs.saves, 1) >= 0)
    begins &= node < live_nodes
    most = min(len(node), pl.cdiv(len(node), _TILE) + len(plan.first) * (1 + MAX_SAVES))
    edges = jnp.minimum((jnp.cumsum(begins) <= jnp.arange(most + 1)[:, None]).sum(axis=1), live_nodes)
    begin, stop = jnp.minimum(edges[:-1], jnp.maximum(live_nodes - 1, 0)), edges[1:]
    # The empty piece of a step without nodes still has its blocks fetched.
    source, slot = (jnp.where(plan.live, each, 0) for each in (runs.source, runs.slot))
    of_sequences = source, slot, runs.folded, plan.folds, plan.first, plan.tail, plan.end
    own = (rows(each, rows(plan.sequence, begin)) for each in (*of_sequences, jnp.cumsum(plan.live) - 1))
    return begins.sum(), _Pieces(begin, stop, rows(runs.saves, stop - 1), *own)


def _substitute(lower: Array, right: Array) -> Array:
    """Does as `rule.substitute`, but unrolled, since a kernel can slice a value only at a constant."""
    for index in range(len(lower) - 1):
        right -= lower[:, index : index + 1] * right[index : index + 1]
    return right


def _kernel(
    pieces: _Pieces,  # prefetched into SMEM
    # Blocks in VMEM.
    initial: Any,  # [heads, R, Dk, Dv]
    logged_values: Any,  # [heads, L, R * Dv]
    logged_keys: Any,  # [heads, L, Dk + gates]
    q: Any,  # [heads, tile, Dk]
    values: Any,  # [heads, tile, R * max(Dk, Dv)]; for a tail's node, its queries as they were pulled back
    keys: Any,  # [heads, tile, Dk + gates]
    o: Any,  # [heads, tile, R * Dv]
    # In HBM.
    matrices: Any,
    # Scratch.
    held: Any,  # [2, heads, R, Dk, Dv]
    semaphores: Any,  # [3], for each held state and for a save
) -> None:
    block, index, (heads, group, key_dim, value_dim) = pl.program_id(0), pl.program_id(1), initial.shape
    piece = _Pieces(*(each[index] for each in pieces))
    side, is_last = lax.rem(piece.rank, 2), index == pl.num_programs(1) - 1
    node = lax.div(piece.begin, _TILE) * _TILE + lax.broadcasted_iota(jnp.int32, (_TILE, 1), 0)
    members = [(each, slice(each * value_dim, (each + 1) * value_dim)) for each in range(group)]

    def copy(side: Array, slot: Array, semaphore: Array | int) -> Any:
        destination = matrices.at[slot, pl.ds(block * heads, heads)]
        return pltpu.make_async_copy(held.at[side], destination, semaphores.at[semaphore])

    def gates(cells: Array, member: int) -> list[Array]:
        return [cells[:, column : column + 1] for column in (key_dim + member, key_dim + group + member)]

    def open_head(head: Array) -> None:
        held[side, head] = jnp.where(piece.folded > 0, initial[head], 0)

        @pl.loop(piece.folded, piece.folded + piece.folds)
        def fold(position: Array) -> None:
            size = logged_keys.shape[1]
            is_own = lax.broadcasted_iota(jnp.int32, (size, 1), 0) == lax.rem(position, size)
            # A row of 16-bit values can't be loaded alone.
            key, value = (
                jnp.where(is_own, each[head].astype(jnp.float32), 0).sum(axis=0, keepdims=True)
                for each in (logged_keys, logged_values)
            )
            k = jnp.broadcast_to(key[:, :key_dim], (value_dim, key_dim)).T
            for member, columns in members:
                g, beta = (jnp.broadcast_to(each, (1, value_dim)) for each in gates(key, member))
                matrix = held[side, head, member] * jnp.exp(g)
                u = beta * (value[:, columns] - (matrix * k).sum(axis=0, keepdims=True))
                held[side, head, member] = matrix + k * u

    def run_chain(head: Array) -> None:
        live, cells = (node >= piece.begin) & (node < jnp.minimum(piece.stop, piece.tail)), keys[head]
        for member, columns in members:
            token = q[head], cells[:, :key_dim], values[head, :, columns]
            g, beta = gates(cells, member)
            out, held[side, head, member] = rule.chunk(held[side, head, member], *token, g, beta, live, _substitute)
            o[head, :, columns] = jnp.where(live, out, o[head, :, columns])

    def answer_tail(head: Array) -> None:
        live = (node >= jnp.maximum(piece.begin, piece.tail)) & (node < piece.stop)
        for member, columns in members:
            out = rule.matmul(values[head, :, member * key_dim : (member + 1) * key_dim], held[side, head, member])
            o[head, :, columns] = jnp.where(live, out, o[head, :, columns])

    @pl.when(piece.stop > piece.begin)  # A step without nodes has one empty piece.
    def run_piece() -> None:
        opens = piece.begin == piece.first
        pl.when(opens & (piece.rank >= 2))(lambda: copy(side, piece.slot, side).wait())
        for_heads = {open_head: opens, run_chain: piece.begin < piece.tail, answer_tail: piece.stop > piece.tail}
        for work, is_due in for_heads.items():
            pl.loop(0, jnp.where(is_due, heads, 0))(work)

        @pl.when(piece.save >= 0)
        def save() -> None:
            copy(side, piece.save, 2).start()
            copy(side, piece.save, 2).wait()

        pl.when(piece.stop == piece.end)(lambda: copy(side, piece.slot, side).start())
        pl.when(is_last & (piece.rank >= 1))(lambda: copy(1 - side, piece.slot, 1 - side).wait())
        pl.when(is_last)(lambda: copy(side, piece.slot, side).wait())


def _recur(q: Array, values: Array, keys: Array, state: State, plan: Plan, interpret: Any) -> tuple[Array, Array]:
    """Takes `[T, K, any]`. Returns the products with the states `[T, K, R * Dv]`, and the new `state.matrices`."""
    sizes, (count, pieces) = state.sizes, _find_pieces(plan)
    # A chip with two cores divides the blocks of heads between them.
    heads = max(
        each
        for each in range(1, _MOST_HEADS + 1)
        if sizes.key_heads % each == 0 and 2 * each <= max(sizes.key_heads, 2)
    )
    tiled = [jnp.pad(each.swapaxes(0, 1), ((0, 0), (0, -len(q) % _TILE), (0, 0))) for each in (q, values, keys)]

    def of_tile(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (heads, _TILE, width), lambda block, index, own: (block, lax.div(own.begin[index], _TILE), 0)
        )

    def of_log(width: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, heads, state.log_size, width), lambda block, index, own: (own.slot[index], block, 0, 0)
        )

    initial = pl.BlockSpec((None, heads, *sizes[1:4]), lambda block, index, own: (own.source[index], block, 0, 0, 0))
    o, matrices = pl.pallas_call(
        _kernel,
        out_shape=[
            jax.ShapeDtypeStruct(each, jnp.float32)
            for each in ((*tiled[0].shape[:2], sizes.values), state.matrices.shape)
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(sizes.key_heads // heads, jnp.maximum(count, 1)),
            in_specs=[
                initial,
                of_log(sizes.values),
                of_log(keys.shape[2]),
                *(of_tile(each.shape[2]) for each in tiled),
            ],
            out_specs=[of_tile(sizes.values), pl.BlockSpec(memory_space=pl.ANY)],
            scratch_shapes=[pltpu.VMEM((2, heads, *sizes[1:4]), jnp.float32), pltpu.SemaphoreType.DMA((3,))],
        ),
        input_output_aliases={len(pieces): 1},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=_VMEM_BYTES
        ),
        interpret=interpret,
        name="gated_delta_tpu",
    )(pieces, state.matrices, *state.log, *tiled)
    return o[:, : len(q)].swapaxes(0, 1), matrices


def gated_delta(
    qkvz: Array, ba: Array, weights: Weights, state: State, plan: Plan, eps: float, interpret: Any
) -> tuple[Array, State]:
    q, tokens = prepare(jnp.arange(len(qkvz)), qkvz, ba, weights, state, plan)
    queries, shares, places = walk_tails(q, tokens, state, plan, counted_loop)
    # A chain's node needs its values and a tail's its queries, so they share an operand.
    both = [each.reshape(*qkvz.shape[:2], -1) for each in (rows(queries, places), tokens.v)]
    width = max(each.shape[2] for each in both)
    values = select(plan.depth > 0, *(jnp.pad(each, ((0, 0), (0, 0), (0, width - each.shape[2]))) for each in both))
    products, matrices = _recur(q[:, :, 0], values, packed_keys(tokens, state.sizes), state, plan, interpret)
    o = products.reshape(tokens.v.shape) + select(plan.depth > 0, rows(shares, places), 0)
    return gated_norm(o, qkvz, weights, plan, eps), remember(qkvz, tokens, o, state._replace(matrices=matrices), plan)
