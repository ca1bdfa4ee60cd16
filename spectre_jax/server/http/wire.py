"""Reads request bodies, writes JSON answers and event streams, and gives up on clients that stall."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.types import Message, Receive, Send

from spectre_jax.server.http.errors import HttpError
from spectre_jax.server.options import HttpOptions

Json = dict[str, Any]

_FULL_BYTES = 32 * 2**10  # Output is sent in pieces of this size, each about a millisecond's work.
_LEVELS = 4  # of JSON that are split into pieces. Our iterators lie within them, and a client's JSON may go deeper.
# Escapes to ASCII, since an answer may quote half a surrogate pair from the request. Iterators stand for lists.
_to_json = json.JSONEncoder(check_circular=False, default=list).encode

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or a proxy may hold the events back.
    (b"content-type", b"text/event-stream; charset=utf-8"),
]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        # Escaped to ASCII: an answer may quote the request, which JSON allows to hold half a surrogate pair.
        return json.dumps(content).encode()


async def read_body(http: Request, options: HttpOptions, on_growth: Callable[[int], None] = lambda _: None) -> bytes:
    """Reads a body within the limits of size and time. `on_growth` is given the size so far, and may raise."""
    limit = options.max_body_bytes
    too_large = f"the body is larger than the limit of {limit} bytes"
    if int(http.headers.get("content-length", 0)) > limit:
        raise HttpError(413, too_large)
    body = bytearray()
    try:
        async with asyncio.timeout(options.client_timeout) as stall:
            async for chunk in http.stream():  # A chunked body doesn't say how long it is.
                body += chunk
                if len(body) > limit:
                    raise HttpError(413, too_large)
                on_growth(len(body))
                stall.reschedule(asyncio.get_running_loop().time() + options.client_timeout)
    except TimeoutError:
        stalled = f"no more of the body came for {options.client_timeout:g} seconds"
        raise HttpError(408, stalled, {"Connection": "close"}) from None
    return bytes(body)


def _json_pieces(value: Any, levels: int = _LEVELS) -> Iterator[str]:
    """Yields JSON in pieces, an iterator's items one at a time: logprobs can come to hundreds of megabytes."""
    if levels and isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{_to_json(key)}: "
            yield from _json_pieces(item, levels - 1)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield f"{', ' if index else ''}{_to_json(item)}"
        yield "]"
    elif levels and isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield ", " if index else "["
            yield from _json_pieces(item, levels - 1)
        yield "]"
    else:
        yield _to_json(value)


async def send_json(send: Send, value: Any) -> None:
    """Sends a short answer whole, with its length, and a long one in chunks, between which other requests run."""
    headers, unsent, begun = [(b"content-type", b"application/json")], "", False
    for piece in _json_pieces(value):
        unsent += piece
        if len(unsent) >= _FULL_BYTES:
            if not begun:
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                begun = True
            await send({"type": "http.response.body", "body": unsent.encode(), "more_body": True})
            unsent = ""
            await asyncio.sleep(0)
    if not begun:
        headers.append((b"content-length", b"%d" % len(unsent)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": unsent.encode()})


class EventStream:
    """Writes server-sent events. Those that are ready together share a write, which costs more than making them."""

    def __init__(self, send: Send, *, named: bool) -> None:
        """`named` events say their `type` on a line of its own, and no `[DONE]` follows them."""
        self._send = send
        self._named = named
        self._unsent = ""

    @property
    def full(self) -> bool:
        return len(self._unsent) >= _FULL_BYTES

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    def add(self, event: Json) -> None:
        if self._named:
            self._unsent += f"event: {event['type']}\n"
        self._unsent += f"data: {_to_json(event)}\n\n"

    async def add_large(self, event: Json) -> None:
        """Adds an unnamed event of any size, sending it in pieces."""
        self._unsent += "data: "
        for piece in _json_pieces(event):
            self._unsent += piece
            if self.full:
                await self.flush()
        self._unsent += "\n\n"

    async def flush(self, *, more: bool = True) -> None:
        if more and not self._unsent:
            return
        was_full = self.full
        body = self._unsent.encode()
        self._unsent = ""
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        if was_full:
            await asyncio.sleep(0)  # Large events take long to make, and other requests need their turn.

    async def close(self) -> None:
        self._unsent += "" if self._named else "data: [DONE]\n\n"
        await self.flush(more=False)


@contextlib.contextmanager
def on_disconnect(receive: Receive, callback: Callable[[], None]) -> Iterator[None]:
    """Calls `callback` if the client leaves during the block. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        callback()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()


@contextlib.asynccontextmanager
async def stall_timeout(send: Send, seconds: float) -> AsyncIterator[Send]:
    """Yields a wrapper of `send`, and raises `TimeoutError` if one call of it takes `seconds`.

    `send` waits only while the connection's buffers are full, so a slow engine never counts as a stall.
    """
    async with asyncio.timeout(None) as timeout:
        with contextlib.closing(_Watchdog(send, seconds, timeout)) as watchdog:
            yield watchdog.send


class _Watchdog:
    """Keeps one timer for the whole answer, since setting one for each token would cost as much as encoding it."""

    def __init__(self, send: Send, seconds: float, timeout: asyncio.Timeout) -> None:
        self._send = send
        self._seconds = seconds
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._sending_since: float | None = None
        self._timer = self._loop.call_later(seconds, self._check)

    async def send(self, message: Message) -> None:
        self._sending_since = self._loop.time()
        await self._send(message)
        self._sending_since = None

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        now = self._loop.time()
        deadline = self._seconds + (now if self._sending_since is None else self._sending_since)
        if deadline <= now:
            self._timeout.reschedule(now)
        else:
            self._timer = self._loop.call_at(deadline, self._check)
