"""The portable recurrence, in two forms.

On a CPU or a TPU it takes one live sequence at a time, whose state then stays in the cache. A GPU's host would wait
to learn a loop's trip count, so the *static* form takes all sequences at once, in loops that skip their idle trips.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.gated_delta import rule
from kernels_pallas.gated_delta.batch import MAX_SAVES
from kernels_pallas.gated_delta.plan import Plan
from kernels_pallas.gated_delta.state import State, Weights
from kernels_pallas.gated_delta.tokens import (
    Tokens,
    counted_loop,
    gated_norm,
    logged,
    prepare,
    remember,
    rows,
    select,
    walk,
    walk_tails,
)
from kernels_pallas.products import einsum

_BLOCK = 8  # nodes
_CHUNK = 16  # nodes. A drafter's chains are a few long, and each pays for a whole chunk.
_STATIC_CHUNK = 32
_TAIL_TILE = 8  # nodes that share a product with the state


def gated_delta(
    qkvz: Array, ba: Array, weights: Weights, state: State, plan: Plan, *, eps: float, static: bool
) -> tuple[Array, State]:
    if static or len(qkvz) <= _BLOCK:
        q, tokens = prepare(jnp.arange(len(qkvz)), qkvz, ba, weights, state, plan)
    else:
        q, tokens = _prepare_in_blocks(qkvz, ba, weights, state, plan)
    o, matrices = (_recur_statically if static else _recur)(q, tokens, state, plan)
    return gated_norm(o, qkvz, weights, plan, eps), remember(qkvz, tokens, o, state._replace(matrices=matrices), plan)


def _static_loop(trips: Array, most: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    def trip(index: Array, carry: Any) -> Any:
        return lax.cond(index < trips, functools.partial(body, index), lambda carry: carry, carry)

    return lax.fori_loop(0, most, trip, carry)


def _fold(matrices: Array, token: Tokens) -> Array:
    """Advances a sequence's `[K, R, Dk, Dv]` by one token."""
    return jax.vmap(jax.vmap(rule.fold, (0, None, 0, 0, 0)))(matrices, token.k[:, 0], *token[1:])


def _chunk(
    matrices: Array, out: Array, q: Array, tokens: Tokens, nodes: Array, stop: Array, *, unrolled: bool
) -> tuple[Array, Array]:
    """Advances a sequence's `matrices` by those `nodes` that are below `stop`, and puts their outputs in `out`."""
    queries, k, v, g, beta = (rows(each, nodes) for each in (q, *tokens))
    each_value_head = jax.vmap(
        functools.partial(rule.chunk, solve=functools.partial(rule.substitute, unroll=unrolled)),
        (0, None, None, 1, 1, 1, None),
        (1, 0),
    )
    each_head = jax.vmap(each_value_head, (0, 1, 1, 1, 1, 1, None), (1, 0))
    outputs, matrices = each_head(matrices, queries[:, :, 0], k[:, :, 0], v, g, beta, (nodes < stop)[:, None])
    return matrices, out.at[jnp.where(nodes < stop, nodes, len(out))].set(outputs, mode="drop")


