"""The link between hosts, without JAX."""

import concurrent.futures
import contextlib
import ctypes
import itertools
import queue
import socket
import threading
import types

import grpc
import numpy as np
import pytest

from spectre_jax import SpectreError
from spectre_jax.core.batch import Call
from spectre_jax.transport import hosts_pb2 as pb
from spectre_jax.transport import wire
from spectre_jax.transport.follower_links import FollowerLinks
from spectre_jax.transport.hosts_pb2_grpc import LeaderStub, add_LeaderServicer_to_server
from spectre_jax.transport.leader_link import LeaderLink
from tests.support.processes import free_port_pair

pytestmark = pytest.mark.timeout(120)  # A follower that has lost its leader waits here for ever.

TERMS = {"--tp": "6"}


@pytest.fixture
def job():
    """A leader of three hosts, a way to join it, and the failures that followers are told of."""
    port, failures = free_port_pair(), queue.SimpleQueue()
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        contextlib.closing(FollowerLinks("127.0.0.1", port, 3, TERMS)) as followers,
    ):
        yield followers, lambda rank: pool.submit(LeaderLink, f"127.0.0.1:{port}", rank, TERMS, failures.put), failures


def test_every_follower_gets_the_calls_of_each_step_together_and_a_stray_host_is_turned_away(job):
    followers, join, failures = job
    joining = [join(2), join(1)]
    followers.wait_until_joined()
    with pytest.raises(SpectreError, match="has all of its hosts"):
        join(1).result()
    steps = [[("forward", bucket, list(range(-3, bucket - 3))) for bucket in range(count)] for count in range(12)]
    for step in steps:
        followers.announce([Call(program, bucket, np.array(buffer, np.int32)) for program, bucket, buffer in step])
    followers.close()
    for leader in joining:
        received = leader.result().calls()
        assert [[(call.program, call.bucket, call.buffer.tolist()) for call in step] for step in received] == steps
    assert failures.empty()


def test_step_that_is_larger_than_grpc_allows_a_message_arrives_whole_and_in_order(job):
    followers, join, failures = job
    joining = [join(1), join(2)]
    followers.wait_until_joined()
    followers.announce([Call("mask", bucket, np.full(1 << 20, bucket, np.int32)) for bucket in range(17)])  # 68 MiB
    for leader in joining:
        calls = itertools.islice(itertools.chain.from_iterable(leader.result().calls()), 17)
        assert [(call.bucket, call.buffer[-1]) for call in calls] == [(bucket, bucket) for bucket in range(17)]
    assert failures.empty()


@pytest.mark.slow
def test_leader_that_stalls_while_it_closes_still_stops_its_followers_cleanly(job):
    followers, join, failures = job
    joining = [join(1), join(2)]
    followers.wait_until_joined()
    for _ in range(2000):
        followers.announce([Call("forward", 1, np.zeros(1, np.int32))])
    # It keeps the GIL, as a full garbage collection does.
    threading.Timer(0.02, ctypes.PyDLL(None).sleep, [3]).start()
    followers.close()
    assert [len(list(leader.result().calls())) for leader in joining] == [2000, 2000]
    assert failures.empty()


def test_one_followers_failure_reaches_every_host(job):
    followers, join, failures = job
    joining = [join(1), join(2)]
    followers.wait_until_joined()
    joining[1].result().report("disk on fire")
    with pytest.raises(SpectreError, match="rank 2 failed: disk on fire"):
        followers.wait_until_ready()
    assert [str(failures.get(timeout=20)) for _ in joining] == ["the host of rank 2 failed: disk on fire"] * 2


def test_two_hosts_of_one_rank_end_the_job(job):
    followers, join, _ = job
    joining = [join(1), join(1)]
    for wait in (followers.wait_until_joined, *(leader.result for leader in joining)):
        with pytest.raises(SpectreError, match="two hosts have --node-rank 1"):
            wait()


def test_neither_side_waits_for_ever_for_the_other(job, monkeypatch):
    monkeypatch.setattr("spectre_jax.transport.leader_link._RETRY_SECONDS", 0.05)
    with pytest.raises(SpectreError, match="no host of rank 1, 2 joined"):
        job[0].wait_until_joined(seconds=0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(SpectreError, match="no leader answered"):
            LeaderLink(f"127.0.0.1:{silent.getsockname()[1]}", 1, TERMS, print, seconds=0.1)


@contextlib.contextmanager
def guarded(token="open-sesame"):
    """Yields a leader of two hosts that has a token, its address, and a way to join it."""
    port = free_port_pair()
    address = f"127.0.0.1:{port}"
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        contextlib.closing(FollowerLinks("127.0.0.1", port, 2, TERMS, token)) as followers,
    ):
        yield followers, address, lambda own, at=address: pool.submit(LeaderLink, at, 1, TERMS, print, token=own)


@contextlib.contextmanager
def posing_as_leader(answer):
    server = wire.new_server(2, "false-leader")
    add_LeaderServicer_to_server(types.SimpleNamespace(Follow=lambda messages, _: answer(messages)), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def test_host_without_the_token_gets_no_rank_and_does_not_end_the_job():
    with guarded() as (followers, _, join):
        for wrong in (None, "open"):
            with pytest.raises(SpectreError, match="refused this host: it needs the same --dist-token"):
                join(wrong).result()
        joining = join("open-sesame")
        followers.wait_until_joined()
        followers.announce([Call("forward", 7, np.zeros(1, np.int32))])
        followers.close()
        assert [call.bucket for (call,) in joining.result().calls()] == [7]


def test_token_that_only_the_follower_has_ends_both():
    with guarded(token=None) as (followers, _, join):
        for wait in (join("open-sesame").result, followers.wait_until_joined):
            with pytest.raises(SpectreError, match="but the leader has none"):
                wait()


@pytest.mark.parametrize("trick", ["no challenge", "the follower's own proof"])
def test_follower_obeys_no_false_leader_and_what_it_sent_opens_no_real_one(trick):
    heard = []

    def answer(messages):
        heard.append(next(messages))
        if trick != "no challenge":
            yield pb.LeaderMessage(challenge=b"x" * 32)
            heard.append(next(messages))
            yield pb.LeaderMessage(proof=heard[-1].proof)
        yield pb.LeaderMessage(all_joined=True)

    with guarded() as (_, address, join), posing_as_leader(answer) as false_address:
        with pytest.raises(SpectreError, match="lacks this host's --dist-token"):
            join("open-sesame", false_address).result()
        assert not any(b"open-sesame" in message.SerializeToString() for message in heard)
        with wire.open_channel(address) as channel:
            kinds = [message.WhichOneof("kind") for message in LeaderStub(channel).Follow(iter(heard))]
        assert kinds == ["challenge", "failure"]


def test_silent_stream_is_dropped(monkeypatch):
    monkeypatch.setattr("spectre_jax.transport.follower_links.HANDSHAKE_SECONDS", 0.05)
    silence = queue.SimpleQueue()
    with guarded() as (_, address, _), wire.open_channel(address) as channel:
        with pytest.raises(grpc.RpcError, match="CANCELLED"):
            list(LeaderStub(channel).Follow(iter(silence.get, None)))
        silence.put(None)
