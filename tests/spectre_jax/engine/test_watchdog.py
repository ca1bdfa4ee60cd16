"""A step that never ends fails the requests, where the server would otherwise look well for ever."""

import contextlib
import queue
import threading
from unittest import mock

from spectre_jax.core.errors import StuckError
from spectre_jax.engine.loop import EngineLoop


def test_a_stuck_step_stops_the_loop_and_the_log_says_where(caplog):
    released, errors = threading.Event(), queue.SimpleQueue()

    def stuck_in_a_collective():
        released.wait()

    engine = mock.Mock(busy=False, step=stuck_in_a_collective)
    with contextlib.closing(EngineLoop(engine, watchdog_seconds=0.05)) as loop:
        loop.on_stop = errors.put
        loop.submit([])
        error = errors.get(timeout=60)
        loop.join()
    released.set()  # Neither `join` nor `close` has waited for the step.
    assert isinstance(error, StuckError)
    assert "--watchdog-timeout" in str(error)
    assert "stuck_in_a_collective" in caplog.text


def test_steps_that_end_and_an_idle_engine_are_not_stuck():
    looks = threading.Semaphore(0)
    with contextlib.closing(EngineLoop(mock.Mock(busy=False), watchdog_seconds=0.01)) as loop:
        watchdog, wait = loop._watchdog, loop._watchdog._closed.wait

        def look(seconds):
            if watchdog.step is not None:
                watchdog.step += 1
            looks.release()
            return wait(seconds)

        watchdog._closed.wait = look
        for watchdog.step in (None, 0):
            assert all(looks.acquire(timeout=60) for _ in range(30))
        assert loop.error is None
