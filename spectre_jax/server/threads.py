"""Work that would hold up the event loop. Each slow kind has threads of its own, so it delays only its like."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from spectre_jax.core.errors import InputError

_T = TypeVar("_T")
_LARGE_BODY_BYTES = 256 * 2**10
_large_bodies = ThreadPoolExecutor(2, "spectre-large-body")
_grammars = ThreadPoolExecutor(64, "spectre-grammar-check")  # They only wait for a child process.


async def parse_off_loop(body: bytes, work: Callable[[], _T]) -> _T:
    threads = _large_bodies if len(body) > _LARGE_BODY_BYTES else None
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, work)
    except RecursionError:
        raise InputError("the body is nested too deeply") from None


async def submit_off_loop(work: Callable[[], _T], *, tries_grammar: bool) -> _T:
    return await asyncio.get_running_loop().run_in_executor(_grammars if tries_grammar else None, work)
