"""Finds and reads tool calls, in either of Qwen's formats, with the slips that models make in them.

    <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>                         Qwen3, Qwen2.5 and Hermes
    <tool_call><function=f><parameter=x>1</parameter></function></tool_call>            Qwen3-Coder

Any one tag may be missing. A marker inside a JSON string is text, and so is one in a parameter's value, unless the tags
around it show that the value has ended. What is found in a text is also found in any longer one, so that streams agree.
"""

import ast
import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from spectre_jax.core.completion import ToolCall
from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint
from spectre_jax.grammar.source import call_constraint
from spectre_jax.grammar.tool_calls import FUNCTION, NULLS, Tools, bare_string, calls_schema

CALL, END_CALL = "<tool_call>", "</tool_call>"
_END_FUNCTION = "</function>"
_JSON_START = '{"name"'
OPENERS = (CALL, FUNCTION, _JSON_START)

# A JSON string can't hold a line break, so one ends a string that the model forgot to close.
_JSON_BLOCK = re.compile(
    rf'(?:"(?:[^"\\\n]++|\\.)*+["\n]|[^"<]++|<(?!/?tool_call>))*+(?:(?P<closer>{END_CALL})|(?={CALL}))', re.DOTALL
)
_JSON_NAME = re.compile(rf'{_JSON_START}: ?"([^"\n]*)"')
_HEADER = re.compile(rf"{FUNCTION}([^<>\n]*+)(>?)")
_GAP = r"\s{0,32}"
_LONGEST_END = 128  # characters that a match of `_XML_END` can depend on
_XML_END = re.compile(
    rf"</parameter>{_GAP}(?:{_END_FUNCTION}|(?={END_CALL}|{CALL}|{FUNCTION}))"
    rf"|{_END_FUNCTION}(?={_GAP}(?:{END_CALL}|{CALL}|{FUNCTION}))"
    rf"|(?=(?:{END_CALL}{_GAP})?{CALL}{_GAP}{FUNCTION})"
)
_STRICT_XML_END = re.compile(rf"\n{_END_FUNCTION}")

_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_TAG = re.compile(rf"{_PARAMETER}([^<>]+)>")
_STRICT_TAG = re.compile(rf"\n{_TAG.pattern}")
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Qwen3-Coder's template writes these.
_MOST_SUBSCHEMAS = 64  # that are searched for a parameter's types


@dataclasses.dataclass(frozen=True)
class Offer:
    """The tools that may be called."""

    tools: Tools = dataclasses.field(default_factory=dict)
    strict: frozenset[str] = frozenset()  # the names of the tools whose arguments a grammar holds to their schema
    xml: bool = False  # whether that grammar has the model write its calls in XML

    @functools.cached_property
    def constraint(self) -> Constraint:
        return call_constraint(self.tools, self.strict, xml=self.xml)


class Block(NamedTuple):
    """The first `length` characters of a text, and the calls in them. With no calls, they are ordinary text."""

    length: int
    calls: tuple[ToolCall, ...] = ()
    closed: bool = True  # If not, `END_CALL` may follow.


class Ending(NamedTuple):
    """Says whether an answer has ended, and how."""

    last: bool = False
    cut: bool = False  # The model didn't end the text itself, so what it left open is unfinished.


_TEXT = Block(1)  # The opener begins no call.


def check_function(function: Any) -> Any:
    """Returns a tool's `function` unchanged, or raises `InputError` if it is malformed."""
    match function:
        case {"name": str()} if isinstance(function.get("parameters") or {}, Mapping):
            return function
    raise InputError('a tool is {"type": "function", "function": {"name": ..., "parameters": a JSON schema}}')


def schemas_by_name(functions: Iterable[Mapping[str, Any]]) -> Tools:
    return {function["name"]: function.get("parameters") or {} for function in functions}


def find_block(text: str, offer: Offer, ending: Ending, searched: int = 0) -> Block | None:
    """Returns the block at the start of `text`, which begins with one of `OPENERS`, or None if it needs more text.

    An earlier call found no end in the first `searched` characters.
    """
    if text.startswith(_JSON_START):
        return _unopened_json(text, offer, ending)
    inside = text.removeprefix(CALL).lstrip()
    start = len(text) - len(inside)
    if inside.startswith(FUNCTION):
        return _xml(text, start, offer, ending, searched)
    if inside.startswith(("{", "[")):
        return _json(text, start, offer.tools, ending)
    return None if FUNCTION.startswith(inside) and not ending.last else _TEXT


