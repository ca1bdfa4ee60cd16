"""Gives up on a client that has left, or has stopped reading its answer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.types import Message, Receive, Send


async def disconnection(receive: Receive) -> None:
    """Returns when the client has left. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


@contextlib.asynccontextmanager
async def stall_timeout(send: Send, seconds: float) -> AsyncIterator[Send]:
    """Raises `TimeoutError` if one call of the `send` that it gives takes `seconds`.

    `send` waits only while the connection's buffers are full, so a slow engine never counts as a stall.
    """
    async with asyncio.timeout(None) as timeout:
        with contextlib.closing(_Watchdog(send, seconds, timeout)) as watchdog:
            yield watchdog.send


class _Watchdog:
    """One timer for the whole answer: setting and cancelling one for each token costs as much as encoding it."""

    def __init__(self, send: Send, seconds: float, timeout: asyncio.Timeout) -> None:
        self._send = send
        self._seconds = seconds
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._sending_since: float | None = None
        self._timer = self._loop.call_later(seconds, self._check)

    async def send(self, message: Message) -> None:
        self._sending_since = self._loop.time()
        await self._send(message)
        self._sending_since = None

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        now = self._loop.time()
        deadline = self._seconds + (now if self._sending_since is None else self._sending_since)
        if deadline <= now:
            self._timeout.reschedule(now)
        else:
            self._timer = self._loop.call_at(deadline, self._check)
