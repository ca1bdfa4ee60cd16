"""The engine's process and the HTTP process of `spectre serve`, when either is killed, frozen or signalled."""

import concurrent.futures
import contextlib
import json
import os
import signal
from pathlib import Path

import httpx
import jsonschema
import pytest
from prometheus_client.parser import text_string_to_metric_families

from spectre_jax.server.call import PING_AFTER_SECONDS
from tests.support.checkpoints import reference_greedy
from tests.support.engines import eventually, prompt
from tests.support.processes import child, free_port_pair, processes, serve, start

# Far more work than a test lets the engine finish.
LONG = {"input_ids": [prompt(5)] * 128, "sampling_params": {"max_new_tokens": 250, "ignore_eos": True}}


def http_pid(server):
    return child(server, "spectre_jax.server.main")


def assert_gone(*pids):
    eventually(lambda: not processes().keys() & set(pids), 20)


def get(server, path):
    return httpx.get(server.url + path, timeout=60, trust_env=False)


@contextlib.contextmanager
def streaming(server, body):
    """The data of a stream's events, once the first has come."""
    url = f"{server.url}/generate"
    with httpx.stream("POST", url, json=body | {"stream": True}, timeout=60, trust_env=False) as response:
        lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        next(lines)
        yield lines


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.fixture(scope="module")
def server(target_model):
    with serve("--model", target_model) as server:
        yield server


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_only_the_engines_process_loads_jax(server):
    assert {get(server, path).status_code for path in ("/server_info", "/metrics", "/round_history")} == {200}
    assert "jaxlib" in Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "jaxlib" not in Path(f"/proc/{http_pid(server)}/maps").read_text()


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="needs Linux")
def test_metrics_have_the_memory_of_each_process(server):
    families = text_string_to_metric_families(get(server, "/metrics").text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert 0 < values["http_process_resident_memory_bytes"] < values["process_resident_memory_bytes"]


def test_schema_holds_across_processes_and_a_bad_one_gets_a_400(server):
    def post(schema):
        return server.post({"text": "a", "sampling_params": {"json_schema": schema, "seed": 0}})

    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 3}
    assert post({"type": "string", "pattern": "a?" * 30_000}).status_code == 400
    assert post({"type": "array", "uniqueItems": True}).status_code == 400
    jsonschema.validate(json.loads(post(schema).json()["text"]), schema)


@pytest.mark.slow
def test_profile_is_of_the_engines_process(server, tmp_path):
    with httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        assert http.post("/stop_profile").status_code == 400
        assert http.post("/start_profile", json={"output_dir": str(tmp_path)}).status_code == 200
        server.post({"text": "a", "sampling_params": {"max_new_tokens": 3}})
        assert http.post("/stop_profile").status_code == 200
    (file,) = tmp_path.rglob("*.xplane.pb")
    assert b"forward" in file.read_bytes()


@pytest.mark.slow
def test_health_notices_a_frozen_engine_and_metrics_still_answer(server):
    with frozen(server.process.pid), concurrent.futures.ThreadPoolExecutor() as pool:
        metrics = pool.submit(get, server, "/metrics")
        assert "has not answered" in get(server, "/health").json()["error"]["message"]
        assert metrics.result().status_code == 200
    assert get(server, "/health").status_code == 200


@pytest.mark.slow
def test_killed_engine_fails_every_request_and_leaves_no_child(target_model, draft_model):
    with serve("--model", target_model, "--draft-model", draft_model) as server:
        children = http_pid(server), child(server, "drafter_main")
        with concurrent.futures.ThreadPoolExecutor() as pool, streaming(server, LONG) as events:
            waiting = pool.submit(server.post, LONG)
            eventually(lambda: get(server, "/server_info").json()["internal_states"][0]["waiting"] > 128)
            server.process.kill()
            *_, last, done = events
        assert (json.loads(last)["error"]["message"], done) == ("the engine's process has died", "[DONE]")
        assert (waiting.result().status_code, waiting.result().json()) == (503, json.loads(last))
        assert_gone(*children)


@pytest.mark.slow
def test_stream_that_reaches_a_dying_engine_gets_a_status_that_a_router_retries(target_model):
    """The system takes a while to close a killed process's sockets. Freezing it first makes that last."""
    with serve("--model", target_model) as server, concurrent.futures.ThreadPoolExecutor() as pool:
        with frozen(server.process.pid):
            stream = pool.submit(server.post, {"text": "a", "stream": True})
            concurrent.futures.wait([stream], timeout=4 * PING_AFTER_SECONDS)
            server.process.kill()
        assert stream.result().status_code == 503
        assert stream.result().json()["error"]["message"] == "the engine's process has died"


