"""A simulated clock for code that blocks. Each process is a greenlet, and they run one at a time in order of time."""

import collections
import heapq
import itertools
import math
from collections.abc import Callable
from typing import Generic, TypeVar

import greenlet

Item = TypeVar("Item")


class World:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._ties = itertools.count()
        self._main = greenlet.getcurrent()
        self._main_is_awake = True
        self._processes: list[greenlet.greenlet] = []

    def clock(self) -> float:
        return self.now

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.at(self.now + seconds, action)

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._ties), action))

    def spawn(self, process: Callable[[], None]) -> None:
        self._processes.append(greenlet.greenlet(process, self._main))
        self.after(0, self._processes[-1].switch)

    def sleep(self, seconds: float) -> None:
        self.sleep_until(self.now + seconds)

    def sleep_until(self, time: float) -> None:
        self.at(time, self.waker())
        self.suspend()

    def waker(self) -> Callable[[], object]:
        """Returns the action that resumes the calling process."""
        process = greenlet.getcurrent()
        return self._wake_main if process is self._main else process.switch

    def suspend(self) -> None:
        """Stops the calling process until its waker is called. The main process runs the others meanwhile."""
        if greenlet.getcurrent() is self._main:
            self._main_is_awake = False
            self.run(until=lambda: self._main_is_awake)
        else:
            self._main.switch()

    def _wake_main(self) -> None:
        self._main_is_awake = True

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, action = heapq.heappop(self._events)
            action()

    def close(self) -> None:
        """Ends the processes. The garbage collector can't free one that is suspended."""
        for process in self._processes:
            process.throw()


class Mailbox(Generic[Item]):
    """A queue with one reader, whose items arrive after a simulated delay."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._items = collections.deque[Item]()
        self._reader: Callable[[], object] | None = None
        self._waits = 0

    def put(self, item: Item, delay: float = 0.0) -> None:
        def arrive() -> None:
            self._items.append(item)
            self._wake(self._waits)

        self._world.after(delay, arrive)

    def get(self, timeout: float = math.inf) -> Item | None:
        if not self._items and timeout > 0:
            self._reader, self._waits = self._world.waker(), self._waits + 1
            if timeout < math.inf:
                wait = self._waits
                self._world.after(timeout, lambda: self._wake(wait))
            self._world.suspend()
        return self._items.popleft() if self._items else None

    def _wake(self, wait: int) -> None:
        if self._reader is not None and wait == self._waits:
            reader, self._reader = self._reader, None
            reader()
