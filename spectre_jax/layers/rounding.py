"""Rounds loaded matrices to 8 bits, on their devices. That is only for drafters, whose errors change no token."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.backend import MatmulBackend
from kernels_pallas.kernel import Unsupported
from kernels_pallas.packed_matmul.api import INT8_PER_WORD, PANEL
from spectre_jax.layers.linear import Linear, PackedLinear, QuantizedLinear
from spectre_jax.layers.runtime_config import RuntimeConfig

_BLOCK = 128  # columns that share a scale, unless fewer divide a shard's

Matrix = Linear | PackedLinear | QuantizedLinear


def scale_block(depth: int) -> int:
    return math.gcd(depth, _BLOCK)


def rounded(layer: Any, runtime: RuntimeConfig, kernel: MatmulBackend) -> Matrix | None:
    """Returns a copy of a layer with int8 weights, or None if it has 8 bits already, or no kernel takes its sizes.

    The copy's weights are abstract if the layer's are.
    """
    if not isinstance(layer, Linear | PackedLinear) or getattr(layer, "scales", None) is not None:
        return None
    like = layer.weight.unpacked if isinstance(layer, PackedLinear) else layer.weight.get_value()
    *outputs, depth = like.sharding.shard_shape(like.shape)
    copy: Matrix
    block, has_bias = scale_block(depth), layer.bias is not None
    if isinstance(layer, PackedLinear):
        if block % INT8_PER_WORD:
            return None
        copy = PackedLinear(like.shape, layer.axes, runtime, has_bias, block)
    else:
        try:
            kernel.check(math.prod(outputs), block, runtime.dtype)
        except Unsupported:
            return None
        copy = QuantizedLinear(like.shape, layer.axes, runtime, has_bias, "int8", block, kernel)
    copy.bias = layer.bias
    if isinstance(layer.weight.get_value(), jax.Array):
        fill(copy, layer)
    return copy


def fill(copy: Any, layer: Linear | PackedLinear) -> None:
    """Gives a copy from `rounded` the layer's present weights. It compiles nothing after the first time."""
    params, original = (copy.weight, copy.scales), layer.weight.get_value()
    held = [param.get_value() for param in params]
    specs, blocks = tuple(each.sharding.spec for each in held), held[1].sharding.shard_shape(held[1].shape)
    for each in held:
        if isinstance(each, jax.Array):
            each.delete()  # There may be no room for two.
    round_ = _rounding(_round_packed if isinstance(layer, PackedLinear) else _round, copy.runtime, specs, blocks)
    for param, like, value in zip(params, held, round_(original), strict=True):
        param.set_value(jax.device_put(value, like.sharding).block_until_ready())


@functools.cache
def _rounding(function: Callable[..., Any], runtime: RuntimeConfig, specs: Any, scales: tuple[int, ...]) -> Any:
    return jax.jit(runtime.on_each_device(functools.partial(function, scales), (specs[0],), specs))


def _to_int8(values: Array, axis: int) -> tuple[Array, Array]:
    """Takes the peak along an axis to 127, and returns the integers and the scales."""
    scales = jnp.maximum(jnp.abs(values).max(axis=axis).astype(jnp.float32) / 127, jnp.finfo(jnp.float32).tiny)
    return jnp.rint(values / jnp.expand_dims(scales, axis)).astype(jnp.int8), scales


def _round(scales_shape: tuple[int, ...], weight: Array) -> tuple[Array, Array]:
    values, scales = _to_int8(weight.reshape(*weight.shape[:-1], scales_shape[0], -1), -1)
    return values.reshape(weight.shape), jnp.moveaxis(scales, -1, 0)


def _round_packed(scales_shape: tuple[int, ...], words: Array) -> tuple[Array, Array]:
    """Goes from one of the CPU kernel's layouts to the other, which `packed_matmul.api` describes."""
    panels, (blocks, *outputs) = words.shape[1], scales_shape
    wide = lax.bitcast_convert_type(jnp.stack([words << 16, words >> 16 << 16], axis=3), jnp.float32)
    values, scales = _to_int8(wide.reshape(panels, blocks, -1, PANEL), 2)
    by_word = values.reshape(1, panels, -1, INT8_PER_WORD, PANEL).swapaxes(3, 4)
    scales = scales.swapaxes(0, 1).reshape(blocks, -1)[:, : math.prod(outputs)]
    return lax.bitcast_convert_type(by_word, jnp.uint32), scales.reshape(scales_shape)
