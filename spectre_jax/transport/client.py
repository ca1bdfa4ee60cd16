"""The target's end of the link to a drafter: a stream that keeps reconnecting, behind calls that never raise."""

import logging
import queue
import random
import re
import threading
import time

import grpc

from spectre_jax.core.draft_messages import DraftReply, DraftRequest
from spectre_jax.core.errors import InputError
from spectre_jax.transport import drafter_pb2 as pb
from spectre_jax.transport import wire
from spectre_jax.transport.drafter_pb2_grpc import DrafterStub
from spectre_jax.transport.security import token_metadata

logger = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 5.0
_HANDSHAKE_SECONDS = 5.0
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)

PATIENCE_SECONDS = 120.0  # A drafter that starts together with its target needs a while to load.

_NOT_LISTENING = "nothing listens there"
_CAUSES = {
    "connection refused|no such file": _NOT_LISTENING,
    "dns|resolv|lookup": "its name does not resolve",
    "ssl|tls|certificate|peer name": "the TLS handshake failed: check --drafter-tls-ca",
    "timeout|timed out|unreachable|no route": "its host does not answer",
}
_CLOSED = "it closed the connection, as it does if only one side has TLS"


def _is_not_ours(record: logging.LogRecord) -> bool:
    """Filters out gRPC's traceback for a drafter's message that it can't parse, since those could fill the log."""
    return "DrafterMessage" not in str(record.exc_info and record.exc_info[1])


class GrpcLink:
    """A `DraftLink`. Its thread receives replies while the engine's thread waits on the device."""

    def __init__(
        self, address: str, fingerprint: str, *, token: str | None = None, tls: grpc.ChannelCredentials | None = None
    ) -> None:
        """Raises InputError if the drafter refuses this target. An unreachable one is retried in the background."""
        logging.getLogger("grpc._common").addFilter(_is_not_ours)
        self.connection: int | None = None
        self.context_length = 0
        self.address = address
        self._token, self._tls = token, tls
        self._awaited: int | None = None  # the round whose reply is due
        self._hello = pb.Hello(protocol_version=wire.PROTOCOL_VERSION, tokenizer_fingerprint=fingerprint)
        self._outbox: queue.SimpleQueue[pb.TargetMessage | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[tuple[int, tuple[DraftReply, float] | None]] = queue.SimpleQueue()
        self._refusal: str | None = None
        self._tried, self._closed = threading.Event(), threading.Event()
        self._lock = threading.Lock()  # Keeps `close` from missing a channel that is being opened.
        self._channel: grpc.Channel | None = None
        self._thread = threading.Thread(target=self._stay_connected, name="spectre-link", daemon=True)
        self._thread.start()
        if not self._tried.wait(_HANDSHAKE_SECONDS):
            logger.warning("the drafter at %s does not answer; decoding without it until it does", address)
        if self._refusal:
            self.close()
            raise InputError(f"the drafter at {address} refused this target: {self._refusal}")

    def send(self, request: DraftRequest) -> None:
        if self.connection is not None:
            if request.jobs:
                self._awaited = request.round_id
            self._outbox.put(pb.TargetMessage(order=wire.encode_request(request)))

    def receive(self, timeout: float) -> tuple[DraftReply, float] | None:
        deadline = time.monotonic() + timeout
        while (current := self.connection) is not None:
            try:
                connection, received = self._inbox.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                break
            if connection == current:
                return received
        return None

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._channel:
                self._channel.close()
        self._thread.join()

    def _stay_connected(self) -> None:
        attempt = 0
        delay = _FIRST_RETRY_SECONDS
        outage = OutageLog()
        while not self._closed.is_set():
            attempt += 1
            code, details = self._stream(attempt)
            if self.connection is not None:
                self.connection = None
                delay = _FIRST_RETRY_SECONDS
                outage = OutageLog(was_connected=True)
                self._inbox.put((attempt, None))  # Wakes a round that is waiting.
            if code in _REFUSALS and attempt == 1:
                self._refusal = details
            elif not self._closed.is_set():
                outage.report(self.address, code, details)
            self._tried.set()
            self._closed.wait(delay * random.uniform(0.8, 1.2))  # Many targets must not all return at once.
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    def _stream(self, attempt: int) -> tuple[grpc.StatusCode, str]:
        """Runs one stream, and returns why it ended."""
        outbox = self._outbox = queue.SimpleQueue()
        outbox.put(pb.TargetMessage(hello=self._hello))
        with self._lock:
            if self._closed.is_set():
                return grpc.StatusCode.CANCELLED, "closed"
            channel = self._channel = wire.open_channel(self.address, self._tls)
            messages = DrafterStub(channel).Draft(iter(outbox.get, None), metadata=token_metadata(self._token))
        try:
            for message in messages:
                if message.HasField("welcome") and self.connection is None:
                    self.context_length, self.connection = message.welcome.context_length, attempt
                    logger.info("drafting on %s", self.address)
                    self._tried.set()
                elif message.HasField("reply") and message.reply.round_id == self._awaited:
                    self._awaited = None  # Duplicates are dropped, so a flood of replies takes no memory.
                    self._inbox.put((attempt, (wire.decode_reply(message.reply), time.monotonic())))
            return grpc.StatusCode.OK, "it ended the stream"
        except grpc.RpcError as error:
            return error.code(), error.details() or error.code().name
        finally:
            outbox.put(None)
            channel.close()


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
