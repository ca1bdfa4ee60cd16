"""A remote drafter's tree for one request, as the host keeps it from round to round. The device grows it.

Draft trees and branches are one thing here. While the target verifies the top of the tree, the drafter goes on
growing it wherever a path is likeliest. What hangs below the tokens that the target then commits is the next draft.
"""

from collections.abc import Sequence
from typing import NamedTuple

from spectre_jax.core.request import PagedSequence, Run, SamplingMetadata
from spectre_jax.core.tree import MAX_GROWN, NO_DRAFT, REMOTE_FAN, ROOT, TokenTree

LEAF = -1  # as the KV offset of a node that the model has not run
MIN_SIDE_PROB = 0.005  # to run a leaf that is not on the spine, which is the path that always takes the first child
MIN_PROB_TO_KEEP = 0.001
DEPTH_DISCOUNT = 0.8  # discounts a leaf for each level, since a deep one may get its turn in the next round

Node = tuple[int, float, int, int, int, bool, int]  # the fields of `models.drafters.trees.Nodes`


class Advance(NamedTuple):
    """What became of a tree when tokens were committed."""

    tree: "GrownTree"
    kv_offsets: list[int]  # those that are still of use, in the order in which they must now lie
    computed: int  # how many of them now belong to the context
    calibration_error: float  # the top-1 tokens that were accepted, less their summed probabilities


class GrownTree(NamedTuple):
    """The root is the context's last token. It has the KV offset 0, unless the draft is empty."""

    draft: TokenTree = NO_DRAFT
    kv_offsets: Sequence[int] = ()  # of the draft's nodes

    @property
    def grown(self) -> int:
        """Counts the KV offsets that are in use."""
        return max(0, *self.kv_offsets) + 1 if self.kv_offsets else 0

    def nodes(self, last_token: int) -> list[Node]:
        """Returns the root and then the draft's nodes. A leaf's mask has only its ancestors' bits."""
        nodes: list[Node] = [(last_token, 1.0, 0, ROOT, 0 if self.kv_offsets else LEAF, True, 0)]
        tip, draft = ROOT, self.draft
        for token, parent, prob, kv_offset in zip(
            draft.tokens, draft.parents, draft.probs, self.kv_offsets, strict=True
        ):
            _, _, depth, _, above, _, mask = nodes[parent + 1]
            if on_spine := parent == tip:
                tip = len(nodes) - 1
            mask |= 1 << above - 1 if above else 0
            nodes.append((token, prob, depth + 1, above, kv_offset, on_spine, mask))
        return nodes

    def advance(self, tokens: Sequence[int]) -> Advance:
        """Makes the last of `tokens` the root, and keeps what hangs below it."""
        draft, passed, calibration_error = self.draft, [], 0.0
        path = [ROOT, *draft.follow(tokens)]
        for node, token in zip(path, tokens, strict=False):
            if node not in draft.parents:
                break
            first = draft.parents.index(node)
            passed.append(0 if node == ROOT else self.kv_offsets[node])
            calibration_error += (token == draft.tokens[first]) - draft.probs[first] / self._prob(node)
        tree, kept = self._below(path[-1]) if len(path) > len(tokens) else (GrownTree(), [])
        return Advance(tree, passed + kept, len(passed), calibration_error)

    def _prob(self, node: int) -> float:
        return 1.0 if node == ROOT else self.draft.probs[node]

    def _below(self, root: int) -> tuple["GrownTree", list[int]]:
        """Also returns the old KV offset for each new one. A node whose children were all dropped is a leaf again."""
        draft, numbers, scale = self.draft, {root: ROOT}, 1 / self._prob(root)
        for node, parent in enumerate(draft.parents):
            if parent in numbers:
                numbers[node] = len(numbers) - 1
        nodes = list(numbers)[1:]
        parents = [draft.parents[node] for node in nodes]
        run = sorted((0 if node == ROOT else self.kv_offsets[node], node) for node in set(parents))
        offsets = {node: offset for offset, (_, node) in enumerate(run)}
        below = TokenTree(
            tuple([draft.tokens[node] for node in nodes]),
            tuple([numbers[parent] for parent in parents]),
            tuple([scale * draft.probs[node] for node in nodes]),
        )
        return GrownTree(below, [offsets.get(node, LEAF) for node in nodes]), [offset for offset, _ in run]


class GrowthJob(NamedTuple):
    """One sequence's part of a call that grows trees. Only the sequence's last token is uncomputed."""

    sequence: PagedSequence
    sampling: SamplingMetadata
    tree: GrownTree
    steps: int
    max_depth: int
    width: int = 1  # the leaves to run in a step
    room: int = MAX_GROWN  # the KV offsets that the sequence's pages hold
    least_steps: int = 0  # After these, it stops unless some leaf's probability reaches `floor`.
    floor: float = 0.0
    min_prob: float = MIN_PROB_TO_KEEP  # for a node that isn't a first child. Above 1, the tree is a chain.
    logit_scale: float = 1.0  # multiplies the scores, before a softmax makes probabilities of them
    run: Run | None = None  # of the first step, with recurrent layers
    fan: int = REMOTE_FAN  # the most children of a node
