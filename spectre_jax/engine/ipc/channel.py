"""Carries messages between two of our own processes, over a socket pair.

Messages are pickled, which is safe only because nobody else can reach the socket.
"""

import collections
import contextlib
import dataclasses
import operator
import pickle
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

from spectre_jax.core.request import EngineOutput

_LENGTH = struct.Struct("<Q")
_output_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(EngineOutput)))


class Channel:
    """One end of the pair. Any thread may send, and one receives. `send` never waits for the peer."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._backlog = collections.deque[bytes]()  # what the socket had no room for; the first is being written
        self._changed = threading.Condition()
        self._closed = False
        threading.Thread(target=self._write_backlog, name="spectre-channel", daemon=True).start()

    def send(self, message: object) -> None:
        """Sends a message, or drops it if the peer has gone. It is for the receiving thread to notice that."""
        payload = encode(message)
        data = _LENGTH.pack(len(payload)) + payload
        with self._changed:
            if self._closed:
                return
            if not self._backlog:  # Written from here, since waking another thread would cost the engine its GIL.
                try:
                    data = data[self._socket.send(data, socket.MSG_DONTWAIT) :]
                except BlockingIOError:
                    pass
                except OSError:
                    return
            if data:
                self._backlog.append(data)
                self._changed.notify()

    def __iter__(self) -> Iterator[Any]:
        """Yields the peer's messages, until either side closes or the peer dies."""
        with contextlib.suppress(OSError), self._socket.makefile("rb") as stream:
            while len(header := stream.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(header)
                payload = stream.read(length)
                if len(payload) < length:
                    return
                yield decode(payload)

    def close(self) -> None:
        """Closes the socket, and drops whatever has not been written yet."""
        with self._changed:
            self._closed = True
            self._changed.notify()
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # Wakes the threads that wait on it.
            self._socket.close()

    def _write_backlog(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog or self._closed)
                if self._closed:
                    return
                data = self._backlog[0]
            with contextlib.suppress(OSError):
                self._socket.sendall(data)
            with self._changed:
                self._backlog.popleft()


def encode(message: object) -> bytes:
    """Pickles a message. A step's outputs go as plain tuples, which is several times faster than dataclasses."""
    if isinstance(message, list):
        message = list(map(_output_fields, message))
    return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)


def decode(payload: bytes) -> Any:
    message = pickle.loads(payload)
    return [EngineOutput(*fields) for fields in message] if isinstance(message, list) else message
