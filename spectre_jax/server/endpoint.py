"""A request that generates text, from its first byte to its last. Every API goes through here."""

import asyncio
from collections.abc import Callable, Sequence

from fastapi import Request
from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.bodies import JsonResponse, read_body
from spectre_jax.server.call import Call
from spectre_jax.server.errors import error_body
from spectre_jax.server.event_stream import EventStream
from spectre_jax.server.exchange import Exchange
from spectre_jax.server.service import Service
from spectre_jax.server.stalls import stall_timeout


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
                async with stall_timeout(send, service.options.client_timeout) as watched:
                    if exchange.stream:
                        await _stream(call, exchange, generations, EventStream(watched))
                    else:
                        response = await _answer(call, exchange, generations)
                        await response(scope, receive, watched)
            except TimeoutError:
                pass  # Leaving the call aborts the request, and uvicorn closes an unfinished answer's connection.
            finally:
                watcher.cancel()


async def _abort_on_disconnect(call: Call, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    call.abort()


async def _answer(call: Call, exchange: Exchange, generations: Sequence[Generation]) -> Response:
    while call.load:
        await call.wait()
        for _ in call.advance():
            pass
    return await asyncio.to_thread(lambda: JsonResponse(exchange.answer(generations)))  # Logprobs can be megabytes.


async def _stream(call: Call, exchange: Exchange, generations: Sequence[Generation], stream: EventStream) -> None:
    await stream.open()
    try:
        while call.load:
            await stream.flush()
            await call.wait()
            for advanced in call.advance():
                for event in exchange.events(advanced, generations):
                    stream.add(event)
                    if stream.full:
                        await stream.flush()
    except SpectreError as error:  # The status line has gone already.
        stream.add(error_body(error))
    await stream.close()
