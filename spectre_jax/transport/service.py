"""The drafter's end of the link to its targets: the gRPC service."""

import concurrent.futures
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from spectre_jax.core.draft_messages import DraftReply, DraftRequest
from spectre_jax.core.errors import InputError
from spectre_jax.transport import drafter_pb2 as pb
from spectre_jax.transport import drafter_pb2_grpc, wire
from spectre_jax.transport.access import DraftAddress
from spectre_jax.transport.ports import host_port
from spectre_jax.transport.security import has_token

_MAX_TARGETS = 64
_SPARE_THREADS = 8  # for health checks, and for turning targets away


class DraftBackend(Protocol):
    """The engine behind the service. It is called from gRPC's threads, with a `target` number for each stream."""

    def draft(self, target: int, request: DraftRequest, reply: Callable[[DraftReply], None]) -> None: ...

    def forget(self, target: int) -> None: ...


class DraftServer(drafter_pb2_grpc.DrafterServicer):
    def __init__(
        self,
        backend: DraftBackend,
        fingerprint: str,
        context_length: int,
        address: DraftAddress,
        *,
        token: str | None = None,
        tls: grpc.ServerCredentials | None = None,
    ) -> None:
        """Starts listening. With port 0 it takes any free port, which `self.port` then gives."""
        self._backend = backend
        self._fingerprint = fingerprint
        self._context_length = context_length
        self._token = token
        self._targets = itertools.count()
        self._free_streams = threading.Semaphore(_MAX_TARGETS)
        self._server = wire.new_server(_MAX_TARGETS + _SPARE_THREADS, "spectre-draft")
        drafter_pb2_grpc.add_DrafterServicer_to_server(self, self._server)
        self._health = health.HealthServicer()
        self._health.set(pb.DESCRIPTOR.services_by_name["Drafter"].full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        where = address if isinstance(address, str) else host_port(*address)
        try:
            self.port = self._server.add_secure_port(where, tls) if tls else self._server.add_insecure_port(where)
        except RuntimeError as error:
            raise InputError(f"cannot listen on {where}: the draft port is in use") from error
        self._server.start()

    def close(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(grace=None).wait()

    def Draft(self, messages: Iterator[pb.TargetMessage], context: grpc.ServicerContext) -> Iterator[pb.DrafterMessage]:
        """Serves one target's stream, if the target has the token and there is room for it."""
        if self._token and not has_token(context.invocation_metadata(), self._token):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "it needs its token or its API key, as --draft-token")
        if not self._free_streams.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"it has {_MAX_TARGETS} targets already")
        try:
            yield from self._serve(messages, context)
        finally:
            self._free_streams.release()

    def _serve(
        self, messages: Iterator[pb.TargetMessage], context: grpc.ServicerContext
    ) -> Iterator[pb.DrafterMessage]:
        if refusal := self._refusal(next(messages, pb.TargetMessage()).hello):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        yield pb.DrafterMessage(welcome=pb.Welcome(context_length=self._context_length))

        target = next(self._targets)
        ended: concurrent.futures.Future[DraftReply] = concurrent.futures.Future()
        if not context.add_callback(lambda: ended.set_exception(EOFError())):
            return
        try:
            for message in messages:
                request = wire.decode_request(message.order)
                reply: concurrent.futures.Future[DraftReply] = concurrent.futures.Future()
                self._backend.draft(target, request, reply.set_result)
                if request.jobs:
                    concurrent.futures.wait([reply, ended], return_when=concurrent.futures.FIRST_COMPLETED)
                    if ended.done():
                        return
                    yield pb.DrafterMessage(reply=wire.encode_reply(reply.result()))
        except InputError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except grpc.RpcError:
            return  # The target has gone.
        finally:
            self._backend.forget(target)

    def _refusal(self, hello: pb.Hello) -> str | None:
        if hello.protocol_version != wire.PROTOCOL_VERSION:
            return f"the drafter speaks protocol {wire.PROTOCOL_VERSION}, and the target {hello.protocol_version}"
        if hello.tokenizer_fingerprint != self._fingerprint:
            return "their tokenizers differ; a drafter must share its target's vocabulary"
        return None
