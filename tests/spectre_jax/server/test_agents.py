"""OpenAI's Responses and Anthropic's Messages, through their makers' clients."""

import json

import anthropic
import openai
import pytest

from spectre_jax import SpectreError
from spectre_jax.server import service
from tests.support.chat_model import END_THINK, TEMPLATE
from tests.support.checkpoints import reference_greedy

UNIT = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "K"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
RESPONSES_TOOLS = [{"type": "function", "name": "heat", "parameters": UNIT}]
MESSAGES_TOOLS = [{"name": "heat", "input_schema": UNIT}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "heat", "parameters": UNIT}}]
HI = [{"role": "user", "content": "Hi"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}
FIRST_TURN = '<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{"name": "heat", "arguments": {"unit": "K"}}\n</tool_call>'
SECOND_PROMPT = [
    {"role": "system", "content": "Be brief."},
    *HI,
    {
        "role": "assistant",
        "content": "Wait.",
        "reasoning_content": "Hm.",
        "tool_calls": [{"function": {"name": "heat", "arguments": {"unit": "K"}}}],
    },
    {"role": "tool", "content": "300"},
]


@pytest.fixture
def second_prompt(engine, reference):
    """Through a template that shows earlier thinking."""
    template = TEMPLATE.replace("message.role + ", "message.role + (message.reasoning_content or '') + ")
    engine.tokenizer.chat_template = template
    options = dict(tools=CHAT_TOOLS, add_generation_prompt=True, chat_template=template)
    return reference.apply_chat_template(SECOND_PROMPT, **options)["input_ids"]


def streamed_response(client, **options):
    """The final response, after checking each event against the client's own types."""
    with client.openai.responses.stream(model="any", **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for event in events:
        type(event).model_validate(event.model_dump(warnings=False))
    response = events[-1].response
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    assert [e.item.id for e in events if e.type == "response.output_item.done"] == [i.id for i in response.output]
    return response


def streamed_message(client, **options):
    with client.anthropic.messages.stream(model="any", **{"max_tokens": 100, **options}) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("stored", [False, True])
def test_openai_client_finishes_a_streamed_tool_conversation(client, engine, second_prompt, stored):
    options = dict(instructions="Be brief.", tools=RESPONSES_TOOLS, store=stored)
    engine.say(*FIRST_TURN)
    first = streamed_response(client, input="Hi", **options)
    thought, _, call = first.output
    assert (first.status, thought.content[0].text, first.output_text) == ("completed", "Hm.", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("heat", {"unit": "K"})

    requests = engine.say(*"Warm.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "300"}
    history = (
        dict(previous_response_id=first.id, input=[result]) if stored else dict(input=[*HI, *first.output, result])
    )
    assert streamed_response(client, **history, **options).output_text == "Warm."
    assert requests[0].prompt == second_prompt


def test_anthropic_client_finishes_a_streamed_tool_conversation(client, engine, second_prompt):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    options = dict(system=system, tools=MESSAGES_TOOLS, thinking=THINKING)
    engine.say(*FIRST_TURN)
    first = streamed_message(client, messages=HI, **options)
    thought, text, call = first.content
    assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "Wait.")
    assert (call.name, call.input) == ("heat", {"unit": "K"})

    requests = engine.say(*"Warm.")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "300"}]}
    history = [*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = streamed_message(client, messages=history, **options)
    assert (second.stop_reason, [block.text for block in second.content]) == ("end_turn", ["Warm."])
    assert requests[0].prompt == second_prompt
    counted = client.anthropic.messages.count_tokens(model="any", messages=history, **options)
    assert counted.input_tokens == len(second_prompt)


def test_both_apis_answer_as_transformers_does(real, chat_model, reference):
    asked = reference.apply_chat_template(HI, add_generation_prompt=True, enable_thinking=False)["input_ids"]
    expected = reference.decode(reference_greedy(chat_model, asked, 12, min_new_tokens=12), skip_special_tokens=True)

    options = dict(
        input="Hi", temperature=0, max_output_tokens=12, extra_body={"min_tokens": 12}, reasoning={"effort": "none"}
    )
    whole = real.openai.responses.create(model="any", **options)
    openai.types.responses.Response.model_validate(whole.model_dump())
    for response in (whole, streamed_response(real, **options)):
        assert (response.output_text, response.incomplete_details.reason) == (expected, "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (len(asked), 12)

    options = dict(messages=HI, max_tokens=12, extra_body={"temperature": 0, "min_tokens": 12})
    whole = real.anthropic.messages.create(model="any", **options)
    anthropic.types.Message.model_validate(whole.model_dump())
    for message in (whole, streamed_message(real, **options)):
        assert ([block.text for block in message.content], message.stop_reason) == ([expected], "max_tokens")
        assert message.usage.cache_read_input_tokens == 16
        assert (message.usage.input_tokens, message.usage.output_tokens) == (len(asked) - 16, 12)


def test_real_model_makes_the_call_or_the_json_that_is_asked_for(real):
    extra = {"seed": 1, "top_k": -1, "logit_bias": {END_THINK: 6}}
    valid = [{"unit": "C"}, {"unit": "K"}]
    named = {"type": "function", "name": "heat"}
    response = streamed_response(real, input="Hi", tools=RESPONSES_TOOLS, tool_choice=named, extra_body=extra)
    assert json.loads(response.output[-1].arguments) in valid
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    text = {"format": {"type": "json_schema", "name": "a", "schema": UNIT}}
    assert json.loads(streamed_response(real, input="Hi", text=text, extra_body=extra).output_text) in valid

    options = dict(messages=HI, extra_body=extra, max_tokens=200)
    named = {"type": "tool", "name": "heat"}
    assert streamed_message(real, tools=MESSAGES_TOOLS, tool_choice=named, **options).content[-1].input in valid
    output = {"format": {"type": "json_schema", "schema": UNIT}}
    assert json.loads(streamed_message(real, output_config=output, **options).content[0].text) in valid


def test_final_assistant_message_is_continued_to_a_stop_sequence(client, engine, reference):
    requests = engine.say(*" two, three")
    messages = [*HI, {"role": "assistant", "content": "One,"}]
    message = streamed_message(client, messages=messages, stop_sequences=[","])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" two", "stop_sequence", ",")
    client.chat(messages, extra_body={"continue_final_message": True, "add_generation_prompt": False})
    expected = reference.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert [request.prompt for request in requests] == [expected] * 2


def test_instructions_and_a_developer_message_both_reach_the_model(client, engine):
    only_first = TEMPLATE.replace(
        "in messages %}", "in messages if message.role != 'system' or message == messages[0] %}"
    )
    engine.tokenizer.chat_template = only_first
    requests = engine.say("Yes.")
    client.openai.responses.create(model="any", instructions="A", input=[{"role": "developer", "content": "B"}, *HI])
    later = [*HI, {"role": "system", "content": "B"}]
    client.anthropic.messages.create(model="any", max_tokens=9, system="A", messages=later)
    prompts = [engine.tokenizer.decode(request.prompt) for request in requests]
    assert [prompt.partition("assistant")[0] for prompt in prompts] == ["system\nA\n\nBuser\nHi"] * 2


@pytest.mark.parametrize(("finish", "kinds"), [("stop", ["thinking", "tool_use"]), ("length", ["thinking"])])
def test_unfinished_call_counts_only_if_the_model_ended_it(client, engine, finish, kinds):
    engine.say(*"<think>Hm.\n<function=heat>\n<parameter=unit>\nK", finish=finish)
    message = streamed_message(client, messages=HI, tools=MESSAGES_TOOLS, thinking=THINKING)
    assert [block.type for block in message.content] == kinds
    assert bool(client.chat(tools=CHAT_TOOLS).choices[0].message.tool_calls) == (finish == "stop")


def test_text_after_a_call_keeps_its_place_streamed_or_not(client, engine):
    engine.say(*FIRST_TURN, "Done.")
    options = dict(messages=HI, tools=MESSAGES_TOOLS, thinking=THINKING, max_tokens=100)
    whole = client.anthropic.messages.create(model="any", **options)
    for message in (whole, streamed_message(client, **options)):
        assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "text"]


