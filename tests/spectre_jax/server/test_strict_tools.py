"""A strict tool's calls are valid by `jsonschema`, whatever the model would rather write."""

import json
import random

import jsonschema
import numpy as np
import openai
import pytest

from spectre_jax import SamplingParams
from spectre_jax.core.tree import ROOT, TokenTree
from spectre_jax.frontend.chat import Conversation
from spectre_jax.frontend.chat_parser import ChatParser
from spectre_jax.frontend.jobs import make_job
from spectre_jax.grammar.matcher import Grammars
from tests.support.chat_model import TEMPLATE
from tests.support.checkpoints import EOS

TEMPLATES = {"json": TEMPLATE, "xml": TEMPLATE + "{# Calls are written as <function=NAME>. #}"}
HI = [{"role": "user", "content": "Hi"}]


def closed(properties, required=None, **more):
    required = [*properties] if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False, **more}


UNIT = {"enum": ["C", "K"]}
SCHEMAS = {
    "heat": closed(
        {
            "city": {"type": "string"},
            "note": {"type": ["string", "null"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "unit": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
            "zip": {"type": "string", "pattern": "^[0-9]{3}$"},
            "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
        },
        required=["city", "days"],
        **{"$defs": {"unit": UNIT}},
    ),
    "either": {"anyOf": [closed({"a": UNIT}), closed({"b": {"type": "boolean"}})]},
    "now": closed({}),
}
TOOLS = [
    *({"type": "function", "function": {"name": n, "parameters": s, "strict": True}} for n, s in SCHEMAS.items()),
    {"type": "function", "function": {"name": "loose", "parameters": closed({"a": UNIT})}},
]
ARGUMENTS = {"city": 'a "b" <parameter=days> 7', "note": None, "days": 3, "unit": "K", "zip": "012", "units": ["C"]}


def xml_call(name, **values):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def json_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


XML = xml_call("heat", **ARGUMENTS | {"note": "None", "zip": '"012"', "units": '["C"]'})
VALID = {
    "json": f"So: <a>\n{json_call('heat', **ARGUMENTS)}\n{json_call('loose', a=1)}\nDone.",
    "xml": f"So: <a>\n{XML}\n{xml_call('loose', a=1)}\nDone.",
}


@pytest.fixture
def engine(engine):
    engine.grammars = Grammars(engine.tokenizer, engine.checkpoint)
    return engine


def follow(engine, form, wishes, draw=None):
    """The parts of what a model writes that takes each wished token that the masks allow, and else a random one."""
    conversation = Conversation(
        messages=HI, tools=TOOLS, variables={"enable_thinking": False}, template=TEMPLATES[form]
    )
    _, expected = conversation.render(engine.tokenizer)
    request, stream = make_job(engine, [1], SamplingParams(), expected)
    grammar = engine.grammars.load(request.grammar_source, stop_ids=frozenset([EOS]))
    endings = [engine.tokenizer.encode(each) for each in ('"', "}", "\n</function>", "\n</parameter>")]
    output, wishes = [], wishes[::-1]
    while EOS not in output:
        mask = grammar.masks(output, TokenTree())[ROOT]
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        if not wishes and EOS not in allowed:
            wishes = draw.choice(endings)[::-1]
        wish = wishes.pop() if wishes else EOS
        output.append(wish if wish in allowed else draw.choice([token for token in allowed if token != EOS]))
        stream.push(output[-1])
    stream.finish()
    return ChatParser(expected).feed(stream.text, last=True)


@pytest.mark.parametrize("form", TEMPLATES)
def test_valid_calls_and_the_text_around_them_are_written_freely(engine, form):
    parts = follow(engine, form, engine.tokenizer.encode(VALID[form]))
    assert parts.content == "So: <a>\nDone."
    assert [json.loads(call.arguments) for call in parts.calls] == [ARGUMENTS, {"a": 1 if form == "json" else "1"}]


def test_bare_value_ends_at_the_next_parameter_of_an_unopened_call(engine):
    text = xml_call("heat", city="Oslo", days=3).replace("Oslo\n</parameter>", "Oslo").removeprefix("<tool_call>\n")
    (call,) = follow(engine, "xml", engine.tokenizer.encode(text)).calls
    assert json.loads(call.arguments) == {"city": "Oslo", "days": 3}


@pytest.mark.parametrize("form", TEMPLATES)
def test_no_spelling_of_a_call_escapes_its_schema(engine, form):
    encode, draw, called = engine.tokenizer.encode, random.Random(0), set()
    wrong = [
        write(name, **arguments)
        for write in (json_call, xml_call)
        for name in SCHEMAS
        for arguments in ({}, {"city": "Oslo", "days": 9}, {"city": "", "days": 1, "unit": "F", "zip": "x"})
    ]
    for text in (*wrong, VALID[form]):
        spelt = [token for character in text for token in encode(character)]  # with no marker's own token
        damaged = [token for token in encode(text) if draw.random() > 0.02]
        for wishes in (encode(text), spelt, encode(text)[2:], damaged):
            for call in follow(engine, form, wishes, draw).calls:
                jsonschema.validate(json.loads(call.arguments), SCHEMAS.get(call.name, {}))
                called.add(call.name)
    assert called >= SCHEMAS.keys()


@pytest.mark.parametrize("form", TEMPLATES)
def test_strict_is_enforced_in_all_three_apis(real, real_engine, monkeypatch, form):
    monkeypatch.setattr(real_engine.tokenizer, "chat_template", TEMPLATES[form])
    schema, opening = closed({"unit": UNIT}), real_engine.tokenizer.token_id("<tool_call>")
    tool = {"name": "heat", "strict": True}
    extra = {"temperature": 0, "logit_bias": {opening: 100}, "chat_template_kwargs": {"enable_thinking": False}}
    options = dict(model="any", extra_body=extra)

    tools = [{"type": "function", "function": tool | {"parameters": schema}}]
    chat = real.chat(tools=tools, max_tokens=180, extra_body=extra).choices[0].message
    tools = [{"type": "function", "parameters": schema, **tool}]
    response = real.openai.responses.create(input="Hi", tools=tools, max_output_tokens=180, **options)
    tools = [{"input_schema": schema, **tool}]
    message = real.anthropic.messages.create(messages=HI, tools=tools, max_tokens=180, **options)
    written = (chat.tool_calls[0].function.arguments, response.output[0].arguments)
    for arguments in (*map(json.loads, written), message.content[0].input):
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"description": "a" * 70_000}, "the limit is 65536")],
    ids=["unique", "large"],
)
def test_strict_tool_that_cannot_be_enforced_is_refused(client, schema, message):
    function = {"name": "f", "parameters": closed({"a": schema}), "strict": True}
    with pytest.raises(openai.BadRequestError, match=message):
        client.chat(tools=[{"type": "function", "function": function}])
