"""Merges all the sources' candidates for one request into one tree, on the device.

N  nodes on offer        D  nodes in the merged tree        W  32-bit words in a node's mask
"""

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.core.batch import LOOKUP_DOUBT, Source
from spectre_jax.core.tree import MAX_CHAIN, ROOT
from spectre_jax.runner.buffers import as_bits

# A node's cost is -log2 of its probability, in integers, so that no rounding can put a child before its parent.
COST_PER_BIT, LEAST_PROB = 1024, 2.0**-20
_RULED_OUT = 1 << 24


class Offer(NamedTuple):
    """One source's tree below a request's last token. Parents come before their children. Each field is `[nodes]`."""

    tokens: Array
    parents: Array  # ROOT, or an earlier node
    depths: Array  # from 1
    probs: Array  # float32, of the node's whole path
    live: Array  # A live node's parent is live too.


class DraftNodes(NamedTuple):
    """A merged tree, likeliest nodes first. Each field is int32."""

    tokens: Any
    parents: Any
    depths: Any
    sources: Any  # the first `Source` of the offers to have the node
    probs: Any  # of the node's whole path, as the bits of a float32
    masks: Any  # [..., W], with a bit for the node and for each of its ancestors

    @staticmethod
    def width(words: int) -> int:
        return len(DraftNodes._fields) - 1 + words

    @classmethod
    def of(cls, table: Any) -> Self:
        return cls._make([*(table[..., column] for column in range(cls.width(0))), table[..., cls.width(0) :]])

    def table(self) -> Array:
        return jnp.concatenate([*(column[..., None] for column in self[:-1]), self.masks], axis=-1)


def merge(offers: Mapping[Source, Offer], max_fan: Array, size: int) -> tuple[DraftNodes, Array]:
    """Returns the `size` likeliest nodes of the trie of all the offers' paths, and how many of them there are."""
    # A NumPy array of this size would become a hidden argument, which JAX can't save with the compiled program.
    lengths = [len(offer.tokens) for offer in offers.values()]
    sources, starts = (
        jnp.concatenate([jnp.full(length, value) for length, value in zip(lengths, values, strict=False)])
        for values in (map(int, offers), itertools.accumulate(lengths, initial=0))
    )
    tokens, parents, depths, probs, live = jax.tree.map(lambda *parts: jnp.concatenate(parts), *offers.values())
    index, is_top = jnp.arange(len(tokens)), (parents == ROOT) | ~live
    parents = jnp.where(is_top, ROOT, parents + starts)
    given_parent = jnp.clip(jnp.nan_to_num(probs / jnp.where(is_top, 1, probs[parents])), 0, 1)

    # Two paths whose hashes collide only give a wrong draft. Nodes with one parent always count as siblings.
    own_hash = _hash(tokens, depths)
    family = sum_over_path(own_hash, parents, MAX_CHAIN) - own_hash
    siblings = (family[:, None] == family) & (depths[:, None] == depths) & live
    twins = siblings & (tokens[:, None] == tokens)
    first = jnp.where(twins, index, index[:, None]).min(axis=1)
    is_first = live & (first == index)
    parents = jnp.where(is_top, ROOT, first[parents])

    has_two_drafters = sum(offer.live.any().astype(int) for key, offer in offers.items() if key != Source.LOOKUP) > 1
    pooled = _pool(given_parent, sources == Source.LOOKUP.value, siblings & is_first, siblings, twins, has_two_drafters)
    costs = jnp.rint(-COST_PER_BIT * jnp.log2(jnp.clip(pooled, LEAST_PROB, 1))).astype(jnp.int32)
    is_elder = (costs < costs[:, None]) | ((costs == costs[:, None]) & (index < index[:, None]))
    allowed = is_first & ((siblings & is_first & is_elder).sum(axis=1) < max_fan)
    costs = sum_over_path(jnp.where(allowed, costs, _RULED_OUT), parents, MAX_CHAIN)

    costs, order = (part[:size] for part in lax.sort_key_val(costs, index))  # A tie goes to the parent.
    rank, kept = jnp.arange(len(order)), costs < _RULED_OUT
    parents = jnp.where((parents[order, None] == order) & kept[:, None], rank, ROOT).max(axis=1)
    bits = jnp.where(rank[:, None] // 32 == jnp.arange(-(-len(rank) // 32)), 1 << rank[:, None] % 32, 0)
    probs = as_bits(jnp.exp2(-costs / COST_PER_BIT))
    masks = sum_over_path(bits, parents, MAX_CHAIN)
    return DraftNodes(tokens[order], parents, depths[order], sources[order], probs, masks), kept.sum()


def _pool(probs: Array, is_lookup: Array, rivals: Array, siblings: Array, twins: Array, has_two_drafters: Any) -> Array:
    """Returns each node's probability `[N]` given its parent, from every source's. docs/speculation.md has the rule.

    The masks are `[N, N]`: a node's `siblings` include its `twins`, and its `rivals` are those without the repeats.
    """
    drafted = 1 - jnp.where(twins & ~is_lookup, 1 - probs, 1).prod(axis=1)
    total = jnp.where(rivals, drafted, 0).sum(axis=1)
    scale = jnp.where(has_two_drafters, jnp.maximum(total, 1), 1)
    drafted, elsewhere = drafted / scale, jnp.clip((total - drafted) / scale, 0, 1)
    copied = jnp.where(is_lookup, probs ** (1 + LOOKUP_DOUBT * elsewhere), 0)
    return jnp.where(twins, copied, 0).sum(axis=1) + (1 - jnp.where(siblings, copied, 0).sum(axis=1)) * drafted


def _hash(tokens: Array, depths: Array) -> Array:
    mixed = tokens.astype(jnp.uint32) * np.uint32(0x9E3779B1) + depths.astype(jnp.uint32) * np.uint32(0x85EBCA77)
    mixed = (mixed ^ mixed >> 15) * np.uint32(0x2C1B3C6D)
    return mixed ^ mixed >> 12


def sum_over_path(values: Array, parents: Array, longest: int) -> Array:
    """Returns, for each node, the sum of `values [N, ...]` over its path, which has up to `longest` nodes."""

    def double_the_reach(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        sums, above = lax.optimization_barrier(carry)  # Fused, each round would repeat all that came before it.
        is_top = above == ROOT
        added = jnp.where(is_top.reshape(-1, *[1] * (sums.ndim - 1)), 0, sums[above])
        return sums + added, jnp.where(is_top, ROOT, above[above])

    # A loop compiles faster, but a CUDA graph can't hold one.
    loop = functools.partial(lax.fori_loop, 0, (longest - 1).bit_length(), double_the_reach)
    return lax.platform_dependent((values, parents), cuda=functools.partial(loop, unroll=True), default=loop)[0]
