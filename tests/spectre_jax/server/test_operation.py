"""The server under an operator's hands: keys, limits, aborts, draining and failure."""

import gc
import resource
import socket
import unittest.mock

import openai
import pytest

from launch.serve import open_http_port
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.request import Request
from spectre_jax.engine.ipc.dispatcher import Dispatcher
from spectre_jax.engine.ipc.messages import CancelUpdate, GetStatus, NewRequest, StopDrafting, UpdateWeights
from spectre_jax.engine.loop import EngineLoop
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.api import operations
from spectre_jax.server.call import Call
from tests.support.engines import assert_every_page_free, eventually, prompt
from tests.support.http import events
from tests.support.scripted import NO_REPLY

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

GREEDY = {"temperature": 0, "max_new_tokens": 12}
BODY = {"input_ids": prompt(7), "sampling_params": GREEDY}


def test_health_answers_200_until_the_engine_is_stuck_or_silent(client, engine, monkeypatch):
    assert [client.http.get(path).status_code for path in ("/health", "/health_generate")] == [200, 200]
    engine.say(finish=None)
    monkeypatch.setattr(operations, "PROBE_SECONDS", 0)
    assert "no step" in client.http.get("/health_generate").json()["error"]["message"]
    assert len(engine.aborted) == 1
    engine.replies[GetStatus] = NO_REPLY
    monkeypatch.setattr("spectre_jax.server.service.STATUS_SECONDS", 0)
    assert "has not answered" in client.http.get("/health").json()["error"]["message"]


def test_health_generate_counts_a_prefill_chunk_as_progress(real, real_engine, gate, threads):
    long = threads.submit(real.generate, input_ids=prompt(200), sampling_params={"max_new_tokens": 1})
    eventually(lambda: gate.steps == 1)
    with unittest.mock.patch.object(real_engine.loop, "submit") as swallow:  # The probe's own token never comes.
        probe = threads.submit(real.http.get, "/health_generate")
        eventually(lambda: swallow.called)
    gate.allow(1)
    assert probe.result().status_code == 200
    assert not long.done()
    gate.allow()


def test_key_guards_all_but_health_and_metrics(client, engine):
    client.restart(engine, api_key="sesame", served_model_name="tiny")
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
    with client.upload(b" " * 2**23, sent=0) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunked = client.http.post("/generate", content=(b" " * 2**20 for _ in range(5)))
    assert (chunked.status_code, chunked.request.headers["transfer-encoding"]) == (413, "chunked")


def test_long_prompt_is_refused_without_tokenising_it_all(client, engine):
    encode, lengths = engine.tokenizer.encode, []
    engine.tokenizer.encode = lambda text, **_: (lengths.append(len(text)), encode(text))[1]
    with pytest.raises(openai.BadRequestError, match="context length is 256 tokens"):
        client.chat("word " * 500_000)
    assert 0 < sum(lengths) < 10_000


def test_full_queue_gets_a_429_until_there_is_room(client, engine, threads):
    client.restart(engine, max_queued_requests=1)
    engine.say(finish=None)
    first = threads.submit(client.complete, n=4)
    engine.wait_until(lambda: len(engine.running) == 4)
    with pytest.raises(openai.RateLimitError):
        client.complete(n=2)
    with pytest.raises(openai.BadRequestError, match="hold 5"):
        client.complete(n=6)
    eventually(lambda: len(client.service.calls) == 1)
    second = threads.submit(client.complete)
    engine.wait_until(lambda: len(engine.running) == 5)
    refusal = client.http.post("/generate", json=BODY)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    engine.finish()
    engine.say()
    assert [len(first.result().choices), len(second.result().choices)] == [4, 1]
    assert len(client.complete(n=5).choices) == 5


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_during_chunked_prefill_frees_the_request(real, real_engine, gate, stream):
    aborts = real.metric("num_requests_total", finish_reason="abort")
    with real.upload({"input_ids": prompt(200, stream), "stream": stream}):
        gate.allow(1)
        eventually(lambda: gate.steps == 2)
    eventually(lambda: not real.service.calls)
    gate.allow()
    assert_every_page_free(real_engine)
    assert (gate.steps, real.metric("num_requests_total", finish_reason="abort")) == (2, aborts + 1)


def test_aborted_request_answers_with_what_it_has(client, engine, threads):
    requests = engine.say("a", finish=None)
    answers = threads.submit(client.generate, text=["Hi", "Hi"], rid="job")
    engine.wait_until(lambda: len(engine.running) == 2)
    for rid in ("other", "job_1"):
        assert client.http.post("/abort_request", json={"rid": rid}).status_code == 200
    engine.wait_until(lambda: engine.aborted == requests[1:])
    engine.step("b")
    engine.finish("length")
    outcomes = [(answer["text"], answer["meta_info"]["finish_reason"]["type"]) for answer in answers.result()]
    assert outcomes == [("ab", "length"), ("a", "abort")]


def test_abort_all_ends_openai_requests_too(client, engine):
    engine.say("a", finish=None)
    stream = client.chat(stream=True)
    client.http.post("/abort_request", json={"abort_all": True})
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None, None, "abort"]


def test_flush_cache_is_refused_while_a_request_runs(real, real_engine, gate, threads, monkeypatch):
    flush, asked = real_engine.loop.flush_cache, []
    monkeypatch.setattr(real_engine.loop, "flush_cache", lambda: (future := flush(), asked.append(True), future)[2])
    answer = threads.submit(real.generate, **BODY)
    eventually(lambda: gate.steps)
    refusal = threads.submit(real.http.post, "/flush_cache")
    eventually(lambda: asked)
    gate.allow()
    assert (refusal.result().status_code, len(answer.result()["output_ids"])) == (400, 12)


