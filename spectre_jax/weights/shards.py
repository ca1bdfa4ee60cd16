"""Reads the shards of a parameter that this host's devices hold. Each stored row is read once, however it is cut."""

import collections
import concurrent.futures
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from spectre_jax.layers.linear import Packed
from spectre_jax.weights.name_map import Piece
from spectre_jax.weights.packing import pack_into
from spectre_jax.weights.stored import Box, Stored, Tensors, bands

_ALIGNMENT = 64
_Bounds = tuple[tuple[int, int], ...]  # of a shard. Unlike slices, they can be a key.


@dataclasses.dataclass(frozen=True)
class HostShards:
    """A parameter in host memory. Devices that hold the same part share one entry."""

    shape: tuple[int, ...]
    sharding: jax.sharding.Sharding
    parts: dict[_Bounds, np.ndarray]

    def to_devices(self) -> jax.Array:
        return jax.make_array_from_callback(self.shape, self.sharding, lambda box: self.parts[_bounds(box, self.shape)])


class _Overlap(NamedTuple):
    source: Box  # in a stored tensor
    target: np.ndarray  # a view of a shard, with that tensor's axes


def own_shard_bytes(array: jax.Array) -> int:
    """What its `HostShards` take."""
    return len(_own_shards(array)) * math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def read_shards(
    param: nnx.Param, pieces: list[Piece], tensors: Tensors, pool: concurrent.futures.Executor
) -> HostShards:
    like = param.get_value()
    if not isinstance(param, Packed):
        return HostShards(like.shape, like.sharding, _read_parts(like, pieces, tensors, pool))
    parts, boxes = _read_parts(param.unpacked, pieces, tensors, pool), _own_shards(param.unpacked)
    places, packed = like.sharding.devices_indices_map(like.shape), {}
    for bounds, device in boxes.items():
        part, shard = parts.pop(bounds), _aligned_zeros(like.sharding.shard_shape(like.shape), like.dtype)
        pack_into(shard, part.reshape(len(shard), -1, part.shape[-1]))
        packed[_bounds(places[device], like.shape)] = shard
    return HostShards(like.shape, like.sharding, packed)


def _read_parts(
    like: jax.ShapeDtypeStruct | jax.Array, pieces: list[Piece], tensors: Tensors, pool: concurrent.futures.Executor
) -> dict[_Bounds, np.ndarray]:
    """A file gives whole rows, so the overlaps that lie side by side in a tensor are read together."""
    shape = like.sharding.shard_shape(like.shape)
    parts = {bounds: _aligned_zeros(shape, like.dtype) for bounds in _own_shards(like)}
    by_rows = collections.defaultdict[tuple[str, int, int], list[_Overlap]](list)
    for bounds, part in parts.items():
        for name, overlap in _overlaps(pieces, bounds, part):
            by_rows[name, overlap.source[0].start, overlap.source[0].stop].append(overlap)

    copies = []
    for (name, *_), overlaps in by_rows.items():
        sides = zip(*(overlap.source for overlap in overlaps), strict=True)
        cover = tuple(slice(min(each.start for each in side), max(each.stop for each in side)) for side in sides)
        copies += [pool.submit(_copy_band, tensors[name], band, overlaps) for band in bands(cover)]
    for copied in copies:
        copied.result()
    return parts


def _overlaps(pieces: list[Piece], bounds: _Bounds, part: np.ndarray) -> Iterator[tuple[str, _Overlap]]:
    start, stop = np.array(bounds).T
    for piece in pieces:
        if 0 not in piece.axes and not start[0] <= piece.corner[0] < stop[0]:
            continue  # A quick way past other devices' experts, which are thousands.
        extent, axes = np.ones_like(start), list(piece.axes)
        extent[axes] = [len(side) for side in piece.box]
        low, high = np.maximum(start, piece.corner), np.minimum(stop, piece.corner + extent)
        if (low < high).all():
            shift = np.array([side.start for side in piece.box]) - np.array(piece.corner)[axes]
            target = np.moveaxis(part[_box(low - start, high - start)], axes, range(len(axes)))
            target = target.squeeze(tuple(range(len(axes), target.ndim)))
            yield piece.name, _Overlap(_box(low[axes] + shift, high[axes] + shift), target)


def _copy_band(tensor: Stored, band: Box, overlaps: list[_Overlap]) -> None:
    values = tensor.read(band)
    for (rows, *columns), target in overlaps:
        within = map(_relative, columns, band[1:])
        target[_relative(band[0], rows)] = values[:, *within]


def _relative(side: slice, to: slice) -> slice:
    return slice(side.start - to.start, side.stop - to.start)


def _own_shards(like: jax.ShapeDtypeStruct | jax.Array) -> dict[_Bounds, jax.Device]:
    """Each distinct part that this host holds, and a device that holds it."""
    boxes = like.sharding.addressable_devices_indices_map(like.shape)
    return {_bounds(box, like.shape): device for device, box in boxes.items()}


def _bounds(box: Box | None, shape: tuple[int, ...]) -> _Bounds:
    assert box is not None
    return tuple(side.indices(size)[:2] for side, size in zip(box, shape, strict=True))


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes over an array that is aligned as its own are, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _box(low: np.ndarray, high: np.ndarray) -> Box:
    return tuple(map(slice, low.tolist(), high.tolist()))
