"""Draft tokens as a tree. A chain is the tree in which every node has one child."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Self

ROOT = -1
MAX_NODES = 128  # in a verify, with the root. A node's ancestors travel to the kernels as a mask of 32-bit words.
MAX_DRAFT = MAX_NODES - 1  # draft tokens in a verify: every node but the root
MAX_CHAIN = 31  # draft tokens on one path, so that two steps commit no more than MAX_DEPTH
MAX_DEPTH = 64  # of a tree of candidates, which is as far back as the device remembers a request's tokens
MAX_GROWN = 128  # nodes whose KV a drafter holds for one request, which takes a mask of four 32-bit words
MAX_SENT = 256  # nodes in a drafter's reply for one request
MAX_FAN = 8  # children that a drafter gives a node
REMOTE_FAN = 4  # and that a remote one does, since each node costs both hosts time
_CHAIN = tuple(range(ROOT, MAX_SENT))


@dataclasses.dataclass(frozen=True, slots=True)
class TokenTree:
    """Draft tokens that may follow a sequence. The root, that sequence's last token, is not stored.

    Parents come before their children, and siblings differ and stand likeliest first. A drafter sorts all the
    nodes by the probability of their paths, so the first few of any subtree are the best few to verify.
    """

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    probs: tuple[float, ...] = dataclasses.field(default=(), compare=False)  # of each node's path, if known

    def __post_init__(self) -> None:
        if len(self.tokens) != len(self.parents):
            raise ValueError("a tree needs one parent for each token")
        if self.probs and len(self.probs) != len(self.tokens):
            raise ValueError("a tree needs a probability for each token, or for none")
        if self.is_chain:
            return
        if min(self.parents) < ROOT or not all(map(operator.lt, self.parents, range(len(self.parents)))):
            raise ValueError("a node's parent must come before it")
        if len(set(zip(self.parents, self.tokens, strict=True))) < len(self.tokens):
            raise ValueError("siblings must hold different tokens")

    @classmethod
    def chain(cls, tokens: Sequence[int], probs: tuple[float, ...] = ()) -> Self:
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)), probs)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def is_chain(self) -> bool:
        return self.parents == _CHAIN[: len(self.parents)]

    def paths(self) -> list[tuple[int, ...]]:
        """Returns each node's path: the nodes from the root's child down to itself."""
        paths: list[tuple[int, ...]] = []
        for node, parent in enumerate(self.parents):
            paths.append((node,) if parent == ROOT else (*paths[parent], node))
        return paths

    def spine(self, tip: int = ROOT) -> list[int]:
        """Returns the tokens on the likeliest path below the node `tip`, which always takes the first child."""
        tokens = []
        for node, parent in enumerate(self.parents):
            if parent == tip:
                tip = node
                tokens.append(self.tokens[node])
        return tokens

    def follow(self, tokens: Sequence[int]) -> list[int]:
        """Returns the nodes that match `tokens`, from the root down, until the tokens leave the tree."""
        path, tip, node = [], ROOT, ROOT
        try:
            for token in tokens:
                node = self.tokens.index(token, node + 1)
                while self.parents[node] != tip:
                    node = self.tokens.index(token, node + 1)
                path.append(tip := node)
        except ValueError:
            pass
        return path

    def tip(self, tokens: Sequence[int]) -> int | None:
        """Returns the node at which `tokens` end, or None if they leave the tree or end at a leaf."""
        path = self.follow(tokens)
        tip = path[-1] if path else ROOT
        return tip if len(path) == len(tokens) and tip in self.parents else None

    def count_below(self, tip: int, most: int) -> int:
        """Counts the descendants of the node `tip`, up to `most`."""
        if tip == ROOT or self.is_chain:
            return min(len(self.parents) - 1 - tip, most)
        subtree = {tip}
        for node, parent in enumerate(self.parents):
            if parent in subtree:
                subtree.add(node)
                if len(subtree) > most:
                    return most
        return len(subtree) - 1

    def behind(self, tokens: Sequence[int]) -> "TokenTree":
        """Returns a chain of `tokens` followed by this tree. It has no probabilities, since the chain has none."""
        shift = len(tokens)
        return TokenTree((*tokens, *self.tokens), (*_CHAIN[:shift], *[parent + shift for parent in self.parents]))


NO_DRAFT = TokenTree()
