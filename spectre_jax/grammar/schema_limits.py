"""Limits how deep a JSON schema goes through `$ref`, and how long its patterns are.

llguidance follows references by recursion with no limit, and a stack overflow there ends the process. So they are
resolved here, and each is rewritten as one plain pointer from the root: llguidance then follows exactly the references
that were measured, however they were spelt.
"""

import dataclasses
import json
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin

from spectre_jax.core.errors import InputError

MAX_DEPTH = 256  # levels of subschemas. llguidance takes up to 8 kB of stack for each, and a thread may have only 2 MB.
MAX_NESTING = 128  # levels of JSON, as in llguidance's parser
MAX_URI_LENGTH = 2048  # characters
MAX_PATTERN_LENGTH = 2048  # characters. llguidance's memory can grow with the square, and running out aborts.

# Unbounded white space would let a model pad for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x09\x0A\x0D]{1,32}"}
_DEFINITIONS = {"$defs", "definitions"}  # These apply only through a reference.
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", *_DEFINITIONS}
_IN_PLACE = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}
_METASCHEMAS = ("http://json-schema.org/", "https://json-schema.org/")  # llguidance has its own copies.

_V = TypeVar("_V", bound=Hashable)


@dataclasses.dataclass(eq=False)
class _Node:
    """A value in the document."""

    value: Any
    parent: "_Node | None" = None
    key: str = ""
    nesting: int = 0
    children: dict[str, "_Node"] = dataclasses.field(default_factory=dict)
    base: str | None = None  # the URI that its reference is relative to; None unless it is a schema
    target: "_Node | None" = None

    def subschemas(self, *, definitions: bool) -> Iterator["_Node"]:
        if not isinstance(self.value, dict):
            return
        for key, child in self.children.items():
            if key in _DEFINITIONS and not definitions:
                continue
            if key in _BY_NAME or (key in _IN_PLACE and isinstance(child.value, list)):
                yield from child.children.values()
            elif key in _IN_PLACE:
                yield child

    def text(self, key: str) -> str | None:
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return value if isinstance(value, str) else None


def json_rule(schema: dict[str, Any]) -> str:
    """Returns the Lark expression for a schema. Raises `InputError` if the schema is over a limit."""
    own = json.loads(json.dumps(schema)) | {"x-guidance": dict(_JSON_OPTIONS)}
    resolve_references(own)
    return f"%json {json.dumps(own)}"


def resolve_references(schema: dict[str, Any]) -> None:
    """Rewrites the references in place and removes the ids. Raises `InputError` if the schema is over a limit."""
    nodes = _all_nodes(schema)
    try:
        used = _Resolver(nodes[0]).link()
        depth = _depth([node for node in nodes if node in used])
        pointers = {target: _pointer(target) for target in {node.target for node in used} if target}
    except ValueError as error:
        if isinstance(error, InputError):
            raise
        raise InputError(f"json_schema has an $id or a $ref that is not a URI: {error}") from error
    if depth > MAX_DEPTH:
        raise InputError(f"json_schema is up to {depth} levels deep through $ref, and the limit is {MAX_DEPTH}")
    for node in used:
        _check_patterns(node)
    for node in nodes:
        if node.base is None:
            continue
        for key in ("$id", "id") if node in used else ("$id", "id", "$ref"):
            if node.text(key) is not None:
                del node.value[key]
        if node.target:
            node.value["$ref"] = pointers[node.target]


def _check_patterns(schema: _Node) -> None:
    by_pattern = schema.children.get("patternProperties")
    patterns = [schema.text("pattern") or "", *(by_pattern.children if by_pattern else ())]
    longest = max(map(len, patterns))
    if longest > MAX_PATTERN_LENGTH:
        raise InputError(f"json_schema has a pattern of {longest} characters, and the limit is {MAX_PATTERN_LENGTH}")


def _all_nodes(schema: dict[str, Any]) -> list[_Node]:
    """Returns a node for every value in the schema, parents before their children."""
    nodes = [_Node(schema)]
    for node in nodes:  # The list grows as it is read.
        if node.nesting > MAX_NESTING:
            raise InputError(f"json_schema is nested more than {MAX_NESTING} levels deep")
        if isinstance(node.value, dict | list):
            items = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
            node.children = {str(key): _Node(value, node, str(key), node.nesting + 1) for key, value in items}
            nodes.extend(node.children.values())
    return nodes


