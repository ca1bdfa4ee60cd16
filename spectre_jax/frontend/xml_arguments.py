"""Reads the `<parameter=...>` tags of a Qwen3-Coder call, and types their values by the tool's schema."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from spectre_jax.grammar.tool_calls import NULLS, bare_string

PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_TAG = re.compile(rf"{PARAMETER}([^<>]+)>")
_STRICT_TAG = re.compile(rf"\n{_TAG.pattern}")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Its template shows the model these.
_MOST_SUBSCHEMAS = 64  # looked at to find a parameter's types


def read_arguments(inside: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """A value ends at the next parameter, with or without its closing tag.

    A tag within a line of a value is text, unless it names a parameter of the tool that has not been given yet.
    """
    tags: list[re.Match[str]] = []
    given: set[str] = set()
    previous_end = 0
    for tag in _TAG.finditer(inside):
        key, before = tag[1].strip(), inside[previous_end : tag.start()].rstrip(" \t")
        is_awaited = key not in given and _follow(schema, ["properties", key]) is not None
        if not tags or is_awaited or before.endswith(("\n", _END_PARAMETER)):
            tags.append(tag)
            given.add(key)
        previous_end = tag.end()
    if not tags and inside.strip():
        raise ValueError("a parameter's tag is unfinished")
    arguments = {}
    for tag, end in zip(tags, [*(tag.start() for tag in tags[1:]), len(inside)], strict=False):
        key, text = tag[1].strip(), inside[tag.end() : end]
        if text.rstrip().endswith(_END_PARAMETER):
            text = text.rstrip().removesuffix(_END_PARAMETER)
        arguments[key] = _typed(text.removeprefix("\n").removesuffix("\n"), _types_of(key, schema))
    return arguments


def read_strict_arguments(inside: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Reads exactly what `call_rules` let the model write."""
    _, *pieces = _STRICT_TAG.split(inside.removesuffix("\n"))
    arguments: dict[str, Any] = {}
    for key, written in zip(pieces[::2], pieces[1::2], strict=True):
        text = written.removesuffix(f"\n{_END_PARAMETER}").removeprefix("\n")
        if bare := bare_string(schema, _follow(schema, ["properties", key])):
            arguments[key] = None if bare.nullable and text in NULLS and text not in (bare.choices or ()) else text
        else:
            arguments[key] = json.loads(text)
    return arguments


def _typed(text: str, types: set[str]) -> Any:
    """What the text says, if the schema allows a value of that type. Otherwise nothing that was written is lost."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        value = _parsed(text.strip(), types)
        written = json.dumps(value, allow_nan=False)
        if _TYPE_NAMES.get(type(value)) in types:
            return value
        is_changed = isinstance(value, str) or (type(value) in (int, float) and written != text.strip())  # as 1.10 is
        if "string" not in types and not is_changed:
            return value
    return text


def _parsed(text: str, types: set[str]) -> Any:
    """JSON, or else Python's spelling of a value that can't be meant as a string."""
    try:
        return json.loads(_PYTHON_WORDS.get(text, text))
    except ValueError:
        if not types or "string" in types:
            raise
    if text.lower() in ("true", "false", "null"):
        return json.loads(text.lower())
    if text.startswith(("[", "(", "{")):
        return json.loads(json.dumps(ast.literal_eval(text)))
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def _types_of(key: str, schema: Mapping[str, Any]) -> set[str]:
    """The types that a parameter may have, through unions and references. One that the tool lacks is a string."""
    pending, types = [_follow(schema, ["properties", key])], set[str]()
    if pending == [None]:
        return {"string"}
    for _, each in zip(range(_MOST_SUBSCHEMAS), pending, strict=False):  # The list grows as it is read.
        if not isinstance(each, dict):
            continue
        types.update(name for name in _listed(each.get("type")) if isinstance(name, str))
        types.update(_TYPE_NAMES.get(type(value), "string") for value in _listed(each.get("enum", each.get("const"))))
        for union in ("anyOf", "oneOf", "allOf"):
            pending += _listed(each.get(union))
        if isinstance(reference := each.get("$ref"), str):
            pending.append(_follow(schema, reference.split("/")[1:]))
    return types | {"integer"} if "number" in types else types


def _follow(schema: Any, path: list[str]) -> Any:
    for step in path:
        schema = schema.get(step) if isinstance(schema, Mapping) else None
    return schema


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
