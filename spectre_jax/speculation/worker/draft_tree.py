"""A drafter's draft tree for one request. It grows best first, and lives on from round to round.

Draft trees and branches are one thing here. While the target verifies the top of the tree, the drafter goes on
growing it wherever a path is likeliest. What hangs below the tokens that the target then commits is the next draft.
"""

import dataclasses
import heapq
import operator

from spectre_jax.core.batch import DraftNode, TopTokens
from spectre_jax.core.tree import MAX_GROWN, MAX_SENT, ROOT, TokenTree

_MIN_SIDE_PROB = 0.005  # to expand a leaf that is not on the likeliest path
_MIN_PROB_TO_KEEP = 0.001
_DEPTH_DISCOUNT = 0.8  # discounts a leaf for each level, since a deep one may get its turn in the next round
_BY_PROB = operator.attrgetter("prob")


@dataclasses.dataclass(eq=False, slots=True)
class _Node:
    token: int
    token_prob: float = 1.0  # given its parent
    prob: float = 1.0  # of the whole path from the root
    depth: int = 0
    ancestors: int = 0  # a bit for the KV slot of each
    kv_offset: int | None = None  # from the root's position, once the model has run it
    children: list["_Node"] = dataclasses.field(default_factory=list)  # likeliest first


@dataclasses.dataclass
class Advance:
    """What became of a tree when tokens were committed."""

    kv_offsets: list[int]  # the KV slots that are still of use, in the order in which they must now lie
    computed: int  # how many of them now belong to the context
    calibration_error: float  # the top-1 tokens that were accepted, less their summed probabilities


class GrowingTree:
    """The root is the context's last token. KV slots count from the root's, in the order in which nodes ran."""

    def __init__(self, last_token: int) -> None:
        self._root = _Node(last_token)
        self.grown = 0  # the KV slots in use
        self._leaves = [self._root]  # the nodes that the model has not run
        self._chosen: list[_Node] = []

    def choose(self, width: int, depth: int, floor: float = 0.0, *, shallowest: int = 0) -> list[DraftNode]:
        """Picks up to `width` leaves to expand, within `depth`; or none, if no leaf's probability reaches `floor`.

        The likeliest path's leaf goes first whatever its probability, as in a chain. The rest are the likeliest leaves
        from the depth `shallowest` down.
        """
        tip = self._spine()[-1]
        sides = (n for n in self._leaves if n.prob >= _MIN_SIDE_PROB and shallowest <= n.depth < depth and n is not tip)
        chosen = [tip] * (tip.depth < depth) + heapq.nlargest(width, sides, lambda n: n.prob * _DEPTH_DISCOUNT**n.depth)
        self._chosen = chosen[: min(width, MAX_GROWN - self.grown)]
        if all(node.prob < floor for node in self._chosen):
            self._chosen = []
        return [
            DraftNode(node.token, node.depth, kv_offset, node.ancestors | 1 << kv_offset)
            for kv_offset, node in enumerate(self._chosen, self.grown)
        ]

    def attach(self, top_tokens: list[TopTokens]) -> None:
        """Gives each of the leaves last chosen its children: the model's top tokens after it."""
        for node, options in zip(self._chosen, top_tokens, strict=True):
            node.kv_offset, self.grown = self.grown, self.grown + 1
            for token, prob in options:
                ceiling = node.children[-1].token_prob if node.children else 1.0
                token_prob = min(prob, ceiling) if prob >= 0 else 0.0  # NaN becomes 0 too.
                wanted = not node.children or node.prob * token_prob >= _MIN_PROB_TO_KEEP
                if wanted and all(child.token != token for child in node.children):
                    node.children.append(_Node(token, token_prob))
            self._leaves.remove(node)
            self._leaves += _measure_children(node)

    def advance(self, tokens: list[int]) -> Advance:
        """Makes the last of `tokens` the root, and keeps what hangs below it."""
        node, kv_offsets, calibration_error = self._root, [], 0.0
        for token in tokens:
            if node.kv_offset is None:
                node = _Node(tokens[-1])
                break
            kv_offsets.append(node.kv_offset)
            calibration_error += (token == node.children[0].token) - node.children[0].token_prob
            node = next((child for child in node.children if child.token == token), None) or _Node(token)
        return Advance(kv_offsets + self._reroot(node), len(kv_offsets), calibration_error)

    def draft(self) -> TokenTree:
        """Returns the nodes by falling probability, which puts parents first. The likeliest path is always kept."""
        nodes, parents = [self._root], {}
        for node in nodes:
            nodes += node.children
            parents.update(dict.fromkeys(node.children, node))
        ranked = sorted(nodes[1:], key=_BY_PROB, reverse=True)
        if len(ranked) > MAX_SENT:
            spine = set(self._spine())
            room = MAX_SENT - len(spine)
            ranked[room:] = [node for node in ranked[room:] if node in spine]
        numbers = {node: number for number, node in enumerate((self._root, *ranked), ROOT)}
        return TokenTree(
            tuple(node.token for node in ranked),
            tuple(numbers[parents[node]] for node in ranked),
            tuple(node.prob for node in ranked),
        )

    def _spine(self) -> list[_Node]:
        nodes = [self._root]
        while nodes[-1].children:
            nodes.append(nodes[-1].children[0])
        return nodes

    def _reroot(self, root: _Node) -> list[int]:
        """Renumbers the KV offsets under a new root, and returns the old ones."""
        nodes = [root]
        for node in nodes:
            nodes += node.children
        run = sorted((node for node in nodes if node.kv_offset is not None), key=lambda node: node.kv_offset or 0)
        old_offsets = [node.kv_offset or 0 for node in run]
        root.prob, root.depth, root.ancestors = 1.0, 0, 0
        for kv_offset, node in enumerate(run):
            node.kv_offset = kv_offset
            _measure_children(node)
        self._root, self.grown = root, len(run)
        self._leaves = [node for node in nodes if node.kv_offset is None]
        self._chosen = []
        return old_offsets


def _measure_children(parent: _Node) -> list[_Node]:
    ancestors = parent.ancestors | 1 << (parent.kv_offset or 0)
    for child in parent.children:
        child.prob, child.depth, child.ancestors = parent.prob * child.token_prob, parent.depth + 1, ancestors
    return parent.children
