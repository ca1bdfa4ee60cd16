"""Reads tool calls, in either of Qwen's formats, and writes the schema that forces some.

    <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>                         Qwen3, Qwen2.5 and Hermes
    <tool_call><function=f><parameter=x>1</parameter></function></tool_call>            Qwen3-Coder

A marker inside a JSON string or a parameter's value is text.
"""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from spectre_jax.core.completion import ToolCall

CALL, END_CALL = "<tool_call>", "</tool_call>"
Tools = Mapping[str, Mapping[str, Any]]  # the schema of each tool's arguments, by its name

# A JSON string can't hold a line break, so one ends a string that the model forgot to close.
_JSON_BLOCK = re.compile(rf'(?:"(?:[^"\\\n]++|\\.)*+["\n]|[^"<]++|<(?!{END_CALL[1:]}))*+{END_CALL}', re.DOTALL)
_XML_START = re.compile(rf"\s*{CALL}\s*<function=([^>]+)>")
_XML_END = re.compile(rf"</function>\s*{END_CALL}")
_PARAMETER = re.compile(r"\s*<parameter=([^>]+)>(.*?)</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Its template shows the model these.
_MOST_SUBSCHEMAS = 64  # looked at to find a parameter's types


def block_length(text: str, *, last: bool) -> int:
    """Of the call that `text` starts with, or 0 if that has not ended."""
    if END_CALL not in text:
        return 0
    if end := _XML_END.search(text) if _XML_START.match(text) else _JSON_BLOCK.match(text):
        return end.end()
    return text.index(END_CALL) + len(END_CALL) if last else 0


def read_block(block: str, tools: Tools) -> list[ToolCall]:
    """Empty unless it is well formed, and calls a tool on offer."""
    start = _XML_START.match(block)
    if not start:
        return read_array(f"[{block.partition(CALL)[2].removesuffix(END_CALL)}]", tools)
    name, end = start[1].strip(), _XML_END.search(block)
    if name not in tools or not end:
        return []
    inside, position, arguments = block[start.end() : end.start()].strip(), 0, {}
    while parameter := _PARAMETER.match(inside, position):
        key, text = parameter[1].strip(), parameter[2].removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(text, _types_of(key, tools[name]))
        position = parameter.end()
    return [_call(name, arguments)] if position == len(inside) else []


def read_array(array: str, tools: Tools) -> list[ToolCall]:
    """Empty unless each item is a well-formed call of a tool on offer."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        calls = [(call["name"], call.get("arguments", {})) for call in json.loads(array)]
        if all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
            return [_call(*call) for call in calls]
    return []


def calls_schema(tools: Tools, *, several: bool) -> dict[str, Any]:
    """Of a JSON array of calls, with at least one."""
    calls = []
    for index, (name, parameters) in enumerate(tools.items()):
        # With an $id of its own, a schema's "#/$defs/..." references still point into it when it is nested.
        own = parameters or {"additionalProperties": False}
        arguments = {"$id": f"https://tools.invalid/{index}", "type": "object", **own}
        properties = {"name": {"const": name}, "arguments": arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if several else {"maxItems": 1})


def _call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _typed(text: str, types: set[str]) -> Any:
    """What the text says as JSON, if the schema allows a value of that type. Otherwise the text."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
        if "string" not in types or _TYPE_NAMES.get(type(value)) in types:
            return value if not isinstance(value, str) else text
    return text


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
