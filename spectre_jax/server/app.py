"""Puts the HTTP server together: routes, access, and errors."""

from fastapi import FastAPI, Request
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from spectre_jax.core.errors import SpectreError
from spectre_jax.server import control, info, openai_responses, tokenizing
from spectre_jax.server.access import check_access
from spectre_jax.server.access_log import with_access_log
from spectre_jax.server.anthropic_messages import Messages
from spectre_jax.server.bodies import JsonResponse
from spectre_jax.server.endpoint import Endpoint
from spectre_jax.server.errors import HttpError, anthropic_error_body, error_body, status_of
from spectre_jax.server.openai_chat import ChatCompletions
from spectre_jax.server.openai_completions import Completions
from spectre_jax.server.service import Service
from spectre_jax.server.sglang_api import Generate

_APIS = {
    "/generate": Generate,
    "/v1/completions": Completions,
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": openai_responses.Responses,
    "/v1/messages": Messages,
}


def create_app(service: Service) -> ASGIApp:
    app = FastAPI(title="spectre-jax", openapi_url=None)
    app.state.service = service
    for path, api in _APIS.items():
        app.router.add_route(path, Endpoint(service, api), methods=["POST", "PUT"])  # type: ignore[arg-type]
    for routes in (info, control, tokenizing, openai_responses):
        app.include_router(routes.router)

    def explain(scope: Scope, error: SpectreError) -> Response:
        status = status_of(error)
        is_waiting_for_start = status == 503 and scope["method"] == "GET" and not service.deployment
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
