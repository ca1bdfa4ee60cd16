"""Makes sure that Ctrl-C and SIGTERM end the command.

Python raises KeyboardInterrupt wherever the main thread happens to be. A garbage collector's callback or a finalizer
drops it, and a library may swallow it or turn it into another error. So a signal is sent again until it is heeded.
"""

import _thread
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STATUS = 130

_RESEND_SECONDS = 0.01  # The main thread needs a moment to leave the place that dropped the interrupt.
_unheeded: list[int] = []  # the signals that have not yet ended the command


class _Interrupt(KeyboardInterrupt):
    def __del__(self) -> None:
        if _unheeded:
            _thread.start_new_thread(_resend, ())  # `threading` takes locks that the interrupted code may hold.


@contextlib.contextmanager
def guarding() -> Iterator[None]:
    """Ends the process at once on a signal, until `raise_from_now`. Afterwards the earlier handlers are back."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    report = sys.unraisablehook
    sys.unraisablehook = lambda dropped: None if dropped.exc_type is _Interrupt else report(dropped)
    _handle(signal.SIGINT, _exit)
    if os.getpid() == 1:  # A container's first process never gets a signal that it has no handler for.
        _handle(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        _unheeded.clear()
        sys.unraisablehook = report
        for number, handler in handlers.items():
            _handle(number, handler)


def raise_from_now(*, on_sigterm: bool) -> None:
    """Has Ctrl-C, and SIGTERM if asked, raise KeyboardInterrupt, so that the command can tidy up."""
    _handle(signal.SIGINT, _raise)
    if on_sigterm:
        _handle(signal.SIGTERM, _raise)


@contextlib.contextmanager
def heeding() -> Iterator[None]:
    """Ends the block on an interrupt, which then counts as dealt with."""
    try:
        yield
    except KeyboardInterrupt:
        _unheeded.clear()


def is_pending() -> bool:
    return bool(_unheeded)


def _handle(number: int, handler: Callable[[int, FrameType | None], Any] | int | None) -> None:
    # A shell has its background jobs ignore Ctrl-C.
    is_ignored = number == signal.SIGINT and signal.getsignal(number) == signal.SIG_IGN
    if not is_ignored and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


def _exit(number: int, _: FrameType | None) -> None:
    os._exit(128 + number)


def _raise(number: int, _: FrameType | None) -> None:
    _unheeded.append(number)
    raise _Interrupt


def _resend() -> None:
    time.sleep(_RESEND_SECONDS)
    if (main := threading.main_thread().ident) and (numbers := _unheeded.copy()):
        signal.pthread_kill(main, numbers[-1])
