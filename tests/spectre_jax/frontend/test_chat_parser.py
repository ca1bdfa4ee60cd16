import dataclasses
import itertools
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from spectre_jax.core.completion import ToolCall
from spectre_jax.frontend.chat_parser import ChatFormat, ChatParser, Parts
from spectre_jax.frontend.tool_calls import Offer

TOOLS = Offer({"add": {}, "now": {}})
QWEN, R1, FORCED = ChatFormat("optional", TOOLS), ChatFormat("begun"), ChatFormat("begun", TOOLS, forced=True)
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'
NOW = '<tool_call>{"name": "now"}</tool_call>'
CALLS = [ToolCall("add", '{"a": "é"}'), ToolCall("now", "{}")]


def parse(expected, *pieces, cut=False):
    parser = ChatParser(expected)
    parts = [*(parser.feed(piece, last=False) for piece in pieces[:-1]), parser.feed(pieces[-1], last=True, cut=cut)]
    return Parts(
        "".join(part.reasoning for part in parts),
        "".join(part.content for part in parts),
        [call for part in parts for call in part.calls],
    )


@pytest.mark.parametrize(
    ("expected", "text", "parts"),
    [
        (QWEN, "<think>\na < b\n\nc\n</think>\n\nYes.\n", Parts("a < b\n\nc", "Yes.\n")),
        (QWEN, f"<think>\n\n</think>\n\nLet me see.\n{ADD}\n{NOW}\n", Parts("", "Let me see.", CALLS)),
        (QWEN, f"<think>\nUse {NOW}?\n</think>\n\n{ADD}\nDone.", Parts(f"Use {NOW}?", "\nDone.", CALLS[:1])),
        (QWEN, "\n<thin ice </think>", Parts("", "\n<thin ice </think>")),
        (QWEN, "<think>\nCut off\n</thi", Parts("Cut off\n</thi")),
        (R1, "Hm.\n</think>\n\nYes.", Parts("Hm.", "Yes.")),
        (ChatFormat(), f"\n<think>a</think>{ADD}", Parts("", f"\n<think>a</think>{ADD}")),
        (FORCED, 'Hm.</think>[{"name": "add", "arguments": {"a": "é"}}, {"name": "now"}]', Parts("Hm.", "", CALLS)),
        (FORCED, 'Hm.</think>[{"name": "a', Parts("Hm.", '[{"name": "a')),
    ],
)
def test_markers_may_be_split_at_any_offset(expected, text, parts):
    assert parse(expected, *text, "") == parts
    for offset in range(len(text) + 1):
        assert parse(expected, text[:offset], text[offset:]) == parts


@pytest.mark.parametrize(
    "inside",
    [
        *("", "null", "[]", '"add"', '{"name": "add"', '{"arguments": {}}', '{"name": ["add"]}', '{"name": "other"}'),
        *('{"name": "add", "arguments": 1}', '{"name": "add", "arguments": {"a": NaN}}'),
    ],
)
def test_malformed_call_stays_as_text(inside):
    text = f"So:\n<tool_call>\n{inside}\n</tool_call>\nThere."
    assert parse(QWEN, *text) == Parts("", text)


def test_marker_inside_a_json_string_is_text():
    arguments = json.dumps({"text": 'a \\" </tool_call> <tool_call> b\\'})
    text = f'<tool_call>{{"name": "add", "arguments": {arguments}}}</tool_call>\n{NOW}'
    assert parse(QWEN, *text) == parse(QWEN, text) == Parts("", "", [ToolCall("add", arguments), CALLS[1]])


@pytest.mark.parametrize("gap", ["", "\n"])
def test_call_with_an_unclosed_string_does_not_hide_the_next(gap):
    broken = f'<tool_call>{{"name": "add}}{gap}</tool_call>'
    assert parse(QWEN, *broken + NOW) == Parts("", broken, CALLS[1:])


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        ({"type": "integer"}, "1", 1),
        ({"type": "string"}, "1", "1"),
        ({"type": "string"}, "  a </tool_call> </parameter> b\n", "  a </tool_call> </parameter> b\n"),
        ({"type": "number"}, "-2.5", -2.5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a", {"b": null}]', ["a", {"b": None}]),
        ({"type": "integer"}, "many", "many"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"type": ["string", "number"]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"$ref": "#/properties/x"}, "3", 3),
        ({"type": "array"}, "['a', 'b']", ["a", "b"]),
        ({"type": "object"}, "{'a': (True, None)}", {"a": [True, None]}),
        ({"type": "array"}, "[open('x')]", "[open('x')]"),
        ({"type": "array"}, "[" * 300, "[" * 300),
        ({"type": "string"}, "['a', 'b']", "['a', 'b']"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "integer"}, "007", 7),
        ({"type": "number"}, "1.10", 1.1),
        ({"description": "a version"}, "1.10", "1.10"),
        ({}, "1e3", "1e3"),
        ({}, '{"a":1}', {"a": 1}),
        ({"type": "string"}, "Write <parameter=x> or <parameter=y>.", "Write <parameter=x> or <parameter=y>."),
        ({"type": "string"}, "<function>\n</function>\n</module>", "<function>\n</function>\n</module>"),
        ({"type": "string"}, f"{ADD}\nis a call.", f"{ADD}\nis a call."),
    ],
)
def test_coders_parameter_is_typed_by_the_tools_schema(schema, written, meant):
    expected = ChatFormat(offer=Offer({"f": {"properties": {"x": schema}, "$defs": {"zip": {"type": "string"}}}}))
    parameters = f"<parameter=x>\n{written}\n</parameter>\n<parameter=other>2</parameter>"
    text = f"So:\n\n<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>"
    call = ToolCall("f", json.dumps({"x": meant, "other": "2"}, ensure_ascii=False))
    assert parse(expected, *text) == parse(expected, text) == Parts("", "So:", [call])