class _Resolver:
    def __init__(self, root: _Node) -> None:
        self._root = root
        self._id_key = "id" if "draft-04" in (root.text("$schema") or "") else "$id"
        self._named = {("/", ""): root}  # by URI and anchor
        self._register(root, "/")

    def link(self) -> set[_Node]:
        """Returns the schemas that can be reached from the root, and sets the target of each one's reference."""
        used: set[_Node] = set()
        pending = [self._root]
        while pending:
            node = pending.pop()
            if node in used:
                continue
            used.add(node)
            pending.extend(node.subschemas(definitions=False))
            node.target = self._find(node)
            if node.target:
                pending.append(node.target)
        return used

    def _register(self, top: _Node, outer_base: str) -> None:
        """Marks `top` and its subschemas as schemas, and notes their ids and anchors."""
        pending = [(top, outer_base)]
        while pending:
            node, base = pending.pop()
            if node.base is not None:
                continue
            node.base, old_style_anchor = _split(base, node.text(self._id_key) or node.text("$id") or "")
            if node.base != base:
                self._named.setdefault((node.base, ""), node)
            for anchor in (old_style_anchor, node.text("$anchor")):
                if anchor:
                    self._named.setdefault((node.base, anchor), node)
            pending.extend((child, node.base) for child in node.subschemas(definitions=True))

    def _find(self, node: _Node) -> _Node | None:
        reference = node.text("$ref")
        if reference is None:
            return None
        uri, fragment = _split(node.base or "/", reference)
        if (uri, "") not in self._named and uri.startswith(_METASCHEMAS):
            node.value["$ref"] = f"{uri}#{quote(fragment, safe='/$')}"
            return None
        anchor, *steps = fragment.split("/")
        target = self._named.get((uri, anchor))
        for step in steps:
            if target:
                uri = target.base or uri
                target = target.children.get(step.replace("~1", "/").replace("~0", "~"))
        if target is None:
            raise InputError(f"json_schema has a $ref to nothing in the schema: {reference}")
        self._register(target, uri)  # A pointer may lead outside the keywords, as OpenAPI's #/components does.
        return target


def _split(base: str, reference: str) -> tuple[str, str]:
    """Returns a reference's absolute URI and its decoded fragment."""
    path, _, fragment = reference.partition("#")
    return _limited(urljoin(base, path) if path else base), unquote(fragment)


def _pointer(node: _Node) -> str:
    pointer = ""
    while node.parent:
        step = _limited(node.key).replace("~", "~0").replace("/", "~1")
        pointer = _limited(f"/{quote(step, safe='$')}{pointer}")
        node = node.parent
    return f"#{pointer}"


def _limited(uri: str) -> str:
    if len(uri) > MAX_URI_LENGTH:
        raise InputError(f"json_schema has an $id, or a path to a $ref's target, of over {MAX_URI_LENGTH} characters")
    return uri


def _depth(schemas: list[_Node]) -> int:
    """Bounds llguidance's recursion, which enters each target once. `schemas` has parents before children."""
    heights: dict[_Node, int] = {}
    targets: dict[_Node, set[_Node]] = {}  # of the references in and below a schema
    for node in reversed(schemas):
        heights[node] = 1
        targets[node] = {node.target} if node.target else set()
        for child in node.subschemas(definitions=False):
            heights[node] = max(heights[node], heights[child] + 1)
            targets[node] |= targets[child]
    graph = {node.target: targets[node.target] for node in schemas if node.target}
    return heights[schemas[0]] + longest_path_bound(graph, heights)


def longest_path_bound(graph: Mapping[_V, set[_V]], weights: Mapping[_V, int], hubs: int = 3) -> int:
    """Returns an upper bound, in about linear time, on the heaviest path that visits no vertex twice.

    It is exact without cycles. With them the exact answer is NP-hard, so a path may count all of a cycle's vertices.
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
    """Yields the strongly connected components, each after those that it leads to (Kosaraju's algorithm)."""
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
