"""Decides who may use a route, and logs who did. docs/http.md gives the rules."""

import hmac
import logging
import socket
import time
from collections.abc import Collection
from urllib.parse import quote, urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spectre_jax.core.addresses import ip_address, is_loopback
from spectre_jax.server.http.errors import HttpError
from spectre_jax.server.options import HttpOptions

logger = logging.getLogger(__name__)

_PROBES = {"/health", "/health_generate", "/metrics"}  # Probes and scrapers have no key.
_ADMIN_ROUTES = {"/update_weights_from_disk", "/start_profile", "/stop_profile"}  # They change weights or write files.
_CONTROL_ROUTES = _ADMIN_ROUTES | {"/flush_cache", "/abort_request"}
_PROXY_HEADERS = ("forwarded", "via", "x-real-ip", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto")
_MACHINE_NAME = socket.gethostname().lower()

_POLLED = _PROBES | {"/get_load"}


def check_access(scope: Scope, options: HttpOptions) -> None:
    """Raises a 401 or a 403 unless the request may use its route."""
    headers, path = Headers(scope=scope), scope["path"]
    if _bears_key(headers, options.admin_api_key):
        return
    has_key = _bears_key(headers, options.api_key)
    if options.admin_api_key and path in _CONTROL_ROUTES:
        raise HttpError(403, f"{path} needs the admin API key") if has_key else _wrong_key("admin API key")
    if options.api_key and not has_key and path not in _PROBES:
        raise _wrong_key("API key")
    if not has_key:  # A web page can't know a key.
        _check_site(scope, headers, options)
        is_typed = headers.get("sec-fetch-site") == "none"  # into the address bar
        if path in _CONTROL_ROUTES and _is_browser(headers) and not is_typed:
            raise HttpError(403, f"a web page may not use {path}, unless the server has an API key")
    if path in _ADMIN_ROUTES:
        check_admin(scope, options, path)


def is_admin(scope: Scope, options: HttpOptions) -> bool:
    headers = Headers(scope=scope)
    if options.admin_api_key:
        return _bears_key(headers, options.admin_api_key)
    # uvicorn may take `client` from X-Forwarded-For, but it leaves the header, so nobody can pose as loopback by it.
    return is_loopback(_address(scope, "client")) and not _is_forwarded(headers)


def check_admin(scope: Scope, options: HttpOptions, action: str) -> None:
    if not is_admin(scope, options):
        raise HttpError(403, f"{action} answers only to loopback, with no proxy, unless the server has --admin-api-key")


def _wrong_key(name: str) -> HttpError:
    return HttpError(401, f"the {name} is missing or wrong", {"WWW-Authenticate": "Bearer"})


def _bears_key(headers: Headers, key: str | None) -> bool:
    """Tells whether the request has this key, in OpenAI's header or Anthropic's."""
    if not key:
        return False
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    return any(hmac.compare_digest(each.strip().encode("latin-1"), key.strip().encode()) for each in offered)


def _check_site(scope: Scope, headers: Headers, options: HttpOptions) -> None:
    """Refuses another site's page, and one whose own name has been pointed at this server by DNS rebinding."""
    authority = headers.get("host", "localhost")
    host = _host_of(f"//{authority}")
    if not (ip_address(host) or _is_ours(host, options.allowed_hosts)):
        # Routers and proxies know us by names of their own. Nothing but rebinding sends a public name to loopback.
        is_public = "." in host and not host.endswith(".internal")
        is_direct = is_loopback(_address(scope, "server")) and not _is_forwarded(headers)
        if _is_browser(headers) or (is_public and is_direct and not options.api_key):
            raise HttpError(403, f"this server is not known as {host}: add that to --allowed-hosts, or use an API key")
    origin = headers.get("origin", "")
    scheme, _, site = origin.lower().partition("://")
    if scheme in ("http", "https", "null") and site != authority.lower():  # Other schemes are installed programs'.
        page = _host_of(origin)
        if not (is_loopback(page) or _is_ours(page, options.allowed_hosts)):
            raise HttpError(403, f"a page from {origin} needs an API key, or its host in --allowed-hosts")


def _is_browser(headers: Headers) -> bool:
    """Tells a browser by headers that a page can neither remove nor forge.

    Over plain HTTP a browser may send only Accept-Language. Node's fetch sends that too, but with Sec-Fetch-Mode.
    """
    if any(name in headers for name in ("origin", "referer", "sec-fetch-site")):
        return True
    return "accept-language" in headers and "sec-fetch-mode" not in headers


def _is_forwarded(headers: Headers) -> bool:
    return any(name in headers for name in _PROXY_HEADERS)


def _is_ours(host: str, allowed: Collection[str]) -> bool:
    return host in ("localhost", _MACHINE_NAME) or host.endswith(".localhost") or host in allowed


def _host_of(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _address(scope: Scope, side: str) -> str:
    return (scope.get(side) or ("",))[0]


def with_access_log(app: ASGIApp) -> ASGIApp:
    """Logs a line as each request ends, without the query or the body, which could hold users' text and keys."""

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
