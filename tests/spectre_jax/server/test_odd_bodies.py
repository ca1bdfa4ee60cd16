"""Whatever a body holds, the answer is a 2xx or a 4xx, and the engine lives."""

import json
import os
import re

import huggingface_hub.constants
import jax
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from spectre_jax.server import app
from spectre_jax.server.api import operations, responses, tokenizing
from tests.support.checkpoints import reference_greedy
from tests.support.engines import assert_every_page_free, prompt

pytestmark = pytest.mark.slow

SCALE = int(os.environ.get("SPECTRE_FUZZ_SCALE", 1))  # for a longer search
# No string is an absolute path or leads upwards, since /start_profile makes the folder that it is given.
WORDS = ["", " ", "a", "é🙂", "\ud800", "\0", "a" * 300, "<think>", "</think>", "<eos>", "a/b", "-1", "{", "#", "none"]
NUMBERS = [0, 1, -1, 2, 21, 255, 263, 264, 2**31, 2**64, -(2**63) - 1, 10**400, 0.5, -0.0, 1e-320, 1e308, 1e999]
SCALARS = st.sampled_from([None, True, False, float("nan"), *NUMBERS, *WORDS])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*WORDS, "type"]), inner, max_size=2),
    max_leaves=4,
)
REGEXES = st.lists(st.sampled_from([*r"a.|*+?()[]^$/", r"\d", r"\b", "{2}", "{99999}", "(?i)", "\ud800"])).map("".join)
EBNF_WORDS = ['"a"', '""', "[a-z]", "[^]", "root", "x", "|", "*", "{3,2}", "{99999}", "(", ")", "\nx ::=", '"\\u0000"']
EBNFS = st.lists(st.sampled_from(EBNF_WORDS), max_size=6).map(lambda words: " ".join(["root ::=", *words]))
TYPES = st.sampled_from(["object", "array", "string", "integer", "number", "null", ["string", "null"]])


def schemas_of(inner):
    keywords = {
        "type": TYPES,
        "$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#a", "a", "#/items/items"]),
        "pattern": REGEXES,
        "format": st.sampled_from(["date", "uuid", "a"]),
        "required": st.just(["a"]),
        **dict.fromkeys(["const", "enum", "$id", "x-guidance"], VALUES),
        **dict.fromkeys(["minimum", "multipleOf", "minItems", "maxLength", "minProperties"], st.sampled_from(NUMBERS)),
        **dict.fromkeys(["items", "additionalProperties", "not"], inner),
        **dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], st.lists(inner, max_size=2)),
        **dict.fromkeys(["properties", "$defs", "patternProperties"], st.fixed_dictionaries({"a": inner})),
    }
    pairs = st.sampled_from(list(keywords)).flatmap(lambda name: st.tuples(st.just(name), keywords[name]))
    return st.lists(pairs, max_size=3).map(dict)


SCHEMAS = schemas_of(st.recursive(st.booleans(), schemas_of, max_leaves=4))

