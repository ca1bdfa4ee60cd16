"""Writes server-sent events to an ASGI connection, at little cost for each."""

import asyncio

from starlette.types import Send

from spectre_jax.server.exchange import Json
from spectre_jax.server.json_writer import FULL_BYTES, json_pieces, to_json

_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or a proxy may hold the events back.
    (b"content-type", b"text/event-stream; charset=utf-8"),
]


class EventStream:
    """Events that are ready together go in one write, which costs more than making them does."""

    def __init__(self, send: Send, *, named: bool) -> None:
        """`named` events say their `type` on a line of its own, and no `[DONE]` follows them."""
        self._send = send
        self._named = named
        self._unsent = ""

    @property
    def full(self) -> bool:
        return len(self._unsent) >= FULL_BYTES

    async def open(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    def add(self, event: Json) -> None:
        if self._named:
            self._unsent += f"event: {event['type']}\n"
        self._unsent += f"data: {to_json(event)}\n\n"

    async def add_large(self, event: Json) -> None:
        """For an unnamed event of any size."""
        self._unsent += "data: "
        for piece in json_pieces(event):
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