def test_stored_responses_are_retrieved_deleted_and_evicted(client, engine, monkeypatch):
    engine.say("Yes.")
    responses = client.openai.responses
    first, second, unstored = (responses.create(model="any", input="Hi", store=store) for store in (True, True, False))
    assert responses.retrieve(first.id) == first
    responses.delete(second.id)
    monkeypatch.setattr(service, "MAX_STORED_BYTES", 1000)
    latest = responses.create(model="any", input="Hi")
    assert responses.retrieve(latest.id) == latest
    for gone in (first, second, unstored):
        with pytest.raises(openai.NotFoundError, match="send the whole conversation"):
            responses.create(model="any", input="So?", previous_response_id=gone.id)


def test_what_agents_send_and_changes_nothing_is_accepted(client, engine):
    engine.say("Yes.")
    response = client.openai.responses.create(
        model="any",
        input=[{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Hi"}]}],
        tools=[*RESPONSES_TOOLS, {"type": "web_search"}],
        include=["reasoning.encrypted_content"],
        reasoning={"effort": "medium", "summary": "auto"},
        text={"verbosity": "low"},
        prompt_cache_key="a",
    )
    message = client.anthropic.beta.messages.create(
        model="any",
        messages=HI,
        max_tokens=32000,
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": []},
        metadata={"user_id": "a"},
        timeout=60,
    )
    hints = dict(verbosity="low", prediction={"type": "content", "content": "a"}, prompt_cache_retention="24h")
    answer = client.chat(reasoning_effort="medium", **hints)
    assert [response.output_text, message.content[0].text, answer.choices[0].message.content] == ["Yes."] * 3


def test_refusals_have_each_apis_shape(client, engine):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    client.restart(engine, api_key="sesame")
    for options, message in (
        (dict(messages=[{"role": "user", "content": [image]}]), "messages.0.content.0.type"),
        (dict(messages=[{"role": "user", "content": "a" * 300}]), "prompt is too long"),
        (dict(messages=HI, tools=[{"type": "bash_20250124", "name": "bash"}]), "built-in tools"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=message) as caught:
            streamed_message(client, **options)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with pytest.raises(anthropic.AuthenticationError):
        client.anthropic.with_options(api_key="sesam").messages.count_tokens(model="any", messages=HI)
    for options in (dict(background=True), dict(tools=[{"type": "code_interpreter"}]), dict(conversation="a")):
        with pytest.raises(openai.BadRequestError, match="not supported"):
            client.openai.responses.create(model="any", input="Hi", **options)


def test_failure_within_a_stream_is_raised_by_both_clients(client, engine):
    def respond(request):
        engine.send(request, "a")
        engine.send(request, [], error=SpectreError("the device is gone"))

    engine.respond = respond
    with pytest.raises(openai.APIError, match="the device is gone"):
        streamed_response(client, input="Hi")
    with pytest.raises(anthropic.APIError, match="the device is gone"):
        streamed_message(client, messages=HI)
