"""SGLang's routes."""

import json

import jsonschema
import numpy as np
import pytest
import scipy.special

from tests.support.checkpoints import reference_greedy, reference_logits
from tests.support.engines import prompt
from tests.support.http import events

GREEDY = {"temperature": 0, "max_new_tokens": 12}


def test_generate_answers_in_sglangs_shape(real, real_engine, target_model):
    answer = real.http.post("/generate", json={"input_ids": prompt(7), "sampling_params": GREEDY}).json()
    assert answer["output_ids"] == reference_greedy(target_model, prompt(7), 12)
    assert answer["text"] == real_engine.tokenizer.decode(answer["output_ids"])
    counts = {"prompt_tokens": 7, "completion_tokens": 12, "cached_tokens": 0}
    assert answer["meta_info"].items() >= {**counts, "finish_reason": {"type": "length", "length": 12}}.items()


def test_stream_and_batch_agree_with_single_requests(real):
    params = [{"sampling_seed": seed, "max_new_tokens": 9, "logit_bias": {"5": 1}} for seed in (1, 2)]
    singles = [real.http.post("/generate", json={"text": "Hi", "sampling_params": p}).json()["text"] for p in params]
    assert singles[0] != singles[1]
    batch = real.http.post("/generate", json={"text": ["Hi", "Hi"], "sampling_params": params}).json()
    assert [answer["text"] for answer in batch] == singles

    body = real.http.post("/generate", json={"text": "Hi", "sampling_params": params[0], "stream": True}).text
    texts = [event["text"] for event in events(body)]
    assert (len(texts), texts[-1]) == (9, singles[0])
    assert all(singles[0].startswith(text) for text in texts)


