"""The device's choice of drafts, in plain Python. Tests hold it and `runner.programs.selection` to the same results."""

import collections
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import LOOKUP_DOUBT, SOURCES_IN_ORDER, Candidates, Proposal, Source
from spectre_jax.core.request import Request
from spectre_jax.core.tree import MAX_DEPTH, ROOT, TokenTree
from spectre_jax.runner.programs.merging import COST_PER_BIT, LEAST_PROB

Path = tuple[int, ...]  # the tokens from the root down to a node


class Draft(NamedTuple):
    source: Source  # the first whose offer has held
    tree: TokenTree
    node_sources: list[Source]


def select_drafts(
    proposal: Proposal,
    committed: Mapping[Request, list[int]],
    config: SchedulerConfig,
    draft_locally: Callable[[list[Request]], list[TokenTree]] | None = None,
) -> dict[Request, Draft]:
    """Returns a draft, perhaps empty, for each request whose `committed` tokens have stayed inside some offer.

    `draft_locally` gives the local drafter's trees.
    """
    bucket = config.candidate_bucket(len(proposal.offered))
    width, size = config.candidate_shapes[bucket], config.most_nodes(bucket) - 1
    offers: dict[Request, dict[Source, TokenTree]] = {request: {} for request in proposal.offered}
    for each in proposal.candidates:
        if tree := _reroot(each, committed[each.request], proposal, width, min(size, each.max_nodes), config):
            offers[each.request][each.source] = tree
    if proposal.local and draft_locally:
        requests = [request for request in proposal.local.requests if len(committed[request]) + 1 < request.max_len]
        for request, tree in zip(requests, draft_locally(requests), strict=True):
            offers[request][Source.LOCAL] = _first(tree, size)

    drafts = {request: _merge(own, proposal.max_fan) for request, own in offers.items() if own}
    counts = {request: min(len(draft.tree), size, proposal.max_nodes) for request, draft in drafts.items()}
    if sum(counts.values()) > proposal.budget:
        nodes = [
            (-prob, rank, request)
            for request, draft in drafts.items()
            for rank, prob in enumerate(draft.tree.probs[: counts[request]])
        ]
        nodes.sort(key=lambda node: node[:2])
        counts = collections.Counter(request for *_, request in nodes[: proposal.budget])
    return {
        request: Draft(source, _first(tree, counts[request]), sources[: counts[request]])
        for request, (source, tree, sources) in drafts.items()
    }


def _merge(offers: dict[Source, TokenTree], max_fan: int) -> Draft:
    present = [source for source in SOURCES_IN_ORDER if source in offers]
    if len(present) == 1:
        return Draft(present[0], offers[present[0]], present * len(offers[present[0]]))

    # For each path, and each token after it, the probability that each source gives that token there.
    children = collections.defaultdict[Path, dict[int, dict[Source, float]]](dict)
    first_seen: dict[Path, int] = {}
    for source in present:
        tree, paths = offers[source], list[Path]()
        for token, parent, prob in zip(tree.tokens, tree.parents, tree.probs, strict=True):
            path, above = ((), 1.0) if parent == ROOT else (paths[parent], tree.probs[parent])
            children[path].setdefault(token, {})[source] = min(prob / above, 1.0) if above else 0.0
            paths.append((*path, token))
            first_seen.setdefault(paths[-1], len(first_seen))

    costs: dict[Path, int] = {(): 0}
    for path in sorted(children, key=len):
        if path in costs:
            pooled = _pool(children[path], has_two_drafters=len({*present} - {Source.LOOKUP}) > 1)
            own = {token: round(-COST_PER_BIT * math.log2(max(prob, LEAST_PROB))) for token, prob in pooled.items()}
            costs |= {(*path, token): costs[path] + own[token] for token in sorted(own, key=own.__getitem__)[:max_fan]}
    order = sorted(costs.keys() - {()}, key=lambda path: (costs[path], first_seen[path]))
    numbers = {path: number for number, path in enumerate([(), *order], ROOT)}
    tree = TokenTree(
        tuple([path[-1] for path in order]),
        tuple([numbers[path[:-1]] for path in order]),
        tuple([2 ** (-costs[path] / COST_PER_BIT) for path in order]),
    )
    return Draft(present[0], tree, [next(iter(children[path[:-1]][path[-1]])) for path in order])


def _pool(siblings: dict[int, dict[Source, float]], *, has_two_drafters: bool) -> dict[int, float]:
    drafted = {
        token: 1 - (1 - probs.get(Source.REMOTE, 0)) * (1 - probs.get(Source.LOCAL, 0))
        for token, probs in siblings.items()
    }
    total = sum(drafted.values())
    scale = max(total, 1) if has_two_drafters else 1
    copied = {
        token: probs[Source.LOOKUP] ** (1 + LOOKUP_DOUBT * min((total - drafted[token]) / scale, 1))
        for token, probs in siblings.items()
        if Source.LOOKUP in probs
    }
    return {token: copied.get(token, 0) + (1 - sum(copied.values())) * drafted[token] / scale for token in siblings}


def _first(tree: TokenTree, count: int) -> TokenTree:
    return tree if count >= len(tree) else TokenTree(tree.tokens[:count], tree.parents[:count], tree.probs[:count])


def _reroot(
    offered: Candidates, committed: list[int], proposal: Proposal, width: int, size: int, config: SchedulerConfig
) -> TokenTree | None:
    """Returns up to `size` of the candidates below the committed tokens, or None after a rollback."""
    tree, lag = offered.tree, len(committed) - offered.base
    if (tip := tree.tip(committed[offered.base :])) is None:
        return None
    max_depth = min(proposal.max_depth, offered.request.max_len - len(committed) - 1, MAX_DEPTH - lag)
    tip_prob = tree.probs[tip] if tree.probs and tip != ROOT else 1.0
    kept = {tip: (ROOT, 0)}  # each node's new number and its depth
    children = collections.Counter[int]()
    tokens: list[int] = []
    parents: list[int] = []
    probs: list[float] = []
    for node, parent in enumerate(tree.parents[:width]):
        if parent not in kept or len(tokens) == size:
            continue
        number, depth = kept[parent]
        children[parent] += 1
        if depth < max_depth and children[parent] <= proposal.max_fan and 0 <= tree.tokens[node] < config.vocab_size:
            kept[node] = (len(tokens), depth + 1)
            tokens.append(tree.tokens[node])
            parents.append(number)
            prob = tree.probs[node] / max(tip_prob, 1e-30) if tree.probs else offered.hit_rate ** len(tokens)
            probs.append(min(prob, probs[-1] if probs else 1.0))
    return TokenTree(tuple(tokens), tuple(parents), tuple(probs))
