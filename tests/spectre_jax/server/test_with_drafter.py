"""Through HTTP, a perfect drafter changes nothing but the speculation figures."""

import contextlib
import itertools
import json
import re
from pathlib import Path

import pytest

import launch
from tests.support.checkpoints import EOS
from tests.support.engines import assert_every_page_free, deploy, prompt
from tests.support.http import serving
from tests.support.patience import patient_target

pytestmark = pytest.mark.slow

SAMPLED = {"temperature": 1.0, "sampling_seed": 3, "max_new_tokens": 14}


@pytest.fixture(scope="module")
def client(plain):
    with serving(plain) as client:
        yield client


@pytest.fixture(scope="module")
def drafter(target_model):
    with contextlib.closing(deploy(target_model, draft_port=0)) as drafter:
        yield drafter


@pytest.fixture(scope="module")
def drafted(target_model, drafter):
    target = deploy(target_model, drafter=f"127.0.0.1:{drafter.draft_port}", mode="ordinary")
    with patient_target(), contextlib.closing(target), serving(target) as client:
        yield client


def same_answers(drafted, client, each, top=2):
    """The answers to one prompt under each set of options, after checking them against plain decoding's."""
    body = dict(input_ids=[prompt(9)] * len(each), sampling_params=each, return_logprob=True, top_logprobs_num=top)
    answers, expected = drafted.generate(**body, rid="a"), client.generate(**body, rid="a")
    assert sum(answer["meta_info"]["spec_accept_token_num"] for answer in answers)
    for answer, wanted in zip(answers, expected, strict=True):
        # These follow the timing. A request that waited in the queue copies its prompt's KV if a sibling still runs.
        for name in ("e2e_latency", "cached_tokens"):
            del answer["meta_info"][name], wanted["meta_info"][name]
        meta = {name: value for name, value in answer["meta_info"].items() if not name.startswith("spec_")}
        assert answer | {"meta_info": meta} == roughly(wanted)
    return answers


def roughly(value):
    """Logprobs differ in their last bits with the shape of the step."""
    if isinstance(value, dict):
        return {name: roughly(item) for name, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, abs=1e-3) if isinstance(value, float) else value


def test_finishing_at_each_position_of_a_run_is_as_in_plain_decoding(drafted, client, plain):
    (free,) = same_answers(drafted, client, [SAMPLED])
    ids, each = free["output_ids"], []
    for position in range(1, 13):
        cap, stop_id = {"max_new_tokens": position + 1}, {"stop_token_ids": [ids[position]]}
        each += [cap, stop_id, cap | stop_id]
        if (text := plain.tokenizer.decode([ids[position]])) not in ("", "\ufffd"):
            each += [{"stop": text}, cap | {"stop": text}, cap | stop_id | {"stop": text}]
    answers = same_answers(drafted, client, [SAMPLED | options for options in each])
    by_string = [a for a in answers if isinstance(a["meta_info"]["finish_reason"].get("matched"), str)]
    assert {len(answer["output_ids"]) % 4 for answer in by_string} == {0, 1, 2, 3}
    assert all(len(a["output_ids"]) == len(a["meta_info"]["output_token_logprobs"]) for a in answers)


def test_end_of_text_at_each_position_is_as_in_plain_decoding(drafted, client):
    each = [SAMPLED | {"min_new_tokens": count, "logit_bias": {EOS: 100}} for count in range(1, 9)]
    answers = same_answers(drafted, client, each)
    assert [answer["output_ids"].index(EOS) for answer in answers] == list(range(1, 9))


