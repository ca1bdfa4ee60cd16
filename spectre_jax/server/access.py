"""Who may use a route, and the log of who did."""

import hmac
import logging
import time
from urllib.parse import quote

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spectre_jax.server.errors import HttpError
from spectre_jax.server.service import service_of

logger = logging.getLogger(__name__)

PROBES = {"/health", "/health_generate", "/metrics"}  # Probes and scrapers have no key.
_POLLED = PROBES | {"/get_load"}


def bears_key(headers: Headers, key: str) -> bool:
    """As OpenAI's clients send it, or Anthropic's."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    return any(hmac.compare_digest(each.strip().encode("latin-1"), key.strip().encode()) for each in offered)


async def refuse_web_pages(http: Request) -> None:
    """Any page that an operator has open can send to a port of theirs. It can't know an API key, if there is one."""
    headers = http.headers
    if service_of(http).options.api_key or headers.get("sec-fetch-site") == "none":  # The address was typed.
        return
    # An image's request to a plain HTTP address may have none of the three, but still comes from a browser.
    is_browser = headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers
    if is_browser or any(name in headers for name in ("origin", "referer", "sec-fetch-site")):
        raise HttpError(403, f"a web page may not use {http.url.path}, unless the server has an API key")


def with_access_log(app: ASGIApp) -> ASGIApp:
    """A line for each request when it ends. It has no query and no body, where users' text and keys could be."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _POLLED:
            return await app(scope, receive, send)
        start, status = time.monotonic(), "-"

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await app(scope, receive, watched)
        finally:
            host, _ = scope["client"] or ("-", 0)
            path = quote(scope["path"][:200])
            logger.info("%s %s %s %s %.3f s", host, scope["method"], path, status, time.monotonic() - start)

    return logged
