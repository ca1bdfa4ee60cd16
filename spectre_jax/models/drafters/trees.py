"""Grows a draft tree for each request on the device, likeliest leaves first. Local and remote drafters share it.

    R  requests        W  leaves that a step runs for each        F  = MAX_FAN, the children that each gets

A step is `choose`, the model's pass over that frontier, `rank` and `attach`. None has a loop, so the host queues all
the steps without waiting. A node's KV lies at its *KV offset* past the root, which is its request's last token.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.gated_delta.batch import Runs
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.grown_tree import DEPTH_DISCOUNT, LEAF, MIN_SIDE_PROB
from spectre_jax.core.tree import MAX_FAN, ROOT
from spectre_jax.layers.batch import ForwardBatch, forward_batch, run_starts, unpack_counts
from spectre_jax.sampling.candidates import by_vocab
from spectre_jax.sampling.draft_tokens import top_draft_tokens
from spectre_jax.sampling.settings import GREEDY, unpack_settings

_LEAST_PROB = 1e-30  # of a first child, which is always kept


class Nodes(NamedTuple):
    """Trees `[R, N]`, or some of their nodes. A tree's root comes first, and the rest by falling probability."""

    tokens: Any
    probs: Any  # float32, of the node's whole path; 0 where there is no node
    depths: Any
    parents: Any  # the parent's KV offset
    kv_offsets: Any  # LEAF until the model has run the node
    on_spine: Any  # whether its path always takes the first child
    masks: Any  # [..., words]: bit i is set if the node or an ancestor has the KV offset i + 1

    @staticmethod
    def width(words: int) -> int:
        return len(Nodes._fields) - 1 + words

    @classmethod
    def of(cls, table: Any) -> Self:
        """Takes an int32 table `[..., width]`, on the device or on the host."""
        tokens, bits, *others = (table[..., column] for column in range(cls.width(0)))
        return cls._make([tokens, bits.view(jnp.float32), *others, table[..., cls.width(0) :]])

    @classmethod
    def roots(cls, tokens: Array, live: Array, words: int) -> Self:
        """Returns `[R, 1]`: roots that the model has run."""
        zeros = jnp.zeros((len(tokens), 1), jnp.int32)
        probs, masks = live[:, None].astype(jnp.float32), jnp.zeros((len(tokens), 1, words), jnp.int32)
        return cls(tokens[:, None], probs, zeros, zeros + ROOT, zeros, live[:, None], masks)

    def table(self) -> Array:
        columns = self._replace(probs=self.probs.view(jnp.int32))[:-1]
        return jnp.concatenate([*(column[..., None].astype(jnp.int32) for column in columns), self.masks], axis=-1)

    def take(self, places: Array) -> "Nodes":
        return Nodes.of(jnp.take_along_axis(self.table(), places[..., None], axis=1, mode="clip"))


class TopTokens(NamedTuple):
    """The draft tokens that may follow some nodes, likeliest first. Each field is `[..., F]`."""

    tokens: Array
    probs: Array  # given the node


class Rows(NamedTuple):
    """A frontier's nodes, end to end, as a pass takes them."""

    counts: Array  # [R]
    sequence: Array  # [T]
    nodes: Nodes  # [T]
    width: int

    @classmethod
    def of(cls, frontier: Nodes, size: int | None = None) -> Self:
        counts = (frontier.probs > 0).sum(axis=1)
        sequence, place, live = unpack_counts(counts, size or frontier.probs.size)
        table = frontier.table().at[sequence, place].get(mode="clip")
        return cls(counts, sequence, Nodes.of(jnp.where(live[:, None], table, 0)), frontier.probs.shape[1])


