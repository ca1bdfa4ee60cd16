"""Logprobs of prompts, as evaluation harnesses ask for them."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

from tests.support.checkpoints import reference_logits
from tests.support.engines import prompt

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

QUESTIONS = [
    {"question": f"What comes after {word}, in a sentence that needs several chunks?", "choices": choices, "answer": 1}
    for word, choices in zip(
        ("one", "two", "née", "four", "five"),
        (["a", "b", "c"], ["yes", "no!"], ["é", "ab", "ba"], ["1", "2", "3", "4"], ["x y", "y x"]),
        strict=True,
    )
]


def expected_logprobs(model, ids):
    """Row i is the distribution of token i + 1."""
    return scipy.special.log_softmax(reference_logits(model, ids), axis=-1)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_lists_of_ids_across_chunks_and_cached_prefixes(real, target_model, max_tokens):
    prompts = [prompt(50), prompt(50)[:40] + prompt(3), prompt(1)]
    real.complete(prompts, max_tokens=1)  # Their pages are cached now.
    options = dict(echo=True, logprobs=2, max_tokens=max_tokens, temperature=0)
    for ids, choice in zip(prompts, real.complete(prompts, **options).choices, strict=True):
        expected, scored = expected_logprobs(target_model, ids), choice.logprobs
        own = [*expected[range(len(ids) - 1), ids[1:]], *[expected[-1].max()] * max_tokens]
        assert (scored.token_logprobs[0], scored.top_logprobs[0], len(scored.tokens)) == (None, None, len(own) + 1)
        np.testing.assert_allclose(scored.token_logprobs[1:], own, atol=1e-3)
        tops = [max(top.values()) for top in scored.top_logprobs[1:]]
        np.testing.assert_allclose(tops, expected.max(axis=-1)[: len(own)], atol=1e-3)


def test_echoed_offsets_point_into_the_text_whole_or_streamed(real):
    options = dict(prompt="aé<eos>b", echo=True, logprobs=0, max_tokens=2, logit_bias={"70": 100})
    (choice,) = real.complete(**options).choices
    assert (choice.text, choice.logprobs.text_offset) == ("aé<eos>bgg", [0, 1, 1, 2, 7, 8, 9])
    pieces = [chunk.choices[0] for chunk in real.complete(**options, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == choice.logprobs.text_offset


def test_generate_scores_from_logprob_start_len_with_the_listed_tokens(real, target_model):
    ids, starts, listed = prompt(45, "sglang"), [0, 35, 45], [[7, 3], [263], [1]]
    options = dict(return_logprob=True, logprob_start_len=starts, token_ids_logprob=listed, top_logprobs_num=1)
    answers = real.generate(input_ids=[ids] * 3, sampling_params={"max_new_tokens": 1}, **options)
    expected = expected_logprobs(target_model, ids)
    for answer, start, tokens in zip(answers, starts, listed, strict=True):
        meta, positions = answer["meta_info"], range(start + 1, len(ids))
        assert [entry[1] for entry in meta["input_token_logprobs"]] == ids[start:]
        assert all(entry[0] is None for entry in meta["input_token_logprobs"][:1])
        values = [entry[0] for entry in meta["input_token_logprobs"][1:]]
        np.testing.assert_allclose(values, [expected[at - 1, ids[at]] for at in positions], atol=1e-3)
        assert [top[0][1] for top in meta["input_top_logprobs"][1:]] == [expected[at - 1].argmax() for at in positions]
        rows = meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"]
        assert [[entry[1] for entry in row] for row in rows] == [tokens] * len(rows)
        values = [[entry[0] for entry in row] for row in rows]
        np.testing.assert_allclose(values, expected[min(start, len(ids) - 1) :, tokens], atol=1e-3)


def test_answer_too_large_for_one_write_is_the_same_json(real):
    options = dict(prompt=prompt(100), echo=True, logprobs=20, max_tokens=2, n=2, seed=0)
    response = real.http.post("/v1/completions", json=options)
    assert response.headers["transfer-encoding"] == "chunked"
    pieces = [chunk.choices[0] for chunk in real.complete(**options, stream=True)]
    for choice in response.json()["choices"]:
        streamed = [top for piece in pieces if piece.index == choice["index"] for top in piece.logprobs.top_logprobs]
        assert len(streamed) == 102
        assert [top and list(top) for top in choice["logprobs"]["top_logprobs"]] == [
            top and list(top) for top in streamed
        ]


@pytest.mark.slow
def test_lm_eval_scores_a_multiple_choice_task_as_with_transformers(real, target_model, tmp_path):
    (tmp_path / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
    task = {
        "task": "local_choice",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    backends = {
        "local-completions": f"model={target_model},base_url={real.http.base_url.join('/v1/completions')}",
        "hf": f"pretrained={target_model},dtype=float32",
    }
    offline = dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1")
    variables = os.environ | offline | {"HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", EVALUATE, json.dumps(task), json.dumps(backends)]
    done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    ours, theirs = map(json.loads, done.stdout.splitlines()[-2:])
    assert len(theirs["scores"]) == sum(len(row["choices"]) for row in QUESTIONS)
    np.testing.assert_allclose(ours["scores"], theirs["scores"], atol=1e-3)
    assert ours["results"] == theirs["results"]


# In a process of its own, since `datasets` reads its settings when it is imported.
EVALUATE = """
import json, sys
import lm_eval, lm_eval.tasks

for backend, arguments in json.loads(sys.argv[2]).items():
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    done = lm_eval.simple_evaluate(
        backend, arguments, [json.loads(sys.argv[1])], batch_size=4, device="cpu", task_manager=manager
    )
    scores = [score for sample in done["samples"]["local_choice"] for score in sample["filtered_resps"]]
    print(json.dumps({"scores": scores, "results": done["results"]}))
"""
