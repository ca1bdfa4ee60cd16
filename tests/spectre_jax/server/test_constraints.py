"""Regular expressions, EBNF, schemas beside tools, and what a costly grammar may and may not do to others."""

import concurrent.futures
import contextlib
import itertools
import json
import re
import subprocess
import sys
import threading
from unittest.mock import Mock

import jax.numpy as jnp
import llguidance
import numpy as np
import openai
import pytest
import tokenizers
import transformers

from spectre_jax.core.errors import InputError
from spectre_jax.core.params import Constraint
from spectre_jax.core.tree import ROOT, TokenTree
from spectre_jax.grammar import dry_run, plain_schema
from spectre_jax.grammar import matcher as grammar
from spectre_jax.sampling.masks import apply_masks, pack_masks
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support.chat_model import END_THINK
from tests.support.checkpoints import EOS
from tests.support.engines import eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

PATTERN = r"[a-c]{2}/\d\.é?"
SUMS = 'root ::= term ("+" term){1,2}\nterm ::= [0-9] | "(" [x-z] ")"  # a comment'


@pytest.mark.parametrize(
    ("option", "pattern"),
    [({"regex": PATTERN}, PATTERN), ({"ebnf": SUMS}, r"([0-9]|\([x-z]\))(\+([0-9]|\([x-z]\))){1,2}")],
)
def test_output_follows_a_regex_or_a_grammar(real, option, pattern):
    texts = [answer["text"] for answer in real.generate(text="a", sampling_params={"n": 4, "seed": 0, **option})]
    assert len(set(texts)) > 1
    thinks_first = real.chat(seed=2, logit_bias={END_THINK: 5, EOS: -20}, extra_body=option | {"top_k": -1})
    assert thinks_first.choices[0].message.reasoning_content
    for text in (*texts, thinks_first.choices[0].message.content):
        assert re.fullmatch(pattern, text)


def test_model_that_would_end_while_thinking_still_gives_its_answer(real):
    options = dict(temperature=0, logit_bias={EOS: 100, END_THINK: 50}, extra_body={"regex": "yes"})
    choice = real.chat(**options).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("yes", "stop")


def test_tools_with_a_schema_give_a_call_or_an_answer_that_follows_it(real, real_engine):
    options = dict(
        tools=[{"type": "function", "function": {"name": name}} for name in ("now", "later")],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}},
        parallel_tool_calls=False,
        reasoning_effort="none",
        seed=0,
    )
    opening, brace = real_engine.tokenizer.token_id("<tool_call>"), real_engine.tokenizer.token_id("}")
    called = real.chat(logit_bias={opening: 50, brace: 50}, **options).choices[0]
    assert (called.finish_reason, called.message.content) == ("tool_calls", None)
    assert [call.function.name in ("now", "later") for call in called.message.tool_calls] == [True]
    answered = real.chat(logit_bias={opening: -50}, **options).choices[0]
    assert json.loads(answered.message.content) in ("yes", "no")


def test_tokenizer_may_have_more_tokens_than_the_embedding(target_model, tmp_path):
    larger = transformers.PreTrainedTokenizerFast.from_pretrained(target_model)
    larger.add_tokens([f"<extra{index}>" for index in range(40)], special_tokens=True)
    larger.save_pretrained(tmp_path)
    grammars = grammar.Grammars(Tokenizer(tmp_path), open_checkpoint(target_model))
    source = grammar.check_grammar(Constraint("json_schema", '{"type": "object"}'))
    mask = grammars.load(source, stop_ids=frozenset([EOS])).masks([], TokenTree())[ROOT]
    logits = apply_masks(jnp.zeros((1, 264)), jnp.array(pack_masks([(0, mask)], 1, 264)))
    assert larger.decode(np.flatnonzero(np.isfinite(logits[0]))) == "{"


def test_grammar_is_tried_once_and_compiled_once(real, monkeypatch):
    tried, compiled = Mock(wraps=grammar.try_grammar), Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(grammar, "try_grammar", tried)
    monkeypatch.setattr(llguidance, "LLMatcher", compiled)
    body = dict(text="a", sampling_params={"regex": "once", "n": 4})
    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(lambda _: real.generate(**body), range(6)))
    assert {choice["text"] for answer in answers for choice in answer} == {"once"}
    assert (tried.call_count, compiled.call_count) == (1, 1)


def test_tenants_share_no_grammars(real, monkeypatch):
    tried, compiled = Mock(wraps=grammar.try_grammar), Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(grammar, "try_grammar", tried)
    monkeypatch.setattr(llguidance, "LLMatcher", compiled)
    for salt in "aba":
        real.generate(text="a", sampling_params={"regex": "mine"}, cache_salt=salt)
    assert (tried.call_count, compiled.call_count) == (2, 2)


WIDE = {"type": "object", "properties": {f"p{index}": {"const": index} for index in range(2000)}, "required": ["p0"]}


