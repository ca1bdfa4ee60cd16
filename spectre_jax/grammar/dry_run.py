"""Gives each new grammar a dry run in a child process, before the engine meets it.

A short grammar can overflow llguidance's stack, or take gigabytes or minutes, and a thread can survive none of that.
The child has a small stack, caps on its memory and time, and a low priority, and is killed when its client leaves.
A compiled grammar can't be sent to another process, so a schema that is known to be harmless is only translated there.
"""

import concurrent.futures
import contextlib
import json
import os
import resource
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

import llguidance

from spectre_jax.child_process import Child, start_python
from spectre_jax.core.errors import InputError, SpectreError, first_line
from spectre_jax.core.params import Constraint
from spectre_jax.grammar.plain_schema import is_plain
from spectre_jax.grammar.source import to_lark

MAX_SECONDS = 10  # of the child's CPU time, so that a busy machine fails no grammar
LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_MAX_MEMORY = 1 << 30  # of address space
_STACK_BYTES = 1792 << 10  # The engine's threads have 2 MiB at least.
# Several, so that a slow grammar doesn't hold up the others. The engine needs the other cores.
MAX_CHILDREN = max(1, min(4, (os.cpu_count() or 1) // 2))
_NICENESS = 10
_POLL_SECONDS = 0.02

_free_children = threading.Semaphore(MAX_CHILDREN)
_idle: list[Child] = []  # A child exits when its standard input closes, so none outlives us.


class DryRun(NamedTuple):
    source: str = ""  # in Lark
    error: str = ""  # why the grammar can't be followed


def try_grammar(constraint: Constraint, abandoned: Callable[[], bool]) -> DryRun:
    """Returns the grammar's source, or why it can't be followed. Raises SpectreError once `abandoned` is true."""
    with _free_children:
        _check_wanted(abandoned)
        child = _take_child()
        try:
            result = _ask(child, constraint, abandoned)
        except BaseException:
            child.kill()
            child.communicate()
            raise
        _idle.append(child)
    return result


def checked_matcher(tokenizer: llguidance.LLTokenizer, source: str, name: str) -> llguidance.LLMatcher:
    matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # Some faults show only now.
    if matcher.is_error():
        raise InputError(f"{name} is not one that we can follow: {reason(matcher)}")
    return matcher


def reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().strip().partition("\n")[0][:300]


def lower_priority(task: int) -> None:
    """Makes a process, or on Linux a thread, give way to the engine's steps."""
    os.setpriority(os.PRIO_PROCESS, task, min(19, os.nice(0) + _NICENESS))


def _check_wanted(abandoned: Callable[[], bool]) -> None:
    if abandoned():
        raise SpectreError("the client has left")


def _take_child() -> Child:
    with contextlib.suppress(IndexError):
        while (child := _idle.pop()).poll() is not None:
            child.communicate()
        return child
    child = start_python(
        *("-m", __name__),
        environment=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Each of NumPy's threads would take address space.
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,  # A crash here is the client's error, not the server's.
        process_group=0,  # Ctrl-C is for the parent. In a session of its own, Linux would ignore its low priority.
    )
    lower_priority(child.pid)  # from here, so as to cover its imports
    return child


def _ask(child: Child, constraint: Constraint, abandoned: Callable[[], bool]) -> DryRun:
    assert child.stdin
    assert child.stdout
    child.stdin.write(json.dumps([MAX_SECONDS, *constraint]).encode() + b"\n")
    child.stdin.flush()
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdout, selectors.EVENT_READ)
        while not selector.select(_POLL_SECONDS):
            _check_wanted(abandoned)
    if line := child.stdout.readline():
        return DryRun(**json.loads(line))
    if child.wait() == -signal.SIGPROF:
        return DryRun(error=f"{constraint.kind} takes more than {MAX_SECONDS} seconds to compile")
    if child.returncode > 0:
        raise SpectreError(f"the process that checks grammars failed with status {child.returncode}")
    return DryRun(error=f"{constraint.kind} is too deep or too large to compile")


def _answer_requests() -> None:
    tokenizer = llguidance.LLTokenizer("byte")
    for line in sys.stdin.buffer:
        seconds, *fields = json.loads(line)
        constraint = Constraint(*fields)
        signal.setitimer(signal.ITIMER_PROF, seconds)  # The signal ends the process.
        try:
            reply = {"source": to_lark(constraint)}
            if not (constraint.kind == "json_schema" and is_plain(constraint.text)):
                checked_matcher(tokenizer, reply["source"], constraint.kind)
        except InputError as error:
            reply = {"error": str(error)[:1000]}
        except BaseException as error:  # Python's own limits, or a panic in llguidance.
            reply = {"error": f"{constraint.kind} can't be compiled: {type(error).__name__} {first_line(error)}"}
        print(json.dumps(reply), flush=True)


def _main() -> None:
    for limit, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, _MAX_MEMORY)):
        with contextlib.suppress(ValueError, OSError):  # A lower limit holds already.
            resource.setrlimit(limit, (value, value))
    threading.stack_size(_STACK_BYTES)
    concurrent.futures.ThreadPoolExecutor(1).submit(_answer_requests).result()


if __name__ == "__main__":
    _main()
