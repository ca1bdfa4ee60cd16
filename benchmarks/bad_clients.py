"""Slow and abusive clients, for `benchmarks.noisy_neighbours`. Each runs in a process of its own until it is ended."""

import collections
import contextlib
import itertools
import json
import random
import resource
import secrets
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

_GREEDY = {"temperature": 0, "ignore_eos": True}


def _request(path: str, body: Any, *, length: int | None = None, headers: str = "") -> bytes:
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {length or len(data)}\r\n"
    return f"{head}{headers}\r\n{data}".encode()


def _send(port: int, request: bytes) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port))
    connection.sendall(request)
    return connection


def _ask(port: int, request: bytes, expected: int) -> None:
    """Reads the whole answer. Another status would mean that the client isn't doing what it is meant to."""
    with _send(port, request) as connection:
        start = connection.recv(1000)
        collections.deque(iter(lambda: connection.recv(2**20), b""), maxlen=0)
    if not start.startswith(b"HTTP/1.1 %d" % expected):
        sys.exit(f"expected {expected}, and got {start!r}")


def _repeat(port: int, request: Callable[[], bytes], expected: int) -> None:
    while True:
        _ask(port, request(), expected)
        time.sleep(0.05)


def _ids(count: int) -> list[int]:
    return random.choices(range(256), k=count)


def _with_schema(schema: Any, **options: Any) -> bytes:
    return _request("/v1/completions", {"prompt": [1], "json_schema": schema, **options})


def deep_schema(port: int) -> None:
    """A schema of 1,400 references in a chain, again and again"""
    chain: dict[str, Any] = {str(index): {"items": {"$ref": f"#/d/{index + 1}"}} for index in range(1400)} | {
        "1400": {}
    }
    _repeat(port, lambda: _with_schema({"d": chain, "$ref": "#/d/0"}), 400)


def stalled_uploads(port: int) -> None:
    """1,040 uploads that stop half way"""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4096, hard), hard))
    with contextlib.ExitStack() as stack:
        for _ in range(1040):
            stack.enter_context(_send(port, _request("/generate", {"text": "a" * 1000}, length=2000)))
        time.sleep(3600)


def unread_streams(port: int) -> None:
    """64 streams that nobody reads"""
    body = {"input_ids": [1], "stream": True, "sampling_params": {"max_new_tokens": None, **_GREEDY}}
    with contextlib.ExitStack() as stack:
        for _ in range(64):
            stack.enter_context(_send(port, _request("/generate", body)))
        time.sleep(3600)


def _large_schemas(port: int, *, distinct: bool) -> None:
    properties = {f"p{index}": {"const": index} for index in range(2000)}
    schema = {"type": "object", "properties": properties, "required": [*properties][:600]}
    title = secrets.token_hex(4)  # so that no earlier turn has had it compiled
    while True:
        with contextlib.ExitStack() as stack:
            for _ in range(6):
                own = schema | {"title": secrets.token_hex(4) if distinct else title}
                stack.enter_context(_send(port, _with_schema(own, n=4)))
            time.sleep(1)


def large_schema(port: int) -> None:
    """Each second, six requests with one schema of 2,000 properties and `n: 4`, whose clients leave"""
    _large_schemas(port, distinct=False)


def new_schemas(port: int) -> None:
    """The same, with a new schema in every request"""
    _large_schemas(port, distinct=True)


def penalties(port: int) -> None:
    """128 choices with penalties and a `logit_bias`, at a context of 2,000"""
    options = {"n": 128, "max_tokens": 200, "frequency_penalty": 0.5, "repetition_penalty": 1.1, "logit_bias": {5: 1}}
    _repeat(port, lambda: _request("/v1/completions", {"prompt": _ids(2000), **options, **_GREEDY}), 200)


def long_prompts(port: int) -> None:
    """New prompts of 500 tokens, one after another"""
    _repeat(port, lambda: _request("/v1/completions", {"prompt": _ids(500), "max_tokens": 1}), 200)


def _many_logprobs(port: int, *, stream: bool) -> None:
    options = {"n": 120, "max_tokens": 100, "logprobs": True, "top_logprobs": 20, "stream": stream, **_GREEDY}
    body = {"messages": [{"role": "user", "content": "Hi"}], **options}
    _repeat(port, lambda: _request("/v1/chat/completions", body), 200)


def many_logprobs(port: int) -> None:
    """`n: 120` with 20 logprobs"""
    _many_logprobs(port, stream=False)


def streamed_logprobs(port: int) -> None:
    """The same, streamed"""
    _many_logprobs(port, stream=True)


def many_messages(port: int) -> None:
    """A chat of 100,000 messages, again and again"""
    request = _request("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}] * 100_000})
    _repeat(port, lambda: request, 400)


def web_page(port: int) -> None:
    """A web page that calls `/start_profile`"""
    request = _request("/start_profile", {}, headers="Origin: http://page.invalid\r\nContent-Type: text/plain\r\n")
    _repeat(port, lambda: request, 403)


def full_drafter(port: int) -> None:
    """A user of the drafter, whose second request can't fit beside the first"""
    for first in itertools.count():
        prompts = [[first % 256, *_ids(3000)] for _ in range(2)]
        _ask(port, _request("/v1/completions", {"prompt": prompts, "max_tokens": 200, **_GREEDY}), 200)


CLIENTS = {
    client.__name__: client
    for client in (
        *(deep_schema, stalled_uploads, unread_streams, large_schema, new_schemas, penalties, long_prompts),
        *(many_logprobs, streamed_logprobs, many_messages, web_page, full_drafter),
    )
}

if __name__ == "__main__":
    CLIENTS[sys.argv[1]](int(sys.argv[2]))
