"""Recognises the JSON schemas that can't overwhelm llguidance, and so need not be compiled in a dry run.

References, unions, patterns and bounds can each make a short schema costly. Without them, its size bounds its cost.
"""

import json
from typing import Any

# The cost grows with the square of an object's properties. At these limits it is under a second and 100 MB.
MAX_ITEMS = 2500  # subschemas, listed values and required names together
MAX_CHARACTERS = 64 * 2**10
_MAX_DEPTH = 8
_MAX_STRING_LENGTH = 128
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")
_KEYWORDS = {"type", "properties", "required", "additionalProperties", "items", "enum", "const", "title", "description"}


def is_plain(text: str) -> bool:
    pending: list[tuple[Any, int]] = [(json.loads(text), 1)]
    values = 0
    for schema, depth in pending:  # The list grows as it is read.
        if not isinstance(schema, dict) or not schema.keys() <= _KEYWORDS or depth > _MAX_DEPTH:
            return False
        properties, required, listed = schema.get("properties", {}), schema.get("required", []), schema.get("enum", [])
        if not (isinstance(properties, dict) and isinstance(required, list) and isinstance(listed, list)):
            return False
        if schema.get("type", "object") not in _TYPES or not isinstance(schema.get("additionalProperties", True), bool):
            return False
        if not all(map(_is_short, [*properties, *required, *listed, schema.get("const")])):
            return False
        values += len(listed) + len(set(required) - properties.keys())
        pending += [(each, depth + 1) for each in properties.values()]
        if "items" in schema:
            pending.append((schema["items"], depth + 1))
    return len(pending) + values <= MAX_ITEMS and len(text) <= MAX_CHARACTERS


def _is_short(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= _MAX_STRING_LENGTH
    return value is None or (isinstance(value, int) and abs(value) < 2**32)
