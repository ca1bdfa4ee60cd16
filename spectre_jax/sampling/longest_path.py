"""An upper bound, in about linear time, on the heaviest path that visits no vertex of a graph twice."""

from collections.abc import Hashable, Iterator, Mapping
from typing import TypeVar

_V = TypeVar("_V", bound=Hashable)


def longest_path_bound(graph: Mapping[_V, set[_V]], weights: Mapping[_V, int], hubs: int = 3) -> int:
    """Exact without cycles. With them the exact answer is NP-hard, so a path may count all of a cycle's vertices.

    That is far too much where many vertices meet only at a hub, as the node types of a syntax tree do. A path crosses
    the hub once, so it is also at most the hub and two paths without it. `hubs` limits how often that is tried.
    """
    order = {vertex: index for index, vertex in enumerate(graph)}  # Ties must not depend on the order of a set.
    longest: dict[_V, int] = {}
    for component in _components(graph):
        inside = sum(weights[vertex] for vertex in component)
        if hubs and len(component) > 1:
            members = set(component)
            hub = max(component, key=lambda vertex: (len(graph[vertex] & members), -order[vertex]))
            members.remove(hub)
            rest = {vertex: graph[vertex] & members for vertex in sorted(members, key=order.__getitem__)}
            inside = min(inside, weights[hub] + 2 * longest_path_bound(rest, weights, hubs - 1))
        after = max((longest.get(other, 0) for vertex in component for other in graph[vertex]), default=0)
        longest.update(dict.fromkeys(component, inside + after))
    return max(longest.values(), default=0)


def _components(graph: Mapping[_V, set[_V]]) -> Iterator[list[_V]]:
    """The strongly connected components, each after those that it leads to (Kosaraju's algorithm)."""
    reverse: dict[_V, list[_V]] = {vertex: [] for vertex in graph}
    for vertex, others in graph.items():
        for other in others:
            reverse[other].append(vertex)
    finished: list[_V] = []
    seen: set[_V] = set()
    pending = [(vertex, False) for vertex in graph]
    while pending:
        vertex, leaving = pending.pop()
        if leaving:
            finished.append(vertex)
        elif vertex not in seen:
            seen.add(vertex)
            pending.append((vertex, True))
            pending.extend((other, False) for other in reverse[vertex])
    placed: set[_V] = set()
    for first in reversed(finished):
        if first in placed:
            continue
        placed.add(first)
        component = [first]
        for vertex in component:  # The list grows as it is read.
            fresh = graph[vertex] - placed
            placed |= fresh
            component.extend(fresh)
        yield component