def test_options_that_ask_for_nothing_are_accepted(real):
    params = {"max_new_tokens": 0, "stop": "", "top_k": -1, "n": 1, "top_p": None, "regex": None, "logit_bias": []}
    extras = {"lora_path": None, "return_logprob": False, "return_routed_experts": False, "logprob_start_len": 0}
    answer = real.http.post("/generate", json={"text": "a", "sampling_params": params, **extras}).json()
    assert (answer["output_ids"], answer["meta_info"]["finish_reason"]) == ([], {"type": "length", "length": 0})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("{}", "either text or input_ids"),
        ('{"text": ""}', "empty"),
        ('{"text": "a", "temperature": 0}', "temperature is not supported"),
        ('{"text": "a", "sampling_params": {"temprature": 0}}', "temprature"),
        pytest.param('{"input_ids": [' + "9" * 5000 + "]}", "not valid JSON", id="huge number"),
        ('{"text": 3}', "text must be"),
        ('{"text": "\\ud800"}', "not valid Unicode"),
        ('{"input_ids": [264]}', "between 0 and 263"),
        ('{"input_ids": [1.5]}', "integer"),
        (json.dumps({"text": "a" * 256}), "256 tokens"),
        ('{"text": ["a"], "sampling_params": [{}, {}]}', "1 prompts but 2"),
        ('{"text": "a", "sampling_params": {"temperature": NaN}}', "temperature"),
        ('{"text": "a", "sampling_params": {"logit_bias": {"999": 1}}}', "between 0 and 263"),
        ('{"text": "a", "sampling_params": {"n": 129}}', "limit is 128"),
        (json.dumps({"text": ["a"] * 129}), "limit is 128"),
        ('{"text": "a", "sampling_params": {"regex": "("}}', "regex is not one that we can follow"),
        ('{"text": "a", "sampling_params": {"json_schema": "{"}}', "schema"),
        ('{"text": "a", "lora_path": "x"}', "lora_path is not supported"),
        ('{"text": "a", "\\ud800": 1}', "not valid Unicode"),
        ('{"text": "a", "stream": 1}', "stream"),
        pytest.param('{"text": ' + "[" * 100_000, "not valid JSON", id="deep"),
        ('{"text": "a", "sampling_params": {"skip_special_tokens": 0}}', "skip_special_tokens"),
        ('{"text": "a", "return_logprob": true, "logprob_start_len": 0.5}', "logprob_start_len"),
        ('{"text": "a", "return_logprob": true, "token_ids_logprob": [264]}', "between 0 and 263"),
        ('{"input_ids": [[1], [2], [264]]}', "prompt 2: a token id"),
        ('{"text": ["a", "b"], "sampling_params": [{}, {"ebnf": "root ::= x"}]}', "prompt 1: ebnf"),
    ],
)
def test_bad_request_gets_a_400_that_says_why(client, body, message):
    response = client.http.post("/generate", content=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_n_gives_each_prompt_its_choices_and_their_ids(real):
    params = {"n": 2, "sampling_seed": 4, "max_new_tokens": 5}
    body = {"text": ["a", "b"], "sampling_params": params, "rid": ["x", "y"]}
    answers = real.generate(**body)
    alone = [(text, params | {"n": 1, "sampling_seed": seed}) for text in "ab" for seed in (4, 5)]
    expected = [real.generate(text=text, sampling_params=one)["output_ids"] for text, one in alone]
    assert [answer["output_ids"] for answer in answers] == expected
    assert [answer["meta_info"]["id"] for answer in answers] == ["x_0", "x_1", "y_0", "y_1"]
    streamed = events(real.http.post("/generate", json=body | {"stream": True}).text)
    last = {event.pop("index"): event for event in streamed}
    assert all(answer["meta_info"].pop("e2e_latency") > 0 for answer in (*answers, *last.values()))
    assert last == dict(enumerate(answers))


def test_null_max_new_tokens_runs_to_the_end_of_the_context(client, engine):
    requests = engine.say()
    for options in ({"max_new_tokens": None}, {}):
        client.generate(input_ids=prompt(120), sampling_params=options)
    assert [request.max_len for request in requests] == [256, 120 + 128]


def test_logprobs_match_transformers(real, real_engine, target_model):
    options = dict(return_logprob=True, top_logprobs_num=2, return_text_in_logprobs=True)
    answer = real.generate(input_ids=prompt(7), sampling_params={"seed": 1, "max_new_tokens": 8}, **options)
    ids, meta = answer["output_ids"], answer["meta_info"]
    expected = scipy.special.log_softmax(reference_logits(target_model, prompt(7) + ids)[6:-1], axis=-1)
    values, tokens, texts = zip(*meta["output_token_logprobs"], strict=True)
    np.testing.assert_allclose(values, expected[range(len(ids)), ids], atol=1e-3)
    assert (list(tokens), list(texts)) == (ids, [real_engine.tokenizer.decode([token]) for token in ids])
    assert [[token for _, token, _ in top] for top in meta["output_top_logprobs"]] == (-expected).argsort()[
        :, :2
    ].tolist()


def test_json_schema_holds(real):
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    answer = real.generate(text="a", sampling_params={"json_schema": json.dumps(schema), "seed": 0})
    jsonschema.validate(json.loads(answer["text"]), schema)


def test_flush_cache_forgets_prefixes(real):
    def cached():
        return real.generate(input_ids=prompt(40, "flush"), sampling_params=GREEDY)["meta_info"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    assert real.http.post("/flush_cache").status_code == 200
    assert cached() == 0


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_server_describes_itself(real, chat_model, prefix):
    assert real.http.get(f"{prefix}model_info").json()["model_path"] == chat_model
    info = real.http.get(f"{prefix}server_info").json()
    assert 0 < info["mem_fraction_static"] <= 1  # a number, though none was given
    assert (info["context_length"], info["max_running_requests"]) == (256, 4)
    assert "avg_spec_accept_length" not in info["internal_states"][0]


def test_stream_that_falls_behind_catches_up_in_fewer_events(client, engine):
    engine.say(*"a" * 200)
    streamed = events(client.http.post("/generate", json={"text": ["a", "b"], "stream": True}).text)
    assert len(streamed) < 100
    assert {event["index"]: event["text"] for event in streamed} == {0: "a" * 200, 1: "a" * 200}


def test_scoring_only_request_counts_its_prompt_once(real):
    before = real.metric("prompt_tokens_total")
    scored = dict(return_logprob=True, logprob_start_len=0)
    for new_tokens in (0, 3):
        real.generate(input_ids=prompt(100, new_tokens), sampling_params={"max_new_tokens": new_tokens}, **scored)
    assert real.metric("prompt_tokens_total") - before == 200


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.
def test_only_sglangs_route_defaults_to_scaled_logprobs(client, engine):
    requests = engine.say(finish="length")
    client.generate(text="a", return_logprob=True)
    client.generate(text="a", return_logprob=True, sampling_params={"logprobs_mode": "raw"})
    for mode in (None, "scaled"):
        client.complete(logprobs=1, extra_body={"logprobs_mode": mode})
        client.chat(logprobs=True, extra_body={"logprobs_mode": mode})
    modes = [request.sampling.params.logprobs_mode for request in requests]
    assert modes == ["scaled", "raw", "raw", "raw", "scaled", "scaled"]
    wrong = client.http.post("/generate", json={"text": "a", "sampling_params": {"logprobs_mode": "cooked"}})
    assert "logprobs_mode must be one of" in wrong.json()["error"]["message"]
