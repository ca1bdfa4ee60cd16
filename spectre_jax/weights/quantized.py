"""Views of stored tensors that quantize them, or spread out their scales, as they are read."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from spectre_jax.config.model import SPARABLE, ModelConfig, Quantization
from spectre_jax.weights.name_map import SCALES, projection_pattern
from spectre_jax.weights.stored import Box, Stored, Tensors, bands


def requantize(tensors: Tensors, stored: ModelConfig, wanted: ModelConfig) -> Tensors:
    """Returns the tensors as `wanted` quantizes them. If it differs from `stored`, it is int8."""
    if wanted.quantization == stored.quantization:
        return tensors
    result, block = dict(widened(tensors, stored)), wanted.scale_block
    for name, tensor in _projections(result, wanted).items():
        blocks = (tensor.shape[0], tensor.shape[1] // block)
        result[name] = Stored(tensor.shape, "int8", functools.partial(_int8_values, tensor, block))
        result[name + SCALES] = Stored(blocks, "float32", functools.partial(_int8_scales, tensor, block))
    return result


def widened(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Returns the tensors with each quantized matrix multiplied by its scales, and without the scales."""
    return with_widened(tensors, _projections(tensors, config), config.quantization) if config.quantization else tensors


def with_widened(tensors: Tensors, names: Iterable[str], quantization: Quantization) -> Tensors:
    """Does as `widened` for these matrices alone."""
    result = dict(tensors)
    for name in names:
        scales = _spread(result.pop(name + SCALES), quantization.block, tensors[name].shape, 1)
        result[name] = Stored(tensors[name].shape, "float32", functools.partial(_dequantize, tensors[name], scales))
    return result


def with_spared(config: ModelConfig, names: list[str]) -> ModelConfig:
    """Notes the parts of an FP8 model in which no matrix has scales. Quantizers differ in what they leave alone."""
    if not config.quantization:
        return config
    whole = dataclasses.replace(config, quantization=None)
    scaled = [name.removesuffix(SCALES) for name in names if name.endswith(SCALES)]
    patterns = {part: projection_pattern(whole, part) for part in SPARABLE}
    spared = tuple(
        part for part, each in patterns.items() if any(map(each.match, names)) and not any(map(each.match, scaled))
    )
    return dataclasses.replace(config, quantization=dataclasses.replace(config.quantization, spared=spared))


def with_row_scales(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Gives every row its own copy of its scales, one for each `config.scale_block` columns.

    A matrix can then be cut between any two rows, heads or shards without cutting a block from its scale.
    """
    assert config.quantization
    block = config.quantization.block
    return tensors | {
        name + SCALES: _spread(tensors[name + SCALES], block, tensor.shape, config.scale_block)
        for name, tensor in _projections(tensors, config).items()
    }


def _projections(tensors: Tensors, config: ModelConfig) -> Tensors:
    pattern = projection_pattern(config)
    return {name: tensor for name, tensor in tensors.items() if pattern.match(name)}


def _spread(scales: Stored, block: tuple[int, int], shape: tuple[int, ...], step: int) -> Stored:
    """Returns the scale of every `step`th column in every row, for a matrix of this shape."""

    def read(box: Box) -> np.ndarray:
        rows = np.arange(box[0].start, box[0].stop) // block[0]
        columns = np.arange(box[1].start, box[1].stop) * step // block[1]
        covering = scales.read((slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)))
        return covering.astype(np.float32)[:, columns - columns[0]][rows - rows[0]]

    return Stored((shape[0], shape[1] // step), "float32", read)


def _dequantize(values: Stored, scales: Stored, box: Box) -> np.ndarray:
    return values.read(box).astype(np.float32) * scales.read(box)


def _blocks_and_scales(tensor: Stored, block: int, box: Box) -> tuple[np.ndarray, np.ndarray]:
    """Returns `[rows, blocks, block]`, and the scales `[rows, blocks]` that take each block's peak to 127."""
    values = tensor.read(box).astype(np.float32)
    blocks = values.reshape(len(values), -1, block)
    return blocks, np.maximum(np.abs(blocks).max(axis=2) / np.float32(127), np.finfo(np.float32).tiny)


def _int8_values(tensor: Stored, block: int, box: Box) -> np.ndarray:
    """Rounds a box whose columns are whole blocks."""
    parts = (_blocks_and_scales(tensor, block, band) for band in bands(box))
    rounded = [np.rint(blocks / scales[..., None]).astype(np.int8).reshape(len(blocks), -1) for blocks, scales in parts]
    return np.concatenate(rounded)


def _int8_scales(tensor: Stored, block: int, box: Box) -> np.ndarray:
    columns = slice(box[1].start * block, box[1].stop * block)
    return np.concatenate([_blocks_and_scales(tensor, block, band)[1] for band in bands((box[0], columns))])
