"""A request that generates text, from its first byte to its last. Every API goes through here."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Sequence

from fastapi import Request
from fastapi.responses import Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.bodies import JsonResponse, read_body
from spectre_jax.server.call import Call
from spectre_jax.server.errors import error_body
from spectre_jax.server.exchange import Exchange
from spectre_jax.server.service import Service


class Endpoint:
    """Plain ASGI: a route function would return before its stream is sent, and so couldn't clean up after it."""

    def __init__(self, service: Service, api: Callable[[bytes, Service], Exchange]) -> None:
        self._service = service
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with service.admit() as call:
            body = await read_body(Request(scope, receive), service.options)
            service.check_room(call, 1)
            call.uploaded = True
            try:
                exchange = await asyncio.to_thread(self._api, body, service)
            except RecursionError:
                raise InputError("the body is nested too deeply") from None
            service.check_room(call, len(exchange.jobs))
            generations = await call.submit(service.loaded(), exchange)
            watcher = asyncio.create_task(_abort_on_disconnect(call, receive))
            try:
                response = await _respond(call, exchange, generations)
                await response(scope, receive, _with_timeout(send, service.options.client_timeout))
            except* TimeoutError:  # Starlette may wrap it in a group.
                pass  # Leaving the call aborts the request, and uvicorn closes an unfinished answer's connection.
            finally:
                watcher.cancel()


def _with_timeout(send: Send, seconds: float) -> Send:
    """`send` waits only while the connection's buffers are full, so a slow engine never counts as a stall."""

    async def timed(message: Message) -> None:
        async with asyncio.timeout(seconds):
            await send(message)

    return timed


async def _abort_on_disconnect(call: Call, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    call.abort()


async def _respond(call: Call, exchange: Exchange, generations: Sequence[Generation]) -> Response:
    if exchange.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # Or a proxy may hold the events back.
        return StreamingResponse(_events(call, exchange, generations), headers=headers, media_type="text/event-stream")
    async for _ in call.advance():
        pass
    return await asyncio.to_thread(lambda: JsonResponse(exchange.answer(generations)))  # Logprobs can be megabytes.


async def _events(call: Call, exchange: Exchange, generations: Sequence[Generation]) -> AsyncIterator[str]:
    try:
        async for advanced in call.advance():
            for event in exchange.events(advanced, generations):
                yield f"data: {json.dumps(event)}\n\n"
    except SpectreError as error:  # The status line has gone already.
        yield f"data: {json.dumps(error_body(error))}\n\n"
    yield "data: [DONE]\n\n"
