"""OpenAI's routes, through its own client."""

import json

import jsonschema
import numpy as np
import openai
import pytest
import scipy.special

from spectre_jax import SamplingParams
from tests.support.chat_model import END_THINK, R1_TEMPLATE, SAMPLING_DEFAULTS
from tests.support.checkpoints import EOS, reference_greedy, reference_logits
from tests.support.engines import complete, prompt
from tests.support.http import events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

HI = [{"role": "user", "content": "Hi"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SCHEMA = {
    "type": "object",
    "properties": {"unit": {"$ref": "#/$defs/unit"}, "exact": {"type": "boolean"}},
    "required": ["unit", "exact"],
    "additionalProperties": False,
    "$defs": {"unit": {"enum": ["°C", "K"]}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA, "strict": True}}
TOOLS = [
    {"type": "function", "function": {"name": "heat", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = (
    '<tool_call>\n{"name": "heat", "arguments": {"unit": "°C"}}\n</tool_call>\n<tool_call>{"name": "now"}</tool_call>'
)


def said(client, **options):
    """Reasoning, content, calls and finish reason, after checking that a stream gives the same."""
    (choice,) = client.chat(**options).choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    whole = (choice.message.reasoning_content or "", choice.message.content or "", calls, choice.finish_reason)

    chunks = [chunk.choices[0] for chunk in client.chat(**options, stream=True)]
    deltas = [chunk.delta for chunk in chunks]
    streamed_calls = [call for delta in deltas for call in delta.tool_calls or []]
    assert [call.index for call in streamed_calls] == list(range(len({call.id for call in streamed_calls})))
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert not any(chunk.finish_reason for chunk in chunks[:-1])
    assert whole == (
        "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [(call.function.name, json.loads(call.function.arguments)) for call in streamed_calls],
        chunks[-1].finish_reason,
    )
    return whole


def test_models_lists_the_one_that_is_served(client, chat_model):
    (model,) = client.openai.models.list()
    assert (model.id, model.max_model_len) == (chat_model, 256)
    assert client.openai.models.retrieve(chat_model) == model
    with pytest.raises(openai.NotFoundError, match="not served"):
        client.openai.models.retrieve("other")


def test_completion_and_its_logprobs_match_transformers(real, chat_model, reference):
    answer = real.complete(prompt(9), temperature=0, logprobs=3)
    openai.types.Completion.model_validate(answer.model_dump())
    ids, (choice,) = reference_greedy(chat_model, prompt(9), 16), answer.choices
    assert (choice.text, choice.finish_reason) == (reference.decode(ids, skip_special_tokens=True), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (9, 16, 25)
    expected = scipy.special.log_softmax(reference_logits(chat_model, prompt(9) + ids)[8:-1], axis=-1)
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected.max(axis=-1), atol=1e-3)
    tops = [list(top.values()) for top in choice.logprobs.top_logprobs]
    np.testing.assert_allclose(tops, -np.sort(-expected)[:, :3], atol=1e-3)
    assert choice.logprobs.tokens == [next(iter(top)) for top in choice.logprobs.top_logprobs]


def test_chat_and_its_logprobs_match_transformers(real, chat_model, reference):
    answer = real.chat(temperature=0, max_tokens=12, logprobs=True, top_logprobs=2, extra_body=NO_THINKING)
    openai.types.chat.ChatCompletion.model_validate(answer.model_dump())
    asked = reference.apply_chat_template(HI, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    ids, (choice,) = reference_greedy(chat_model, asked, 12), answer.choices
    assert choice.message.content == reference.decode(ids, skip_special_tokens=True)
    scored = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in scored).decode(errors="replace") == reference.decode(ids)
    expected = scipy.special.log_softmax(reference_logits(chat_model, asked + ids)[len(asked) - 1 : -1], axis=-1)
    actual = [[token.logprob, *(other.logprob for other in token.top_logprobs)] for token in scored]
    np.testing.assert_allclose(actual, -np.sort(-expected)[:, [0, 0, 1]], atol=1e-3)


def test_choices_take_consecutive_seeds_and_each_prompt_counts_once(real):
    options = dict(prompt=["a", "bc"], n=2, seed=7, max_tokens=6, logprobs=0, extra_body={"ignore_eos": True})
    answer = real.complete(**options)
    alone = [options | dict(prompt=text, n=1, seed=seed) for text in ("a", "bc") for seed in (7, 8)]
    assert [choice.text for choice in answer.choices] == [real.complete(**one).choices[0].text for one in alone]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 24)

    *chunks, last = real.complete(**options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], answer.usage)
    for choice in answer.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert [token for piece in pieces for token in piece.logprobs.tokens] == choice.logprobs.tokens


def test_defaults_are_the_models_and_only_completions_have_a_limit(client, engine):
    requests = engine.say()
    client.chat()
    client.complete()
    assert requests[0].max_len == 256
    assert requests[1].sampling.params == SamplingParams(**SAMPLING_DEFAULTS, max_new_tokens=16)


def test_chat_samples_as_generation_config_says(real, real_engine, reference):
    asked = reference.apply_chat_template(HI, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    (expected,) = complete(real_engine, [(asked, SamplingParams(**SAMPLING_DEFAULTS, seed=1, max_new_tokens=12))])
    assert said(real, seed=1, max_tokens=12, extra_body=NO_THINKING)[1] == expected.text


def test_clients_stream_helper_rebuilds_the_unstreamed_answer(real):
    options = dict(n=2, seed=1, logprobs=True, stop=[*"aeiouAEIOU"])
    with real.openai.chat.completions.stream(model="any", messages=HI, **options) as stream:
        rebuilt = stream.get_final_completion()

    def gist(answer):
        return [(c.message.content, [token.token for token in c.logprobs.content]) for c in answer.choices]

    assert gist(rebuilt) == gist(real.chat(**options))


def test_echo_puts_the_prompt_first(client):
    assert client.complete("Héllo", echo=True).choices[0].text == "HélloYes."


def test_stream_never_splits_a_character(client, engine):
    engine.say(*([token] for token in engine.tokenizer.encode("é日🙂")))
    assert [chunk.choices[0].text for chunk in client.complete(stream=True)] == ["é", "日", "🙂", ""]
    assert said(client) == ("", "é日🙂", [], "stop")


@pytest.mark.parametrize("width", [1, 3, 1000])
def test_thinking_and_calls_are_taken_out_of_the_content(client, engine, width):
    text = f"<think>\nHm.\n</think>\n\nWait.\n{CALLS}"
    engine.say(*(text[start : start + width] for start in range(0, len(text), width)))
    calls = [("heat", {"unit": "°C"}), ("now", {})]
    assert said(client, tools=TOOLS) == ("Hm.", "Wait.", calls, "tool_calls")
    assert said(client, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
    assert said(client, tools=TOOLS, tool_choice="none") == ("Hm.", f"Wait.\n{CALLS}", [], "stop")
    assert said(client, extra_body=NO_THINKING) == ("", text, [], "stop")


def test_call_that_runs_out_of_tokens_stays_as_text(client, engine):
    engine.say(*CALLS[:30], finish="length")
    assert said(client, tools=TOOLS) == ("", CALLS[:30], [], "length")


def test_thinking_that_the_prompt_opened_is_reasoning(client, engine):
    engine.tokenizer.chat_template = R1_TEMPLATE
    engine.say(*"Hm.\n</think>\n\nYes.")
    assert said(client) == ("Hm.", "Yes.", [], "stop")


def test_answer_with_calls_can_be_sent_back(client, engine, reference):
    requests = engine.say(CALLS)
    message = client.chat(tools=TOOLS).choices[0].message
    assert message.content is None

    def parts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    sent = [
        {"role": "developer", "content": parts("Be", "brief.")},
        {"role": "user", "content": parts("Hi")},
        message.model_dump(),
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts("20")},
        {"role": "assistant", "content": parts("Warm.")},
    ]
    calls = [{"name": "heat", "arguments": {"unit": "°C"}}, {"name": "now", "arguments": {}}]
    meant = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]},
        {"role": "tool", "content": "20"},
        {"role": "assistant", "content": "Warm."},
    ]
    client.chat(sent, tools=TOOLS)
    expected = reference.apply_chat_template(meant, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    assert requests[-1].prompt == expected


@pytest.mark.parametrize("thinks", [False, True])
def test_answer_follows_the_schema_after_any_thinking(real, thinks):
    variables = {"chat_template_kwargs": {"enable_thinking": thinks}, "top_k": -1}
    bias = {END_THINK: 5, EOS: -20}
    options = dict(response_format=FORMAT, temperature=1, seed=2, logit_bias=bias, extra_body=variables)
    reasoning, content, _, reason = said(real, **options)
    jsonschema.validate(json.loads(content), SCHEMA)
    assert (bool(reasoning), reason) == (thinks, "stop")


def test_json_object_gives_an_object(real):
    closing = {real.service.served.tokenizer.encode("}")[0]: 50}
    answer = real.chat(
        response_format={"type": "json_object"}, reasoning_effort="none", temperature=0, logit_bias=closing
    )
    assert json.loads(answer.choices[0].message.content) == {}


@pytest.mark.parametrize("choice", ["required", *({"type": "function", "function": t["function"]} for t in TOOLS)])
def test_forced_call_has_valid_arguments(real, choice):
    options = dict(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, seed=1, extra_body=NO_THINKING)
    _, content, [(name, arguments)], reason = said(real, **options)
    assert (content, reason) == ("", "tool_calls")
    assert choice == "required" or name == choice["function"]["name"]
    jsonschema.validate(arguments, {"heat": SCHEMA, "now": {"const": {}}}[name])


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
def test_options_that_ask_for_nothing_are_accepted(real, route):
    blanks = dict.fromkeys(["temperature", "seed", "logprobs", "response_format", "stream_options", "n", "regex"])
    body = {"best_of": 1, "top_k": -1, "stop": [], "tools": [], "logit_bias": {}, "user": "me", **blanks}
    body |= {"prompt": "Hi"} if route == "completions" else {"messages": HI}
    answer = real.http.post(f"/v1/{route}", json=body | {"max_tokens": 0}).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("length", 0)
    chunks = events(real.http.post(f"/v1/{route}", json=body | {"max_tokens": 3, "stream": True}).text)
    assert chunks
    assert all(chunk["choices"] and chunk["usage"] is None for chunk in chunks)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(messages=[]), "messages"),
        (dict(messages=[{"role": "robot", "content": ""}]), "messages.0.role"),
        (dict(messages=[{"role": "user", "content": [{"type": "image_url"}]}]), "image_url is not supported"),
        (dict(messages=[{"role": "user", "content": [{"type": "text"}]}]), "messages.0.content: a part is"),
        (dict(messages="a" * 300), "leaves no room"),
        (dict(temperature=-1), "temperature"),
        (dict(max_tokens="5"), "max_tokens"),
        (dict(n=0), "n: "),
        (dict(n=10**9), "limit is 128"),
        (dict(top_logprobs=21, logprobs=True), "top_logprobs"),
        (dict(top_logprobs=1), "needs logprobs"),
        (dict(stop=["a"] * 33), "stop"),
        (dict(stop="a" * 257), "stop"),
        (dict(logit_bias={"x": 1}), "logit_bias"),
        (dict(reasoning_effort="utmost"), "reasoning_effort"),
        (dict(response_format={"type": "json_schema"}), "response_format"),
        (dict(response_format=FORMAT, extra_body={"regex": "a"}), "either json_schema or regex"),
        (dict(response_format=FORMAT, extra_body={"ignore_eos": True}), "ignore_eos"),
        (dict(extra_body={"json_schema": {"type": "nonsense"}}), "schema"),
        (dict(extra_body={"json_schema": {"description": "a" * 70_000}}), "limit is 65536"),
        (dict(tools=[{"type": "function", "function": {}}]), "tools.0.function"),
        (dict(tool_choice="any"), "tool_choice: Input should be 'auto'"),
        (dict(tool_choice="required"), "no tools"),
        (dict(tools=TOOLS[:1], tool_choice=TOOLS[1]), "not among the tools"),
        (dict(extra_body={"chat_template_kwargs": {"messages": 1}}), "can't set messages"),
        (dict(extra_body={"stop_regex": "a"}), "stop_regex is not supported"),
        (dict(extra_body={"best_of": 2}), "best_of is not supported"),
    ],
)
def test_bad_chat_gets_a_400_that_says_why(client, options, message):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat(**options)
    assert message in caught.value.body["message"]
    assert caught.value.type == "invalid_request_error"


