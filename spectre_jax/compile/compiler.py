"""Compiles every program ahead of time. Serving calls only these executables, so it cannot compile."""

import concurrent.futures
import contextlib
import contextvars
import gc
import importlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from spectre_jax import logs
from spectre_jax.compile.program_cache import ProgramCache
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import is_absent
from spectre_jax.platform.host import cores

_MOST_THREADS = 8  # Each may take gigabytes of the host's memory.
_TRACING = threading.Lock()  # It holds the GIL anyway, and this way a block that programs share is traced once.
_LIBTPU = threading.Lock()  # It has crashed when two threads compiled at once for absent devices.
_KEPT: contextvars.ContextVar[dict[str, Any]] = contextvars.ContextVar("kept programs")


class Lowerable(Protocol):
    @property
    def options(self) -> dict[str, Any]:
        """Returns the compiler's options."""

    @property
    def description(self) -> object:
        """Returns what tells it apart from the other programs of its engine, without tracing."""

    def __call__(self) -> Any:
        """Traces and lowers it."""


class Compilation:
    """Compiles on threads of its own, or loads from the cache, while the caller does something else."""

    def __init__(self, runtime: RuntimeConfig, description: object, programs: Mapping[Any, Lowerable]) -> None:
        """The `repr` of `description` must settle all that the `programs` share. They start in the order given."""
        self._description = repr(description)
        self._cache = ProgramCache(list(runtime.mesh.devices.flat))
        self._kept = _KEPT.get({})
        takes_turns = runtime.platform == "tpu" and is_absent(runtime.mesh.devices.flat[0])
        self._compiling = _LIBTPU if takes_turns else contextlib.nullcontext()
        if runtime.platform == "gpu":
            # This registers the call that launches the kernels, and a program from the cache would not import it.
            with contextlib.suppress(ImportError):  # Then no program has such a kernel.
                importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        self._threads = concurrent.futures.ThreadPoolExecutor(min(cores(), _MOST_THREADS), "spectre-compile")
        self._futures = {key: self._threads.submit(self._program, each) for key, each in programs.items()}

    def result(self, *, progress: bool = False) -> dict[Any, Any]:
        programs = {}
        with (
            contextlib.closing(self),
            logs.progress("compiling", len(self._futures), "programs", shown=progress) as advance,
        ):
            for key, future in self._futures.items():
                programs[key] = future.result()
                advance(1)
        self._cache.prune()
        return programs

    def close(self) -> None:
        """Drops the programs that no thread has begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _program(self, lowering: Lowerable) -> Any:
        name = self._cache.name((self._description, lowering.description))
        with self._compiling:
            program = self._kept.get(name) or self._cache.load(name)
        if program is None:
            with _TRACING, _without_collections():
                lowered = lowering()
            with self._compiling:
                program = self._cache.compile(name, lowered, lowering.options)
        self._kept[name] = program
        return program


@contextlib.contextmanager
def compiling_once() -> Iterator[None]:
    """Lets the compilations that start in the block, all for one set of devices, share their programs in memory.

    It is for absent devices, whose programs the cache can't keep.
    """
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Tracing makes millions of objects, and would set off collections that each walk all of JAX."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
