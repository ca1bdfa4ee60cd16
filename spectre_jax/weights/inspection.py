"""Checks tensors' values as they are read, so that no weight is read twice."""

import dataclasses
import functools
import threading

import ml_dtypes
import numpy as np

from spectre_jax.core.errors import InputError
from spectre_jax.weights.stored import Box, Stored, Tensors


class Inspection:
    """Refuses NaN and infinity in whatever is read from `tensors`, and notes where each tensor's zeros begin."""

    def __init__(self, tensors: Tensors, model: str) -> None:
        # For each tensor that has been read, the row after the last one in which a value was not zero.
        self.filled_rows: dict[str, int] = {}
        self.tensors = {
            name: dataclasses.replace(tensor, read=functools.partial(self._read, name, tensor))
            for name, tensor in tensors.items()
        }
        self._model = model
        self._lock = threading.Lock()

    def _read(self, name: str, tensor: Stored, box: Box) -> np.ndarray:
        values = tensor.read(box)
        rows = values.astype(tensor.dtype, copy=False).reshape(len(values), -1)
        if rows.dtype.kind != "i" and not _is_finite(rows):
            raise InputError(f"{name} in {self._model} holds NaN or infinity")
        filled = [len(rows) - 1] if rows[-1].any() else np.flatnonzero(rows.any(axis=1))
        end = box[0].start + int(filled[-1]) + 1 if len(filled) else 0
        with self._lock:
            self.filled_rows[name] = max(self.filled_rows.get(name, 0), end)
        return values


def _is_finite(values: np.ndarray) -> bool:
    """Compares bits, since `np.isfinite` is many times slower on 8-bit and 16-bit floats."""
    signed, unsigned = f"i{values.itemsize}", f"u{values.itemsize}"
    largest = ml_dtypes.finfo(values.dtype).max
    positive, negative = np.array([largest, -largest], values.dtype).view(unsigned).tolist()
    # Read as a signed integer, the largest is the largest positive float. Read as unsigned, it is the most negative.
    return int(values.view(signed).max()) <= positive and int(values.view(unsigned).max()) <= negative
