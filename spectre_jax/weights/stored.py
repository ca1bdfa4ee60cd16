"""Tensors on disk, under their Hugging Face names. Nothing is read until a part of one is asked for."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from spectre_jax.core.errors import InputError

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


@dataclasses.dataclass(frozen=True)
class Stored:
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


def open_safetensors(file: Path) -> Tensors:
    """The library checks the file. We read it ourselves, since the library gives NumPy no FP8."""
    try:
        with safe_open(file, framework="numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            data = stream.tell()
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is cut short or is not a safetensors file: {error}") from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        shape, kind = tuple(entry["shape"]), entry["dtype"]
        dtype = np.dtype(_DTYPES[kind]).name if kind in _DTYPES else kind
        tensors[name] = Stored(
            shape, dtype, functools.partial(_read, file, data + entry["data_offsets"][0], shape, dtype)
        )
    return tensors


def _read(file: Path, offset: int, shape: tuple[int, ...], dtype: str, box: Box) -> np.ndarray:
    (rows, *rest), kind = box, np.dtype(dtype)
    offset += rows.start * math.prod(shape[1:]) * kind.itemsize
    shape = (rows.stop - rows.start, *shape[1:])
    try:
        if tuple(side.stop - side.start for side in rest) == shape[1:]:
            return np.fromfile(file, kind, math.prod(shape), offset=offset).reshape(shape)
        # Mapped, so that only the pages of these columns are read.
        return np.array(np.memmap(file, kind, "r", offset, shape)[:, *rest])
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {file}: {error}") from error