@pytest.mark.parametrize(
    "inside", ["<function=other></function>", "<function=add>1</function>", "<function=add><parameter=a</function>"]
)
def test_malformed_coder_call_stays_as_text(inside):
    text = f"<tool_call>{inside}</tool_call>"
    assert parse(QWEN, *text) == Parts("", text)


def test_call_that_is_cut_off_stays_as_text():
    for end in range(1, len(ADD)):
        assert parse(QWEN, *f"So:\n{ADD[:end]}", cut=True) == Parts("", f"So:\n{ADD[:end]}")


def test_text_is_not_held_back_once_it_is_no_marker():
    parser = ChatParser(QWEN)
    assert [parser.feed(piece, last=False).content for piece in ("a\n<to", "y")] == ["a", "\n<toy"]


WEATHER = ChatFormat(
    "optional", Offer({"weather": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}})
)
OSLO = ToolCall("weather", '{"city": "Oslo", "days": 3}')
XML_LINES = [
    *("<tool_call>", "<function=weather>", "<parameter=city>", "Oslo", "</parameter>"),
    *("<parameter=days>", "3", "</parameter>", "</function>", "</tool_call>"),
]
XML = "\n".join(XML_LINES)
JSON = f'{{"name": "weather", "arguments": {OSLO.arguments}}}'


def assert_parsed(text, parts, expected=WEATHER, cut=False):
    assert parse(expected, text, cut=cut) == parse(expected, *text, "", cut=cut) == parts


@pytest.mark.parametrize("gap", ["\n", ""])
@pytest.mark.parametrize("count", [1, 2])
def test_coders_calls_survive_any_missing_tags(gap, count):
    for kept in itertools.product([True, False], repeat=5):
        dropped = {index for index, keep in zip((0, 4, 7, 8, 9), kept, strict=True) if not keep}
        call = gap.join(line for index, line in enumerate(XML_LINES) if index not in dropped)
        if count == 1 or not dropped >= {0, 7, 8}:  # Without those, the second call could be text in the first.
            assert_parsed(f"So:\n{gap.join([call] * count)}", Parts("", "So:", [OSLO] * count))


@pytest.mark.parametrize(
    "call",
    [
        f"<tool_call>\n{JSON}",
        f"{JSON}\n</tool_call>",
        f"<tool_call>[{JSON}]</tool_call>",
        f"<tool_call>{JSON.replace('arguments', 'parameters')}</tool_call>",
        f"<tool_call>{json.dumps({'name': 'weather', 'arguments': OSLO.arguments})}</tool_call>",
    ],
)
def test_json_call_survives_a_slip(call):
    assert_parsed(f"So:\n{call}", Parts("", "So:", [OSLO]))
    assert_parsed(f"{call}\n{call}\nDone.", Parts("", "\nDone.", [OSLO] * 2))


@pytest.mark.parametrize("call", [XML, f"<tool_call>\n{JSON}\n</tool_call>"])
def test_call_in_thinking_counts_only_if_the_model_ends_without_closing_it(call):
    assert_parsed(f"<think>\nUse <tool_call>.\n{call}\n{call}", Parts("Use <tool_call>.", "", [OSLO] * 2))
    assert_parsed(f"<think>\nHm.\n{call}\n</think>\n\nNo.", Parts(f"Hm.\n{call}", "No."))
    assert_parsed(f"<think>\nHm.\n{call}", Parts(f"Hm.\n{call}"), cut=True)


def test_coders_call_that_is_cut_off_stays_as_text():
    for end in range(1, XML.index("</function>") + len("</function>")):
        assert_parsed(XML[:end], Parts("", XML[:end]), cut=True)


@pytest.mark.parametrize("text", [f"Send {JSON}\nto it.", "Write <function=weather> first.", "Use <tool_call> here."])
def test_talk_of_calls_is_text_and_is_not_held_back(text):
    assert ChatParser(WEATHER).feed(text, last=False) == Parts("", text)


def test_markers_in_a_constrained_answer_are_text():
    answer = json.dumps({"example": "".join(XML_LINES)})
    assert_parsed(answer, Parts("", answer), dataclasses.replace(WEATHER, constrained=True))


@pytest.mark.parametrize("text", [f"{JSON}\n</tool_call>", XML.removeprefix("<tool_call>\n")])
def test_call_of_a_strict_tool_that_no_grammar_has_checked_is_text(text):
    assert_parsed(text, Parts("", text), ChatFormat(offer=Offer(WEATHER.offer.tools, frozenset(["weather"]))))


@settings(max_examples=500, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(
    words=st.lists(st.sampled_from(["<think>", "</think>", NOW, JSON, '{"name"', *XML_LINES, *'\n <a"\\{'])),
    width=st.integers(1, 12),
    expected=st.sampled_from([QWEN, R1, FORCED, WEATHER, dataclasses.replace(WEATHER, thinking="begun")]),
    cut=st.booleans(),
)
def test_any_text_parses_the_same_in_pieces(words, width, expected, cut):
    text = "".join(words)
    pieces = [text[start : start + width] for start in range(0, len(text), width)]
    assert parse(expected, *pieces, "", cut=cut) == parse(expected, text, cut=cut)
