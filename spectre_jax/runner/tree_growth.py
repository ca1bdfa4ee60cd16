"""Grows a draft tree for each request on the device, a depth at a time, as EAGLE-2 does.

R  requests        W  nodes continued at each depth        F  = MAX_FAN, children of each        D  = MAX_DRAFT
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from spectre_jax.core.tree import MAX_DRAFT, MAX_FAN, ROOT
from spectre_jax.runner.buffers import as_bits
from spectre_jax.runner.draft_selection import DraftNodes, sum_over_path


class TopTokens(NamedTuple):
    """What may follow some nodes, likeliest first. Each field is `[..., F]`."""

    tokens: Array
    probs: Array  # given the node


class Frontier(NamedTuple):
    """The likeliest nodes of one depth."""

    depth: Array  # [], from 1
    tokens: Array  # [R, W]
    parents: Array  # [R, W], places in the frontier before this one


class TreeLimits(NamedTuple):
    steps: Array  # [], the depth to grow to
    depths: Array  # [R], the greatest depth that each request has a use for
    fan: Array  # []


def grow_trees(
    first: TopTokens,
    expand: Callable[[Frontier, Any], tuple[TopTokens, Any]],
    state: Any,
    limits: TreeLimits,
    *,
    width: int,
    deepest: int,
    vocab_size: int,
) -> tuple[DraftNodes, Array, Any]:
    """Returns each tree's likeliest nodes `[R, D]`, how many of those count `[R]`, and the last `state`.

    `first [R, F]` follows the roots. `expand` gives what follows a frontier, `[R, W, F]`.
    """
    requests, level = len(first.tokens), width * MAX_FAN

    def path_probs(guesses: TopTokens, above: Array, depth: Array | int) -> Array:
        """A node that must not be verified gets 0, and so does all below it."""
        tokens = guesses.tokens
        repeats = ((tokens[..., :, None] == tokens[..., None, :]) & jnp.tri(MAX_FAN, k=-1, dtype=bool)).any(axis=-1)
        allowed = ~repeats & (tokens >= 0) & (tokens < vocab_size) & (jnp.arange(MAX_FAN) < limits.fan)
        allowed &= (depth <= limits.depths)[:, None, None]
        probs = above[..., None] * jnp.clip(jnp.nan_to_num(guesses.probs), 0, 1)
        return jnp.where(allowed, probs, 0).reshape(requests, level)

    def deepen(depth: Array, carry: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        tokens, probs, parents, state = carry
        above, places = lax.top_k(probs[:, depth - 1], width)
        frontier = Frontier(depth, jnp.take_along_axis(tokens[:, depth - 1], places, axis=1), places // MAX_FAN)
        guesses, state = expand(frontier, state)
        return (
            tokens.at[:, depth].set(guesses.tokens.reshape(requests, level)),
            probs.at[:, depth].set(path_probs(guesses, above, depth + 1)),
            parents.at[:, depth].set(jnp.repeat((depth - 1) * level + places, MAX_FAN, axis=1)),
            state,
        )

    # The root stands in the first place of a frontier of its own.
    from_root = TopTokens(*(jnp.broadcast_to(part[:, None], (requests, width, MAX_FAN)) for part in first))
    root_probs = jnp.zeros((requests, width)).at[:, 0].set(1)
    shape = (requests, max(deepest, -(-MAX_DRAFT // level)), level)
    tokens = jnp.zeros(shape, jnp.int32).at[:, 0].set(from_root.tokens.reshape(requests, level))
    probs = jnp.zeros(shape).at[:, 0].set(path_probs(from_root, root_probs, 1))
    start = (tokens, probs, jnp.full(shape, ROOT, jnp.int32), state)
    tokens, probs, parents, state = lax.fori_loop(1, jnp.minimum(limits.steps, deepest), deepen, start)
    nodes, sizes = jax.vmap(_likeliest)(tokens, probs, parents)
    return nodes, sizes, state


def _likeliest(tokens: Array, probs: Array, parents: Array) -> tuple[DraftNodes, Array]:
    """Of one tree `[depths, W * F]`. A child is never likelier than its parent, and a tie goes to the parent."""
    negated, order = lax.sort_key_val(-probs.ravel(), jnp.arange(probs.size))
    kept, kept_probs = order[:MAX_DRAFT], -negated[:MAX_DRAFT]
    is_parent = parents.ravel()[kept][:, None] == kept
    new_parents = jnp.where(is_parent.any(axis=1), is_parent.argmax(axis=1), ROOT)
    masks = sum_over_path(1 << jnp.arange(MAX_DRAFT), new_parents, MAX_DRAFT)
    nodes = DraftNodes(tokens.ravel()[kept], new_parents, kept // probs.shape[1] + 1, masks, as_bits(kept_probs))
    return nodes, (kept_probs > 0).sum()
