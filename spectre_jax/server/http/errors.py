"""Gives each error its HTTP status, and a body in OpenAI's shape or Anthropic's."""

from collections.abc import Mapping
from typing import Any

from spectre_jax.core.errors import InputError, SpectreError

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "api_error"}


class HttpError(SpectreError):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


def status_of(error: SpectreError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return 400 if isinstance(error, InputError) else 503


def anthropic_error_body(error: SpectreError) -> dict[str, Any]:
    inner = error_body(error)["error"]
    return {"type": "error", "error": inner | {"type": _ANTHROPIC_TYPES.get(inner["code"], inner["type"])}}


def error_body(error: SpectreError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = str(error)[:1000]  # It may quote a value of any size.
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
