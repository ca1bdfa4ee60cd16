"""Turns a JSON schema, a regular expression or an EBNF grammar into llguidance's Lark syntax."""

import dataclasses
import functools
import json
from collections.abc import Collection
from typing import NamedTuple

from llguidance import LLMatcher, gbnf_to_lark

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint
from spectre_jax.grammar.schema_limits import MAX_PATTERN_LENGTH, json_rule
from spectre_jax.grammar.tool_calls import FUNCTION, Tools, call_rules

_TOOLS = "the schema of a tool"  # a kind of constraint, as errors name it
_START_OF_CALL = "start: body\n"


class Marker(NamedTuple):
    text: str
    token: int | None  # if the vocabulary has one for it


@dataclasses.dataclass(frozen=True)
class CallSyntax:
    """Tool calls that the model may make in place of a constrained answer, or within a free one."""

    inside: Constraint  # from `call_constraint`
    opening: Marker
    closing: Marker
    several: bool


def call_constraint(tools: Tools, strict: Collection[str], *, xml: bool) -> Constraint:
    """Returns the constraint on what goes between a tool call's markers."""
    schemas = {name: schema if name in strict else {} for name, schema in tools.items()}
    try:
        return Constraint(_TOOLS, json.dumps([schemas, sorted(strict), xml], allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{_TOOLS} is not valid JSON: {error}") from error


def to_lark(constraint: Constraint) -> str:
    kind, text = constraint
    if kind == "json_schema":
        return f"start: {json_rule(json.loads(text))}"
    if kind == _TOOLS:
        tools, strict, xml = json.loads(text)
        return _START_OF_CALL + call_rules(tools, set(strict), xml=xml)
    if kind == "regex":
        if len(text) > MAX_PATTERN_LENGTH:
            raise InputError(f"regex has {len(text)} characters, and the limit is {MAX_PATTERN_LENGTH}")
        return json.loads(LLMatcher.grammar_from_regex(text))["grammars"][0]["lark_grammar"]
    try:
        return gbnf_to_lark.gbnf_to_lark(text)
    except Exception as error:  # The converter raises nothing narrower.
        raise InputError(f"ebnf is not a valid grammar: {error}") from error


@functools.lru_cache(maxsize=64)  # The samples of a prompt then share one string, which is sent to the engine once.
def framed(answer: str | None, *, after_thinking: bool, calls: CallSyntax | None = None, call: str = "") -> str:
    """Builds the grammar of a whole output from the grammars of its `answer` and of the inside of a `call`.

    Without an answer's grammar, any text may come around the calls.
    """
    gap = r"/\n{1,2}/?" if after_thinking else ""  # Models are trained to leave a blank line after their thinking.
    if not calls:
        rules = [f"start: {gap} @answer"]
    elif answer is None:
        rules = _calls_within_text(calls, has_xml="\nfunction: " in call)
    else:
        rules = [
            f"start: {gap} (@answer | calls)",
            r'calls: call ("\n" call)*' if calls.several else "calls: call",
            rf'call: {_rule(calls.opening)} "\n" body "\n" {_rule(calls.closing)}',
        ]
    grammars = [{"lark_grammar": "\n".join([*rules, call.removeprefix(_START_OF_CALL)])}]
    return json.dumps({"grammars": grammars + ([] if answer is None else [{"name": "answer", "lark_grammar": answer}])})


def _calls_within_text(calls: CallSyntax, *, has_xml: bool) -> list[str]:
    """Returns rules for free text with calls. Every opener that the parser knows leads into a call's rules."""
    openings = "spelt" if calls.opening.token is None else f"spelt | TEXT? {_rule(calls.opening)}"
    rules = [
        "start: call* TEXT?",
        "TEXT: /(?s:.+)/",
        f"spelt[lazy]: TEXT? {json.dumps(calls.opening.text)}",
        rf'call: (({openings}) "\n" body{" | unopened function" * has_xml}) "\n" {_rule(calls.closing)}',
    ]
    return rules + [f'unopened[lazy]: TEXT? "{FUNCTION}"'] * has_xml


def _rule(marker: Marker) -> str:
    return json.dumps(marker.text) if marker.token is None else f"<[{marker.token}]>"