def test_no_value_in_any_place_of_a_body_gives_a_500(client, engine):
    def variants(value):
        yield from (None, True, -1, 1e999, 10**400, "", "\ud800", [None], [[]], {"\ud800": {}})
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for variant in variants(value[key]):
                changed = value.copy()
                changed[key] = variant
                yield changed

    sampling = dict(n=1, seed=1, temperature=1, top_k=1, stop=["a"], stop_token_ids=[1], logit_bias={"1": 1})
    call = {"function": {"name": "now", "arguments": "{}"}}
    message = {"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [call]}
    tool = {"function": {"name": "now", "parameters": {"type": "object"}}}
    bodies = {
        "/generate": dict(input_ids=[[1]], sampling_params=[{"max_new_tokens": 1, **sampling}], rid=["a"]),
        "/v1/completions": dict(prompt=["a"], echo=True, max_tokens=1, json_schema={"type": "object"}),
        "/v1/chat/completions": dict(messages=[message], tools=[tool], tool_choice=tool, **NO_THINKING),
    }
    engine.say()
    for path, body in bodies.items():
        assert client.http.post(path, json=body).status_code == 200
        for text in map(json.dumps, variants(body)):
            assert client.http.post(path, content=text).status_code in (200, 400), text


def test_what_a_route_or_model_lacks_is_named(client, engine):
    for options in (dict(suffix="a"), dict(best_of=3), dict(prompt=5)):
        with pytest.raises(openai.BadRequestError, match=next(iter(options))):
            client.complete(**options)
    for template, message in ((R1_TEMPLATE, "tools are not supported"), (None, "no chat template")):
        engine.tokenizer.chat_template = template
        with pytest.raises(openai.BadRequestError, match=message):
            client.chat(tools=TOOLS)
    with pytest.raises(openai.NotFoundError) as caught:
        client.openai.embeddings.create(model="any", input="a")
    assert caught.value.body["message"] == "Not Found: POST /v1/embeddings"
