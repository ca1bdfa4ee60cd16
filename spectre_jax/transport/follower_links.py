"""`FollowerLinks`: the leader's connections to the followers, when one model runs on several hosts.

A collective can wait for ever on a host that has died. So device calls travel over gRPC, which notices a broken
connection at once, and a frozen host when it stops answering pings.
"""

import contextlib
import hmac
import logging
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence

import grpc

from spectre_jax.core.batch import Call
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.transport import hosts_pb2 as pb
from spectre_jax.transport import hosts_pb2_grpc, wire
from spectre_jax.transport.ports import host_port
from spectre_jax.transport.security import new_nonce, proof

logger = logging.getLogger(__name__)

JOIN_SECONDS = 600
HANDSHAKE_SECONDS = 20.0  # A stream that stays silent must not keep a thread from a real host.
_SPARE_THREADS = 32  # for turning strangers away
_MESSAGE_BYTES = 16 << 20  # Thousands of grammar masks in one step could pass a channel's limit.


class FollowerLinks(hosts_pb2_grpc.LeaderServicer):
    """The links to every other host. The first host to fail ends the job, and all the others are told why."""

    def __init__(self, host: str, port: int, nnodes: int, terms: dict[str, str], token: str | None = None) -> None:
        self._token = token
        self._ranks, self._terms = set(range(1, nnodes)), terms
        self._outboxes: dict[int, queue.SimpleQueue[pb.LeaderMessage]] = {}
        self.draft_models: dict[int, str] = {}  # by rank: a digest of that host's draft model config
        self._ready: set[int] = set()
        self._weights: dict[int, pb.Weights] = {}  # by rank
        self._changed = threading.Condition()
        self._failure: SpectreError | None = None
        self._on_failure: Callable[[SpectreError], None] = lambda _: None
        self._closing = False
        self._server = wire.new_server(nnodes + _SPARE_THREADS, "spectre-hosts")
        hosts_pb2_grpc.add_LeaderServicer_to_server(self, self._server)
        self._server.add_insecure_port(host_port(host, port))
        self._server.start()

    def wait_until_joined(self, seconds: float = JOIN_SECONDS) -> None:
        logger.info("waiting for %d more host(s)", len(self._ranks))
        if not self._wait(lambda: self._outboxes.keys() == self._ranks, seconds):
            missing = ", ".join(map(str, sorted(self._ranks - self._outboxes.keys())))
            raise SpectreError(f"no host of rank {missing} joined within {seconds:.0f} s")
        self._broadcast(pb.LeaderMessage(all_joined=True))

    def send_worker_config(self, worker_config: str) -> None:
        self._broadcast(pb.LeaderMessage(worker_config=worker_config))

    def wait_until_ready(self) -> None:
        """Waits until every follower has loaded and compiled, since a collective could time out on one that hasn't."""
        self._wait(lambda: self._ready == self._ranks, None)

    def stage_weights(self, source: str) -> None:
        """Asks the followers to stage new weights. `check_weights` or `drop_weights` must follow."""
        with self._changed:
            self._weights.clear()
        self._broadcast(pb.LeaderMessage(stage_weights=source))

    def check_weights(self, fingerprint: str) -> None:
        """Waits for every follower to open or stage its weights, and raises unless they are the leader's."""
        for rank, weights in sorted(self._wait_for_weights().items()):
            if weights.problem:
                kind = InputError if weights.bad_input else SpectreError
                raise kind(f"on the host of rank {rank}: {weights.problem}")
            if weights.fingerprint != fingerprint:
                raise InputError(
                    f"the host of rank {rank} has other weights than the leader, though their configs are the same"
                )

    def drop_weights(self) -> None:
        self._wait_for_weights()
        self._broadcast(pb.LeaderMessage(drop_weights=True))

    def announce(self, calls: Sequence[Call]) -> None:
        """Sends a step's device calls to every follower, in one message unless their buffers are very large."""
        encoded: list[pb.Call] = []
        size = 0
        for call in calls:
            if encoded and size + call.buffer.nbytes > _MESSAGE_BYTES:
                self._broadcast(pb.LeaderMessage(calls=pb.Calls(calls=encoded)))
                encoded, size = [], 0
            encoded.append(pb.Call(program=call.program, bucket=call.bucket, buffer=call.buffer.tobytes()))
            size += call.buffer.nbytes
        self._broadcast(pb.LeaderMessage(calls=pb.Calls(calls=encoded)))

    def on_failure(self, callback: Callable[[SpectreError], None]) -> None:
        """Registers a callback for the loss of a host. It runs on another thread, or at once if one is lost already."""
        with self._changed:
            self._on_failure = callback
            if self._failure:
                callback(self._failure)

    def close(self, error: BaseException | None = None) -> None:
        """Tells the followers to exit: cleanly, or with the leader's `error`."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
            reason = f"the leader failed: {error}" if isinstance(error, Exception) else "the leader was interrupted"
            self._broadcast(pb.LeaderMessage(failure=reason) if error else pb.LeaderMessage(stop=True))
        # A follower that misses its stop exits with an error. After a failure it would do so anyway.
        self._server.stop(grace=2 if error or self._failure else wire.PING_TIMEOUT_SECONDS).wait()

    def _wait(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        with self._changed:
            held = self._changed.wait_for(lambda: bool(self._failure) or condition(), seconds)
            if self._failure:
                raise self._failure
            return held

    def _wait_for_weights(self) -> dict[int, pb.Weights]:
        self._wait(lambda: self._closing or self._weights.keys() == self._ranks, None)
        if self._closing:
            raise SpectreError("the engine has been shut down")
        return self._weights

    def _broadcast(self, message: pb.LeaderMessage) -> None:
        for outbox in self._outboxes.values():
            outbox.put(message)

    def _fail(self, reason: str) -> None:
        with self._changed:
            if not self._failure and not self._closing:
                self._failure = SpectreError(reason)
                self._broadcast(pb.LeaderMessage(failure=reason))
                self._changed.notify_all()
                self._on_failure(self._failure)

    def Follow(
        self, messages: Iterator[pb.FollowerMessage], context: grpc.ServicerContext
    ) -> Iterator[pb.LeaderMessage]:
        deadline = threading.Timer(HANDSHAKE_SECONDS, context.cancel)
        deadline.daemon = True
        deadline.start()
        try:
            join = next(messages, pb.FollowerMessage()).join
            is_ours = not self._token or (yield from _exchange_proofs(self._token, join, messages))
        except grpc.RpcError:
            return
        finally:
            deadline.cancel()
        if not is_ours:  # A stranger learns nothing of the job, and can't end it.
            logger.warning("turned away a host at %s, which lacks this one's --dist-token or API key", context.peer())
            yield pb.LeaderMessage(failure="the leader refused this host: it needs the same --dist-token or API key")
            return
        outbox: queue.SimpleQueue[pb.LeaderMessage] = queue.SimpleQueue()
        try:
            self._admit(join, outbox)
            threading.Thread(target=self._listen, args=(join.rank, messages), daemon=True).start()
        except InputError as error:
            outbox.put(pb.LeaderMessage(failure=str(error)))
        while True:
            yield (message := outbox.get())
            if message.WhichOneof("kind") in ("stop", "failure"):
                return

    def _admit(self, join: pb.Join, outbox: queue.SimpleQueue[pb.LeaderMessage]) -> None:
        with self._changed:
            if self._closing or self._outboxes.keys() == self._ranks:  # A stray host doesn't end a running job.
                raise InputError("the leader has all of its hosts already")
            problems = [
                f"the host of rank {join.rank} has {name} {join.terms.get(name)}, but the leader has {value}"
                for name, value in self._terms.items()
                if join.terms.get(name) != value
            ]
            if join.rank not in self._ranks - self._outboxes.keys():
                problems.append(f"two hosts have --node-rank {join.rank}")
            if join.nonce and not self._token:
                problems.append(f"the host of rank {join.rank} has a --dist-token or API key, but the leader has none")
            if problems:
                self._fail(problems[0])
            if self._failure:
                raise InputError(str(self._failure))
            self.draft_models[join.rank] = join.draft_model
            self._outboxes[join.rank] = outbox
            self._changed.notify_all()

    def _listen(self, rank: int, messages: Iterator[pb.FollowerMessage]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for message in messages:
                if message.failure:
                    self._fail(f"the host of rank {rank} failed: {message.failure}")
                    continue
                with self._changed:
                    if message.ready:
                        self._ready.add(rank)
                    else:
                        self._weights[rank] = message.weights
                    self._changed.notify_all()
        self._fail(f"lost the host of rank {rank}")


def _exchange_proofs(
    token: str, join: pb.Join, messages: Iterator[pb.FollowerMessage]
) -> Generator[pb.LeaderMessage, None, bool]:
    """Returns whether the follower has the token. It proves that first, so a stranger gets no proof to guess from."""
    if not join.nonce:
        return False
    challenge = new_nonce()
    yield pb.LeaderMessage(challenge=challenge)
    answer = next(messages, pb.FollowerMessage()).proof
    if not hmac.compare_digest(answer, proof(token, "follower", join.nonce, challenge)):
        return False
    yield pb.LeaderMessage(proof=proof(token, "leader", join.nonce, challenge))
    return True
