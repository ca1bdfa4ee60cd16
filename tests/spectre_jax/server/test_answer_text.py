"""Stops, special tokens, token ids and templates, on the routes."""

import openai
import pytest
import tokenizers

from spectre_jax import SamplingParams, SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.frontend.chat import read_template
from tests.support.chat_model import R1_TEMPLATE, TEMPLATE
from tests.support.checkpoints import EOS, reference_greedy

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("opened_by_the_prompt", [False, True])
@pytest.mark.parametrize("stop", ["Question:", "\n", "<"])
def test_stops_apply_to_the_answer_only(client, engine, opened_by_the_prompt, stop):
    engine.tokenizer.chat_template = R1_TEMPLATE if opened_by_the_prompt else TEMPLATE
    thinking = "<think>\n" * (not opened_by_the_prompt) + "Question: a<b?\n</think>"
    engine.say(*f"{thinking}\n\nYes.{stop}No.")
    answer = client.chat(stop=[stop])
    (choice,) = answer.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Question: a<b?", "Yes.")
    assert choice.matched_stop == stop
    assert answer.usage.completion_tokens_details.reasoning_tokens == answer.usage.reasoning_tokens == len(thinking)


def test_stop_fires_in_an_answer_that_only_began_like_thinking(client, engine):
    engine.say(*"<thin ice")
    answer = client.chat(stop=["h"])
    assert (answer.choices[0].message.content, answer.usage.reasoning_tokens) == ("<t", 0)


@pytest.mark.parametrize(
    ("options", "text", "matched"),
    [
        ({}, "a!bc", EOS),
        ({"stop": "<|im_start|>"}, "a!", "<|im_start|>"),
        ({"stop": "!<|im_start|>b"}, "a", "!<|im_start|>b"),
        ({"stop": "!<|im_start|>x"}, "a!bc", EOS),
        ({"stop": "b", "no_stop_trim": True}, "a!b", "b"),
        ({"stop_token_ids": [0]}, "a", 0),
        ({"stop_token_ids": [0], "no_stop_trim": True}, "a!", 0),
        ({"skip_special_tokens": False}, "a!<|im_start|>bc", EOS),
        ({"skip_special_tokens": False, "no_stop_trim": True}, "a!<|im_start|>bc<eos>", EOS),
    ],
)
def test_stops_see_special_tokens_and_the_text_may_keep_both(client, engine, options, text, matched):
    engine.say("a", "!", "<|im_start|>", "b", "c")
    answer = client.generate(text="Hi", sampling_params=options)
    assert (answer["text"], answer["meta_info"]["finish_reason"]["matched"]) == (text, matched)
    assert "".join(chunk.choices[0].text for chunk in client.complete(stream=True, extra_body=options)) == text


def test_outputs_that_follow_a_stop_string_are_dropped_while_other_choices_run(client, engine):
    engine.say(*"abc")
    assert [choice.text for choice in client.complete(n=2, stop="b").choices] == ["a", "a"]


def test_markers_that_the_tokenizer_counts_as_special_are_still_parsed(client, engine):
    markers = {engine.tokenizer.token_id(text): text for text in ("<think>", "</think>")}
    engine.tokenizer.special_texts = engine.tokenizer.special_texts | markers
    engine.say("<think>Hm.</think>Yes.")
    message = client.chat().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


def test_chat_answer_starts_without_the_space_of_sentencepiece(client, engine):
    steps = tokenizers.decoders
    llama = steps.Sequence([steps.Replace("▁", " "), steps.Fuse(), steps.Strip(" ", 1, 0)])
    engine.tokenizer.decode = lambda tokens: llama.decode(["▁Good"] * len(tokens))
    engine.say("a", "b")
    assert client.chat().choices[0].message.content == "Good Good"
    assert client.complete().choices[0].text == " Good Good"


def test_drafts_accepted_past_a_stop_string_are_not_counted(client, engine):
    def respond(request):
        for text, accepted in (("a", 0), ("bcde", 3)):
            engine.send(request, text, drafted=accepted, accepted=accepted)

    engine.respond = respond
    engine.options = EngineOptions(speculative_algorithm="NGRAM")
    meta = client.generate(text="Hi", sampling_params={"stop": "c"})["meta_info"]
    assert (meta["completion_tokens"], meta["spec_accept_token_num"]) == (3, 2)
    assert len(engine.aborted) == 1
    assert client.http.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"] == 2