def read_json_calls(text: str, tools: Tools) -> tuple[ToolCall, ...]:
    """Reads one call or several. Returns none of them unless each is a well-formed call of a tool on offer."""
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        items = json.loads(text if text.lstrip().startswith("[") else f"[{text}]")
        calls = [(call["name"], _json_arguments(call)) for call in items]
        if all(name in tools and isinstance(arguments, dict) for name, arguments in calls):
            return tuple(_call(*call) for call in calls)
    return ()


def forced_schema(tools: Tools, *, several: bool) -> dict[str, Any]:
    """Returns the schema of a JSON array with at least one call."""
    return {"type": "array", "items": calls_schema(tools, tools), "minItems": 1} | ({} if several else {"maxItems": 1})


def _json(text: str, start: int, tools: Tools, ending: Ending) -> Block | None:
    has_marker = text.find(CALL[1:], start) >= 0  # Either one. Looking is much quicker than matching.
    if has_marker and (block := _JSON_BLOCK.match(text, start)) and block["closer"]:
        return Block(block.end(), read_json_calls(text[start : block.start("closer")], tools))
    if not (ending.last or (has_marker and block)):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        _, end = json.JSONDecoder().raw_decode(text, start)
        if not ending.cut or (has_marker and block):
            return Block(end, read_json_calls(text[start:end], tools))
    return Block(start + len(_JSON_START) if text.startswith(_JSON_START, start) else start)


def _unopened_json(text: str, offer: Offer, ending: Ending) -> Block | None:
    """Reads a JSON call with no opening marker. It is one only if the closing marker is on its line or the next."""
    line, _, rest = text.partition("\n")
    name = _JSON_NAME.match(line)
    if name and (name[1] not in offer.tools or name[1] in offer.strict):  # No grammar has checked it.
        return _TEXT
    if END_CALL in line or rest.lstrip().startswith(END_CALL):
        inside = text[: text.index(END_CALL)]
        calls = read_json_calls(inside, offer.tools) if name and not inside.count(CALL) else ()
        is_checked = not any(call.name in offer.strict for call in calls)
        return Block(len(inside) + len(END_CALL), calls) if calls and is_checked else _TEXT
    return None if END_CALL.startswith(rest.lstrip()) and not ending.last else _TEXT


def _xml(text: str, start: int, offer: Offer, ending: Ending, searched: int) -> Block | None:
    header = _HEADER.match(text, start)
    assert header
    name, inside = header[1].strip(), text[header.end() :].lstrip()
    tags = (_PARAMETER, _END_FUNCTION, END_CALL)
    if not inside.startswith(tags):
        may_follow = any(tag.startswith(inside) for tag in tags) if header[2] else header.end() == len(text)
        return None if may_follow and not ending.last else _TEXT
    is_strict = name in offer.strict
    is_known = name in offer.tools and (offer.xml or not is_strict)
    if not header[2] or not (start or is_known):
        return _TEXT

    if not inside.startswith(_PARAMETER):
        end = len(text) - len(inside.removeprefix(_END_FUNCTION))
    elif found := (_STRICT_XML_END if is_strict else _XML_END).search(text, max(header.end(), searched - _LONGEST_END)):
        end = found.end()
    elif not ending.last:
        return None
    elif ending.cut:
        return Block(len(text))
    elif _END_FUNCTION in inside:
        end = text.rindex(_END_FUNCTION) + len(_END_FUNCTION)
    else:
        end = text.rindex(END_CALL) if END_CALL in inside else len(text)
    if is_known:
        read = _read_strict_arguments if is_strict else _read_arguments
        with contextlib.suppress(ValueError, RecursionError):
            arguments = read(text[header.end() : end].removesuffix(_END_FUNCTION), offer.tools[name])
            return Block(end, (_call(name, arguments),), closed=False)
    return Block(end)


def _json_arguments(call: dict[str, Any]) -> Any:
    """Returns a call's arguments, which some models write as JSON text, or under Llama's name for them."""
    arguments = call.get("arguments", call.get("parameters"))
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    return {} if arguments is None else arguments


def _call(name: str, arguments: dict[str, Any]) -> ToolCall:
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _read_arguments(inside: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the parameters of an XML call. A value ends at the next parameter, with or without its closing tag.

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


def _read_strict_arguments(inside: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Reads the parameters of a strict tool's XML call, in exactly the form that `call_rules` allows."""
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
    """Parses a parameter's text as a value of one of `types`. Failing that, it picks a reading that loses nothing."""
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
    """Parses JSON. For a parameter that can't be a string, it accepts Python's spelling too."""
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
    """Returns the types that a parameter may have, through unions and references. An unknown parameter is a string."""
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
