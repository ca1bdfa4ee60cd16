"""Arrays in memory, such as a trainer's, as the tensors of a checkpoint."""

import functools
import threading
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from spectre_jax.core.errors import InputError
from spectre_jax.weights.stored import Box, Stored, Tensors

_KEPT_BYTES = 2 << 30


def open_arrays(arrays: Mapping[str, Any]) -> Tensors:
    """`arrays` has JAX or NumPy arrays, under their Hugging Face names and in those shapes."""
    copies = _HostCopies(arrays)
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise InputError(f"a tensor's name must be a string, not {name!r}")
        if not isinstance(array, jax.Array | np.ndarray):
            raise InputError(f"{name} must be a JAX or NumPy array, not {type(array).__name__}")
        if isinstance(array, jax.Array) and array.is_deleted():
            raise InputError(f"the array for {name} has been deleted or donated")
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            raise InputError(f"part of the array for {name} is on another host: save the weights to a folder instead")
    return {
        name: Stored(array.shape, array.dtype.name, functools.partial(copies.read, name))
        for name, array in arrays.items()
    }


class _HostCopies:
    """A tensor is read in many parts. Cutting each on the device would compile a program, and take memory there."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self._copies: dict[str, np.ndarray] = {}  # oldest first
        self._kept_bytes = 0
        self._lock = threading.Lock()

    def read(self, name: str, box: Box) -> np.ndarray:
        with self._lock:
            if name not in self._copies:
                while self._kept_bytes > _KEPT_BYTES:
                    self._kept_bytes -= self._copies.pop(next(iter(self._copies))).nbytes
                self._copies[name] = _on_host(self._arrays[name])
                self._kept_bytes += self._copies[name].nbytes
            return self._copies[name][box]


def _on_host(array: jax.Array | np.ndarray) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array
    # JAX keeps a host copy for as long as the array lives, so it is asked for that of a short-lived alias.
    shards = [shard.data for shard in array.addressable_shards]
    return np.asarray(jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards))