@pytest.mark.parametrize("top", [0, 3])
def test_sampling_options_act_as_in_plain_decoding(drafted, client, top):
    each = [
        *({}, {"sampling_seed": 4}, {"temperature": 0}, {"top_k": 3, "top_p": 0.9, "min_p": 0.05}),
        *({"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.5}, {"logit_bias": {7: 6}}),
    ]
    answers = same_answers(drafted, client, [SAMPLED | options for options in each], top)
    assert all(answer["output_ids"] != answers[0]["output_ids"] for answer in answers[1:])


def test_three_turn_chat_reuses_the_same_prefixes(drafted, client, drafter):
    def converse(client):
        messages, turns = [], []
        for question in ("Where does the time go?", "Why?", "And then?"):
            messages.append({"role": "user", "content": question})
            answer = client.chat(messages, seed=5, max_tokens=12, logprobs=True)
            messages.append(answer.choices[0].message.model_dump())
            turns.append(answer.model_dump(include={"choices", "usage"}))
        return turns

    stats = drafted.service.served.loop.engine.stats
    accepted_before = stats.accepted
    turns = converse(drafted)
    assert stats.accepted > accepted_before
    assert turns == roughly(converse(client))
    usages = [turn["usage"] for turn in turns]
    for earlier, later in itertools.pairwise(usages):
        assert later["prompt_tokens_details"]["cached_tokens"] >= earlier["prompt_tokens"] // 16 * 16 > 0
    assert_every_page_free(drafted.service.served, drafter)


def test_speculation_figures_agree_with_each_other_and_the_metrics(drafted):
    with serving(drafted.service.served) as client:
        meta = client.generate(input_ids=prompt(9), sampling_params=SAMPLED | {"max_new_tokens": 13})["meta_info"]
        passes, accepted, histogram = (meta[f"spec_{n}"] for n in ("verify_ct", "accept_token_num", "accept_histogram"))
        assert 1 + passes + accepted == meta["completion_tokens"] == 13
        assert (sum(histogram), sum(length * count for length, count in enumerate(histogram))) == (passes, accepted)
        assert (meta["spec_accept_rate"], meta["spec_draft_token_num"]) == (1, accepted)
        assert meta["spec_accept_length"] == 13 / passes
        assert client.http.get("/server_info").json()["internal_states"][0]["avg_spec_accept_length"] == 12 / passes
        expected = {
            "prompt_tokens_total": 9,
            "generation_tokens_total": 13,
            "time_to_first_token_seconds_count": 1,
            "inter_token_latency_seconds_count": 12,
            "spec_accept_length_count": passes,
            "drafter_connected": 1,
        }
        assert {name: client.metric(name) for name in expected} == expected
        assert client.metric("breaker_state", state="closed") == client.metric("mode", mode="ordinary") == 1
        assert client.metric("draft_latency_seconds_sum") > 0
        assert_every_page_free(drafted.service.served)
        speed_up = client.metric("plain_decode_seconds_total") / client.metric("decode_seconds_total")
        state = client.http.get("/server_info").json()["internal_states"][0]
        assert state["estimated_speed_up"] == client.metric("spec_estimated_speed_up") == speed_up > 0


def test_metrics_count_each_sources_tokens(drafted):
    def counts():
        return [drafted.metric(f"spec_{name}_tokens_total", source="remote") for name in ("drafted", "accepted")]

    before = counts()
    meta = drafted.generate(input_ids=prompt(11), sampling_params=SAMPLED | {"frequency_penalty": -2})["meta_info"]
    assert_every_page_free(drafted.service.served)
    gained = [after - earlier for after, earlier in zip(counts(), before, strict=True)]
    assert gained == [meta["spec_draft_token_num"], meta["spec_accept_token_num"]]
    assert gained[0] > gained[1] > 0
    sources = [sample.labels for sample in drafted.samples() if sample.name == "spectre_spec_drafted_tokens_total"]
    assert sorted(labels["source"] for labels in sources) == ["local", "lookup", "remote"]


def test_dashboard_queries_only_metrics_that_are_exported(drafted):
    drafted.generate(input_ids=prompt(9), sampling_params=SAMPLED)
    drafted.http.get("/nowhere")
    panels = json.loads(Path(launch.__file__).with_name("grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    queried = set(re.findall(r"spectre_\w+", queries))
    assert len(queried) > len(panels)
    assert queried <= {sample.name for sample in drafted.samples()}