def _prepare_in_blocks(qkvz: Array, ba: Array, weights: Weights, state: State, plan: Plan) -> tuple[Array, Tokens]:
    """Prepares the live nodes a few at a time, so that what the conv gathers stays in a CPU's cache."""
    some = functools.partial(prepare, qkvz=qkvz, ba=ba, weights=weights, state=state, plan=plan)

    def prepare_block(index: Array, prepared: Any) -> Any:
        first = jnp.minimum(index * _BLOCK, len(qkvz) - _BLOCK)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return jax.tree.map(put, prepared, some(first + jnp.arange(_BLOCK)))

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(some, plan.sequence))
    q, tokens = lax.fori_loop(0, -(-plan.end[-1] // _BLOCK), prepare_block, blank)
    return q, tokens


def _recur(q: Array, tokens: Tokens, state: State, plan: Plan) -> tuple[Array, Array]:
    """Returns the outputs `[T, K, R, Dv]` before their norm, and the new `state.matrices`."""
    runs, folds, live = plan.runs, plan.folds, plan.live
    size, tile = min(_CHUNK, len(q)), min(_TAIL_TILE, state.log_size, len(q))
    live_up_to, shape = jnp.cumsum(live), state.matrices.shape

    def by_value_head(values: Array) -> Array:
        """Joins the axes K and R, before the last one. Apart, they have XLA copy a state between layouts."""
        *leading, _, _, width = values.shape
        return jnp.broadcast_to(values, (*leading, *shape[1:3], width)).reshape(*leading, -1, width)

    def run_sequence(turn: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sequence, (out, stored) = (live_up_to <= turn).sum(), carry
        slot, folded, tail, end = (each[sequence] for each in (runs.slot, runs.folded, plan.tail, plan.end))

        def fold_token(index: Array, own: Array) -> Array:
            return jax.vmap(rule.fold)(own, *map(by_value_head, logged(state.log, state.sizes, slot, folded + index)))

        def run_chunk(carry: Any) -> Any:
            node, own, out, stored = carry
            stop = jnp.minimum(node + size, plan.stop[node])
            apart, out = _chunk(own.reshape(shape[1:]), out, q, tokens, node + jnp.arange(size), stop, unrolled=False)
            own = apart.reshape(own.shape)
            if len(stored) > len(state.log.keys):
                save = runs.saves[stop - 1]
                # This loop has at most one trip. XLA updates a loop's arrays in place, and may copy a conditional's.
                stored = lax.fori_loop(0, jnp.int32(save >= 0), lambda _, stored: _put(stored, save, own), stored)
            return stop, own, out, stored

        def answer_tile(index: Array, out: Array) -> Array:
            nodes = tail + index * tile + jnp.arange(tile)
            nodes = jnp.where(nodes < end, nodes, len(q))
            queries, shares = walk(jnp.minimum(nodes, end - 1), q, tokens, state, plan, counted_loop)
            answers = einsum("hnk,hkv->hnv", by_value_head(queries).swapaxes(0, 1), own).swapaxes(0, 1)
            return out.at[nodes].set(shares + answers.reshape(shares.shape), mode="drop")

        own = lax.dynamic_index_in_dim(stored, runs.source[sequence]).reshape(-1, *shape[-2:])
        # A select would cost every step another pass over the state.
        own = lax.fori_loop(0, jnp.int32(folded == 0), lambda _, own: jnp.zeros_like(own), own)
        own = lax.fori_loop(0, folds[sequence], fold_token, own)
        chain = (plan.first[sequence], own, out, stored)
        _, own, out, stored = lax.while_loop(lambda carry: carry[0] < tail, run_chunk, chain)
        return lax.fori_loop(0, -((tail - end) // tile), answer_tile, out), _put(stored, slot, own)

    out, stored = lax.fori_loop(0, live_up_to[-1], run_sequence, (jnp.zeros_like(tokens.v), state.matrices))
    return out, stored


def _recur_statically(q: Array, tokens: Tokens, state: State, plan: Plan) -> tuple[Array, Array]:
    """Works on a copy of the step's own states, since XLA may copy what passes through a conditional."""
    runs, folds, nowhere = plan.runs, plan.folds, len(state.matrices)

    def fold_token(index: Array, own: Array) -> Array:
        advanced = jax.vmap(_fold)(own, logged(state.log, state.sizes, runs.slot, runs.folded + index))
        return select(index < folds, advanced, own)

    own = select(runs.folded > 0, rows(state.matrices, runs.source), 0)
    own = _static_loop(folds.max(), state.log_size, fold_token, own)
    most_saves = min(len(q), len(own) * MAX_SAVES, nowhere - len(state.log.keys))
    own = jnp.concatenate([own, jnp.zeros((most_saves, *own.shape[1:]))])
    own, out = _run_chains(q, tokens, plan, own, jnp.zeros_like(tokens.v))

    queries, shares, places = walk_tails(q, tokens, state, plan, _static_loop)
    by_sequence = rows(places, plan.tail[:, None] + jnp.arange(min(state.log_size, len(q))))
    answers = einsum("snhrk,shrkv->snhrv", rows(queries, by_sequence), own[: len(folds)])
    index = plan.sequence * answers.shape[1] + jnp.arange(len(q)) - rows(plan.tail, plan.sequence)
    out = select(plan.depth > 0, rows(shares, places) + rows(answers.reshape(-1, *out.shape[1:]), index), out)

    saving = jnp.nonzero(runs.saves >= 0, size=most_saves, fill_value=len(q))[0]
    targets = jnp.concatenate([jnp.where(plan.live, runs.slot, nowhere), jnp.append(runs.saves, nowhere)[saving]])
    return out, state.matrices.at[targets].set(own, mode="drop")


def _run_chains(q: Array, tokens: Tokens, plan: Plan, own: Array, out: Array) -> tuple[Array, Array]:
    """Advances the first S of the states `own`, and puts the step's saves in the others, in order."""
    node, sequences, size = jnp.arange(len(q)), len(plan.first), min(_STATIC_CHUNK, len(q))
    saves, in_chain = plan.runs.saves >= 0, (plan.sequence < sequences) & (plan.depth == 0)
    since_stored = node - lax.cummax(jnp.where((node == rows(plan.first, plan.sequence)) | jnp.roll(saves, 1), node, 0))
    chunks_up_to, saves_up_to = jnp.cumsum(in_chain & (since_stored % size == 0)), jnp.cumsum(saves)

    def run_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        first, (own, out) = (chunks_up_to <= index).sum(), carry
        sequence, stop = plan.sequence[first], jnp.minimum(first + size, plan.stop[first])
        # A conditional with a loop in it can't be part of a CUDA graph.
        advanced, out = _chunk(own[sequence], out, q, tokens, first + jnp.arange(size), stop, unrolled=True)
        copy = jnp.where(saves[stop - 1], sequences + saves_up_to[stop - 1] - 1, sequence)
        return _put(_put(own, sequence, advanced), copy, advanced), out

    own, out = _static_loop(chunks_up_to[-1], min(len(q), len(q) // size + len(own)), run_chunk, (own, out))
    return own, out


def _put(states: Array, index: Array, one: Array) -> Array:
    return lax.dynamic_update_index_in_dim(states, one.reshape(states.shape[1:]), index, 0)
