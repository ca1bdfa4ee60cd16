"""Recent answers of the Responses API, for `previous_response_id`."""

import collections
import threading
from typing import NamedTuple

from spectre_jax.server.errors import HttpError

MAX_STORED_BYTES = 128 * 2**20


class Stored(NamedTuple):
    """Both are JSON text, which is smaller than objects and costs the garbage collector nothing."""

    response: str
    messages: str  # the conversation, up to and with this answer

    @property
    def size(self) -> int:
        return len(self.response) + len(self.messages)


class ResponseStore:
    """In memory. Those that have gone unused the longest make room. Any thread may use it."""

    def __init__(self) -> None:
        self._stored = collections.OrderedDict[str, Stored]()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, name: str) -> Stored:
        with self._lock:
            if name not in self._stored:
                raise HttpError(404, f"the response {name} is not stored here: send the whole conversation as input")
            self._stored.move_to_end(name)
            return self._stored[name]

    def put(self, name: str, stored: Stored) -> None:
        with self._lock:
            self._remove(name)
            self._stored[name] = stored
            self._size += stored.size
            while self._size > MAX_STORED_BYTES:
                self._remove(next(iter(self._stored)))

    def delete(self, name: str) -> None:
        self.get(name)
        with self._lock:
            self._remove(name)

    def _remove(self, name: str) -> None:
        if stored := self._stored.pop(name, None):
            self._size -= stored.size
