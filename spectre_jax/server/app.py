"""Puts the HTTP server together, and takes each generating request from its first byte to its last."""

from collections.abc import Callable, Sequence

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from spectre_jax.core.errors import SpectreError
from spectre_jax.frontend.generation import Generation
from spectre_jax.server.api import operations, responses, tokenizing
from spectre_jax.server.api.anthropic import Messages
from spectre_jax.server.api.openai import ChatCompletions, Completions
from spectre_jax.server.api.sglang import Generate
from spectre_jax.server.call import Call, Exchange, parse_off_loop
from spectre_jax.server.http.access import check_access, with_access_log
from spectre_jax.server.http.errors import HttpError, anthropic_error_body, error_body, status_of
from spectre_jax.server.http.wire import EventStream, JsonResponse, on_disconnect, send_json, stall_timeout
from spectre_jax.server.service import Service

_APIS = {
    "/generate": Generate,
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": responses.Responses,
    "/v1/messages": Messages,
}


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(title="spectre-jax", openapi_url=None)
    app.state.service = service
    for path, api in _APIS.items():
        app.router.add_route(path, _Endpoint(service, api), methods=["POST", "PUT"])  # type: ignore[arg-type]
    for routes in (operations, tokenizing, responses):
        app.include_router(routes.router)

    def explain(scope: Scope, error: SpectreError) -> Response:
        status = status_of(error)
        is_waiting_for_start = status == 503 and scope["method"] == "GET" and not service.served
        if not is_waiting_for_start:
            service.metrics.refused(status)
        body = anthropic_error_body(error) if scope["path"].startswith("/v1/messages") else error_body(error)
        return JsonResponse(body, status, error.headers if isinstance(error, HttpError) else None)

    @app.exception_handler(SpectreError)
    async def ours(http: Request, error: SpectreError) -> Response:
        return explain(http.scope, error)

    @app.exception_handler(HTTPException)
    async def no_such_route(http: Request, error: HTTPException) -> Response:
        message = f"{error.detail}: {http.method} {http.scope['path']}"
        return explain(http.scope, HttpError(error.status_code, message, error.headers))

    @app.exception_handler(ClientDisconnect)
    async def nobody_to_tell(_: Request, __: ClientDisconnect) -> Response:
        return Response(status_code=499)  # as nginx logs it

    @app.exception_handler(Exception)
    async def unforeseen(http: Request, __: Exception) -> Response:
        # uvicorn logs the traceback, and then drops the connection.
        return explain(http.scope, HttpError(500, "an internal error: see the server's log", {"Connection": "close"}))

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                check_access(scope, service.options)
        except HttpError as refusal:
            await explain(scope, refusal)(scope, receive, send)
        else:
            await app(scope, receive, send)

    return with_access_log(guarded) if service.options.access_log else guarded


class _Endpoint:
    """Serves one generating route. It is plain ASGI, since a route function can't clean up after its own stream."""

    def __init__(self, service: Service, api: Callable[[bytes, Service], Exchange]) -> None:
        self._service = service
        self._api = api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._service.admit() as call:
            body = await self._service.receive_body(call, Request(scope, receive))
            try:
                with on_disconnect(receive, call.abandon):
                    await self._serve(call, body, send)
            except TimeoutError:
                pass  # Closing the call aborts the request, and uvicorn closes an unfinished answer's connection.
            except SpectreError:
                if call.client_left:
                    raise ClientDisconnect from None
                raise

    async def _serve(self, call: Call, body: bytes, send: Send) -> None:
        service = self._service
        exchange = await parse_off_loop(body, lambda: self._read(call, body))
        service.check_room(call, exchange.size)
        generations = await call.submit(service.loaded(), exchange)
        if exchange.stream:
            # A killed engine's socket stays open until the system has freed its memory. A router can retry a 503 on
            # another replica, but not a stream that has had its 200.
            await call.hear_from(service.loaded().client)
        async with stall_timeout(send, service.options.client_timeout) as watched:
            await (_stream if exchange.stream else _answer)(call, exchange, generations, watched)

    def _read(self, call: Call, body: bytes) -> Exchange:
        if call.client_left:  # while the body waited for a thread
            raise ClientDisconnect
        return self._api(body, self._service)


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
    has_logprobs = any(prompt.params.logprobs is not None for prompt in exchange.prompts)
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
