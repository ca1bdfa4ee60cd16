"""`LeaderLink`: a follower's connection to the leader, when one model runs on several hosts."""

import hmac
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator

import grpc
import numpy as np

from spectre_jax.core.batch import Call
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.transport import hosts_pb2 as pb
from spectre_jax.transport import wire
from spectre_jax.transport.follower_links import JOIN_SECONDS
from spectre_jax.transport.hosts_pb2_grpc import LeaderStub
from spectre_jax.transport.security import new_nonce, proof

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class LeaderLink:
    def __init__(
        self,
        address: str,
        rank: int,
        terms: dict[str, str],
        on_failure: Callable[[SpectreError], None],
        seconds: float = JOIN_SECONDS,
        draft_model: str = "",
        token: str | None = None,
    ) -> None:
        """Returns when every host has joined. With a `token`, it obeys only a leader that proves to have it too.

        From then on, `on_failure` is called if the job ends in any way but by the leader's `stop`. It is called on
        another thread, since the one that runs the model may be stuck in a collective.
        """
        logger.info("waiting for the leader at %s", address)
        self._channel = _connect(address, seconds)
        self._outbox: queue.SimpleQueue[pb.FollowerMessage | None] = queue.SimpleQueue()
        join = pb.Join(rank=rank, terms=terms, draft_model=draft_model, nonce=new_nonce() if token else b"")
        self._outbox.put(pb.FollowerMessage(join=join))
        self._inbox: queue.SimpleQueue[pb.LeaderMessage] = queue.SimpleQueue()
        self._stream = LeaderStub(self._channel).Follow(iter(self._outbox.get, None))
        try:
            if token and not self._exchange_proofs(token, join.nonce):
                raise SpectreError(f"the leader at {address} lacks this host's --dist-token or API key")
            self._receive()
        except BaseException:
            self._close()
            raise
        threading.Thread(target=self._listen, args=(on_failure,), name="spectre-leader", daemon=True).start()

    def worker_config(self) -> str:
        return self._inbox.get().worker_config

    def calls(self, stage_weights: Callable[[str | None], None] = lambda _: None) -> Iterator[list[Call]]:
        """Says that this host is ready, and yields the device calls of each step until the leader stops the job.

        `stage_weights` must not block. It gets a source to answer for with `report_weights`, or None to drop them.
        """
        self._outbox.put(pb.FollowerMessage(ready=True))
        while not (message := self._inbox.get()).stop:
            if not message.HasField("calls"):
                stage_weights(None if message.drop_weights else message.stage_weights)
                continue
            yield [
                Call(each.program, each.bucket, np.frombuffer(each.buffer, np.int32)) for each in message.calls.calls
            ]
        self._close()

    def report_weights(self, fingerprint: str = "", problem: Exception | None = None) -> None:
        weights = pb.Weights(fingerprint=fingerprint, bad_input=isinstance(problem, InputError))
        if problem:
            weights.problem = first_line(problem) or type(problem).__name__
        self._outbox.put(pb.FollowerMessage(weights=weights))

    def report(self, failure: str) -> None:
        """Tells the leader why this host is failing. The leader passes that on to every host, this one included."""
        self._outbox.put(pb.FollowerMessage(failure=failure))

    def _exchange_proofs(self, token: str, nonce: bytes) -> bool:
        """Returns whether the leader has the token."""
        if not (challenge := self._receive().challenge):
            return False
        self._outbox.put(pb.FollowerMessage(proof=proof(token, "follower", nonce, challenge)))
        return hmac.compare_digest(self._receive().proof, proof(token, "leader", nonce, challenge))

    def _close(self) -> None:
        self._outbox.put(None)
        self._channel.close()

    def _receive(self) -> pb.LeaderMessage:
        try:
            message = next(self._stream)
        except (grpc.RpcError, StopIteration) as error:
            raise SpectreError("lost the leader") from error
        if message.failure:
            raise SpectreError(message.failure)
        return message

    def _listen(self, on_failure: Callable[[SpectreError], None]) -> None:
        try:
            while not (message := self._receive()).stop:
                self._inbox.put(message)
            self._inbox.put(message)
        except SpectreError as error:
            on_failure(error)


def _connect(address: str, seconds: float) -> grpc.Channel:
    """Opens a new channel for each attempt, to resolve the name again: a cluster may not have published it yet."""
    deadline, patience = time.monotonic() + seconds, _RETRY_SECONDS
    while time.monotonic() < deadline:
        channel = wire.open_channel(address)
        try:
            grpc.channel_ready_future(channel).result(patience)
            return channel
        except grpc.FutureTimeoutError:
            channel.close()
            patience = min(1.5 * patience, 10.0)  # A lookup may be slow, too.
    raise SpectreError(f"no leader answered at {address} within {seconds:.0f} s")
