"""Clients that stop sending or reading keep nobody else out."""

import asyncio
import concurrent.futures
import contextlib
import json
import socket
import time

import pytest

from spectre_jax.core.errors import InputError
from spectre_jax.core.request import EngineOutput
from spectre_jax.server.api.sglang import Generate
from spectre_jax.server.options import HttpOptions
from tests.support.engines import assert_every_page_free, eventually, prompt
from tests.support.http import events, serving

BODY = {"input_ids": prompt(7), "sampling_params": {"max_new_tokens": 12, "ignore_eos": True}}
DATA = json.dumps(BODY).encode()


@contextlib.contextmanager
def upload(client, data=DATA, sent=None, path=b"/generate"):
    """A connection that has sent the first `sent` bytes of its body."""
    with socket.create_connection(("127.0.0.1", client.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"POST %s HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (path, len(data)))
        connection.sendall(data[:sent])
        yield connection


def test_upload_takes_a_place_only_once_it_is_complete(plain, gate):
    places = plain.scheduler_config.max_running
    with serving(plain, max_queued_requests=0) as client, contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(upload(client, sent=5)) for _ in range(places + 1)]
        eventually(lambda: len(client.service.calls) == places + 1)
        for connection in stalled[:places]:
            connection.sendall(DATA[5:])
        eventually(lambda: sum(call.load for call in client.service.calls.copy()) == places)
        stalled[-1].sendall(DATA[5:])
        assert stalled[-1].recv(12) == b"HTTP/1.1 429"
        gate.allow()
        assert {connection.recv(12) for connection in stalled[:places]} == {b"HTTP/1.1 200"}


def test_stalled_uploads_hold_limited_memory_and_keep_no_small_request_out(plain, monkeypatch):
    monkeypatch.setattr("spectre_jax.server.service.MAX_UPLOADS", 2)
    large = DATA.ljust(100_000)
    with serving(plain, max_body_bytes=len(large)) as client:
        with upload(client, large, 99_999), upload(client, large, 99_999):
            eventually(lambda: client.service._uploading_bytes == 2 * 99_999)
            assert [client.http.post("/generate", content=data).status_code for data in (DATA, large)] == [200, 429]
        eventually(lambda: not client.service.calls)
        assert client.http.post("/generate", content=large).status_code == 200


@pytest.mark.parametrize("path", [b"/generate", b"/abort_request", b"/start_profile"])
def test_stalled_upload_gets_a_408_and_is_closed(plain, path):
    with serving(plain, client_timeout=0.2) as client, upload(client, sent=5, path=path) as connection:
        with connection.makefile("rb") as answer:
            assert answer.read().startswith(b"HTTP/1.1 408")
        assert not client.service.calls


def test_upload_that_keeps_coming_may_outlast_the_timeout(plain):
    with serving(plain, client_timeout=1) as client, upload(client, sent=0) as connection:
        for start in range(0, len(DATA), 8):
            time.sleep(0.1)
            connection.sendall(DATA[start : start + 8])
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_stream_that_nobody_reads_is_aborted(plain, gate, monkeypatch):
    # More than the connection's buffers hold.
    monkeypatch.setattr(Generate, "events", lambda *_: ({"text": "a" * 2**20} for _ in range(256)))
    data = json.dumps(BODY | {"stream": True}).encode()
    with serving(plain, client_timeout=0.2) as client, upload(client, data) as connection:
        gate.allow(3)
        eventually(lambda: client.metric("num_requests_total", finish_reason="abort") == 1)
        assert not client.service.calls
        gate.allow()
        assert_every_page_free(plain)
        with connection.makefile("rb") as answer:
            assert b"[DONE]" not in answer.read()


def test_abort_of_an_unread_stream_reaches_the_engine_at_once(plain, monkeypatch):
    requests, aborted = [], []
    monkeypatch.setattr(plain.loop, "submit", requests.extend)
    monkeypatch.setattr(plain.loop, "abort", aborted.append)
    monkeypatch.setattr(Generate, "events", lambda *_: ({"text": "a" * 2**20} for _ in range(64)))
    with serving(plain) as client, upload(client, json.dumps(BODY | {"stream": True, "rid": "a"}).encode()) as unread:
        eventually(lambda: requests)
        plain.loop.send_outputs([EngineOutput(requests[0].id, [70])])
        assert unread.recv(12) == b"HTTP/1.1 200"
        assert client.http.post("/abort_request", json={"rid": "a"}).status_code == 200
        assert aborted == requests


def test_health_is_200_when_the_event_loop_is_late_for_the_engines_reply(client, plain, monkeypatch):
    async def late_status():
        reply = concurrent.futures.Future()
        monkeypatch.setattr(plain.client, "ask", lambda _: reply)
        asyncio.get_running_loop().call_soon(lambda: (reply.set_result({"running": 0}), time.sleep(0.02)))
        return await client.service.status()

    monkeypatch.setattr("spectre_jax.server.service.STATUS_SECONDS", 0.01)
    assert asyncio.run(late_status()) == {"running": 0}


def test_waiting_for_the_engine_is_not_a_stall(plain, gate):
    with serving(plain, client_timeout=0.2) as client:
        with client.http.stream("POST", "/generate", json=BODY | {"stream": True}) as response:
            time.sleep(0.5)
            gate.allow()
            response.read()
        assert events(response.text)[-1]["meta_info"]["completion_tokens"] == 12


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), float("inf")])
def test_timeout_must_be_positive_and_finite(seconds):
    with pytest.raises(InputError, match="client_timeout"):
        HttpOptions(client_timeout=seconds)