def test_drain_refuses_new_requests_and_finishes_the_others(client, engine, threads):
    engine.say("a", finish=None)
    running = threads.submit(client.generate, **BODY)
    engine.wait_until(lambda: engine.running)
    drained = threads.submit(client.service.drain, 60)
    engine.wait_until(lambda: StopDrafting() in engine.commands)
    assert client.http.get("/health").status_code == 503
    assert "shutting down" in client.http.post("/generate", json=BODY).json()["error"]["message"]
    assert not drained.done()
    engine.finish()
    assert running.result()["text"] == "a"
    drained.result()


def test_request_that_outlasts_the_drain_gets_an_error(client, engine, threads):
    engine.say("a", finish=None)
    waiting, stream = threads.submit(client.http.post, "/generate", json=BODY), client.chat(stream=True)
    engine.wait_until(lambda: len(engine.running) == 2)
    client.service.drain(0)
    assert waiting.result().status_code == 503
    with pytest.raises(openai.APIError, match="shut down before"):
        list(stream)
    engine.wait_until(lambda: len(engine.aborted) == 2)


def test_engine_that_dies_tells_health_and_every_waiting_request(client, engine, real_engine, monkeypatch, threads):
    def step():
        if dying.add.call_count == 3:
            raise RuntimeError("the device is gone")

    dying = unittest.mock.Mock(busy=False, step=step, status=real_engine.loop.status)
    dispatcher = Dispatcher(EngineLoop(dying), real_engine.grammars, real_engine.stop_drafting, updater=None)
    engine.client = dispatcher.connect_in_process()
    monkeypatch.setattr("spectre_jax.server.call.PING_AFTER_SECONDS", 0)
    with client.http.stream("POST", "/generate", json=BODY | {"stream": True}) as begun:
        waiting = threads.submit(client.chat)
        eventually(lambda: dying.add.call_count == 2)
        monkeypatch.setattr("spectre_jax.server.call.PING_AFTER_SECONDS", 600)
        unbegun = client.http.post("/generate", json=BODY | {"stream": True})
        (event,) = events(begun.read().decode())
    with pytest.raises(openai.InternalServerError, match="the device is gone"):
        waiting.result()
    for answer in (unbegun, client.http.get("/health")):
        assert (answer.status_code, answer.json()) == (503, event)
    assert client.metric("num_requests_total", finish_reason="error") == 3


def test_request_that_fails_alone_leaves_the_server_healthy(client, engine):
    engine.respond = lambda request: engine.send(request, [], error=SpectreError("the grammar gave up"))
    assert client.http.post("/generate", json=BODY).json()["error"]["message"] == "the grammar gave up"
    assert client.http.get("/health").status_code == 200


@pytest.mark.slow
def test_finished_refused_and_abandoned_requests_leave_nothing_behind(real, real_engine):
    def alive():
        gc.collect()
        return sum(type(thing) in (Call, Generation, NewRequest, Request) for thing in gc.get_objects())

    def mixed_requests(seed):
        real.chat(max_tokens=2, n=2, logprobs=True, seed=seed)
        list(real.complete(max_tokens=2, stream=True))
        assert real.http.post("/generate", json={"text": "a" * 300}).status_code == 400
        with real.upload({"text": "a", "stream": True}) as connection:
            connection.recv(1)
        with real.upload(BODY, sent=5):  # The body never ends.
            pass
        eventually(lambda: not real.service.calls)

    mixed_requests(0)
    assert_every_page_free(real_engine)
    before, series = alive(), len(real.samples())
    for seed in range(1, 20):
        mixed_requests(seed)
    assert_every_page_free(real_engine)
    eventually(lambda: alive() <= before + 4, 20)  # A thread may still hold the last one that it worked on.
    assert len(real.samples()) <= series + 2  # A finish reason that had not come up yet adds a count and a date.


def test_unforeseen_error_has_the_shape_of_the_others(client, engine):
    engine.respond = unittest.mock.Mock(side_effect=KeyError("private"))
    answer = client.http.post("/generate", json=BODY)
    assert (answer.status_code, answer.json()["error"]["type"]) == (500, "server_error")
    assert "private" not in answer.text
    assert client.metric("http_errors_total", status="500") == 1


def test_weight_update_answers_as_sglang_does_and_changes_the_model_path(client, engine, chat_model):
    body = {"model_path": "new", "weight_version": "a", "abort_all_requests": True}
    for reply, status, served_path in ((InputError("no such folder"), 400, chat_model), ("a", 200, "new")):
        engine.replies[UpdateWeights] = reply
        answer = client.http.post("/update_weights_from_disk", json=body)
        assert engine.commands[-1] == UpdateWeights("new", "a", abort_all=True, id=engine.commands[-1].id)
        assert (answer.status_code, answer.json()["success"]) == (status, status == 200)
        assert client.http.get("/model_info").json()["model_path"] == served_path


def test_weight_update_is_cancelled_when_its_sender_leaves(client, engine):
    engine.replies[UpdateWeights] = NO_REPLY
    with client.upload({"model_path": "new"}, path="/update_weights_from_disk"):
        engine.wait_until(lambda: engine.commands)
    engine.wait_until(lambda: CancelUpdate(engine.commands[0].id) in engine.commands)


def test_metrics_count_rounds_without_a_draft(client, engine):
    engine.status["undrafted"] = 7
    assert client.metric("spec_undrafted_total") == 7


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
