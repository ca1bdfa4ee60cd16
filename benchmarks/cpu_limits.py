"""The two limits of this CPU, on all the cores that the process may use: memory's bandwidth, and float32 arithmetic."""

import ctypes
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from kernels_pallas.cpu import library
from spectre_jax.platform.cpu import kernel_threads


class Limits:
    def __init__(self) -> None:
        sources = [Path(__file__).with_suffix(".c"), Path(library.__file__).with_name("threads.c")]
        with tempfile.TemporaryDirectory() as folder:
            library.build(sources, Path(folder, "limits.so"), library.supported()[0])
            self._loops = ctypes.CDLL(str(Path(folder, "limits.so")))
        self._loops.spectre_set_threads(kernel_threads())
        self._loops.read_memory.restype = self._loops.multiply.restype = ctypes.c_int64

    def bytes_per_second(self, buffers: Sequence[np.ndarray]) -> float:
        def read(buffer: np.ndarray) -> int:
            return self._loops.read_memory(buffer.ctypes, ctypes.c_int64(buffer.nbytes))

        return _best_rate(lambda: sum(map(read, buffers)))

    def flops_per_second(self) -> float:
        return _best_rate(lambda: self._loops.multiply(ctypes.c_int64(64 * kernel_threads())))


def _best_rate(work: Callable[[], int]) -> float:
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
