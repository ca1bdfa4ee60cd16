"""A request that generates text, from its first byte to its last. Every API goes through here."""

import asyncio
from collections.abc import Callable, Sequence

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from spectre_jax.core.errors import SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.call import Call
from spectre_jax.server.event_stream import EventStream
from spectre_jax.server.exchange import Exchange
from spectre_jax.server.json_writer import send_json
from spectre_jax.server.service import Service
from spectre_jax.server.stalls import disconnection, stall_timeout
from spectre_jax.server.threads import parse_off_loop


class Endpoint:
    """Plain ASGI: a route function would return before its stream is sent, and so couldn't clean up after it."""

    def __init__(self, service: Service, api: Callable[[bytes, Service], Exchange]) -> None:
        self._service = service
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        with service.admit() as call:
            body = await service.receive_body(call, Request(scope, receive))
            watcher = asyncio.create_task(_leave_on_disconnect(call, receive))
            try:
                exchange = await parse_off_loop(body, lambda: self._read(call, body))
                service.check_room(call, exchange.size)
                generations = await call.submit(service.loaded(), exchange)
                if exchange.stream:
                    # A killed engine's socket stays open until the system has freed its memory. A router can retry
                    # a 503 on another replica, but not a stream that has had its 200.
                    await call.hear_from(service.loaded().client)
                async with stall_timeout(send, service.options.client_timeout) as watched:
                    await (_stream if exchange.stream else _answer)(call, exchange, generations, watched)
            except TimeoutError:
                pass  # Leaving the call aborts the request, and uvicorn closes an unfinished answer's connection.
            except SpectreError:
                if call.client_left:
                    raise ClientDisconnect from None
                raise
            finally:
                watcher.cancel()

    def _read(self, call: Call, body: bytes) -> Exchange:
        if call.client_left:  # It waited for a thread.
            raise ClientDisconnect
        return self._api(body, self._service)


async def _leave_on_disconnect(call: Call, receive: Receive) -> None:
    await disconnection(receive)
    call.client_left = True
    call.abort()


async def _answer(call: Call, exchange: Exchange, generations: Sequence[Generation], send: Send) -> None:
    while call.load:
        await call.wait()
        for _ in call.advance():
            pass
    if call.client_left:
        raise ClientDisconnect
    await send_json(send, exchange.answer(generations))


async def _stream(call: Call, exchange: Exchange, generations: Sequence[Generation], send: Send) -> None:
    stream = EventStream(send, named=exchange.names_events)
    has_logprobs = any(params.logprobs is not None for _, params in exchange.prompts)
    await stream.open()
    try:
        while call.load and not call.client_left:
            await stream.flush()
            await call.wait()
            for advanced in call.advance():
                for event in exchange.events(advanced, generations):
                    if has_logprobs:
                        await stream.add_large(event)
                    else:
                        stream.add(event)
                    if stream.full:
                        await stream.flush()
                if call.client_left:
                    break
    except SpectreError as error:  # The status line has gone already.
        stream.add(exchange.error_event(error))
    await stream.close()