@pytest.mark.parametrize(
    ("schema", "compilations"),
    [
        (WIDE, 0),
        ({"properties": {f"p{index}": {} for index in range(plain_schema.MAX_ITEMS)}}, 1),
        ({"properties": {"a": {"items": {"type": "string", "pattern": "a"}}}}, 1),
        ({"items": {"$ref": "#"}}, 1),
        ({"type": "array", "maxItems": 3}, 1),
    ],
)
def test_only_a_schema_that_could_be_costly_is_compiled_in_its_dry_run(monkeypatch, capsys, schema, compilations):
    request = json.dumps([0, "json_schema", json.dumps(schema)]).encode()
    monkeypatch.setattr(sys, "stdin", Mock(buffer=[request]))
    monkeypatch.setattr(dry_run, "checked_matcher", compiled := Mock())
    dry_run._answer_requests()
    assert ([*json.loads(capsys.readouterr().out)], compiled.call_count) == (["source"], compilations)


def test_plain_schema_that_the_engine_refuses_gets_a_400_before_its_stream(real, monkeypatch):
    monkeypatch.setattr("spectre_jax.server.call.PING_AFTER_SECONDS", 600)
    options = {"json_schema": {"type": "integer", "const": "a"}}
    assert real.http.post("/generate", json=dict(text="a", sampling_params=options, stream=True)).status_code == 400


def test_known_grammar_waits_for_no_new_one_to_compile(real, monkeypatch):
    known, compile_, release = dict(text="a", sampling_params={"regex": "old"}), grammar._compile, threading.Event()
    real.generate(**known)
    slow = Mock(side_effect=lambda *given: release.wait(60) and compile_(*given))
    monkeypatch.setattr(grammar, "_compile", slow)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        new = [threads.submit(real.generate, text="a", sampling_params={"regex": f"new{i}"}) for i in range(4)]
        eventually(lambda: slow.call_count == dry_run.MAX_CHILDREN)
        assert real.generate(**known)["text"] == "old"
        assert not any(answer.done() for answer in new)
        release.set()


def test_grammar_that_the_vocabulary_cannot_spell_is_compiled_once(target_model, tmp_path, monkeypatch):
    words = tokenizers.Tokenizer(tokenizers.models.BPE({f"word{token}": token for token in range(264)}, []))
    words.decoder = tokenizers.decoders.ByteLevel()
    words.save(str(tmp_path / "tokenizer.json"))
    grammars = grammar.Grammars(Tokenizer(tmp_path), open_checkpoint(target_model))
    source = grammar.check_grammar(Constraint("json_schema", '{"type": "object"}'))
    compiled = Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(llguidance, "LLMatcher", compiled)
    for _ in range(3):
        with pytest.raises(InputError, match="the grammar is not one that we can follow"):
            grammars.load(source, stop_ids=frozenset([EOS]))
    assert compiled.call_count == 1


@pytest.fixture
def stuck_children(monkeypatch):
    """Each dry run gets a child that never answers, after that of one regex."""
    grammar.check_grammar(Constraint("regex", "known"))
    children = []

    def take_child():
        children.append(subprocess.Popen(["sleep", "600"], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return children[-1]

    monkeypatch.setattr(dry_run, "_take_child", take_child)
    yield children
    for child in children:
        child.kill()


def test_slow_grammars_hold_nobody_up_and_are_dropped_with_their_clients(client, stuck_children):
    with contextlib.ExitStack() as stack:
        for index in range(70):  # more than there are threads to wait for them
            stack.enter_context(client.upload({"text": "a", "sampling_params": {"regex": f"slow{index}", "n": 4}}))
        eventually(lambda: client.load() == 280)
        eventually(lambda: len(stuck_children) == dry_run.MAX_CHILDREN)
        for options in ({}, {"regex": "known"}):
            assert client.generate(text="a", sampling_params=options)["text"] == "Yes."
    eventually(lambda: not client.service.calls)
    assert all(child.poll() is not None for child in stuck_children)


def test_grammar_that_compiles_for_too_long_is_refused(client, monkeypatch):
    monkeypatch.setattr(dry_run, "MAX_SECONDS", 0.001)
    with pytest.raises(openai.BadRequestError, match=r"json_schema takes more than 0\.001 seconds"):
        client.chat(extra_body={"json_schema": {"properties": {f"p{index}": {} for index in range(4000)}}})


def test_grammar_whose_masks_keep_everyone_waiting_is_stopped(real, monkeypatch):
    monkeypatch.setattr(grammar.time, "thread_time", itertools.count(0, 0.2).__next__)
    options = dict(max_tokens=30, logit_bias={EOS: -100}, extra_body={"ebnf": "root ::= root root | [a-z]"})
    with pytest.raises(openai.BadRequestError, match="more than 25 ms for each token"):
        real.chat(**options, reasoning_effort="none")
    with pytest.raises(openai.BadRequestError, match="prompt 0: the schema or grammar is too complex"):
        real.complete(["a", "b"], n=2, **options)
    monkeypatch.undo()
    assert re.fullmatch("[a-z]{3}", real.complete(**options | {"max_tokens": 3}).choices[0].text)


@pytest.mark.slow
def test_grammar_that_crashes_llguidance_gets_a_400(client):
    rules = "".join(f"r{index} ::= r{index + 1}\n" for index in reversed(range(3500)))
    with pytest.raises(openai.BadRequestError, match="too deep or too large"):
        client.chat(extra_body={"ebnf": f'r3500 ::= "a"\n{rules}root ::= r0'})
    assert client.generate(text="a", sampling_params={"regex": "alive"})["text"] == "Yes."
