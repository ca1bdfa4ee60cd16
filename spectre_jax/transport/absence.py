"""What the log says while a drafter can't be reached. gRPC's own account is kept for `--log-level debug`."""

import logging
import re
import time

import grpc

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0  # A drafter that starts together with its target needs a while to load.

_NOT_LISTENING = "nothing listens there"
_CAUSES = {
    "connection refused|no such file": _NOT_LISTENING,
    "dns|resolv|lookup": "its name does not resolve",
    "ssl|tls|certificate|peer name": "the TLS handshake failed: check --drafter-tls-ca",
    "timeout|timed out|unreachable|no route": "its host does not answer",
}
_CLOSED = "it closed the connection, as it does if only one side has TLS"


class OutageLog:
    """Logs why a drafter is unreachable during one outage: each cause once, however often the link retries."""

    def __init__(self, *, was_connected: bool = False) -> None:
        self._was_connected = was_connected
        self._since = time.monotonic()
        self._attempts = 0
        self._reported: set[str] = set()

    def report(self, address: str, code: grpc.StatusCode, details: str) -> None:
        logger.debug("the drafter at %s: %s, %s", address, code.name, details)
        self._attempts += 1
        is_unreachable = code is grpc.StatusCode.UNAVAILABLE
        if code is grpc.StatusCode.INTERNAL and "deserializing" in details:
            details = "it sent what is not a message"
        cause = _plain_cause(details) if is_unreachable else details
        if self._was_connected and self._attempts == 1:
            why = "" if is_unreachable else f" ({details})"
            logger.warning("lost the drafter at %s%s; decoding without it until it is back", address, why)
        elif cause == _NOT_LISTENING and time.monotonic() - self._since < PATIENCE_SECONDS:
            if self._attempts == 1:
                logger.info("the drafter at %s is not up yet; it will be used once it is", address)
        elif cause not in self._reported:
            self._reported.add(cause)
            logger.warning("no drafter at %s (%s); decoding without it until there is one", address, cause)


def _plain_cause(details: str) -> str:
    return next((cause for signs, cause in _CAUSES.items() if re.search(signs, details, re.IGNORECASE)), _CLOSED)
