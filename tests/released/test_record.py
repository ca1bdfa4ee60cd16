"""All that the release's docs promise is still there. Additions are allowed."""

import json

import pytest

from spectre_jax import SamplingParams
from tests.released import answers, seeds, servers, surface


def losses(recorded, today, path=""):
    if isinstance(recorded, dict) and isinstance(today, dict):
        found = [f"{path}/{key} is gone" for key in recorded if key not in today]
        for key in recorded.keys() & today.keys():
            found += losses(recorded[key], today[key], f"{path}/{key}")
        return found
    if isinstance(recorded, list) and isinstance(today, list):
        return [f"{path} has lost {item}" for item in recorded if item not in today]
    return [] if recorded == today else [f"{path} was {recorded!r}, and is {today!r}"]


def check_with_drafts(ask, recorded, counted="spec_accept_token_num"):
    """Every answer must have the recorded tokens. It asks until `counted` shows drafts: they can be late."""

    def shows_drafts():
        given = ask()
        assert [answer["output_ids"] for answer in given] == list(recorded.values())
        return any(answer["meta_info"][counted] for answer in given)

    servers.eventually(shows_drafts, 60)


@pytest.fixture(scope="module")
def target(chat_model, drafter):
    with servers.serve_target(servers.ROOT, chat_model, drafter, f"--served-model-name={surface.MODEL_NAME}") as server:
        yield server


@pytest.fixture(scope="module")
def llm(target_model):
    """On two devices. The record was made on one, which `target` covers."""
    with seeds.load(target_model, devices=2) as llm:
        yield llm


def test_removals_and_changes_count_as_losses_but_additions_do_not():
    recorded = {"flag": {"default": 1, "choices": ["a"]}}
    assert not losses(recorded, {"flag": {"default": 1, "choices": ["b", "a"]}, "new": {}})
    assert len(losses(recorded, {"flag": {"default": 2, "choices": ["b"]}})) == 2
    assert losses(recorded, {}) == ["/flag is gone"]


def test_commands_keep_their_flags(record):
    assert losses(record["commands"], surface.commands()) == []


def test_commands_require_no_new_flag(record):
    today = surface.commands()
    for command, recorded in record["commands"].items():
        required = {name for name, flag in today[command].items() if flag["required"]}
        assert required <= recorded.keys(), command


def test_python_api_keeps_its_names_and_signatures(record):
    assert losses(record["python"], surface.python_api()) == []


def test_protocol_keeps_its_fields_and_methods(record):
    assert losses(record["protocol"], surface.protocol()) == []


@pytest.mark.slow
def test_routes_keep_their_statuses_and_fields(record, target):
    assert losses(record["routes"], surface.routes(target)) == []


@pytest.mark.slow
def test_metrics_keep_their_types_and_labels(record, target, drafter):
    assert losses(record["metrics"], surface.metrics(target, drafter)) == []


@pytest.mark.slow
@pytest.mark.parametrize("case", seeds.CASES)
def test_seeds_keep_their_tokens_with_a_drafter(record, target, case):
    # That schema dictates nearly every token, and the drafter doesn't apply it: its drafts are verified, but all fail.
    counted = "spec_draft_token_num" if case == "JSON schema, to its end" else "spec_accept_token_num"
    check_with_drafts(lambda: seeds.answers_from_server(target, case), record["tokens"][case], counted)


@pytest.mark.slow
def test_several_choices_keep_their_tokens(record, target):
    check_with_drafts(lambda: seeds.answers_of_choices(target), record["tokens"]["n=3"])


@pytest.mark.slow
@pytest.mark.parametrize("case", seeds.CASES)
def test_seeds_keep_their_tokens_on_two_devices(record, llm, case):
    assert seeds.tokens_from_llm(llm, case) == record["tokens"][case]


@pytest.mark.slow
def test_file_of_answers_resumes(record, target_model, tmp_path):
    first, second = record["answers"]
    kept, added = answers.generate(servers.ROOT, target_model, tmp_path, [first])
    assert (kept, json.loads(added)["output_ids"]) == (first, json.loads(second)["output_ids"])


@pytest.mark.slow
def test_logprobs_keep_their_value_and_pairs(llm):
    (completion,) = llm.generate(seeds.PROMPT, SamplingParams(temperature=0, max_new_tokens=1, logprobs=2))
    (logprob,) = completion.logprobs
    (token, value), _ = logprob.top
    assert (token, value) == (completion.output_ids[0], pytest.approx(logprob.value))
