"""Flat int32 buffers, so that a program's inputs from the host take one transfer."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Layout:
    """Named arrays, end to end. The host fills views of a buffer, and the device cuts it the same way."""

    shapes: dict[str, tuple[int, ...]]

    @functools.cached_property
    def _ends(self) -> list[int]:
        return list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))

    def empty(self) -> np.ndarray:
        return np.zeros(self._ends[-1], np.int32)

    def allocate(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A buffer of zeros, and views of its parts."""
        buffer = self.empty()
        return buffer, self.split(buffer)

    def split(self, buffer: Any) -> dict[str, Any]:
        spans = zip(self.shapes.items(), itertools.pairwise(self._ends), strict=True)
        return {name: buffer[start:end].reshape(shape) for (name, shape), (start, end) in spans}

    def join(self, parts: dict[str, Array]) -> Array:
        """Undoes `split`, on the device."""
        return jnp.concatenate([parts[name].astype(jnp.int32).ravel() for name in self.shapes])


def as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def as_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)
