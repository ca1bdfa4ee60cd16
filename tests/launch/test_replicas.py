"""launch/recipes/replicas.sh as it is, on a CPU: two replicas and their drafter, behind SGLang's real router."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.checkpoints import reference_greedy
from tests.support.engines import SMALL_FLAGS, eventually
from tests.support.mock_server import mock_server
from tests.support.processes import free_ports, processes

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "launch/recipes/replicas.sh"
TEXTS = [letter * 12 for letter in "abcdef"]  # With no prefix in common, `cache_aware` spreads them.
TOKENS = 16


def environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    inherited.pop("CUDA_VISIBLE_DEVICES", None)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return inherited | {"PATH": path, "PYTHONPATH": str(ROOT)} | variables


@contextlib.contextmanager
def running(command, variables):
    with subprocess.Popen(command, env=variables, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def second_router(port, replicas):
    """With the recipe's settings, and the other policy."""
    (settings,) = re.findall(r"^ +(--cb-failure-threshold .*) \\$", RECIPE.read_text(), re.MULTILINE)
    ports = f"--host=127.0.0.1 --port={port} --prometheus-host=127.0.0.1 --prometheus-port={port + 1}"
    urls = " ".join(f"http://127.0.0.1:{replica}" for replica in replicas)
    flags = f"{settings} {ports} --policy=power_of_two --worker-urls {urls}"
    return [sys.executable, "-m", "sglang_router.launch_router", *flags.split()]


def children(process):
    return {pid: command for pid, (parent, command) in processes().items() if parent == process.pid}


def get(port, route):
    return httpx.get(f"http://127.0.0.1:{port}{route}", timeout=120, trust_env=False).json()


def wait_for_both_replicas(process, port):
    def is_ready():
        assert process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return get(port, "/readiness").get("healthy_workers") == 2

    eventually(is_ready, 600)


def post(port, route, **body):
    return httpx.post(f"http://127.0.0.1:{port}{route}", json=body, timeout=120, trust_env=False).raise_for_status()


def events(response):
    *payloads, end = (line.removeprefix("data: ") for line in response.text.split("\n") if line)
    assert end == "[DONE]"
    return [json.loads(payload) for payload in payloads]


def answers(port, text):
    """The tokens from /generate and the text from chat, each whole and streamed, and the text from Responses."""
    generate = dict(text=text, sampling_params={"temperature": 0, "max_new_tokens": TOKENS})
    chat = dict(model="any", messages=[{"role": "user", "content": text}], temperature=0, max_tokens=TOKENS)
    chunks = events(post(port, "/v1/chat/completions", **chat, stream=True))
    responded = post(port, "/v1/responses", model="any", input=text, temperature=0, max_output_tokens=TOKENS).json()
    return [
        post(port, "/generate", **generate).json()["output_ids"],
        events(post(port, "/generate", **generate, stream=True))[-1]["output_ids"],
        post(port, "/v1/chat/completions", **chat).json()["choices"][0]["message"]["content"],
        "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]),
        "".join(part["text"] for item in responded["output"] for part in item["content"]),
    ]


def drafts_accepted(port):
    return get(port, "/server_info")["internal_states"][0]["accepted_tokens"].get("remote", 0)


@pytest.mark.slow
def test_replicas_share_a_drafter_and_lose_no_request_when_one_is_killed(target_model, draft_model, plain, capfd):
    def expected(text):
        prompts = (text, f"[user]{text}<eos>[assistant]")
        raw, chatted = (reference_greedy(target_model, plain.tokenizer.encode(each), TOKENS) for each in prompts)
        return [raw, raw, *[plain.tokenizer.decode(chatted)] * 3]

    right = [expected(text) for text in TEXTS]
    port = free_ports(8)
    replicas, second_port = (port + 4, port + 5), port + 6
    asked_of_the_hub = []

    with contextlib.ExitStack() as stack:
        hub = stack.enter_context(mock_server(lambda path, _: asked_of_the_hub.append(path)))
        variables = environment(MODEL=target_model, DRAFT_MODEL=draft_model, PORT=str(port), HF_ENDPOINT=hub)
        variables["DRAFT_FLAGS"] = " ".join(SMALL_FLAGS)
        variables["SPECTRE_ADMIN_API_KEY"] = "open-sesame"
        recipe = stack.enter_context(running([RECIPE, *SMALL_FLAGS, "--mode=ordinary"], variables))
        wait_for_both_replicas(recipe, port)
        started = children(recipe)
        assert not any("open-sesame" in command for command in started.values())
        for key, status in (("wrong", 401), ("open-sesame", 200)):
            headers = {"Authorization": f"Bearer {key}"}
            assert httpx.get(f"http://127.0.0.1:{port}/workers", headers=headers, trust_env=False).status_code == status

        second = stack.enter_context(running(second_router(second_port, replicas), variables))
        wait_for_both_replicas(second, second_port)
        assert [worker["load"] for worker in get(second_port, "/get_loads")["workers"]] == [0, 0]  # -1 is unknown.

        def check_both_routers():
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                for router in (port, second_port):
                    assert list(pool.map(answers, [router] * len(TEXTS), TEXTS)) == right

        def both_use_the_drafter():
            check_both_routers()
            return all(map(drafts_accepted, replicas))

        eventually(both_use_the_drafter)  # Drafts can be late on a busy machine.
        (victim,) = (pid for pid, command in started.items() if f"--port {replicas[0]} " in command)
        os.kill(victim, signal.SIGKILL)
        check_both_routers()

        body = {"text": "a", "sampling_params": {"max_new_tokens": 250, "ignore_eos": True}, "stream": True}
        with httpx.stream("POST", f"http://127.0.0.1:{port}/generate", json=body, timeout=120, trust_env=False) as last:
            recipe.terminate()
            last.read()
        assert len(events(last)[-1]["output_ids"]) == 250
        assert recipe.wait(120) == 0
        assert not started.keys() & processes().keys()
    assert asked_of_the_hub == []
    assert "Invalid HTTP request" not in capfd.readouterr().err


@pytest.mark.slow
def test_recipe_ends_if_a_server_cannot_start(tmp_path):
    variables = environment(MODEL=str(tmp_path), DRAFT_MODEL=str(tmp_path), PORT=str(free_ports(6)))
    result = subprocess.run([RECIPE, "--dp-size=2"], env=variables, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "a server did not start" in result.stderr