@pytest.mark.slow
def test_killed_http_process_ends_the_command_and_its_drafter(target_model, draft_model):
    with serve("--model", target_model, "--draft-model", draft_model) as server:
        drafter = child(server, "drafter_main")
        with streaming(server, LONG) as events:
            os.kill(http_pid(server), signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                list(events)
        assert server.process.wait(60) == 1
        assert "spectre: error: the HTTP process ended with status -9" in server.log
        assert "Traceback" not in server.log
        assert_gone(drafter)


@pytest.mark.slow
def test_shared_drafter_is_in_the_one_jax_process_and_takes_over_from_a_killed_remote_one(target_model, draft_model):
    def accepted(source):
        families = text_string_to_metric_families(get(server, "/metrics").text)
        (family,) = (each for each in families if each.name == "spectre_spec_accepted_tokens")
        return next(sample.value for sample in family.samples if sample.labels["source"] == source)

    body = {"input_ids": prompt(5), "sampling_params": {"temperature": 0, "max_new_tokens": 240, "ignore_eos": True}}
    sizes = ["--max-running-requests=1", "--chunked-prefill-size=4"]
    with serve("--model", draft_model, "--draft-port=0", *sizes) as remote:
        flags = ["--tp=4", f"--draft-model={draft_model}", f"--drafter={remote.draft_address}", "--mode=ordinary"]
        with start(
            f"--model={target_model}", *flags, *sizes, "--speculative-branches=0", JAX_NUM_CPU_DEVICES="4"
        ) as server:
            assert server.url
            family = [
                server.process.pid,
                *(pid for pid, (parent, _) in processes().items() if parent == server.process.pid),
            ]
            assert [pid for pid in family if "jaxlib" in Path(f"/proc/{pid}/maps").read_text()] == family[:1]

            eventually(lambda: server.post(body) and accepted("remote"))
            with streaming(server, body) as events:
                remote.process.kill()
                *_, last, _ = events
            before = accepted("remote"), accepted("local")
            after = server.post(body).json()
            assert accepted("remote") == before[0]
            assert accepted("local") > before[1] + 60
    assert json.loads(last)["output_ids"] == after["output_ids"]
    assert after["output_ids"][:40] == reference_greedy(target_model, prompt(5), 40, eos_token_id=None)
    assert min(answer["meta_info"]["spec_accept_length"] for answer in (json.loads(last), after)) > 1.5


@pytest.mark.parametrize("victim", ["engine", "http"])
@pytest.mark.slow
def test_death_while_loading_ends_the_other_process(target_model, victim):
    """The second host never comes, so the loading never ends."""
    hosts = ["--nnodes=2", "--tp=2", f"--dist-init-addr=127.0.0.1:{free_port_pair()}"]
    no_grace = "import launch.command\nlaunch.command._GRACE_SECONDS = 0"
    with start("--model", target_model, *hosts, prelude=no_grace) as server:
        server.wait_for("waiting for 1 more host")
        http = http_pid(server)
        os.kill(http if victim == "http" else server.process.pid, signal.SIGKILL)
        assert server.process.wait(60) == (1 if victim == "http" else -signal.SIGKILL)
        assert_gone(http)


@pytest.mark.slow
def test_ctrl_c_while_loading_exits_with_130(target_model):
    hosts = ["--nnodes=2", "--tp=2", f"--dist-init-addr=127.0.0.1:{free_port_pair()}"]
    with start("--model", target_model, *hosts) as server:
        server.wait_for("waiting for 1 more host")
        http = http_pid(server)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(60) == 130
        assert_gone(http)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.slow
def test_signal_to_both_processes_is_one_drain(target_model, number):
    body = {"input_ids": [prompt(5)] * 8, "sampling_params": {"temperature": 0, "max_new_tokens": 12}}
    with serve("--model", target_model) as server:
        http = http_pid(server)
        with streaming(server, body) as events:
            os.kill(http, number)
            os.kill(server.process.pid, number)
            *_, last, _ = events
        assert json.loads(last)["output_ids"] == reference_greedy(target_model, prompt(5), 12)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log
        assert http not in processes()


@pytest.mark.slow
def test_second_signal_cuts_the_drain_short(target_model):
    with serve("--model", target_model) as server, streaming(server, LONG) as events:
        server.process.terminate()
        server.wait_for("draining")
        server.process.terminate()
        *_, last, _ = events
        assert "shut down before" in json.loads(last)["error"]["message"]
        assert server.process.wait(60) == 0


# Its first step never ends, and neither would its exit, as when JAX waits for a collective.
STUCK = """
import atexit, threading
from spectre_jax.runner.model_runner import ModelRunner

def wait_for_ever(*_):
    threading.Event().wait()

ModelRunner.wait = wait_for_ever
atexit.register(wait_for_ever)
"""


@pytest.mark.slow
def test_stuck_step_fails_its_request_and_the_command_exits(target_model):
    with serve(f"--model={target_model}", "--watchdog-timeout=1", prelude=STUCK) as server:
        answer = server.post({"input_ids": [1, 2, 3]})
        assert (answer.status_code, server.process.wait(120)) == (503, 1)
        assert "--watchdog-timeout" in answer.json()["error"]["message"]
        assert "in wait_for_ever" in server.log
