"""Grows a draft tree for each request on the device, a depth at a time, as EAGLE-2 does.

    R  requests        W  nodes continued at each depth        F  = MAX_FAN, children of each        D  = MAX_DRAFT

The trees' KV goes to the KV slots after each request's last token, and is never read again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.tree import MAX_DRAFT, MAX_FAN, ROOT
from spectre_jax.layers.batch import ForwardBatch, forward_batch
from spectre_jax.sampling.sampler import by_vocab, top_draft_tokens, unpack_settings


class DraftNodes(NamedTuple):
    """Trees whose root is their request's last token. Parents come before their children. Each field is int32."""

    tokens: Array
    parents: Array  # ROOT, or an earlier node
    depths: Array  # from 1
    masks: Array  # a bit for the node, and for each of its ancestors
    probs: Array  # of the node's whole path, as the bits of a float32. They never rise from one node to the next.


class Trees(NamedTuple):
    nodes: DraftNodes  # [R, D], likeliest first
    sizes: Array  # [R], how many of those nodes count


class TopTokens(NamedTuple):
    """The draft tokens that may follow some nodes, likeliest first. Each field is `[R, nodes, F]`."""

    tokens: Array
    probs: Array  # given the node


class Frontier(NamedTuple):
    """The likeliest nodes of one depth."""

    depth: Array  # [], from 1
    tokens: Array  # [R, W]
    parents: Array  # [R, W], places in the frontier before this one
    masks: Array  # [R, W], a bit for the node's KV offset, and for each of its ancestors'