def test_token_ids_are_returned_whole_or_streamed(real, chat_model, reference):
    asked = reference.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    expected = reference_greedy(chat_model, asked, 10)
    options = dict(temperature=0, max_tokens=10, extra_body={"return_token_ids": True})
    answer = real.chat(**options)
    assert (answer.prompt_token_ids, answer.choices[0].token_ids) == (asked, expected)
    opening, *chunks = real.chat(**options, stream=True)
    assert (opening.prompt_token_ids, [t for chunk in chunks for t in chunk.choices[0].token_ids]) == (asked, expected)
    (choice,) = real.complete(asked, **options).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (asked, expected)


@pytest.mark.parametrize("seed", ["seed", "sampling_seed"])
def test_sampling_options_reach_the_engine_on_every_route(client, engine, seed):
    options = dict(temperature=0.5, top_k=9, top_p=0.5, min_p=0.1, stop="x", stop_token_ids=[4], ignore_eos=True)
    options |= dict(frequency_penalty=1, presence_penalty=-1, repetition_penalty=1.2, logit_bias={5: 2})
    given, requests = options | {seed: 3}, engine.say(finish="length")
    client.generate(text="Hi", model="any", sampling_params=given | {"max_new_tokens": 7, "min_new_tokens": 2})
    for path, body in (
        ("completions", {"prompt": "Hi", "max_tokens": 7}),
        ("chat/completions", {"messages": HI, "max_tokens": 5, "max_completion_tokens": 7}),
        ("responses", {"input": "Hi", "max_output_tokens": 7, "n": 2}),  # These two ignore `n`.
        ("messages", {"messages": HI, "max_tokens": 7, "stop_sequences": ["x"], "n": 2}),
    ):
        assert client.http.post(f"/v1/{path}", json=body | given | {"min_tokens": 2}).status_code == 200
    expected = SamplingParams(**options, seed=3, max_new_tokens=7, min_new_tokens=2)
    assert [request.sampling.params for request in requests] == [expected] * 5


@pytest.mark.parametrize("length", [256, 5000])
def test_prompt_past_the_context_gets_the_phrases_that_clients_match(client, length):
    with pytest.raises(openai.BadRequestError) as caught:
        client.complete("a" * length)
    for phrase in ("is longer than the model's context length", "maximum context length is 256 tokens"):
        assert phrase in caught.value.body["message"]


def test_tokenize_and_detokenize_match_transformers(client, reference):
    def post(path, **body):
        return client.http.post(path, json={"model": "any", **body}).json()

    texts = ["Héllo<eos>", "", "a" * 2000]
    ids = [reference.encode(text) for text in texts]
    assert post("/tokenize", prompt=texts[0]) == {"tokens": ids[0], "count": len(ids[0]), "max_model_len": 256}
    assert post("/v1/tokenize", prompt=texts)["tokens"] == ids
    asked = reference.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert post("/tokenize", messages=HI)["tokens"] == asked
    assert post("/detokenize", tokens=ids[0]) == {"text": "Héllo"}
    assert post("/v1/detokenize", tokens=ids, skip_special_tokens=False) == {"text": texts}
    assert "prompt 1: a token id" in post("/detokenize", tokens=[[1], [2**40]])["error"]["message"]


def test_chat_template_file_takes_the_place_of_the_models(client, engine, reference, tmp_path):
    template = "{% for m in messages %}\n» {{ m.content }}\n{% endfor %}\n"
    (tmp_path / "own.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    client.restart(engine, chat_template=str(tmp_path / "own.jinja"))
    answer = client.chat(max_tokens=1, extra_body={"return_token_ids": True})
    assert answer.prompt_token_ids == reference.apply_chat_template(HI, chat_template=template)["input_ids"]


def test_bad_template_file_is_refused_by_name(tmp_path):
    with pytest.raises(SpectreError, match="takes a file with a Jinja template, and chatml is not one"):
        read_template("chatml")
    for text, message in (("a\n{% for m in messages %}", "line 2, is not valid Jinja"), ("", "never uses")):
        (tmp_path / "bad.jinja").write_text(text)
        with pytest.raises(SpectreError, match=message):
            read_template(str(tmp_path / "bad.jinja"))
