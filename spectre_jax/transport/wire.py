"""What both ends of a gRPC link agree on: the connection's settings, and the protobuf form of draft messages."""

import concurrent.futures
import contextlib
import dataclasses
import math
from typing import Any

import grpc

from spectre_jax.core.draft_messages import MAX_WIDTH, DraftJob, DraftReply, DraftRequest, Growth
from spectre_jax.core.errors import check_int
from spectre_jax.core.params import SamplingParams, salt_digest
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.tree import MAX_SENT, TokenTree
from spectre_jax.transport import drafter_pb2 as pb

PROTOCOL_VERSION = 1

# The sampling options that a drafter gets: those that have a field of the same name in `pb.Sampling`.
# The seed is not among them, since the one that is sent has been drawn already if the request gave none.
_FIELDS = pb.Sampling.DESCRIPTOR.fields_by_name
_OPTIONS = [each.name for each in dataclasses.fields(SamplingParams) if each.name in _FIELDS and each.name != "seed"]
_OPTIONAL = frozenset(name for name in _OPTIONS if _FIELDS[name].has_presence)

# Both ends ping, so that a peer which vanishes without closing its socket is noticed.
PING_TIMEOUT_SECONDS = 20
_CHANNEL_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.max_receive_message_length", 64 << 20),
]
# By default, two servers could silently share a port.
SERVER_OPTIONS = [*_CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)]
# A channel shares no connection, or gRPC's back-off would add to ours. Prompts must not pass through a proxy.
CLIENT_OPTIONS = [*_CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


def new_server(threads: int, thread_name: str) -> grpc.Server:
    return grpc.server(concurrent.futures.ThreadPoolExecutor(threads, thread_name), options=SERVER_OPTIONS)


def open_channel(address: str, tls: grpc.ChannelCredentials | None = None) -> grpc.Channel:
    return grpc.secure_channel(address, tls, CLIENT_OPTIONS) if tls else grpc.insecure_channel(address, CLIENT_OPTIONS)


def encode_request(request: DraftRequest) -> pb.Order:
    growth = pb.Growth(**vars(request.growth)) if request.growth else None
    encoded = pb.Order(round_id=request.round_id, released=request.released, growth=growth)
    add_job = encoded.jobs.add
    for job in request.jobs:
        sampling = _sampling_fields(job.sampling) if job.sampling else None
        add_job(request_id=job.request_id, keep=job.keep, tokens=job.tokens, steps=job.steps, sampling=sampling)
    return encoded


def decode_request(message: pb.Order) -> DraftRequest:
    """Raises InputError for sampling options that are out of range."""
    jobs = []
    for job in message.jobs:
        sampling = None if job.keep else _decode_sampling(job.sampling)
        jobs.append(DraftJob(job.request_id, job.keep, list(job.tokens), job.steps, sampling))
    growth = _decode_growth(message.growth) if message.HasField("growth") else None
    return DraftRequest(message.round_id, jobs, list(message.released), growth)


def encode_reply(reply: DraftReply) -> pb.Reply:
    drafts = [
        pb.Tree(request_id=key, tokens=tree.tokens, parents=tree.parents, chances=tree.probs)
        for key, tree in reply.drafts.items()
    ]
    fields: dict[str, Any] = {**vars(reply), "drafts": drafts, "lost": sorted(reply.lost)}
    return pb.Reply(**fields)


def decode_reply(reply: pb.Reply) -> DraftReply:
    """A malformed tree is dropped, as if the drafter had sent none."""
    drafts = {}
    for tree in reply.drafts:
        with contextlib.suppress(ValueError):
            tokens, parents, probs = tree.tokens[:MAX_SENT], tree.parents[:MAX_SENT], tree.chances[:MAX_SENT]
            drafts[tree.request_id] = TokenTree(tuple(tokens), tuple(parents), tuple(probs))
    times = (reply.drafting_seconds, reply.reading_seconds)
    return DraftReply(reply.round_id, drafts, frozenset(reply.lost), reply.steps, *times, reply.refused, reply.load)


def _decode_growth(growth: pb.Growth) -> Growth:
    seconds = growth.seconds if growth.HasField("seconds") else math.inf
    return Growth(min(max(growth.width, 1), MAX_WIDTH), growth.least_steps, seconds, growth.floor)


def _sampling_fields(sampling: SamplingMetadata) -> dict[str, Any]:
    params = sampling.params
    fields = {"seed": sampling.seed, "skipped": sampling.skipped, "salt_digest": salt_digest(params)}
    for name in _OPTIONS:
        fields[name] = getattr(params, name)
    fields["top_k"] = max(params.top_k, 0)  # The field is unsigned, and 0 means what -1 does.
    return fields


def _decode_sampling(sampling: pb.Sampling) -> SamplingMetadata:
    """Checks the options as a user's are checked. An optional field that is absent leaves the option's default."""
    options = {name: getattr(sampling, name) for name in _OPTIONS if name not in _OPTIONAL or sampling.HasField(name)}
    params = SamplingParams(cache_salt=sampling.salt_digest.hex() or None, **options)
    check_int("skipped", sampling.skipped, 0, 2**30)
    return SamplingMetadata(params, sampling.seed, skipped=sampling.skipped)
