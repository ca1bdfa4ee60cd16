"""Clients that stop sending or reading keep nobody else out."""

import asyncio
import concurrent.futures
import contextlib
import json
import selectors
import threading
import time
from unittest import mock

import pytest

from spectre_jax.core.errors import InputError
from spectre_jax.server.api.sglang import Generate
from spectre_jax.server.options import HttpOptions
from tests.support.engines import assert_every_page_free, eventually, prompt
from tests.support.http import events

BODY = {"input_ids": prompt(7), "sampling_params": {"max_new_tokens": 12, "ignore_eos": True}}
DATA = json.dumps(BODY).encode()


def test_upload_takes_a_place_only_once_it_is_complete(client, engine):
    places = engine.scheduler_config.max_running
    client.restart(engine, max_queued_requests=0)
    engine.say(finish=None)
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(client.upload(DATA, sent=5)) for _ in range(places + 1)]
        eventually(lambda: len(client.service.calls) == places + 1)
        for connection in stalled[:places]:
            connection.sendall(DATA[5:])
        engine.wait_until(lambda: len(engine.running) == places)
        stalled[-1].sendall(DATA[5:])
        assert stalled[-1].recv(12) == b"HTTP/1.1 429"
        engine.finish()
        assert {connection.recv(12) for connection in stalled[:places]} == {b"HTTP/1.1 200"}


def test_stalled_uploads_hold_limited_memory_and_keep_no_small_request_out(client, engine, monkeypatch):
    monkeypatch.setattr("spectre_jax.server.service.MAX_UPLOADS", 2)
    large = DATA.ljust(100_000)
    client.restart(engine, max_body_bytes=len(large))
    with client.upload(large, 99_999), client.upload(large, 99_999):
        eventually(lambda: client.service._uploading_bytes == 2 * 99_999)
        assert [client.http.post("/generate", content=data).status_code for data in (DATA, large)] == [200, 429]
    eventually(lambda: not client.service.calls)
    assert client.http.post("/generate", content=large).status_code == 200


def test_client_that_leaves_before_its_body_is_parsed_leaves_nothing_running(client, engine):
    requests, release = engine.say(finish=None), threading.Event()
    engine.tokenizer.encode = mock.Mock(side_effect=lambda *_, **__: release.wait(60) and [1])
    large = b'{"text": "a"}'.ljust(300_000)  # Two threads parse such bodies, so the third has to wait.
    with client.upload(large), client.upload(large), client.upload(large):
        eventually(lambda: client.load() == 3 and engine.tokenizer.encode.call_count == 2)
    eventually(lambda: all(call.client_left for call in client.service.calls.copy()))
    release.set()
    eventually(lambda: not client.service.calls)
    engine.wait_until(lambda: not engine.running)
    assert len(requests) == 2


@pytest.mark.parametrize("path", ["/generate", "/abort_request", "/start_profile"])
def test_stalled_upload_gets_a_408_and_is_closed(client, engine, path):
    client.restart(engine, client_timeout=0.01)
    with client.upload(DATA, sent=5, path=path) as connection, connection.makefile("rb") as answer:
        assert answer.read().startswith(b"HTTP/1.1 408")
    assert not client.service.calls


def test_upload_that_keeps_coming_and_a_slow_engine_may_both_outlast_the_timeout(client, engine):
    """The event loop's clock jumps to each timer, and the timeout is its default of a minute."""
    data = json.dumps(BODY | {"stream": True}).encode()
    chunks, sent = [data[start : start + 8] for start in range(0, len(data), 8)], []

    async def receive():
        await (asyncio.sleep(40) if chunks else asyncio.Future())
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send(message):
        if not sent:
            loop.call_later(600, engine.finish)
        sent.append(message)

    engine.say(finish=None)
    scope = {"type": "http", "method": "POST", "path": "/generate", "headers": [], "query_string": b""}
    with contextlib.closing(simulated_loop()) as loop:
        loop.run_until_complete(client.app(scope, receive, send))
    (event,) = events(b"".join(message.get("body", b"") for message in sent).decode())
    assert (sent[0]["status"], event["meta_info"]["finish_reason"]["type"]) == (200, "stop")


def simulated_loop():
    class JumpingSelector(selectors.DefaultSelector):
        now = 0.0

        def select(self, timeout=None):
            self.now += timeout or 0
            return super().select(None if timeout is None else 0)

    selector = JumpingSelector()
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now
    return loop


@pytest.fixture
def huge_events(engine, monkeypatch):
    """The engine's first token makes more events than a connection's buffers hold."""
    monkeypatch.setattr(Generate, "events", lambda *_: ({"text": "a" * 2**20} for _ in range(64)))
    return engine.say("a", finish=None)


def test_stream_that_nobody_reads_is_aborted(client, engine, huge_events):
    client.restart(engine, client_timeout=0.05)
    with client.upload(BODY | {"stream": True}) as connection, connection.makefile("rb") as answer:
        engine.wait_until(lambda: engine.aborted)
        assert b"[DONE]" not in answer.read()
    assert client.metric("num_requests_total", finish_reason="abort") == 1
    assert not client.service.calls


def test_stream_that_nobody_reads_leaves_no_page_in_a_real_engine(client, real_engine, gate):
    client.restart(real_engine, client_timeout=0.05)
    body = BODY | {"stream": True, "sampling_params": {"max_new_tokens": 200, "ignore_eos": True}}
    huge = mock.patch.object(Generate, "events", lambda *_: ({"text": "a" * 2**20} for _ in range(64)))
    with huge, client.upload(body):
        gate.allow(3)
        eventually(lambda: client.metric("num_requests_total", finish_reason="abort") == 1)
    gate.allow()
    assert_every_page_free(real_engine)


def test_abort_of_an_unread_stream_reaches_the_engine_at_once(client, engine, huge_events):
    with client.upload(BODY | {"stream": True, "rid": "a"}) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert client.http.post("/abort_request", json={"rid": "a"}).status_code == 200
        assert engine.aborted == huge_events
    eventually(lambda: not client.service.calls)


def test_health_is_200_when_the_event_loop_is_late_for_the_engines_reply(client, engine, monkeypatch):
    async def late_status():
        reply = concurrent.futures.Future()
        monkeypatch.setattr(engine.client, "ask", lambda _: reply)
        asyncio.get_running_loop().call_soon(lambda: (reply.set_result({"running": 0}), time.sleep(0.02)))
        return await client.service.status()

    monkeypatch.setattr("spectre_jax.server.service.STATUS_SECONDS", 0.01)
    assert asyncio.run(late_status()) == {"running": 0}


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_timeout_must_be_positive_and_finite(seconds):
    with pytest.raises(InputError, match="client_timeout"):
        HttpOptions(client_timeout=seconds)
