"""Loads a checkpoint onto the mesh, one parameter at a time.

A host reads only the shards that its own devices hold, and reads each stored row once, however it is cut.
"""

import collections
import concurrent.futures
import dataclasses
import logging
import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from kernels_pallas.packed_matmul.api import PANEL
from spectre_jax import logs
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.linear import Packed
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.inventory import Inspection, has_bfloat16_matrices, matrix_types, take_inventory
from spectre_jax.weights.name_map import Piece, weight_map
from spectre_jax.weights.quantized import requantize, widened, with_row_scales
from spectre_jax.weights.snapshot import Stamp
from spectre_jax.weights.stored import Box, Stored, Tensors, bands, reader_pool

logger = logging.getLogger(__name__)

_ALIGNMENT = 64
_Bounds = tuple[tuple[int, int], ...]  # of a shard. Unlike slices, they can be a key.


def load_decoder(checkpoint: Checkpoint, runtime: RuntimeConfig, *, progress: bool) -> Decoder:
    tensors, tied = take_inventory(checkpoint.tensors(), checkpoint.stored_config, checkpoint.name)
    config = dataclasses.replace(checkpoint.config, tied_embeddings=tied)
    model = Decoder(config, exact_runtime(runtime, tensors))
    log_rounding(tensors, model.runtime, checkpoint.name)
    inspection = Inspection(tensors, checkpoint.name)
    views = as_parameters(inspection.tensors, checkpoint.stored_config, config, model.config)
    fill_parameters(parameters(model, weight_map(model.sharded)), views, progress=progress)
    PROVENANCE[model] = Provenance(checkpoint.check_unchanged(), inspection.filled_rows)
    return model


def named_parameters(model: nnx.Module) -> dict[str, nnx.Param]:
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}


def parameters(model: nnx.Module, pieces: dict[str, list[Piece]]) -> list[tuple[nnx.Param, list[Piece]]]:
    """Pairs each of a model's parameters with the pieces of stored tensors that fill it."""
    # What a drafter has copied from its target is in no checkpoint.
    params = {path: param for path, param in named_parameters(model).items() if not path.startswith("borrowed_")}
    assert params.keys() == pieces.keys(), f"the model and its weight map differ in {params.keys() ^ pieces.keys()}"
    return [(param, pieces[path]) for path, param in params.items()]


def log_rounding(tensors: Tensors, runtime: RuntimeConfig, name: str) -> None:
    """Warns if the model will hold these tensors' values less exactly than they are stored."""
    is_bfloat16 = runtime.packs_bfloat16 or runtime.dtype.name == "bfloat16"
    if is_bfloat16 and (others := sorted(matrix_types(tensors) - {"bfloat16"})):
        stored = " and ".join(others)
        logger.warning("%s is stored in %s, and is rounded to bfloat16: --dtype float32 keeps it whole", name, stored)


def exact_runtime(runtime: RuntimeConfig, tensors: Tensors) -> RuntimeConfig:
    """Turns bfloat16 packing off if the matrices are stored in another type, whatever their config says."""
    return runtime if has_bfloat16_matrices(tensors) else dataclasses.replace(runtime, packs_bfloat16=False)


def as_parameters(tensors: Tensors, stored: ModelConfig, wanted: ModelConfig, held: ModelConfig) -> Tensors:
    """Returns views that are quantized or widened as a model has them `held`. `wanted` is after `--quantization`."""
    tensors = requantize(tensors, stored, wanted)
    return with_row_scales(tensors, wanted) if held.quantization else widened(tensors, wanted)


def fill_parameters(params: list[tuple[nnx.Param, list[Piece]]], tensors: Tensors, *, progress: bool) -> None:
    """Replaces each abstract parameter with an array of its pieces."""
    with (
        reader_pool() as pool,
        logs.progress("loading weights", len(params), "tensors", shown=progress) as advance,
    ):
        for param, pieces in params:
            param.set_value(read_shards(param, pieces, tensors, pool).to_devices().block_until_ready())
            advance(1)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What a model's weights were read from. An update compares with it to notice a half-written checkpoint."""

    files: dict[Path, Stamp]  # empty for arrays and hub models
    filled_rows: dict[str, int]  # as `Inspection` found them


# It is kept beside the model, because an attribute of the model would be part of every program's signature.
PROVENANCE = weakref.WeakKeyDictionary[nnx.Module, Provenance]()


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
    added: int


def own_shard_bytes(array: jax.Array) -> int:
    """Returns the host memory that an array's `HostShards` take."""
    return len(_own_shards(array)) * math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize


def read_shards(
    param: nnx.Param, pieces: list[Piece], tensors: Tensors, pool: concurrent.futures.Executor
) -> HostShards:
    """Reads this host's shards of a parameter, and packs them if the CPU's kernel will multiply them."""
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
    """Fills each shard. A file gives whole rows, so overlaps that lie side by side in a tensor are read together."""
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
            yield piece.name, _Overlap(_box(low[axes] + shift, high[axes] + shift), target, piece.added)


def _copy_band(tensor: Stored, band: Box, overlaps: list[_Overlap]) -> None:
    values = tensor.read(band)
    for (rows, *columns), target, added in overlaps:
        within = map(_relative, columns, band[1:])
        place = target[_relative(band[0], rows)]
        place[...] = values[:, *within]
        if added:
            place += added


def _relative(side: slice, to: slice) -> slice:
    return slice(side.start - to.start, side.stop - to.start)


def _own_shards(like: jax.ShapeDtypeStruct | jax.Array) -> dict[_Bounds, jax.Device]:
    """Returns each distinct shard that this host holds, with a device that holds it."""
    boxes = like.sharding.addressable_devices_indices_map(like.shape)
    return {_bounds(box, like.shape): device for device, box in boxes.items()}


def _bounds(box: Box | None, shape: tuple[int, ...]) -> _Bounds:
    assert box is not None
    return tuple(side.indices(size)[:2] for side, size in zip(box, shape, strict=True))


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns zeros that JAX can take over on a CPU. It copies any array that is not aligned as its own are."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _box(low: np.ndarray, high: np.ndarray) -> Box:
    return tuple(map(slice, low.tolist(), high.tolist()))


def pack_into(packed: np.ndarray, matrices: np.ndarray) -> None:
    """Packs bfloat16 or int8 `matrices [E, out, in]` into zeroed `packed`, as `packed_matmul.api` describes."""
    count, outputs, inputs = matrices.shape
    padding = ((0, 0), (0, -outputs % PANEL), (0, -inputs % (4 // matrices.itemsize)))
    if np.any(padding):
        matrices = np.pad(matrices, padding)
    panels = matrices.view(np.uint32).reshape(count, -1, PANEL, packed.shape[2])
    packed[:, : panels.shape[1]] = panels.swapaxes(2, 3)
