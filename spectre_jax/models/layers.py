"""Small layers. They are built with abstract parameters, which `weights` fills in."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh

from kernels_pallas.grouped_matmul.api import MatmulBackend, matmul
from kernels_pallas.products import precision_for
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.core.config import ModelConfig
from spectre_jax.core.rope import Rope
from spectre_jax.parallel.mesh import sharding, spec


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where and how a model runs."""

    mesh: Mesh | AbstractMesh  # An abstract one is enough to size a model.
    platform: str
    dtype: np.dtype
    attention: Backend
    matmul: MatmulBackend  # for experts, and for quantized weights
    widens: bool = False  # whether quantized weights become `dtype` as they load

    def param(self, shape: tuple[int, ...], *axes: str | None, dtype: str | None = None) -> nnx.Param:
        kind = self.dtype if dtype is None else jnp.dtype(dtype)
        return nnx.Param(jax.ShapeDtypeStruct(shape, kind, sharding=sharding(self.mesh, *axes)))


class Linear(nnx.Module):
    """`[T, in]` to `[T, *out]`, with the weight stored output-major as `[*out, in]`."""

    def __init__(
        self, shape: tuple[int, ...], axes: tuple[str | None, ...], placement: Placement, bias: bool = False
    ) -> None:
        self.weight = placement.param(shape, *axes)
        self.bias = placement.param(shape[:-1], *axes[:-1]) if bias else None
        self.on_cpu = placement.platform == "cpu"

    def __call__(self, x: Array, dtype: jax.typing.DTypeLike | None = None) -> Array:
        weight, dtype = self.weight[...], dtype or x.dtype
        product = lax.dot_general(
            weight,
            x,
            (((weight.ndim - 1,), (1,)), ((), ())),
            precision=precision_for(x.dtype),
            preferred_element_type=jnp.float32 if self.on_cpu else dtype,
        )
        if self.on_cpu:
            # A CPU matmul repacks its right operand, so the weight must stay on the left. Without the
            # barrier XLA folds the transpose below into the product, which swaps the operands.
            product = lax.optimization_barrier(product)
        y = jnp.moveaxis(product, -1, 0)
        return (y if self.bias is None else y + self.bias[...]).astype(dtype)

    def rows(self, tokens: Array) -> Array:
        """The weight as an embedding table: `[T]` to `[T, in]`."""
        return self.weight[...].at[tokens].get(mode="clip")


class QuantizedLinear(nnx.Module):
    """`Linear` with 8-bit weights, and scales `[in / block, *out]`.

    It is a grouped matmul with one expert. Left to itself, XLA may write the whole matrix out in 16 bits first.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: tuple[str | None, ...],
        placement: Placement,
        bias: bool,
        config: ModelConfig,
    ) -> None:
        assert config.quantization
        self.weight = placement.param(shape, *axes, dtype=config.quantization.dtype)
        blocks = shape[-1] // config.scale_block
        self.scales = placement.param((blocks, *shape[:-1]), axes[-1], *axes[:-1], dtype="float32")
        self.bias = placement.param(shape[:-1], *axes[:-1]) if bias else None
        self.axes = axes
        self.placement = placement

    def __call__(self, x: Array) -> Array:
        *outputs, inputs = self.axes

        def on_device(x: Array, weight: Array, scales: Array) -> Array:
            y = matmul(x, weight.reshape(-1, x.shape[1]), scales.reshape(len(scales), -1), self.placement.matmul)
            return lax.psum(y.reshape(len(x), *weight.shape[:-1]), spec(inputs)[0] or ())

        y = jax.shard_map(
            on_device,
            mesh=self.placement.mesh,
            in_specs=(spec(None, inputs), spec(*self.axes), spec(inputs, *outputs)),
            out_specs=spec(None, *outputs),
            check_vma=False,
        )(x, self.weight[...], self.scales[...])
        return y if self.bias is None else y + self.bias[...]


def projection(
    shape: tuple[int, ...], axes: tuple[str | None, ...], placement: Placement, bias: bool, config: ModelConfig
) -> Linear | QuantizedLinear:
    """One of a block's matrices, which are all that a quantized model keeps in 8 bits."""
    if config.quantization:
        return QuantizedLinear(shape, axes, placement, bias, config)
    return Linear(shape, axes, placement, bias)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, eps: float, placement: Placement) -> None:
        self.weight = placement.param((size,), None)
        self.eps = eps

    def __call__(self, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return normed.astype(x.dtype) * self.weight[...]


def rope_angles(positions: Array, rope: Rope) -> tuple[Array, Array]:
    """Cosines and sines `[T, 1, 1, D / 2]` for `positions [T]`."""
    angles = positions[:, None, None, None].astype(jnp.float32) * np.array(rope.frequencies, np.float32)
    return rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)


def rotate(x: Array, angles: tuple[Array, Array]) -> Array:
    """Applies RoPE to `x [T, K, heads, D]`, pairing each element of the first half with one of the second."""
    cos, sin = angles
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
