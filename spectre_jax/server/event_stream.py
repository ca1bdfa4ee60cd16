"""Writes server-sent events to an ASGI connection, at little cost for each."""

import asyncio
import json

from starlette.types import Send

from spectre_jax.server.exchange import Json

_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or a proxy may hold the events back.
    (b"content-type", b"text/event-stream; charset=utf-8"),
]
_FULL_BYTES = 64 * 2**10
# Escapes to ASCII, since an event may quote half a surrogate pair from the request.
_to_json = json.JSONEncoder(check_circular=False).encode


class EventStream:
    """Events that are ready together go in one write, which costs more than making them does."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._unsent = ""

    @property
    def full(self) -> bool:
        return len(self._unsent) >= _FULL_BYTES

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    def add(self, event: Json) -> None:
        self._unsent += f"data: {_to_json(event)}\n\n"

    async def flush(self, *, more: bool = True) -> None:
        if not self._unsent:
            return
        was_full = self.full
        body = self._unsent.encode()
        self._unsent = ""
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        if was_full:
            await asyncio.sleep(0)  # Large events take long to make, and other requests need their turn.

    async def close(self) -> None:
        self._unsent += "data: [DONE]\n\n"
        await self.flush(more=False)