@dataclasses.dataclass(frozen=True)
class DraftBatch:
    """The requests to draft for. Those that are not `live` run along with the others, and store nothing."""

    config: SchedulerConfig
    mesh: Any
    live: Array  # [R]
    length: Array  # [R]
    last_tokens: Array  # [R]
    page_table: Array  # [R, pages]
    settings: Array  # [R, SETTINGS_WIDTH]
    logit_scale: Array  # []
    steps: Array  # [], the depth to grow to
    max_depths: Array  # [R], the greatest depth that each request has a use for
    max_fan: Array  # []

    @property
    def width(self) -> int:
        return self.config.local_width(len(self.live))

    @property
    def deepest(self) -> int:
        return self.config.local_depth(len(self.live))

    def top_tokens(self, logits: Array, depth: Array | int, token_ids: Array | None = None) -> TopTokens:
        """Ranks `logits [R * nodes, vocab]` of nodes at `depth`, with the noise that the target will draw."""
        requests, rows = len(self.live), len(logits)
        sequence = jnp.repeat(jnp.arange(requests), rows // requests)
        settings, scales = unpack_settings(self.settings[sequence]), jnp.full(rows, self.logit_scale)
        best = functools.partial(top_draft_tokens, count=MAX_FAN)
        parts = by_vocab(self.mesh, best, logits, self.length[sequence] + depth, settings, scales, token_ids)
        return TopTokens(*(part.reshape(requests, -1, MAX_FAN) for part in parts))

    def inputs(self, frontier: Frontier, context: Array) -> ForwardBatch:
        """Lays out a frontier as a model's input. `context [R]` counts the positions whose KV precedes the trees."""
        requests, width = frontier.tokens.shape
        prefix, live = jnp.repeat(context, width), jnp.repeat(self.live, width)
        return forward_batch(
            self.config,
            self.page_table,
            jnp.full(requests, width),
            frontier.tokens.ravel(),
            prefix + jnp.tile(_kv_offsets(frontier.depth, width), requests),
            positions=prefix - 1 + frontier.depth,
            prefix=prefix,
            ancestors=jnp.where(live, frontier.masks.ravel(), 0),
            stores=live,
        )

    def grow(
        self, first: TopTokens, expand: Callable[[Frontier, Any], tuple[TopTokens, Any]], carry: Any
    ) -> tuple[Trees, Any]:
        """Returns the trees and the last `carry`. `first` follows the roots, and `expand` continues a frontier."""
        requests, width = len(self.live), self.width
        level = width * MAX_FAN

        def deepen(depth: Array, so_far: tuple[Any, ...]) -> tuple[Any, ...]:
            tokens, probs, parents, masks, carry = so_far
            above, places = lax.top_k(probs[:, depth - 1], width)
            masks = jnp.take_along_axis(masks, places // MAX_FAN, axis=1) | 1 << _kv_offsets(depth, width)
            chosen = jnp.take_along_axis(tokens[:, depth - 1], places, axis=1)
            top, carry = expand(Frontier(depth, chosen, places // MAX_FAN, masks), carry)
            return (
                tokens.at[:, depth].set(top.tokens.reshape(requests, level)),
                probs.at[:, depth].set(self._path_probs(top, above, depth + 1)),
                parents.at[:, depth].set(jnp.repeat((depth - 1) * level + places, MAX_FAN, axis=1)),
                masks,
                carry,
            )

        # The root stands in the first place of a frontier of its own.
        from_root = TopTokens(*(jnp.broadcast_to(part, (requests, width, MAX_FAN)) for part in first))
        root_probs = jnp.zeros((requests, width)).at[:, 0].set(1)
        shape = (requests, max(self.deepest, -(-MAX_DRAFT // level)), level)
        tokens = jnp.zeros(shape, jnp.int32).at[:, 0].set(from_root.tokens.reshape(requests, level))
        probs = jnp.zeros(shape).at[:, 0].set(self._path_probs(from_root, root_probs, 1))
        start = (tokens, probs, jnp.full(shape, ROOT, jnp.int32), jnp.zeros((requests, width), jnp.int32), carry)
        tokens, probs, parents, _, carry = lax.fori_loop(1, jnp.minimum(self.steps, self.deepest), deepen, start)
        return jax.vmap(_likeliest)(tokens, probs, parents), carry

    def _path_probs(self, top: TopTokens, above: Array, depth: Array | int) -> Array:
        """Returns `[R, W * F]`. A node that must not be verified gets 0, and so does all below it."""
        tokens = top.tokens
        repeats = ((tokens[..., :, None] == tokens[..., None, :]) & jnp.tri(MAX_FAN, k=-1, dtype=bool)).any(axis=-1)
        allowed = ~repeats & (tokens >= 0) & (tokens < self.config.vocab_size) & (jnp.arange(MAX_FAN) < self.max_fan)
        allowed &= (depth <= self.max_depths)[:, None, None]
        probs = above[..., None] * jnp.clip(jnp.nan_to_num(top.probs), 0, 1)
        return jnp.where(allowed, probs, 0).reshape(len(tokens), -1)


def _kv_offsets(depth: Array, width: int) -> Array:
    """Returns where a frontier's KV goes, counted from the end of the context."""
    return (depth - 1) * width + jnp.arange(width)


def _likeliest(tokens: Array, probs: Array, parents: Array) -> Trees:
    """Keeps the best D nodes of one tree `[depths, W * F]`. A child never beats its parent, even in a tie."""
    negated, order = lax.sort_key_val(-probs.ravel(), jnp.arange(probs.size))
    kept, kept_probs = order[:MAX_DRAFT], -negated[:MAX_DRAFT]
    is_parent = parents.ravel()[kept][:, None] == kept
    new_parents = jnp.where(is_parent.any(axis=1), is_parent.argmax(axis=1), ROOT)
    masks = sum_over_path(1 << jnp.arange(MAX_DRAFT), new_parents, MAX_DRAFT)
    bits = lax.bitcast_convert_type(kept_probs, jnp.int32)
    nodes = DraftNodes(tokens.ravel()[kept], new_parents, kept // probs.shape[1] + 1, masks, bits)
    return Trees(nodes, (kept_probs > 0).sum())


def sum_over_path(values: Array, parents: Array, longest: int) -> Array:
    """Returns, for each node, the sum over itself and its ancestors, on paths of up to `longest` nodes."""

    def double_the_reach(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, above = carry
        return sums + jnp.where(above == ROOT, 0, sums[above]), jnp.where(above == ROOT, ROOT, above[above])

    return lax.fori_loop(0, (longest - 1).bit_length(), double_the_reach, (values, parents))[0]
