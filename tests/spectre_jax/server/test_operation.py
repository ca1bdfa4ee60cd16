"""The server under an operator's hands: keys, limits, aborts, draining and failure."""

import concurrent.futures
import contextlib
import gc
import json
import resource
import socket
import unittest.mock

import openai
import pytest

from launch.serve import open_http_port
from spectre_jax.core.errors import SpectreError
from spectre_jax.core.request import EngineOutput, Request
from spectre_jax.engine.ipc.dispatcher import Dispatcher
from spectre_jax.engine.ipc.messages import NewRequest
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.api import operations
from spectre_jax.server.call import Call
from tests.support.checkpoints import reference_greedy
from tests.support.engines import assert_every_page_free, eventually, prompt
from tests.support.http import events, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

GREEDY = {"temperature": 0, "max_new_tokens": 12}
BODY = {"input_ids": prompt(7), "sampling_params": GREEDY}


@pytest.fixture
def threads():
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        yield threads


@contextlib.contextmanager
def raw_post(client, body, length=None):
    """A connection that has sent a request to /generate, and closes at the end without reading."""
    data = json.dumps(body).encode()
    with socket.create_connection(("127.0.0.1", client.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (length or len(data)))
        connection.sendall(data)
        yield connection


def load(client):
    return sum(call.load for call in client.service.calls.copy())


def test_health_answers_200_only_once_warm(client):
    assert [client.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    with serving(None) as loading:
        assert {loading.http.get(path).status_code for path in ("/health", "/v1/models", "/server_info")} == {503}
        assert loading.http.post("/generate", json=BODY).status_code == 503
        assert loading.http.get("/metrics").status_code == 200


def test_health_generate_notices_a_stuck_engine(client, gate, monkeypatch):
    monkeypatch.setattr(operations, "PROBE_SECONDS", 0.05)
    assert "no step" in client.http.get("/health_generate").json()["error"]["message"]


def test_health_generate_counts_a_prefill_chunk_as_progress(client, plain, gate, threads):
    long = threads.submit(client.generate, input_ids=prompt(200), sampling_params={"max_new_tokens": 1})
    eventually(lambda: gate.steps == 1)
    with unittest.mock.patch.object(plain.loop, "submit") as swallow:  # The probe's own token never comes.
        probe = threads.submit(client.http.get, "/health_generate")
        eventually(lambda: swallow.called)
    gate.allow(1)
    assert probe.result().status_code == 200
    assert not long.done()
    gate.allow()


def test_key_guards_all_but_health_and_metrics(plain):
    with serving(plain, api_key="sesame", served_model_name="tiny") as client:
        assert client.complete().model == "tiny"
        for wrong in ("sesam", "sesame2"):
            with pytest.raises(openai.AuthenticationError):
                client.openai.with_options(api_key=wrong).models.list()
        for path in ("/generate", "/flush_cache", "/abort_request", "/server_info", "/health/../server_info"):
            assert client.http.post(path, json=BODY).status_code == 401
        assert client.http.get("/v1/models", headers={"Authorization": b"Bearer \xff"}).status_code == 401
        assert {client.http.get(path).status_code for path in ("/health", "/health_generate", "/metrics")} == {200}
        shown = client.http.get("/server_info", headers={"Authorization": "Bearer sesame"})
        assert (shown.status_code, "sesame" in shown.text) == (200, False)


def test_large_body_gets_a_413_before_it_is_read(client):
    with raw_post(client, BODY, length=2**30) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunked = client.http.post("/generate", content=(b" " * 2**20 for _ in range(5)))
    assert (chunked.status_code, chunked.request.headers["transfer-encoding"]) == (413, "chunked")


def test_long_prompt_is_refused_without_tokenising_it_all(client, plain, monkeypatch):
    encode, lengths = plain.tokenizer.encode, []
    monkeypatch.setattr(plain.tokenizer, "encode", lambda text, **_: (lengths.append(len(text)), encode(text))[1])
    with pytest.raises(openai.BadRequestError, match="context length is 256 tokens"):
        client.chat("word " * 500_000)
    assert 0 < sum(lengths) < 10_000


def test_full_queue_gets_a_429_until_there_is_room(plain, gate, threads):
    with serving(plain, max_queued_requests=1) as client:
        first = threads.submit(client.complete, n=4)
        eventually(lambda: load(client) == 4)
        with pytest.raises(openai.RateLimitError):
            client.complete(n=2)
        with pytest.raises(openai.BadRequestError, match="hold 5"):
            client.complete(n=6)
        eventually(lambda: len(client.service.calls) == 1)
        second = threads.submit(client.complete)
        eventually(lambda: load(client) == 5)
        refusal = client.http.post("/generate", json=BODY)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        gate.allow()
        assert [len(first.result().choices), len(second.result().choices)] == [4, 1]
        assert len(client.complete(n=5).choices) == 5


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_during_chunked_prefill_frees_the_request(client, plain, gate, stream):
    aborts = client.metric("num_requests_total", finish_reason="abort")
    with raw_post(client, {"input_ids": prompt(200, stream), "stream": stream}):
        gate.allow(1)
        eventually(lambda: gate.steps == 2)
    eventually(lambda: not client.service.calls)
    gate.allow()
    assert_every_page_free(plain)
    assert (gate.steps, client.metric("num_requests_total", finish_reason="abort")) == (2, aborts + 1)


def test_aborted_request_answers_with_what_it_has(client, plain, target_model, gate, threads):
    body = {"input_ids": [prompt(7)] * 2, "sampling_params": GREEDY, "rid": "job"}
    answers = threads.submit(client.generate, **body)
    gate.allow(3)
    eventually(lambda: gate.steps == 4)
    for rid in ("other", "job_1"):
        assert client.http.post("/abort_request", json={"rid": rid}).status_code == 200
    gate.allow()
    expected = reference_greedy(target_model, prompt(7), 12)
    outcomes = [(answer["output_ids"], answer["meta_info"]["finish_reason"]["type"]) for answer in answers.result()]
    assert outcomes == [(expected, "length"), (expected[:3], "abort")]
    assert_every_page_free(plain)


def test_abort_all_ends_openai_requests_too(client, gate):
    stream = client.chat(stream=True)
    client.http.post("/abort_request", json={"abort_all": True})
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None, "abort"]


def test_flush_cache_is_refused_while_a_request_runs(client, plain, gate, threads, monkeypatch):
    flush, asked = plain.loop.flush_cache, []
    monkeypatch.setattr(plain.loop, "flush_cache", lambda: (future := flush(), asked.append(True), future)[2])
    answer = threads.submit(client.generate, **BODY)
    eventually(lambda: gate.steps)
    refusal = threads.submit(client.http.post, "/flush_cache")
    eventually(lambda: asked)
    gate.allow()
    assert (refusal.result().status_code, len(answer.result()["output_ids"])) == (400, 12)


def test_drain_refuses_new_requests_and_finishes_the_others(plain, target_model, gate, threads):
    with serving(plain) as client:
        running = threads.submit(client.generate, **BODY)
        eventually(lambda: gate.steps)
        drained = threads.submit(client.service.drain, 60)
        eventually(lambda: client.http.get("/health").status_code == 503)
        assert "shutting down" in client.http.post("/generate", json=BODY).json()["error"]["message"]
        assert not drained.done()
        gate.allow()
        assert running.result()["output_ids"] == reference_greedy(target_model, prompt(7), 12)
        drained.result()


def test_request_that_outlasts_the_drain_gets_an_error(plain, gate, threads):
    with serving(plain) as client:
        waiting, stream = threads.submit(client.http.post, "/generate", json=BODY), client.chat(stream=True)
        eventually(lambda: load(client) == 2)
        client.service.drain(0)
        assert waiting.result().status_code == 503
        with pytest.raises(openai.APIError, match="shut down before"):
            list(stream)
    gate.allow()
    assert_every_page_free(plain)


def test_engine_that_dies_tells_health_and_every_waiting_request(plain, monkeypatch, threads):
    def step():
        if engine.add.call_count == 3:
            raise RuntimeError("the device is gone")

    engine = unittest.mock.Mock(busy=False, step=step, status=plain.loop.status)
    dispatcher = Dispatcher(EngineLoop(engine), plain.grammars, plain.stop_drafting, updater=None)
    monkeypatch.setattr(plain, "client", dispatcher.connect_in_process())
    with serving(plain) as client:
        with client.http.stream("POST", "/generate", json=BODY | {"stream": True}) as begun:
            waiting = threads.submit(client.chat)
            eventually(lambda: engine.add.call_count == 2)
            monkeypatch.setattr("spectre_jax.server.call.PING_AFTER_SECONDS", 600)
            unbegun = client.http.post("/generate", json=BODY | {"stream": True})
            (event,) = events(begun.read().decode())
        with pytest.raises(openai.InternalServerError, match="the device is gone"):
            waiting.result()
        for answer in (unbegun, client.http.get("/health")):
            assert (answer.status_code, answer.json()) == (503, event)
        assert client.metric("num_requests_total", finish_reason="error") == 3


def test_request_that_fails_alone_leaves_the_server_healthy(client, plain, monkeypatch):
    failure = SpectreError("the grammar gave up")
    monkeypatch.setattr(
        plain.loop,
        "submit",
        lambda requests: plain.loop.send_outputs([EngineOutput(requests[0].id, [], error=failure)]),
    )
    assert client.http.post("/generate", json=BODY).json()["error"]["message"] == "the grammar gave up"
    assert client.http.get("/health").status_code == 200


def test_finished_refused_and_abandoned_requests_leave_nothing_behind(client, plain):
    def alive():
        gc.collect()
        return sum(type(thing) in (Call, Generation, NewRequest, Request) for thing in gc.get_objects())

    def mixed_requests(seed):
        client.chat(max_tokens=2, n=2, logprobs=True, seed=seed)
        list(client.complete(max_tokens=2, stream=True))
        assert client.http.post("/generate", json={"text": "a" * 300}).status_code == 400
        with raw_post(client, {"text": "a", "stream": True}) as connection:
            connection.recv(1)
        with raw_post(client, BODY, length=1000):  # The body never ends.
            pass
        eventually(lambda: not client.service.calls)

    mixed_requests(0)
    assert_every_page_free(plain)
    before, series = alive(), len(client.samples())
    for seed in range(1, 20):
        mixed_requests(seed)
    assert_every_page_free(plain)
    eventually(lambda: alive() <= before + 4, 20)  # A thread may still hold the last one that it worked on.
    assert len(client.samples()) <= series + 2  # A finish reason that had not come up yet adds a count and a date.


def test_unforeseen_error_has_the_shape_of_the_others(client, plain, monkeypatch):
    monkeypatch.setattr(plain.loop, "submit", unittest.mock.Mock(side_effect=KeyError("private")))
    answer = client.http.post("/generate", json=BODY)
    assert (answer.status_code, answer.json()["error"]["type"]) == (500, "server_error")
    assert "private" not in answer.text
    assert client.metric("http_errors_total", status="500") == 1


def test_http_port_sends_small_writes_at_once_and_has_files_for_a_full_queue():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    try:
        with (
            open_http_port("127.0.0.1", 0) as listener,
            socket.create_connection(listener.getsockname()),
            listener.accept()[0] as accepted,
        ):
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(4096, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
