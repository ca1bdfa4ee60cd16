"""The HTTP server's settings and limits."""

# ruff: noqa: RUF009 (The calls in the class make fields, not defaults.)

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

from pydantic import SkipValidation

from spectre_jax.config.options import Name, Switch
from spectre_jax.core.declarations import option, public_fields, validate
from spectre_jax.core.errors import InputError
from spectre_jax.logs import LEVELS

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256  # characters
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_TOKENIZED = 2**21  # characters to tokenise, or tokens to detokenise, where no context limits them

_http = functools.partial(option, group="HTTP")
_limit = functools.partial(option, group="limits on requests")
_log = functools.partial(option, group="logs")


def _key(name: str, key: str) -> str:
    if not key.strip():  # An unset shell variable gives an empty key, which must not quietly mean "no key".
        raise InputError(f"the {name.replace('api', 'API').replace('_', ' ')} is empty")
    return key


def _host_names(_: str, hosts: Sequence[str]) -> tuple[str, ...]:
    for host in hosts:
        if not re.fullmatch(r"[\w.-]+", host):
            raise InputError(f"--allowed-hosts takes names with no scheme, port or wildcard, not {host!r}")
    return tuple(host.lower() for host in hosts)


def _seconds(name: str, seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise InputError(f"{name} must be a positive number of seconds, not {seconds}")
    return seconds


@dataclasses.dataclass(frozen=True, kw_only=True)
class HttpOptions:
    api_key: str | None = _http(
        None, "the key that clients must send (default: $SPECTRE_API_KEY)", "KEY", parse=_key, secret=True
    )
    admin_api_key: str | None = _http(
        None,
        "the only key for the control routes (default: $SPECTRE_ADMIN_API_KEY; or else loopback only)",
        "KEY",
        parse=_key,
        secret=True,
    )
    allowed_hosts: Sequence[str] = _http(
        (),
        "this server's public names, and hosts of web pages that may use it, if it has no API key",
        "NAME",
        parse=_host_names,
        flag={"nargs": "+"},
    )
    served_model_name: Name = _http(None, "the model's name in answers (default: --model)", "NAME")
    chat_template: Name = _http(None, "a Jinja template, in place of the model's own", "FILE")
    max_messages: int = _limit(8192, "the most messages in a conversation", ge=1)
    max_body_bytes: int = _limit(4 * 2**20, "the most bytes in a request's body", ge=1)
    max_choices: int = _limit(128, "the most answers to one request: its prompts times n", ge=1)
    max_schema_bytes: int = _limit(64 * 2**10, "the most bytes in a JSON schema or a grammar", ge=1)
    max_queued_requests: int = _limit(1024, "the most requests that may wait for room in the batch", ge=0)
    client_timeout: float = _limit(
        60.0, "how long an upload may stall or a stream go unread", "SECONDS", parse=_seconds
    )
    log_level: SkipValidation[str] = _log(
        "info", "the least severe lines to log", flag={"choices": LEVELS, "type": str.lower, "default": "info"}
    )
    access_log: Switch = _log(False, "log a line for each request, except polls of health and metrics")
    log_interval: float = _log(10.0, "the time between lines of statistics, while busy", "SECONDS", parse=_seconds)

    public = public_fields

    def __post_init__(self) -> None:
        validate(self)
