"""The Lark rules for the inside of a tool call, which hold a strict tool's arguments to its schema.

In Qwen3-Coder's XML a string is bare text, which a JSON schema can't describe. So plain strings and their enums get
rules of their own, and every other value is written as JSON. A tool that doesn't fit XML at all is called in JSON.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from spectre_jax.grammar.schema_limits import json_rule

Tools = Mapping[str, Mapping[str, Any]]  # the schema of each tool's arguments, by its name
FUNCTION = "<function="
NULLS = ("null", "None")  # Qwen3-Coder's template shows the model Python's word.

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_FLAT_KEYWORDS = _ANNOTATIONS | {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_MOST_STEPS = 3  # through references and unions, to find a parameter's string
_TAG_NAME = re.compile(r"[^<>\s]+")
_XML_TERMINALS = r"""
ANY: /(?s:.*)/
VALUE: /(\n(?s:.*))?/ & ~/(?s:.*)\n(<\/parameter>|<parameter=|<\/function>)(?s:.*)/
VALUE_CLOSED: VALUE "\n</parameter>"
VALUE_THEN_NEXT: VALUE "\n<parameter="
VALUE_THEN_END: VALUE "\n</function>"
UNCHECKED: (ANY & ~/(?s:.*)(<function=|<tool_call>|\n<\/function>)(?s:.*)/) "\n</function>"
"""


class BareString(NamedTuple):
    """A parameter that is written without quotes."""

    choices: tuple[str, ...] | None  # None is any string
    nullable: bool


def calls_schema(tools: Tools, checked: Collection[str]) -> dict[str, Any]:
    """Returns the schema of one call in JSON. Tools that aren't `checked` take any object."""
    calls = []
    for index, (name, parameters) in enumerate(tools.items()):
        if name in checked:
            calls.append(_call_schema({"const": name}, _arguments_schema(parameters, index)))
    if unchecked := [name for name in tools if name not in checked]:
        calls.append(_call_schema({"enum": unchecked}, {"type": "object"}))
    return {"anyOf": calls}


def call_rules(tools: Tools, strict: Collection[str], *, xml: bool) -> str:
    """Returns rules that define `body`, the text between the markers, and with `xml` `function`, after `FUNCTION`."""
    tagged = {
        name: schema
        for name, schema in tools.items()
        if xml and _TAG_NAME.fullmatch(name) and (name not in strict or _is_flat(schema))
    }
    bodies: list[str] = []
    rules: list[str] = []
    if others := {name: schema for name, schema in tools.items() if name not in tagged}:
        bodies.append(json_rule(calls_schema(others, strict)))
    if tagged:
        bodies.append(f'"{FUNCTION}" function')
        functions = []
        for index, (name, schema) in enumerate(tagged.items()):
            functions.append(f"{_literal(name + '>')} {f'tool{index}_0' if name in strict else 'UNCHECKED'}")
            rules += _parameter_rules(f"tool{index}", schema) if name in strict else ()
        rules += [f"function: {' | '.join(functions)}", _XML_TERMINALS]
    return "\n".join([f"body: {' | '.join(bodies)}", *rules])


def bare_string(tool: Mapping[str, Any], schema: Any, steps: int = _MOST_STEPS) -> BareString | None:
    """Describes a parameter of `tool` that is written without quotes. Returns None for one that is written as JSON."""
    if not isinstance(schema, Mapping) or not steps:
        return None
    keywords = schema.keys() - _ANNOTATIONS
    if keywords == {"$ref"} and (path := re.fullmatch(r"#/(\$defs|definitions)/(\w+)", str(schema["$ref"]))):
        table = tool.get(path[1])
        return bare_string(tool, table.get(path[2]), steps - 1) if isinstance(table, Mapping) else None
    if keywords == {"anyOf"} and isinstance(branches := schema["anyOf"], list):
        others = [branch for branch in branches if branch != {"type": "null"}]
        inner = bare_string(tool, others[0], steps - 1) if len(others) == 1 else None
        return inner and BareString(inner.choices, inner.nullable or len(branches) > 1)
    types = schema.get("type", ["string", "null"])
    if types not in ("string", ["string"], ["string", "null"], ["null", "string"]):
        return None
    if keywords == {"type"}:
        return BareString(None, "null" in types)
    if keywords - {"type"} not in ({"enum"}, {"const"}):
        return None
    listed = schema.get("enum", [schema.get("const")])
    choices = tuple(each for each in listed if each is not None) if isinstance(listed, list) else ()
    if not choices or not all(isinstance(each, str) and "\n" not in each and each[:1] != "<" for each in choices):
        return None
    return BareString(choices, "null" in types and None in listed)


def _call_schema(name: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    properties = {"name": name, "arguments": arguments}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _arguments_schema(parameters: Mapping[str, Any], index: int) -> dict[str, Any]:
    # With an $id of its own, a schema's "#/$defs/..." references still point into it when it is nested.
    return {
        "$id": f"https://tools.invalid/{index}",
        "type": "object",
        **(parameters or {"additionalProperties": False}),
    }


def _is_flat(schema: Mapping[str, Any]) -> bool:
    """Tells whether the arguments are valid as soon as each listed property is, so each can have its own rule."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.keys() <= _FLAT_KEYWORDS
        and schema.get("type", "object") == "object"
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(_TAG_NAME.fullmatch(key) and isinstance(each, dict) for key, each in properties.items())
        and all(isinstance(key, str) and key in properties for key in required)
        and (bool(properties) or not schema or schema.get("additionalProperties") is False)
    )


def _parameter_rules(stem: str, tool: Mapping[str, Any]) -> Iterator[str]:
    """Yields a strict tool's rules. `STEM_i` matches the rest of a call from its ith parameter on.

    `STEM_i_named` matches the same after `<parameter=`. Bare text may lack its `</parameter>`, as in any other call.
    """
    properties, required = tool.get("properties", {}), set(tool.get("required", ()))
    last_required = max((index for index, key in enumerate(properties) if key in required), default=-1)
    for index, (key, schema) in enumerate(properties.items()):
        here, after = f"{stem}_{index}", f"{stem}_{index + 1}"
        has_next, bare = index + 1 < len(properties), bare_string(tool, schema)
        if bare and bare.choices is None:
            values = [f"VALUE_CLOSED {after}"]
            values += [f"VALUE_THEN_NEXT {after}_named"] * has_next + ["VALUE_THEN_END"] * (index >= last_required)
        elif bare and bare.choices:
            words = (*bare.choices, *(NULLS if bare.nullable else ()))
            values = [_literal(f"\n{word}\n</parameter>") + f" {after}" for word in words]
        else:
            values = [rf'"\n" {json_rule(_property_schema(tool, key))} "\n</parameter>" {after}']
        skipped = f" | {after}_named" if has_next and key not in required else ""
        yield f"{here}_named: {_literal(key + '>')} ({' | '.join(values)}){skipped}"
        yield rf'{here}: "\n<parameter=" {here}_named' + (r' | "\n</function>"' if index > last_required else "")
    yield rf'{stem}_{len(properties)}: "\n</function>"'


def _property_schema(tool: Mapping[str, Any], key: str) -> dict[str, Any]:
    schema = tool["properties"][key]
    if '"$ref"' not in json.dumps(schema):
        return schema
    step = quote(key.replace("~", "~0").replace("/", "~1"))
    return {"$ref": f"#/$defs/tool/properties/{step}", "$defs": {"tool": _arguments_schema(tool, 0)}}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
