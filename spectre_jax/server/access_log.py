"""The log of who used a route."""

import logging
import time
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spectre_jax.server.access import PROBES

logger = logging.getLogger(__name__)

_POLLED = PROBES | {"/get_load"}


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
