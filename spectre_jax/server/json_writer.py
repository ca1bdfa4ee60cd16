"""Writes JSON a piece at a time. Logprobs can come to hundreds of megabytes, and other streams can't wait for that."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from starlette.types import Send

FULL_BYTES = 32 * 2**10  # about a millisecond's work
_LEVELS = 4  # above our deepest iterator. What a client sent may go much deeper.
# Escapes to ASCII, since an answer may quote half a surrogate pair from the request. Iterators stand for lists.
to_json = json.JSONEncoder(check_circular=False, default=list).encode


def json_pieces(value: Any, levels: int = _LEVELS) -> Iterator[str]:
    """They join to `to_json(value)`. An iterator's items are made one at a time, and never held together."""
    if levels and isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{to_json(key)}: "
            yield from json_pieces(item, levels - 1)
        yield "}"
    elif isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield f"{', ' if index else ''}{to_json(item)}"
        yield "]"
    elif levels and isinstance(value, list) and value and isinstance(value[0], dict):
        for index, item in enumerate(value):
            yield ", " if index else "["
            yield from json_pieces(item, levels - 1)
        yield "]"
    else:
        yield to_json(value)


async def send_json(send: Send, value: Any) -> None:
    """A short answer goes whole, with its length. A long one goes in chunks, and other requests run between them."""
    headers, unsent, begun = [(b"content-type", b"application/json")], "", False
    for piece in json_pieces(value):
        unsent += piece
        if len(unsent) >= FULL_BYTES:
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
