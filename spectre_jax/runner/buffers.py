"""Flat int32 buffers, so that a program's inputs from the host take one transfer."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclasses.dataclass(frozen=True)
class Layout:
    """Named arrays one after another. The host fills views of a buffer, and the device cuts it the same way."""

    shapes: dict[str, tuple[int, ...]]

    @functools.cached_property
    def _parts(self) -> list[tuple[str, slice, tuple[int, ...]]]:
        starts = itertools.accumulate(map(math.prod, self.shapes.values()), initial=0)
        spans = itertools.starmap(slice, itertools.pairwise(starts))
        return list(zip(self.shapes, spans, self.shapes.values(), strict=True))

    @functools.cached_property
    def size(self) -> int:
        return max(span.stop for _, span, _ in self._parts)

    def allocate(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Returns a buffer of zeros, and views of its parts."""
        buffer = np.zeros(self.size, np.int32)
        return buffer, self.split(buffer)

    def split(self, buffer: Any) -> dict[str, Any]:
        return {
            name: buffer[span] if len(shape) == 1 else buffer[span].reshape(shape) for name, span, shape in self._parts
        }

    def join(self, parts: Sequence[Any]) -> Any:
        """Undoes `split`, on the host or on the device. A part that is too small is padded with zeros."""
        if isinstance(parts[0], np.ndarray):
            buffer, views = self.allocate()
            for view, part in zip(views.values(), parts, strict=True):
                view[tuple(map(slice, part.shape))] = part
            return buffer
        flat = []
        for shape, part in zip(self.shapes.values(), parts, strict=True):
            whole = jnp.pad(part, [(0, size - own) for size, own in zip(shape, part.shape, strict=True)]).ravel()
            flat.append(whole.astype(jnp.int32))
        return jnp.concatenate(flat)


def as_float(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def as_bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)