@dataclasses.dataclass(frozen=True)
class DraftBatch:
    """The requests to draft for. An array is `[R]` unless it says otherwise."""

    config: SchedulerConfig
    mesh: Any
    width: int  # W
    page_table: Array  # [R, pages]
    roots: Array  # the root's position in the drafter's KV
    lengths: Array  # of the target's sequence, up to and with the root
    settings: Array  # [R, SETTINGS_WIDTH]
    logit_scales: Array
    max_depths: Array
    min_probs: Array  # A node that isn't a first child is dropped if its path is less likely.
    max_fan: Array | int = MAX_FAN  # [] or [R, 1, 1], the children that are kept
    states: Array | None = None  # [4, R]: the slot, source, folded and settled of a hybrid's `Runs`

    def choose(self, nodes: Nodes, grown: Array, widths: Any, floors: Any = 0.0) -> tuple[Nodes, Nodes]:
        """Returns the frontier `[R, W]`, and the nodes with KV offsets for it, which start at `grown [R]`.

        It takes up to `widths [R]` leaves, or none if no leaf's probability reaches `floors [R]`. The spine's leaf goes
        first whatever its probability, as in a chain.
        """
        sides = jnp.where(nodes.probs >= MIN_SIDE_PROB, nodes.probs * DEPTH_DISCOUNT**nodes.depths, 0)
        is_leaf = (nodes.probs > 0) & (nodes.kv_offsets == LEAF) & (nodes.depths < self.max_depths[:, None])
        merits, places = lax.top_k(jnp.where(is_leaf, jnp.where(nodes.on_spine, 2, sides), 0), self.width)
        chosen, place = nodes.take(places), jnp.arange(self.width)
        live = (merits > 0) & (place < jnp.reshape(widths, (-1, 1)))
        live &= (jnp.where(live, chosen.probs, 0).max(axis=1) >= floors)[:, None]

        offsets = jnp.where(live, grown[:, None] + place, LEAF)
        word, bit = jnp.divmod(offsets[..., None] - 1, 32)
        masks = chosen.masks | jnp.where(word == jnp.arange(chosen.masks.shape[2]), 1 << bit, 0)
        frontier = chosen._replace(probs=jnp.where(live, chosen.probs, 0), kv_offsets=offsets, masks=masks)
        is_own = places[:, None, :] == jnp.arange(nodes.probs.shape[1])[:, None]
        marks = jnp.where(is_own, offsets[:, None, :], LEAF).max(axis=2)
        return frontier, nodes._replace(kv_offsets=jnp.maximum(nodes.kv_offsets, marks))

    def inputs(self, rows: Rows) -> ForwardBatch:
        nodes, roots = rows.nodes, self.roots[rows.sequence]
        places = {"positions": roots + nodes.depths, "prefix": roots + 1, "ancestors": nodes.masks}
        kv_positions, runs = roots + nodes.kv_offsets, None
        if self.states is not None:
            start = kv_positions.at[run_starts(rows.counts)].get(mode="clip")
            runs = Runs._make([*self.states, start, jnp.full_like(roots, -1)])
        return forward_batch(self.config, self.page_table, rows.counts, nodes.tokens, kv_positions, runs=runs, **places)

    def paired_roots(self, roots: Nodes) -> ForwardBatch:
        """Lays out the roots for a head that has stored each token's KV already, at the position before its own."""
        counts = jnp.ones_like(self.roots)
        return forward_batch(self.config, self.page_table, counts, roots.tokens[:, 0], self.roots - 1, stores=False)

    def rank(self, rows: Rows, logits: Array, token_ids: Array | None = None) -> TopTokens:
        """Returns `[R, W, F]`, given the `logits [T, vocab]` of a frontier's rows."""
        top = self.top_tokens(logits, rows.sequence, rows.nodes.depths, token_ids)
        places = run_starts(rows.counts)[:, None] + jnp.arange(rows.width)
        return TopTokens(*(part.at[places].get(mode="clip") for part in top))

    def top_tokens(self, logits: Array, sequence: Array, depths: Any, token_ids: Array | None) -> TopTokens:
        """Ranks `logits [T, vocab]` of nodes of the requests `sequence [T]`, under the target's noise."""
        is_used = (self.max_depths > 0)[sequence, None]
        settings = unpack_settings(jnp.where(is_used, self.settings[sequence], GREEDY))
        others = (self.lengths[sequence] + depths, settings, self.logit_scales[sequence], token_ids)
        return TopTokens(*by_vocab(self.mesh, functools.partial(top_draft_tokens, count=MAX_FAN), logits, *others))

    def children(self, frontier: Nodes, top: TopTokens) -> Nodes:
        """Returns `[R, W * F]`. A child never beats its parent or an elder sibling."""
        tokens, rank, above = top.tokens, jnp.arange(MAX_FAN), frontier.probs[..., None]
        probs = above * lax.cummin(jnp.clip(jnp.nan_to_num(top.probs), 0, 1), axis=2)
        repeats = ((tokens[..., :, None] == tokens[..., None, :]) & jnp.tri(MAX_FAN, k=-1, dtype=bool)).any(axis=-1)
        allowed = (above > 0) & ~repeats & (tokens >= 0) & (tokens < self.config.vocab_size) & (rank < self.max_fan)
        allowed &= (rank == 0) | (probs >= self.min_probs[:, None, None])

        def each_child(values: Array) -> Array:
            return jnp.repeat(values, MAX_FAN, axis=1)

        return Nodes(
            tokens=tokens.reshape(len(tokens), -1),
            probs=jnp.where(allowed, jnp.maximum(probs, _LEAST_PROB), 0).reshape(len(tokens), -1),
            depths=each_child(frontier.depths + 1),
            parents=each_child(frontier.kv_offsets),
            kv_offsets=each_child(jnp.full_like(frontier.depths, LEAF)),
            on_spine=(allowed & (rank == 0) & (frontier.on_spine[..., None] > 0)).reshape(len(tokens), -1),
            masks=each_child(frontier.masks),
        )

    def sprout(self, roots: Nodes, logits: Array, token_ids: Array | None = None) -> list[Nodes]:
        """Returns the roots and their children, given the roots' `logits [R, vocab]`."""
        top = self.top_tokens(logits, jnp.arange(len(logits)), 0, token_ids)
        return [roots, self.children(roots, TopTokens(*(part[:, None] for part in top)))]


def grown(nodes: Nodes) -> Array:
    """Counts the KV offsets `[R]` that are in use."""
    return jnp.where(nodes.probs > 0, nodes.kv_offsets, LEAF).max(axis=1) + 1


def attach(parts: list[Nodes], size: int, *, keeps_spine: bool = False) -> Nodes:
    """Joins nodes, given parents first, into trees of their likeliest `size`. With `keeps_spine`, that stays too."""
    table = jnp.concatenate([part.table() for part in parts], axis=1)
    nodes = Nodes.of(jnp.pad(table, ((0, 0), (0, max(0, size - table.shape[1])), (0, 0))))
    if not keeps_spine:
        return nodes.take(lax.top_k(nodes.probs, size)[1])  # Of equals, it puts the earlier first.
    _, places = lax.top_k(jnp.where(nodes.on_spine, 2, nodes.probs), size)
    probs = jnp.take_along_axis(nodes.probs, places, axis=1, mode="clip")
    return nodes.take(lax.sort((-probs, places), num_keys=2)[1])
