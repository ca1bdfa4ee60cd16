"""A check goes on after a part that raises, aborts, spoils its process or hangs."""

import os
import resource
import time
from multiprocessing.connection import Connection
from unittest import mock

from spectre_jax.tools.check.supervisor import supervise


def abort():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"illegal address\n")
    os.abort()


def eventful(run):
    spoilt = []
    run.confirm_usable = lambda: 1 / (not spoilt)
    run.say("start")
    first = run.part("first", os.getpid)
    run.part("raises", lambda: int("x"))
    run.say(f"same process: {run.part('second', os.getpid) == first}")
    os.write(2, b"an earlier warning\n")
    run.part("aborts", abort)
    third = run.part("third", os.getpid)
    run.part("spoils", lambda: spoilt.append(True) or 1 / 0)
    run.say(f"processes: {len({first, third, run.part('fourth', os.getpid)})}")


def hangs(run):
    run.part("hangs", lambda: time.sleep(1000))
    run.say("after")


def breaks_between_parts(run):
    run.part("first", int)
    raise KeyError("lost")


def follow(script, seconds=1000, part_seconds=1000):
    lines = []
    return supervise(script, lines.append, seconds=seconds, part_seconds=part_seconds), lines


def test_every_failure_is_listed_and_nothing_is_run_or_said_twice():
    failures, lines = follow(eventful)
    assert failures == {
        "raises": "ValueError: invalid literal for int() with base 10: 'x'",
        "aborts": "its process ended on SIGABRT\nillegal address",
        "spoils": "ZeroDivisionError: division by zero",
    }
    assert [line for line in lines if "FAILED" not in line] == ["start", "same process: True", "processes: 3"]


def test_part_that_hangs_is_ended_and_the_rest_is_run():
    receive, events = Connection.recv, [None]

    def record(connection):
        events.append(receive(connection))
        return events[-1]

    def poll(_connection, seconds):
        """Times out at once while the part hangs, and never otherwise."""
        assert seconds == 8
        return events.pop() != ("begun", "hangs") if events else True

    with mock.patch.object(Connection, "recv", record), mock.patch.object(Connection, "poll", poll):
        failures, lines = follow(hangs, part_seconds=8)
    assert (failures, lines[-1]) == ({"hangs": "it had not ended after 8 s"}, "after")


def test_check_ends_when_its_time_is_up():
    failures, lines = follow(hangs, seconds=0)
    assert len(failures) == len(lines) == 1
    assert "the time was up" in lines[0]


def test_failure_between_parts_ends_the_check():
    assert follow(breaks_between_parts)[0] == {"the check itself": "KeyError: 'lost'"}
