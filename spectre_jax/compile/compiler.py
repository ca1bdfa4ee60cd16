"""Compiles every program ahead of time. Serving calls only these executables, so it cannot compile."""

import concurrent.futures
import contextlib
import gc
import importlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from spectre_jax import logs
from spectre_jax.compile.program_cache import ProgramCache
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.loading import LocalModel
from spectre_jax.platform.host import cores
from spectre_jax.runner.lowerings import Key, Lowering, for_any_pool, lowerings_for

__all__ = ["Compilation", "Key", "compile_programs", "lowerings_for"]

_MOST_THREADS = 8  # Each may take gigabytes of the host's memory.
_WHOLE_MODELS = ("draft", "local_draft", "forward", "local_extend")  # the slowest to compile, so they start first
_TRACING = threading.Lock()  # It holds the GIL anyway, and this way a block that programs share is traced once.
_LIBTPU = threading.Lock()  # It has crashed when two threads compiled at once.


class Compilation:
    """Compiles on threads of its own, or loads from the cache, while the caller does something else."""

    def __init__(
        self,
        model: Decoder,
        config: SchedulerConfig,
        local: LocalModel | None = None,
        keys: Iterable[Key] | None = None,
    ) -> None:
        """The models' parameters may be abstract. Without `keys`, it is every program that the engine needs."""
        runtime, lowerings = model.runtime, lowerings_for(model, config, local)
        models = [(each.config, each.runtime) for each in (model, local) if each is not None]
        self._description = repr((models, for_any_pool(config)))
        self._cache = ProgramCache(list(runtime.mesh.devices.flat))
        self._compiling = _LIBTPU if runtime.platform == "tpu" else contextlib.nullcontext()
        if runtime.platform == "gpu":
            _register_gpu_kernels()
        self._threads = concurrent.futures.ThreadPoolExecutor(min(cores(), _MOST_THREADS), "spectre-compile")
        ordered = sorted(lowerings if keys is None else keys, key=lambda key: key[0] not in _WHOLE_MODELS)
        self._futures = {key: self._threads.submit(self._program, key, lowerings[key]) for key in ordered}

    def result(self, *, progress: bool = False) -> dict[Key, Any]:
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

    def _program(self, key: Key, lowering: Lowering) -> Any:
        name = self._cache.name((self._description, key, lowering.shapes, lowering.options))
        with self._compiling:
            program = self._cache.load(name)
        if program is None:
            with _TRACING, _without_collections():
                lowered = lowering()
            with self._compiling:
                program = self._cache.compile(name, lowered, lowering.options)
        return program


def compile_programs(
    model: Decoder, config: SchedulerConfig, local: LocalModel | None = None, *, progress: bool = False
) -> dict[Key, Any]:
    return Compilation(model, config, local).result(progress=progress)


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


def _register_gpu_kernels() -> None:
    """Importing these registers the calls that launch their kernels. A program from the cache would import neither."""
    for backend in ("triton", "mosaic_gpu"):
        with contextlib.suppress(ImportError):  # Then no program has such a kernel.
            importlib.import_module(f"jax.experimental.pallas.{backend}")
