"""Recent answers of the Responses API, for `previous_response_id`."""

import collections
import threading
from typing import NamedTuple

from spectre_jax.server.errors import HttpError

MAX_STORED_BYTES = 128 * 2**20


class Key(NamedTuple):
    """Under another salt, a response is as absent as one that never was."""

    id: str
    salt: str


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
        self._stored = collections.OrderedDict[Key, Stored]()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Key) -> Stored:
        with self._lock:
            if key not in self._stored:
                absent = f"the response {key.id} is not stored here, or has another cache_salt"
                raise HttpError(404, f"{absent}: send the whole conversation as input")
            self._stored.move_to_end(key)
            return self._stored[key]

    def put(self, key: Key, stored: Stored) -> None:
        with self._lock:
            self._remove(key)
            self._stored[key] = stored
            self._size += stored.size
            while self._size > MAX_STORED_BYTES:
                self._remove(next(iter(self._stored)))

    def delete(self, key: Key) -> None:
        self.get(key)
        with self._lock:
            self._remove(key)

    def _remove(self, key: Key) -> None:
        if stored := self._stored.pop(key, None):
            self._size -= stored.size
