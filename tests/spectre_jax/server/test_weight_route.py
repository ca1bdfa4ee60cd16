"""`/update_weights_from_disk`, as an RL loop drives it."""

import concurrent.futures
import contextlib
import shutil
import threading

import pytest

from tests.support.checkpoints import reference_greedy
from tests.support.engines import deploy, eventually, prompt
from tests.support.http import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

HI = [{"role": "user", "content": "Hi"}]
PROMPTS = [prompt(20 + seed, seed) for seed in range(3)]


@pytest.fixture
def client(target_model):
    with contextlib.closing(deploy(target_model)) as deployment, serving(deployment) as client:
        yield client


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
