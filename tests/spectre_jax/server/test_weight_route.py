"""`/update_weights_from_disk`, as an RL loop drives it."""

import concurrent.futures
import contextlib
import http.client
import json
import shutil
import threading
from unittest import mock

import pytest

from spectre_jax.engine import weight_updates
from tests.support.checkpoints import reference_greedy
from tests.support.engines import deploy, eventually, prompt
from tests.support.http import gated, serving

# The client calls /v1/completions deprecated. Each test needs an engine of its own, since it changes the weights.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

HI = [{"role": "user", "content": "Hi"}]
PROMPTS = [prompt(20 + seed, seed) for seed in range(3)]


@pytest.fixture
def client(target_model):
    with contextlib.closing(deploy(target_model)) as served, serving(served) as client:
        yield client


@pytest.fixture
def gate(client):
    with gated(client.service.served) as gate:
        yield gate


def update(client, model_path, **options):
    return client.http.post("/update_weights_from_disk", json={"model_path": str(model_path), **options})


def test_every_answer_under_load_is_from_the_version_that_it_names(client, target_model, draft_model):
    models = {"default": target_model, "step-1": draft_model, "2": target_model}
    expected = {name: [reference_greedy(model, ids, 24) for ids in PROMPTS] for name, model in models.items()}
    assert all(old != new for old, new in zip(expected["default"], expected["step-1"], strict=True))
    seen, done = [], threading.Event()

    def roll_out(index):
        while not done.is_set():
            options = dict(temperature=0, max_tokens=24, n=3, extra_body={"return_token_ids": True})
            answer = client.complete(PROMPTS[index], **options)
            version = answer.metadata["weight_version"]
            assert [choice.token_ids for choice in answer.choices] == [expected[version][index]] * 3
            seen.append(version)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        loads = [threads.submit(roll_out, index) for index in range(3)]
        try:
            for name, options in (("step-1", {"weight_version": "step-1"}), ("2", {"flush_cache": True})):
                count = len(seen)
                eventually(lambda count=count: len(seen) > count + 3 or any(load.done() for load in loads))
                answer = update(client, models[name], **options).json()
                assert (answer["success"], answer["weight_version"]) == (True, name)
            eventually(lambda: "2" in seen or any(load.done() for load in loads))
        finally:
            done.set()
        for load in loads:
            load.result()
    assert set(seen) == models.keys()


def test_bad_checkpoint_changes_nothing_and_every_api_names_the_version(client, target_model, draft_model, tmp_path):
    assert update(client, draft_model, weight_version="a").status_code == 200
    shutil.copytree(target_model, tmp_path / "cut")
    weights = tmp_path / "cut" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    for folder in (tmp_path / "cut", tmp_path / "absent"):
        refusal = update(client, folder)
        assert (refusal.status_code, refusal.json()["success"]) == (400, False)
        assert folder.name in refusal.json()["message"]

    assert {update(client, path).status_code for path in ("~nobody-at-all/a", "/" + "a" * 300, "/a\0")} == {400}
    answer = client.generate(input_ids=PROMPTS[0], sampling_params={"temperature": 0, "max_new_tokens": 24})
    assert answer["output_ids"] == reference_greedy(draft_model, PROMPTS[0], 24)
    described = client.http.get("/model_info").json()
    assert described["model_path"] == draft_model
    versions = {
        answer["meta_info"]["weight_version"],
        described["weight_version"],
        *(chunk.metadata["weight_version"] for chunk in client.chat(max_tokens=1, stream=True)),
        client.openai.responses.create(model="any", input="Hi", max_output_tokens=1).weight_version,
        client.anthropic.messages.create(model="any", messages=HI, max_tokens=1).weight_version,
    }
    assert versions == {"a"}


ENDLESS = dict(input_ids=PROMPTS[0], sampling_params=dict(temperature=0, max_new_tokens=200, ignore_eos=True))
BRIEF = dict(input_ids=PROMPTS[1], sampling_params=dict(temperature=0, max_new_tokens=8))


def test_abort_all_requests_waits_for_good_weights_and_lets_nothing_slip_in(
    client, gate, target_model, draft_model, tmp_path
):
    served, staging, staged = client.service.served, threading.Event(), threading.Event()
    engine, stage_weights = served.loop.engine, weight_updates.stage_weights

    def stage_slowly(*args):
        staging.set()
        assert staged.wait(60)
        return stage_weights(*args)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        before = threads.submit(client.generate, **ENDLESS)
        gate.allow(4)
        eventually(lambda: gate.steps == 5)
        assert update(client, tmp_path / "absent", abort_all_requests=True).status_code == 400
        gate.allow(2)
        eventually(lambda: gate.steps == 7)  # It runs on.

        with mock.patch.object(weight_updates, "stage_weights", stage_slowly):
            updating = threads.submit(update, client, draft_model, abort_all_requests=True)
            assert staging.wait(60)
        during = [threads.submit(client.generate, **ENDLESS) for _ in range(5)]  # more than the batch holds
        eventually(lambda: served.loop._inbox.qsize() == 5)
        staged.set()
        eventually(lambda: served.loop._inbox.qsize() == 6)
        after = threads.submit(client.generate, **BRIEF)
        eventually(lambda: served.loop._inbox.qsize() == 7)
        gate.allow()

    assert updating.result().json()["weight_version"] == engine.weight_version == "1"
    aborted = [each.result() for each in (before, *during)]
    assert {each["meta_info"]["finish_reason"]["type"] for each in aborted} == {"abort"}
    assert [each["meta_info"]["weight_version"] for each in aborted] == ["default", *[None] * 5]
    assert aborted[0]["output_ids"] == reference_greedy(target_model, PROMPTS[0], 6, eos_token_id=None)
    assert after.result()["output_ids"] == reference_greedy(draft_model, PROMPTS[1], 8)


def test_update_whose_sender_leaves_is_cancelled_and_holds_nobody(client, gate, target_model, draft_model):
    served = client.service.served
    engine = served.loop.engine

    def step_until(condition):
        def step():
            steps = gate.steps
            gate.allow(1)
            eventually(lambda: gate.steps > steps)
            return condition()

        eventually(step)

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        endless = threads.submit(client.generate, **ENDLESS)
        eventually(lambda: gate.steps)
        sender = http.client.HTTPConnection("127.0.0.1", client.http.base_url.port)
        sender.request("POST", "/update_weights_from_disk", json.dumps({"model_path": draft_model}))
        eventually(lambda: not served.loop._inbox.empty())
        held = threads.submit(client.generate, **BRIEF)
        step_until(lambda: engine.scheduler.waiting and engine.scheduler.waiting.holds_new)
        sender.close()
        step_until(held.done)
        assert not endless.done()
        gate.allow()

    assert held.result()["output_ids"] == reference_greedy(target_model, PROMPTS[1], 8)
    assert eventually(lambda: engine.runner.worker.staged is None)
    assert client.http.get("/model_info").json()["weight_version"] == "default"
    assert update(client, draft_model).json()["weight_version"] == "1"
