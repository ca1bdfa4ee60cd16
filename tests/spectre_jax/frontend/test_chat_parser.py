import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spectre_jax.core.completion import ToolCall
from spectre_jax.frontend.chat_parser import ChatFormat, ChatParser, Parts

TOOLS = {"add": {}, "now": {}}
QWEN, R1, FORCED = ChatFormat("optional", TOOLS), ChatFormat("begun"), ChatFormat("begun", TOOLS, forced=True)
ADD = '<tool_call>\n{"name": "add", "arguments": {"a": "é"}}\n</tool_call>'
NOW = '<tool_call>{"name": "now"}</tool_call>'
CALLS = [ToolCall("add", '{"a": "é"}'), ToolCall("now", "{}")]


def parse(expected, *pieces):
    parser = ChatParser(expected)
    parts = [*(parser.feed(piece, last=False) for piece in pieces[:-1]), parser.feed(pieces[-1], last=True)]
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
    ],
)
def test_coders_parameter_is_typed_by_the_tools_schema(schema, written, meant):
    expected = ChatFormat(tools={"f": {"properties": {"x": schema}, "$defs": {"zip": {"type": "string"}}}})
    parameters = f"<parameter=x>\n{written}\n</parameter>\n<parameter=other>2</parameter>"
    text = f"So:\n\n<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>"
    call = ToolCall("f", json.dumps({"x": meant, "other": "2"}))
    assert parse(expected, *text) == parse(expected, text) == Parts("", "So:", [call])


@pytest.mark.parametrize(
    "inside", ["<function=other></function>", "<function=add><parameter=a>1</function>", "<function=add>"]
)
def test_malformed_coder_call_stays_as_text(inside):
    text = f"<tool_call>{inside}</tool_call>"
    assert parse(QWEN, *text) == Parts("", text)


def test_call_that_is_cut_off_stays_as_text():
    for end in range(1, len(ADD)):
        assert parse(QWEN, *f"So:\n{ADD[:end]}") == Parts("", f"So:\n{ADD[:end]}")


def test_text_is_not_held_back_once_it_is_no_marker():
    parser = ChatParser(QWEN)
    assert [parser.feed(piece, last=False).content for piece in ("a\n<to", "y")] == ["a", "\n<toy"]


@given(
    words=st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "</tool_call>", NOW, *'\n <a"\\'])),
    width=st.integers(1, 12),
    expected=st.sampled_from([QWEN, R1, FORCED]),
)
def test_any_text_parses_the_same_in_pieces(words, width, expected):
    text = "".join(words)
    pieces = [text[start : start + width] for start in range(0, len(text), width)]
    assert parse(expected, *pieces, "") == parse(expected, text)
