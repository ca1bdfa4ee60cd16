"""The HTTP server's settings and limits. docs/http.md describes each."""

import dataclasses
import math
import re
from collections.abc import Sequence

from spectre_jax.core.errors import InputError, check_int

MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256  # characters
MAX_LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
MAX_TOKENIZED = 2**21  # characters to tokenise, or tokens to detokenise, where no context limits them


@dataclasses.dataclass(frozen=True, kw_only=True)
class HttpOptions:
    api_key: str | None = dataclasses.field(default=None, repr=False)
    admin_api_key: str | None = dataclasses.field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()  # names by which web pages may reach a server that has no key
    served_model_name: str | None = None
    chat_template: str | None = None  # a file, in place of the model's own
    log_level: str = "info"
    access_log: bool = False
    log_interval: float = 10.0  # seconds between the lines of statistics
    max_messages: int = 8192
    max_body_bytes: int = 4 * 2**20
    max_choices: int = 128
    max_schema_bytes: int = 64 * 2**10
    max_queued_requests: int = 1024
    client_timeout: float = 60.0  # seconds that an upload or an answer may stall

    def __post_init__(self) -> None:
        # An unset shell variable gives an empty key, which must not quietly mean "no key".
        for name, key in (("API key", self.api_key), ("admin API key", self.admin_api_key)):
            if key is not None and not key.strip():
                raise InputError(f"the {name} is empty")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"[\w.-]+", host):
                raise InputError(f"--allowed-hosts takes names with no scheme, port or wildcard, not {host!r}")
        object.__setattr__(self, "allowed_hosts", tuple(host.lower() for host in self.allowed_hosts))
        for name in ("max_body_bytes", "max_choices", "max_schema_bytes", "max_messages"):
            check_int(name, getattr(self, name), 1)
        check_int("max_queued_requests", self.max_queued_requests, 0)
        for name in ("client_timeout", "log_interval"):
            if not 0 < getattr(self, name) < math.inf:
                raise InputError(f"{name} must be a positive number of seconds, not {getattr(self, name)}")

    def public(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}
