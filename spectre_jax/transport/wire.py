"""What both ends of a gRPC link agree on: the connection's settings, and the protobuf form of draft messages."""

import concurrent.futures
import contextlib
import math

import grpc

from spectre_jax.core.draft_messages import MAX_WIDTH, DraftJob, DraftReply, DraftRequest, Growth
from spectre_jax.core.errors import check_int
from spectre_jax.core.params import SamplingParams, salt_digest
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.tree import MAX_SENT, TokenTree
from spectre_jax.transport import drafter_pb2 as pb

PROTOCOL_VERSION = 1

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


def new_server(threads: int, thread_name: str) -> grpc.Server:
    options = [*_CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)]  # By default, two servers could silently share a port.
    return grpc.server(concurrent.futures.ThreadPoolExecutor(threads, thread_name), options=options)


def open_channel(address: str, tls: grpc.ChannelCredentials | None = None) -> grpc.Channel:
    # A channel shares no connection, or gRPC's back-off would add to ours. Prompts must not pass through a proxy.
    options = [*_CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.secure_channel(address, tls, options) if tls else grpc.insecure_channel(address, options)


def encode_request(order: DraftRequest) -> pb.Order:
    growth = pb.Growth(**vars(order.growth)) if order.growth else None
    encoded = pb.Order(round_id=order.round_id, released=order.released, growth=growth)
    add_job = encoded.jobs.add
    for job in order.jobs:
        added = add_job(request_id=job.request_id, keep=job.keep, tokens=job.tokens, steps=job.steps)
        if job.sampling:
            added.sampling.CopyFrom(_sampling(job.sampling))
    return encoded


def decode_request(order: pb.Order) -> DraftRequest:
    """Raises InputError for sampling options that are out of range."""
    jobs = [
        DraftJob(job.request_id, job.keep, list(job.tokens), job.steps, None if job.keep else _sampler(job.sampling))
        for job in order.jobs
    ]
    return DraftRequest(
        order.round_id, jobs, list(order.released), _growth(order.growth) if order.HasField("growth") else None
    )


def encode_reply(reply: DraftReply) -> pb.Reply:
    return pb.Reply(
        round_id=reply.round_id,
        drafts=[
            pb.Tree(request_id=key, tokens=tree.tokens, parents=tree.parents, chances=tree.probs)
            for key, tree in reply.drafts.items()
        ],
        lost=sorted(reply.lost),
        steps=reply.steps,
        drafting_seconds=reply.drafting_seconds,
        reading_seconds=reply.reading_seconds,
        refused=reply.refused,
        load=reply.load,
    )


def decode_reply(reply: pb.Reply) -> DraftReply:
    """A malformed tree is dropped, as if the drafter had sent none."""
    drafts = {}
    for tree in reply.drafts:
        with contextlib.suppress(ValueError):
            tokens, parents, probs = tree.tokens[:MAX_SENT], tree.parents[:MAX_SENT], tree.chances[:MAX_SENT]
            drafts[tree.request_id] = TokenTree(tuple(tokens), tuple(parents), tuple(probs))
    return DraftReply(
        reply.round_id,
        drafts,
        frozenset(reply.lost),
        reply.steps,
        reply.drafting_seconds,
        reply.reading_seconds,
        reply.refused,
        reply.load,
    )


def _growth(growth: pb.Growth) -> Growth:
    seconds = growth.seconds if growth.HasField("seconds") else math.inf
    return Growth(min(max(growth.width, 1), MAX_WIDTH), growth.least_steps, seconds, growth.floor)


def _sampling(sampling: SamplingMetadata) -> pb.Sampling:
    p = sampling.params
    return pb.Sampling(
        seed=sampling.seed,
        temperature=p.temperature,
        top_k=max(p.top_k, 0),
        top_p=p.top_p,
        min_p=p.min_p,
        skipped=sampling.skipped,
        salt_digest=salt_digest(p),
    )


def _sampler(sampling: pb.Sampling) -> SamplingMetadata:
    top_p = sampling.top_p if sampling.HasField("top_p") else 1.0
    params = SamplingParams(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=top_p,
        min_p=sampling.min_p,
        cache_salt=sampling.salt_digest.hex() or None,
    )
    check_int("skipped", sampling.skipped, 0, 2**30)
    return SamplingMetadata(params, sampling.seed, skipped=sampling.skipped)
