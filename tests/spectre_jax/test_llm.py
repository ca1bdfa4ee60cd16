import concurrent.futures
import dataclasses
import json
import os
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.flax

from spectre_jax import LLM, SamplingParams, SpectreError
from tests.support.chat_model import END_THINK, write_chat_model
from tests.support.checkpoints import reference_greedy
from tests.support.engines import SMALL, eventually, prompt
from tests.support.http import serving
from tests.support.scripted import ScriptedModel

GREEDY = SamplingParams(temperature=0, max_new_tokens=20)


@pytest.mark.slow
def test_llm_starts_uses_and_stops_its_drafter(target_model, draft_model):
    prompts = [prompt(length) for length in range(1, 9)]
    expected = [reference_greedy(target_model, ids, 20) for ids in prompts]
    with LLM(target_model, draft_model=draft_model, mode="ordinary", **SMALL) as llm:

        def gains_from_drafts(completions):
            assert [c.output_ids for c in completions] == expected
            passes = sum(c.spec_verify_ct for c in completions)
            return passes < 0.8 * sum(len(ids) - 1 for ids in expected)

        eventually(lambda: gains_from_drafts(llm.generate(prompts, GREEDY)))  # Drafts can be late on a busy machine.
        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            eventually(lambda: gains_from_drafts(list(threads.map(lambda ids: llm.generate(ids, GREEDY)[0], prompts))))

        (chatted,) = llm.chat([{"role": "user", "content": "Hi"}], GREEDY)
        assert chatted.text == llm.generate("[user]Hi<eos>[assistant]", GREEDY)[0].text
        (renamed,) = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, chat_template_kwargs={"eos_token": "."})
        assert renamed.text == llm.generate("[user]Hi.[assistant]", GREEDY)[0].text
        (scored,) = llm.generate(prompts[0], dataclasses.replace(GREEDY, logprobs=1))
        assert [logprob.top[0][0] for logprob in scored.logprobs] == expected[0]
        assert chatted.logprobs is None
        with pytest.raises(SpectreError, match=r"prompt 1: .*300 tokens"):
            llm.generate(["fine", "a" * 300])
        assert llm.generate([]) == []
        drafter = llm._engine.drafters.process.pid
    with pytest.raises(ProcessLookupError):
        os.kill(drafter, 0)
    with pytest.raises(SpectreError, match="shut down"):
        llm.generate("a")


@pytest.fixture(scope="module")
def chat_model(target_model, tmp_path_factory):
    return write_chat_model(target_model, tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def llm(chat_model):
    with LLM(chat_model, **SMALL) as llm:
        yield llm


@pytest.fixture
def scripted(chat_model):
    """An `LLM`, and its scripted engine."""
    engine = ScriptedModel(chat_model)
    with mock.patch("spectre_jax._llm.build_engine", return_value=engine), LLM(chat_model) as llm:
        yield llm, engine


def test_n_samples_of_each_prompt_take_consecutive_seeds(llm):
    prompts, params = [prompt(40), prompt(5)], SamplingParams(n=3, seed=4, max_new_tokens=6)
    alone = [llm.generate(ids, dataclasses.replace(params, n=1, seed=seed))[0] for ids in prompts for seed in (4, 5, 6)]
    together = llm.generate(prompts, params)
    assert [each.output_ids for each in together] == [each.output_ids for each in alone]
    assert [each.prompt_ids for each in together] == [prompts[0]] * 3 + [prompts[1]] * 3


def test_ids_may_be_arrays(llm, target_model):
    ids = [prompt(6, seed) for seed in range(2)]
    expected = [reference_greedy(target_model, each, 20) for each in ids]
    for given in (np.array(ids), jnp.array(ids), [np.array(each, np.int32) for each in ids], tuple(map(tuple, ids))):
        assert [each.output_ids for each in llm.generate(given, GREEDY)] == expected
    for given in (np.array(ids[0]), list(np.array(ids[0]))):
        (completion,) = llm.generate(given, GREEDY)
        assert (completion.output_ids, json.dumps(completion.prompt_ids)) == (expected[0], json.dumps(ids[0]))
    with pytest.raises(SpectreError, match="prompt 0: a token id must be an integer"):
        llm.generate(np.ones((2, 3)))


def test_chat_offers_tools_and_returns_their_calls(scripted):
    llm, engine = scripted
    said = '<think>\nHm.\n</think>\n\nWait.\n<tool_call>{"name": "now"}</tool_call>'
    engine.say(said)
    hello, tools = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": {"name": "now"}}]
    (answer,) = llm.chat(hello, tools=tools)
    assert engine.tokenizer.decode(answer.prompt_ids).startswith("system\nnow;")
    assert (answer.text, answer.reasoning_content, answer.content) == (said, "Hm.", "Wait.")
    assert [(call.name, call.arguments) for call in answer.tool_calls] == [("now", "{}")]
    with pytest.raises(SpectreError, match="prompt 1: a conversation is"):
        llm.chat([hello, ["Hi"]])


def test_chat_reads_openais_messages_as_the_server_does(scripted):
    llm, engine = scripted
    requests = engine.say()
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
    ]
    llm.chat(messages)
    with serving(engine) as client:
        client.chat(messages)
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    expected = f"user\nBe brief.assistant\n{call}assistant\n"
    assert [engine.tokenizer.decode(request.prompt) for request in requests] == [expected] * 2
    with pytest.raises(SpectreError, match="a tool is"):
        llm.chat(messages, tools=[{"function": {"name": "f", "parameters": ["a"]}}])


def test_chat_with_a_schema_thinks_first_as_over_http(llm):
    hello = [{"role": "user", "content": "Hi"}]
    options = dict(json_schema={"enum": ["yes", "no"]}, logit_bias={END_THINK: 5}, seed=2, temperature=1, top_k=-1)
    (answer,) = llm.chat(hello, SamplingParams(**options))
    with serving(llm._engine) as client:
        message = client.chat(hello, extra_body=options).choices[0].message
    assert (answer.reasoning_content, answer.content) == (message.reasoning_content, message.content)
    assert answer.reasoning_content
    assert answer.content in ('"yes"', '"no"')


def test_weights_are_updated_from_arrays_and_from_a_folder(llm, target_model, draft_model):
    arrays = safetensors.flax.load_file(f"{draft_model}/model.safetensors")
    for source, model, version in ((arrays, draft_model, 7), (Path(target_model), target_model, None)):
        name = llm.update_weights(source, version)
        (answer,) = llm.generate(prompt(20), GREEDY)
        assert (answer.output_ids, answer.weight_version) == (reference_greedy(model, prompt(20), 20), name)
        assert name == str(version or 8)


def test_misspelt_option_is_named(target_model):
    with pytest.raises(SpectreError, match="unknown option contxt_length"):
        LLM(target_model, contxt_length=5)
