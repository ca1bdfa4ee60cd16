"""Loads a checkpoint onto the mesh, one parameter at a time. A host reads only what its own devices hold."""

import concurrent.futures
import dataclasses
import functools
import logging
import math
import os

import jax
import numpy as np
from flax import nnx

from spectre_jax import logs
from spectre_jax.core.config import ModelConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.packed import Packed
from spectre_jax.models.placement import Placement
from spectre_jax.weights.checkpoint import Checkpoint
from spectre_jax.weights.inspection import Inspection
from spectre_jax.weights.inventory import has_bfloat16_matrices, matrix_types, take_inventory
from spectre_jax.weights.name_map import Piece, parameters
from spectre_jax.weights.packing import pack_into
from spectre_jax.weights.provenance import PROVENANCE, Provenance
from spectre_jax.weights.quantized import requantize, widened, with_row_scales
from spectre_jax.weights.stored import Box, Tensors, bands

logger = logging.getLogger(__name__)

READERS = min(16, os.cpu_count() or 1)
_ALIGNMENT = 64


def load_decoder(checkpoint: Checkpoint, placement: Placement, *, progress: bool) -> Decoder:
    tensors, tied = take_inventory(checkpoint.tensors(), checkpoint.stored_config, checkpoint.name)
    config = dataclasses.replace(checkpoint.config, tied_embeddings=tied)
    model = Decoder(config, exact_placement(placement, tensors))
    log_rounding(tensors, model.placement, checkpoint.name)
    inspection = Inspection(tensors, checkpoint.name)
    views = as_parameters(inspection.tensors, checkpoint.stored_config, config, model)
    fill_parameters(parameters(model), views, progress=progress)
    PROVENANCE[model] = Provenance(checkpoint.check_unchanged(), inspection.filled_rows)
    return model


def log_rounding(tensors: Tensors, placement: Placement, name: str) -> None:
    """Warns if the model will hold these tensors' values less exactly than they are stored."""
    is_bfloat16 = placement.packs_bfloat16 or placement.dtype.name == "bfloat16"
    if is_bfloat16 and (others := sorted(matrix_types(tensors) - {"bfloat16"})):
        stored = " and ".join(others)
        logger.warning("%s is stored in %s, and is rounded to bfloat16: --dtype float32 keeps it whole", name, stored)


def exact_placement(placement: Placement, tensors: Tensors) -> Placement:
    """One that rounds nothing, even if the config called the weights bfloat16 and they are not."""
    return placement if has_bfloat16_matrices(tensors) else dataclasses.replace(placement, packs_bfloat16=False)


def as_parameters(tensors: Tensors, stored: ModelConfig, wanted: ModelConfig, model: Decoder) -> Tensors:
    """Views of an inventory, quantized or widened as the model holds them. `wanted` is after `--quantization`."""
    tensors = requantize(tensors, stored, wanted)
    return with_row_scales(tensors, wanted) if model.config.quantization else widened(tensors, wanted)


def fill_parameters(params: list[tuple[nnx.Param, list[Piece]]], tensors: Tensors, *, progress: bool) -> None:
    """Replaces each abstract parameter with an array of its pieces."""
    with (
        concurrent.futures.ThreadPoolExecutor(READERS, thread_name_prefix="spectre-load") as pool,
        logs.progress("loading weights", len(params), "tensors", shown=progress) as advance,
    ):
        for param, pieces in params:
            like = param.get_value()
            read = functools.partial(read_shard, param, pieces, tensors, pool)
            param.set_value(jax.make_array_from_callback(like.shape, like.sharding, read).block_until_ready())
            advance(1)


def read_shard(
    param: nnx.Param, pieces: list[Piece], tensors: Tensors, pool: concurrent.futures.Executor, index: Box | None
) -> np.ndarray:
    """The part of a parameter at `index`, as its device holds it."""
    assert index is not None
    like = param.get_value()
    if not isinstance(param, Packed):
        return _read_box(like, pieces, tensors, pool, index)
    device = next(device for device, box in like.sharding.devices_indices_map(like.shape).items() if box == index)
    unpacked = param.unpacked
    shard = _read_box(unpacked, pieces, tensors, pool, unpacked.sharding.devices_indices_map(unpacked.shape)[device])
    packed = _aligned_zeros(like.sharding.shard_shape(like.shape), like.dtype)
    pack_into(packed, shard.reshape(len(packed), -1, shard.shape[-1]))
    return packed


def _read_box(
    like: jax.ShapeDtypeStruct | jax.Array,
    pieces: list[Piece],
    tensors: Tensors,
    pool: concurrent.futures.Executor,
    index: Box,
) -> np.ndarray:
    """Filled from the pieces that overlap it."""
    start, stop = np.array([part.indices(size)[:2] for part, size in zip(index, like.shape, strict=True)]).T
    shard = _aligned_zeros(tuple(stop - start), like.dtype)

    def copy(name: str, band: Box, rows: np.ndarray) -> None:
        rows[...] = tensors[name].read(band)

    copies = []
    for piece in pieces:
        if 0 not in piece.axes and not start[0] <= piece.corner[0] < stop[0]:
            continue  # A quick way past other devices' experts, which are thousands.
        extent, axes = np.ones_like(start), list(piece.axes)
        extent[axes] = [len(side) for side in piece.box]
        low, high = np.maximum(start, piece.corner), np.minimum(stop, piece.corner + extent)
        if (low < high).all():
            shift = np.array([side.start for side in piece.box]) - np.array(piece.corner)[axes]
            source = _box(low[axes] + shift, high[axes] + shift)
            # A view of the overlap, with the stored tensor's axes.
            target = np.moveaxis(shard[_box(low - start, high - start)], axes, range(len(axes)))
            for band in bands(source):
                rows = target[band[0].start - source[0].start : band[0].stop - source[0].start]
                copies.append(pool.submit(copy, piece.name, band, rows.squeeze(tuple(range(len(axes), rows.ndim)))))
    for copied in copies:
        copied.result()
    return shard


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, JAX takes over an array that is aligned as its own are, and copies any other."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def _box(low: np.ndarray, high: np.ndarray) -> Box:
    return tuple(map(slice, low.tolist(), high.tolist()))
