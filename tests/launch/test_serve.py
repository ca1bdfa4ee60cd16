"""Servers in processes of their own."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import httpx
import pytest

from spectre_jax import SamplingParams
from tests.support.engines import complete, eventually, prompt
from tests.support.processes import child, processes, serve

pytestmark = pytest.mark.slow

PARAMS = dict(temperature=0.8, max_new_tokens=120, ignore_eos=True)


def check_tokens(server, plain):
    """Returns whether any draft was accepted."""
    expected = complete(plain, [(prompt(20, seed), SamplingParams(seed=seed, **PARAMS)) for seed in range(4)])
    each = [{"sampling_seed": seed, **PARAMS} for seed in range(4)]
    answers = server.post({"input_ids": [prompt(20, seed) for seed in range(4)], "sampling_params": each}).json()
    assert [answer["output_ids"] for answer in answers] == [completion.output_ids for completion in expected]
    return any(answer["meta_info"]["spec_accept_length"] > 1.2 for answer in answers)


def drafters_folder(target):
    return Path(target.wait_for(r"drafting on unix:(\S+)")[1]).parent


def assert_drafter_ends(target):
    eventually(lambda: not drafters_folder(target).exists(), 20)
    eventually(lambda: not any(str(drafters_folder(target)) in command for _, command in processes().values()), 20)


def check_drain(server):
    """Sends SIGTERM while a request is held open by its missing body."""
    body = json.dumps({"input_ids": prompt(5), "sampling_params": PARAMS}).encode()
    head = b"POST /generate HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=120) as connection:
        connection.sendall(head)
        assert connection.recv(1024).startswith(b"HTTP/1.1 100")
        server.process.terminate()
        eventually(lambda: httpx.get(f"{server.url}/health", trust_env=False).status_code == 503)
        assert server.post({"text": "a"}).status_code == 503
        connection.sendall(body)
        answer = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert len(json.loads(answer)["output_ids"]) == PARAMS["max_new_tokens"]
    assert server.process.wait(60) == 0


def test_sigterm_drains_and_ends_the_drafter(target_model, draft_model, plain):
    with serve("--model", target_model, "--draft-model", draft_model, "--mode=ordinary") as target:
        assert check_tokens(target, plain)
        check_drain(target)
        assert "drafter: " in target.log
        assert re.search(r"INFO compiling: \d+ programs", target.log)
        for line in target.log.splitlines():  # This splits at a progress bar's carriage returns too.
            assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO ", line), target.log
        assert_drafter_ends(target)


def test_killed_drafter_is_restarted_and_does_not_outlive_a_killed_server(target_model, draft_model, plain):
    with serve("--model", target_model, "--draft-model", draft_model, "--mode=parallel") as target:
        assert check_tokens(target, plain)
        for wait in (1, 2):  # The second dies while it loads.
            pid = child(target, "drafter_main")
            os.kill(pid, signal.SIGKILL)
            target.wait_for(rf"killed by signal 9\); starting it again in {wait} s")
            assert not Path(f"/proc/{pid}").exists()  # A zombie would be there.
            assert drafters_folder(target).stat().st_mode & 0o777 == 0o700  # Nobody else can take its place.
        check_tokens(target, plain)
        before = target.drafts_accepted()
        eventually(lambda: check_tokens(target, plain) and target.drafts_accepted() > before)
        assert target.log.count("drafting on") == 2
        target.process.kill()
        assert_drafter_ends(target)
