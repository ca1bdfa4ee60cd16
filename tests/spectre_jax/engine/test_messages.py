"""The client, the channel and the dispatcher that messages pass through."""

import concurrent.futures
import contextlib
import dataclasses
import socket
import threading
import unittest.mock

import numpy as np
import pytest

from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.core.logprob_table import LogprobTable
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import EngineOutput, Logprob, SamplingMetadata
from spectre_jax.engine.ipc.channel import Channel, decode, encode
from spectre_jax.engine.ipc.client import EngineClient
from spectre_jax.engine.ipc.dispatcher import Dispatcher
from spectre_jax.engine.ipc.messages import Failure, GetStatus, NewRequest
from tests.support.engines import eventually


def new_request(request_id, grammar_source=None):
    return NewRequest(request_id, [1, 2], SamplingMetadata(SamplingParams(), 0, 2), 10, grammar_source)


@contextlib.contextmanager
def channels():
    ours, theirs = socket.socketpair()
    with contextlib.closing(Channel(ours)) as first, contextlib.closing(Channel(theirs)) as second:
        yield first, second


@contextlib.contextmanager
def dispatching(load):
    """A client, and the stand-in for the loop behind it. `load` compiles grammars."""
    loop = unittest.mock.Mock(error=None)
    with contextlib.closing(Dispatcher(loop, unittest.mock.Mock(load=load), lambda: None, None)) as dispatcher:
        yield dispatcher.connect_in_process(), loop


def test_every_field_of_an_output_crosses():
    rows = np.array([[-0.5, 0, -0.25, -8], [-1, 0, -np.inf, -9]], np.float32).view(np.int32)
    rows[:, 1] = 2
    table = LogprobTable(rows, (7,))
    assert list(table) == [Logprob(-0.5, ((2, -0.25),), ((7, -8),)), Logprob(-1, (), ((7, -9),))]
    output = EngineOutput(1, [2, 3], "stop", InputError("why"), table, 4, 5, 6, table[1:], "second")
    assert all(getattr(output, field.name) for field in dataclasses.fields(output))
    outputs = [output, EngineOutput(7, [8])]
    assert repr(decode(encode(outputs))) == repr(outputs)


def test_sender_never_waits_for_a_peer_that_does_not_read():
    steps = [[EngineOutput(step, list(range(1000)))] for step in range(2000)]  # more than a socket's buffers hold
    with channels() as (engine, http):
        for outputs in steps:
            engine.send(outputs)
        received = iter(http)
        assert [next(received) for _ in steps] == steps


def test_messages_of_several_threads_arrive_whole_and_in_order():
    def send(thread):
        for count in range(50):
            sender.send((thread, count, bytes(count * 10_000)))

    with channels() as (sender, receiver), concurrent.futures.ThreadPoolExecutor(4) as pool:
        pool.map(send, range(4))
        received = iter(receiver)
        messages = [next(received) for _ in range(200)]
    for thread in range(4):
        assert [count for sender, count, _ in messages if sender == thread] == list(range(50))


def test_peer_that_dies_in_mid_message_ends_the_messages():
    with channels() as (sender, receiver):
        sender.send("whole")
        sender.send(bytes(2**24))
        sender.close()
        assert list(receiver) == ["whole"]
        receiver.send("dropped")


def test_event_loop_wakes_once_for_a_step():
    client, event_loop, received = EngineClient(lambda _: None), unittest.mock.Mock(), []
    for request_id in range(64):
        client.submit([new_request(request_id)], lambda output: received.append(output), event_loop)
    outputs = [EngineOutput(request_id, [5]) for request_id in range(64)]
    client.handle(outputs)
    (wake,) = event_loop.call_soon_threadsafe.call_args_list
    wake.args[0](*wake.args[1:])
    assert received == outputs


def test_failure_reaches_what_is_open_and_refuses_what_follows():
    client, received = EngineClient(lambda _: None), []
    client.submit([new_request(request_id) for request_id in range(3)], received.append)
    client.handle([EngineOutput(0, [5], "length")])
    client.abort(1)
    status = client.ask(GetStatus())
    client.handle(Failure(SpectreError("gone")))
    assert [(output.request_id, str(output.error)) for output in received] == [(0, "None"), (2, "gone")]
    assert str(status.exception(0)) == "gone"
    with pytest.raises(SpectreError, match="gone"):
        client.submit([new_request(3)], received.append)


def test_request_aborted_while_its_grammar_compiles_never_reaches_the_engine():
    compiling, finish = threading.Event(), threading.Event()

    def load(*_, **__):
        compiling.set()
        assert finish.wait(60)

    with dispatching(load) as (client, loop):
        client.submit([new_request(1, "grammar"), new_request(2, "grammar")], print)
        assert compiling.wait(60)
        client.submit([new_request(3)], print)
        client.abort(1)
        finish.set()
        eventually(lambda: loop.submit.call_count == 2)
    assert [[request.id for request in call.args[0]] for call in loop.submit.call_args_list] == [[3], [2]]


def test_grammar_that_fails_to_load_fails_only_its_request():
    with dispatching(unittest.mock.Mock(side_effect=KeyError("odd"))) as (client, loop):
        received = []
        client.submit([new_request(1, "grammar"), new_request(2)], received.append)
        (output,) = eventually(lambda: received)
    assert (output.request_id, "odd" in str(output.error), client.error) == (1, True, None)
    assert [request.id for request in loop.submit.call_args.args[0]] == [2]
