"""Tensors on disk, under their Hugging Face names. Nothing is read until a part of one is asked for."""

import concurrent.futures
import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import ml_dtypes
import numpy as np

from spectre_jax.core.errors import InputError
from spectre_jax.weights.snapshot import Snapshot

Box = tuple[slice, ...]  # with a start and a stop for every axis

_DTYPES = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F16": "f2",
    "F32": "f4",
    "F64": "f8",
    "I8": "i1",
    "I32": "i4",
    "I64": "i8",
}
_BAND_ELEMENTS = 1 << 22
_MOST_HEADER_BYTES = 100_000_000  # the format's own limit


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor that is read in parts, when they are needed."""

    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or the file's own for one that we never read
    read: Callable[[Box], np.ndarray]

    @property
    def whole(self) -> Box:
        return tuple(slice(0, size) for size in self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


Tensors = dict[str, Stored]


def bands(box: Box) -> Iterator[Box]:
    """Cuts a box into runs of rows, small enough that a temporary copy of one doesn't matter."""
    rows, *rest = box
    step = max(1, _BAND_ELEMENTS // math.prod(side.stop - side.start for side in rest))
    for start in range(rows.start, rows.stop, step):
        yield (slice(start, min(start + step, rows.stop)), *rest)


def reader_pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(min(16, os.cpu_count() or 1), thread_name_prefix="spectre-load")


def open_safetensors(file: Path, snapshot: Snapshot) -> Tensors:
    """Lists a file's tensors, and reads none.

    The safetensors library gives NumPy no FP8. It also maps the file, so truncating that would kill the process.
    """
    with snapshot.reading(file) as stream:
        try:
            entries = _read_header(stream)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(f"{file} is cut short or is not a safetensors file: {error}") from error
    return {
        name: Stored(shape, dtype, functools.partial(_read, snapshot, file, offset, shape, dtype))
        for name, (offset, shape, dtype) in entries.items()
    }


def _read_header(stream: BinaryIO) -> dict[str, tuple[int, tuple[int, ...], str]]:
    """Returns each tensor's offset in the file, its shape and its type. The tensors must fill the file exactly."""
    length = int.from_bytes(stream.read(8), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError("its header is too large")
    header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    entries, position = {}, 8 + length
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        shape, kind, (start, stop) = tuple(entry["shape"]), entry["dtype"], entry["data_offsets"]
        if not all(isinstance(number, int) and number >= 0 for number in (*shape, start, stop)):
            raise ValueError(f"{name} has an invalid shape or offset")
        dtype = np.dtype(_DTYPES[kind]).name if kind in _DTYPES else kind
        is_whole = kind not in _DTYPES or stop - start == math.prod(shape) * np.dtype(dtype).itemsize
        if 8 + length + start != position or not is_whole:
            raise ValueError(f"the offsets of {name} don't fit its shape or its neighbours")
        entries[name] = (position, shape, dtype)
        position += stop - start
    if position != (size := os.fstat(stream.fileno()).st_size):
        raise ValueError(f"it has {size} bytes, and its header describes {position}")
    return entries


def _read(snapshot: Snapshot, file: Path, offset: int, shape: tuple[int, ...], dtype: str, box: Box) -> np.ndarray:
    (rows, *rest), result = box, np.empty([side.stop - side.start for side in box], dtype)

    def fill(array: np.ndarray) -> np.ndarray:
        if stream.readinto(array.view(np.uint8).data) != array.nbytes:
            raise InputError(f"{file} is cut short")
        return array

    with snapshot.reading(file) as stream:
        stream.seek(offset + rows.start * math.prod(shape[1:]) * result.itemsize)
        if result.shape[1:] == shape[1:]:
            return fill(result)
        for band, *_ in bands((slice(0, len(result)), *(slice(0, size) for size in shape[1:]))):
            result[band] = fill(np.empty((band.stop - band.start, *shape[1:]), dtype))[:, *rest]
        return result