SCHEMA = {"type": "object"}
SAMPLING = {
    **dict(n=2, seed=1, temperature=1, top_k=5, top_p=0.9, min_p=0.1, repetition_penalty=1.1, frequency_penalty=0.1),
    **dict(stop=["z"], stop_token_ids=[1], logit_bias={"1": 1}, no_stop_trim=True, skip_special_tokens=False),
}
OPENAI = dict(max_tokens=3, min_tokens=1, stream=False, return_token_ids=True, cache_salt="a", rid="a", **SAMPLING)
CHAT = dict(
    messages=[
        {"role": "user", "content": [{"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "a", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
    ],
    tools=[{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    tool_choice="required",
    chat_template_kwargs={"enable_thinking": False},
    continue_final_message=False,
)
MESSAGES = dict(
    system=[{"type": "text", "text": "a"}],
    messages=[
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "a"}]},
    ],
    tools=[{"name": "f", "input_schema": SCHEMA}],
    tool_choice={"type": "tool", "name": "f"},
    thinking={"type": "disabled"},
)
RESPONSES = dict(
    instructions="a",
    input=[
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ],
    tools=[{"type": "function", "name": "f", "parameters": SCHEMA}],
    text={"format": {"type": "json_schema", "schema": SCHEMA}},
    **dict(reasoning={"effort": "none"}, metadata={"a": "a"}, previous_response_id=None, max_output_tokens=3),
)
GENERATE = dict(
    input_ids=[[1, 2, 3], [4]],
    sampling_params={"max_new_tokens": 3, "min_new_tokens": 1, "json_schema": SCHEMA, **SAMPLING},
    **dict(rid=["a", "b"], stream=False, return_logprob=True, top_logprobs_num=1, return_text_in_logprobs=True),
    **dict(logprob_start_len=[0, 1], token_ids_logprob=[[1], [2]]),
)
# A body that works, for each route that reads one.
BODIES = {
    "/generate": GENERATE,
    "/v1/completions": dict(prompt=["a", [1, 2]], echo=True, logprobs=1, regex="a+", **OPENAI),
    "/v1/chat/completions": dict(logprobs=True, top_logprobs=1, **CHAT, **OPENAI),
    "/v1/responses": dict(stream=False, **RESPONSES),
    "/v1/messages": dict(max_tokens=3, stop_sequences=["z"], stream=False, **MESSAGES),
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": dict(prompt=["a"], add_special_tokens=True),
    "/v1/tokenize": CHAT,
    "/detokenize": dict(tokens=[[1]], skip_special_tokens=True),
    "/v1/detokenize": dict(tokens=[1]),
    "/abort_request": dict(rid="a", abort_all=False),
    "/start_profile": dict(output_dir="a", with_stack=False),
}
UPDATE = dict(model_path="a", weight_version="a", load_format="auto", abort_all_requests=False)
ROUTES = {
    (min(route.methods), route.path) for module in (operations, tokenizing, responses) for route in module.router.routes
} | {("POST", path) for path in app._APIS}


def places(value, path=()):
    yield path
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield from places(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    changed = value.copy()
    changed[path[0]] = replaced(value[path[0]], path[1:], new)
    return changed


@st.composite
def variants(draw, body):
    if "stream" in body:
        body = body | {"stream": draw(st.booleans())}
    for _ in range(draw(st.integers(1, 2))):
        body = replaced(body, draw(st.sampled_from(list(places(body))[::-1])), draw(SCALARS | VALUES))
    return body


def with_schema(body, schema):
    return json.loads(json.dumps(body).replace(json.dumps(SCHEMA), json.dumps(schema)))


def check(client, method, path, content):
    response = client.http.request(method, path, content=content)
    in_stream = re.findall(r'"error": \{.*"code": (\d+)', response.text)
    assert {int(status) // 100 for status in (response.status_code, *in_stream)} <= {2, 4}, response.text
    return response.status_code


def examples(count):
    options = settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    return lambda test: seed(0)(options(test))


@pytest.fixture
def confined(real, real_engine, chat_model, tmp_path, monkeypatch):
    """A client of a server that can reach neither the hub nor our folders, and must still be right at the end."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("start_trace", "stop_trace"):
        monkeypatch.setattr(jax.profiler, name, lambda *_, **__: None)
    yield real
    real.http.post("/stop_profile")
    answer = real.generate(input_ids=prompt(7), sampling_params={"temperature": 0, "max_new_tokens": 4})
    assert answer["output_ids"] == reference_greedy(chat_model, prompt(7), 4)
    assert_every_page_free(real_engine)


@pytest.mark.parametrize(("method", "path"), sorted(ROUTES))
def test_odd_body_gets_a_2xx_or_a_4xx(confined, method, path):
    body = UPDATE if path == "/update_weights_from_disk" else BODIES.get(path, {})
    if path in BODIES:
        assert check(confined, method, path, json.dumps(body)) == 200

    @examples(SCALE * (3 + 2 * len(list(places(body)))))
    @given(content=variants(body).map(json.dumps), tail=st.sampled_from(["a", "%ff", "a?since=nan", "%00?since=%ff"]))
    def send(content, tail):
        check(confined, method, re.sub(r"\{.*\}", tail, path), content)
        if path == "/start_profile":
            confined.http.post("/stop_profile")

    send()
    for content in (b"", b"\xff\xfe{", b"[" * 100_000, b'{"a":' * 400 + b"1" + b"}" * 400):
        check(confined, method, f"{path}?since=%ff", content)


def test_odd_schema_or_grammar_gets_a_2xx_or_a_4xx(confined):
    paths = [path for path in app._APIS if json.dumps(SCHEMA) in json.dumps(BODIES[path])]
    statuses = []

    @examples(SCALE * 100)
    @given(path=st.sampled_from(paths), schema=SCHEMAS, regex=REGEXES, ebnf=EBNFS)
    def send(path, schema, regex, ebnf):
        statuses.append(check(confined, "POST", path, json.dumps(with_schema(BODIES[path], schema))))
        for option in ({"regex": regex}, {"ebnf": ebnf}):
            statuses.append(check(confined, "POST", "/v1/completions", json.dumps({"prompt": "a", **option})))

    send()
    assert min(statuses.count(200), statuses.count(400)) > len(statuses) / 10
