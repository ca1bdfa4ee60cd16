"""A target with 32 clients that never pause, while its drafter's process is mistreated."""

import concurrent.futures
import contextlib
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import httpx
import pytest

from spectre_jax import SamplingParams
from tests.support.engines import complete, eventually, prompt
from tests.support.processes import serve

PARAMS = dict(temperature=0.8, max_new_tokens=40, ignore_eos=True)


class Traffic:
    """Each client repeats one request, and holds every answer to the tokens that it is given.

    Each time it is another tenant, so that only the drafter can speed it up, and not lookup in its last answer.
    """

    def __init__(self, server, expected):
        self._url, self._stop, self._answers = server.url, threading.Event(), []
        self._http = httpx.Client(timeout=120, trust_env=False)
        self._threads = concurrent.futures.ThreadPoolExecutor(len(expected))
        self._clients = [self._threads.submit(self._repeat, *each) for each in enumerate(expected)]

    def _repeat(self, seed, tokens):
        body = {"input_ids": prompt(20, seed), "sampling_params": {"sampling_seed": seed, **PARAMS}}
        while not self._stop.is_set():
            body["cache_salt"] = uuid.uuid4().hex
            answer = self._http.post(f"{self._url}/generate", json=body).raise_for_status().json()
            assert answer["output_ids"] == tokens
            self._answers.append(answer["meta_info"].get("spec_accept_length", 1))

    def drafter(self):
        """Returns the drafter's state, as the target sees it."""
        self._check()
        return self._http.get(f"{self._url}/server_info").json()["internal_states"][0]["drafters"][0]

    def wait_until(self, *, speculating):
        """Waits until as many answers in a row as there are clients have gained from drafts, or have not."""
        start, count = len(self._answers), len(self._clients)

        def holds():
            self._check()
            latest = self._answers[start:][-count:]
            return len(latest) == count and (sum(latest) / count > 1.5 if speculating else max(latest) < 1.2)

        eventually(holds)

    def close(self):
        self._stop.set()
        self._threads.shutdown()
        self._http.close()
        self._check()

    def _check(self):
        for client in self._clients:
            if client.done():
                client.result()


@contextlib.contextmanager
def lying_drafter(address):
    command = [sys.executable, "-m", "tests.support.lying_drafter", address]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            yield
        finally:
            process.kill()


def freeze(drafter, traffic):
    drafter.process.send_signal(signal.SIGSTOP)
    traffic.wait_until(speculating=False)
    assert traffic.drafter()["breaker"] != "closed"
    drafter.process.send_signal(signal.SIGCONT)


def slow(drafter, traffic):
    """Lets the drafter run for a twentieth of the time."""
    before = traffic.drafter()["late"]

    def stutter():
        for number, seconds in ((signal.SIGSTOP, 0.57), (signal.SIGCONT, 0.03)):
            drafter.process.send_signal(number)
            time.sleep(seconds)
        return traffic.drafter()["late"] > before + 1

    eventually(stutter)


def overload(drafter, traffic):
    body = {"input_ids": [prompt(9)] * 12, "sampling_params": PARAMS}
    eventually(lambda: drafter.post(body).raise_for_status() and traffic.drafter()["refused"] > 1)


@pytest.mark.slow
def test_no_fault_of_the_drafter_costs_a_token_and_speculation_resumes_unaided(target_model, draft_model, plain):
    jobs = [(prompt(20, seed), SamplingParams(seed=seed, **PARAMS)) for seed in range(32)]
    expected = [completion.output_ids for completion in complete(plain, jobs)]
    drafting = ["--model", draft_model, "--draft-load-limit=4"]
    with contextlib.ExitStack() as stack:
        drafter = stack.enter_context(serve(*drafting, "--draft-port=0"))
        address = drafter.draft_address
        flags = ["--drafter", address, "--mode=ordinary"]
        target = stack.enter_context(serve("--model-path", target_model, *flags))
        traffic = stack.enter_context(contextlib.closing(Traffic(target, expected)))
        traffic.wait_until(speculating=True)
        for fault in (freeze, slow, overload):
            fault(drafter, traffic)
            traffic.wait_until(speculating=True)

        drafter.process.kill()
        traffic.wait_until(speculating=False)
        assert not traffic.drafter()["connected"]
        replies = traffic.drafter()["replies"]
        with lying_drafter(address):
            eventually(lambda: traffic.drafter()["replies"] > replies + 20)
        stack.enter_context(serve(*drafting, f"--draft-port={address.split(':')[1]}"))
        traffic.wait_until(speculating=True)
        traffic.close()
        assert "Traceback" not in target.log
