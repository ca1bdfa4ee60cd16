"""A cache for slow work that several threads may ask for at once."""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Memo(Generic[_T]):
    """Keeps the results that were used last. Threads with one key wait for each other, and not for other keys."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._results = collections.OrderedDict[Hashable, _T]()
        self._turns = weakref.WeakValueDictionary[Hashable, threading.Semaphore]()
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._results

    def get(self, key: Hashable, make: Callable[[], _T]) -> _T:
        with self._lock:
            turn = self._turns.setdefault(key, threading.Semaphore())
        with turn:
            with self._lock:
                if key in self._results:
                    self._results.move_to_end(key)
                    return self._results[key]
            result = make()
            with self._lock:
                self._results[key] = result
                if len(self._results) > self._size:
                    self._results.popitem(last=False)
            return result
