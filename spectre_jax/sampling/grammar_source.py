"""Turns a JSON schema, a regular expression or an EBNF grammar into llguidance's Lark syntax."""

import dataclasses
import functools
import json

from llguidance import LLMatcher, gbnf_to_lark

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint
from spectre_jax.sampling.schema_refs import MAX_PATTERN_LENGTH, resolve_references

# Unbounded white space would let a model pad for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x09\x0A\x0D]{1,32}"}


@dataclasses.dataclass(frozen=True)
class CallSyntax:
    """Tool calls that the model may make in place of a constrained answer. A marker is a token's id, or else text."""

    names: tuple[str, ...]
    opening: int | str
    closing: int | str
    several: bool


def to_lark(constraint: Constraint) -> str:
    kind, text = constraint
    if kind == "json_schema":
        schema = json.loads(text) | {"x-guidance": dict(_JSON_OPTIONS)}
        resolve_references(schema)
        return f"start: %json {json.dumps(schema)}"
    if kind == "regex":
        if len(text) > MAX_PATTERN_LENGTH:
            raise InputError(f"regex has {len(text)} characters, and the limit is {MAX_PATTERN_LENGTH}")
        return json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
    try:
        return gbnf_to_lark.gbnf_to_lark(text)
    except Exception as error:  # The converter raises nothing narrower.
        raise InputError(f"ebnf is not a valid grammar: {error}") from error


@functools.lru_cache(maxsize=64)  # The samples of a prompt then share one string, which is sent to the engine once.
def framed(answer: str, *, after_thinking: bool, calls: CallSyntax | None) -> str:
    """The grammar of a whole output, given that of its answer."""
    gap = r"/\n{1,2}/?" if after_thinking else ""  # Models are trained to leave a blank line after their thinking.
    start = f"start: {gap} (@answer | calls)\n{_call_rules(calls)}" if calls else f"start: {gap} @answer"
    return json.dumps({"grammars": [{"lark_grammar": start}, {"name": "answer", "lark_grammar": answer}]})


def _call_rules(calls: CallSyntax) -> str:
    opening, closing = (
        f"<[{marker}]>" if isinstance(marker, int) else json.dumps(marker) for marker in (calls.opening, calls.closing)
    )
    properties = {"name": {"enum": calls.names}, "arguments": {"type": "object"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
        "x-guidance": _JSON_OPTIONS,
    }
    rules = [
        r'calls: call ("\n" call)*' if calls.several else "calls: call",
        rf'call: {opening} "\n" body "\n" {closing}',
        f"body: %json {json.dumps(schema)}",
    ]
    return "\n".join(rules)
