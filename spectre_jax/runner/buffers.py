"""Flat int32 buffers, so that a program's inputs from the host take one transfer."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Words. XLA may hand a kernel the address of a part instead of a copy, and Mosaic GPU refuses one that isn't aligned.
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """Named arrays at aligned offsets. The host fills views of a buffer, and the device cuts it the same way."""

    shapes: dict[str, tuple[int, ...]]

    @functools.cached_property
    def _spans(self) -> list[slice]:
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        starts = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    def empty(self) -> np.ndarray:
        return np.zeros(self._spans[-1].stop, np.int32)

    def allocate(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """A buffer of zeros, and views of its parts."""
        buffer = self.empty()
        return buffer, self.split(buffer)

    def split(self, buffer: Any) -> dict[str, Any]:
        spans = zip(self.shapes.items(), self._spans, strict=True)
        return {name: buffer[span].reshape(shape) for (name, shape), span in spans}

    def join(self, parts: dict[str, Array]) -> Array:
        """Undoes `sharded`, on the device."""
        *flat, last = (parts[name].astype(jnp.int32).ravel() for name in self.shapes)
        return jnp.concatenate([*(jnp.pad(part, (0, -part.size % _ALIGNMENT)) for part in flat), last])


def as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def as_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)
