"""The trees of a source on the target's own devices, in plain Python, as `runner.tree_growth` grows them."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

from spectre_jax.core.batch import TopTokens
from spectre_jax.core.tree import MAX_DRAFT, ROOT, TokenTree


class _Node(NamedTuple):
    negated_prob: float
    number: int
    token: int
    parent: int


def grow_tree(guess: Callable[[int, int], TopTokens], root: int, *, depth: int, width: int, fan: int) -> TokenTree:
    """`guess` takes a node's depth and its token. Only the `width` likeliest nodes of each depth get children."""
    nodes: list[_Node] = []
    frontier = [_Node(-1.0, ROOT, root, ROOT)]
    for level in range(depth):
        first = len(nodes)
        for above in frontier:
            for token, prob in guess(level, above.token)[:fan]:
                nodes.append(_Node(above.negated_prob * prob, len(nodes), token, above.number))
        frontier = heapq.nsmallest(width, nodes[first:])
    kept = [node for node in sorted(nodes)[:MAX_DRAFT] if node.negated_prob < 0]
    ranks = {ROOT: ROOT} | {node.number: rank for rank, node in enumerate(kept)}
    return TokenTree(
        tuple(node.token for node in kept),
        tuple(ranks[node.parent] for node in kept),
        tuple(-node.negated_prob for node in kept),
    )
