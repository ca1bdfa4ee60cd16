"""Linear layers. They are built with abstract parameters, which `weights` fills in."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.api import MatmulBackend, matmul
from kernels_pallas.packed_matmul.api import packed_matmul, packed_rows, packed_shape
from kernels_pallas.products import precision_for
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import TENSOR, sharding, spec


class Packed(nnx.Param):
    """A weight in the CPU kernel's layout, uint32 `[matrices, panels, words, 16]`. Each device packs its own shard."""

    unpacked: jax.ShapeDtypeStruct  # the parameter that it stands for


def packed_param(
    shape: tuple[int, ...], axes: tuple[str | None, ...], runtime: RuntimeConfig, dtype: str, *, stacked: bool = False
) -> Packed:
    """The `shape` is `[*out, in]`, and a shard of it is one matrix. If `stacked`, it is `[matrices, out, in]`."""
    unpacked = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding(runtime.mesh, *axes))
    *outputs, inputs = unpacked.sharding.shard_shape(shape)
    split_axis = next((axis for axis in axes if spec(axis)[0] == TENSOR), None)
    if stacked:
        matrices, rows = shape[:2]
    else:
        matrices, rows = runtime.mesh.size if split_axis else 1, math.prod(outputs)
    words = (matrices, *packed_shape(rows, inputs, dtype))
    value = jax.ShapeDtypeStruct(words, jnp.uint32, sharding=sharding(runtime.mesh, split_axis))
    return Packed(value, unpacked=unpacked)


def product(x: Array, weight: Array, dtype: jax.typing.DTypeLike, *, on_cpu: bool) -> Array:
    """Multiplies `x [T, in]` by `weight [*out, in]`. The result has `dtype`, except on a CPU, where it is float32."""
    y = lax.dot_general(
        weight,
        x,
        (((weight.ndim - 1,), (1,)), ((), ())),
        precision=precision_for(x.dtype),
        preferred_element_type=jnp.float32 if on_cpu else dtype,
    )
    if on_cpu:
        # A CPU matmul repacks its right operand, so the weight must stay on the left. Without the
        # barrier XLA folds the transpose below into the product, which swaps the operands.
        y = lax.optimization_barrier(y)
    return jnp.moveaxis(y, -1, 0)


class Linear(nnx.Module):
    """Maps `[T, in]` to `[T, *out]`, with the weight stored output-major as `[*out, in]`."""

    def __init__(
        self, shape: tuple[int, ...], axes: tuple[str | None, ...], runtime: RuntimeConfig, bias: bool = False
    ) -> None:
        self.weight = runtime.param(shape, *axes)
        self.bias = runtime.param(shape[:-1], *axes[:-1]) if bias else None
        self.axes = axes
        self.on_cpu = runtime.platform == "cpu"

    def __call__(self, x: Array, dtype: jax.typing.DTypeLike | None = None) -> Array:
        dtype = dtype or x.dtype
        y = product(x, self.weight[...], dtype, on_cpu=self.on_cpu)
        return (y if self.bias is None else y + self.bias[...]).astype(dtype)

    def rows(self, tokens: Array) -> Array:
        """Uses the weight as an embedding table, from `[T]` to `[T, in]`."""
        return self.weight[...].at[tokens].get(mode="clip")


class QuantizedLinear(nnx.Module):
    """`Linear` with 8-bit weights, and scales `[in / block, *out]`.

    It is a grouped matmul with one expert. Left to itself, XLA may write the whole matrix out in 16 bits first.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        axes: tuple[str | None, ...],
        runtime: RuntimeConfig,
        bias: bool,
        dtype: str,
        block: int,
        kernel: MatmulBackend,
    ) -> None:
        self.weight = runtime.param(shape, *axes, dtype=dtype)
        self.scales = _scales(shape, axes, runtime, block)
        self.bias = runtime.param(shape[:-1], *axes[:-1]) if bias else None
        self.axes = axes
        self.kernel = kernel
        self.runtime = runtime

    def __call__(self, x: Array, dtype: jax.typing.DTypeLike | None = None) -> Array:
        *outputs, inputs = self.axes

        def on_device(x: Array, weight: Array, scales: Array) -> Array:
            y = matmul(x, weight.reshape(-1, x.shape[1]), scales.reshape(len(scales), -1), self.kernel)
            return lax.psum(y.reshape(len(x), *weight.shape[:-1]), spec(inputs)[0] or ())

        in_specs = (spec(None, inputs), spec(*self.axes), spec(inputs, *outputs))
        on_each = self.runtime.on_each_device(on_device, in_specs, spec(None, *outputs))
        y = on_each(x, self.weight[...], self.scales[...])
        return (y if self.bias is None else y + self.bias[...]).astype(dtype or x.dtype)


class PackedLinear(nnx.Module):
    """`Linear` on the CPU's kernel, in float32. Its weights are bfloat16, or int8 with a scale for each `block`."""

    def __init__(
        self, shape: tuple[int, ...], axes: tuple[str | None, ...], runtime: RuntimeConfig, bias: bool, block: int = 0
    ) -> None:
        self.weight = packed_param(shape, axes, runtime, "int8" if block else "bfloat16")
        self.scales = _scales(shape, axes, runtime, block) if block else None
        self.bias = runtime.param(shape[:-1], *axes[:-1]) if bias else None
        self.shard_shape = self.weight.unpacked.sharding.shard_shape(shape)
        self.weight_spec = self.weight.get_value().sharding.spec
        self.axes = axes
        self.runtime = runtime

    def __call__(self, x: Array, dtype: jax.typing.DTypeLike | None = None) -> Array:
        *outputs, inputs = self.axes

        def on_device(x: Array, weight: Array, scales: Array | None) -> Array:
            own = self.shard_shape[:-1]
            y = packed_matmul(x, weight, math.prod(own), None if scales is None else scales.reshape(1, len(scales), -1))
            return self._sum(y.reshape(len(x), *own), inputs)

        in_specs = (spec(None, inputs), self.weight_spec, spec(inputs, *outputs))
        on_each = self.runtime.on_each_device(on_device, in_specs, spec(None, *outputs))
        y = on_each(x, self.weight[...], None if self.scales is None else self.scales[...])
        return (y if self.bias is None else y + self.bias[...]).astype(dtype or x.dtype)

    def rows(self, tokens: Array) -> Array:
        """Uses the weight as an embedding table that is split by its rows, from `[T]` to `[T, in]`."""
        (count, depth), mesh = self.shard_shape, self.runtime.mesh

        def on_device(tokens: Array, weight: Array) -> Array:
            shards, rows = jnp.divmod(jnp.clip(tokens, 0, count * mesh.size - 1), count)
            is_here = shards == lax.axis_index(TENSOR)
            return self._sum(jnp.where(is_here[:, None], packed_rows(weight[0], rows, depth), 0), self.axes[0])

        look_up = self.runtime.on_each_device(on_device, (spec(), self.weight_spec), spec())
        return look_up(tokens, self.weight[...])

    def _sum(self, parts: Array, axis: str | None) -> Array:
        """Adds up the parts of the devices between which `axis` is split."""
        return lax.psum(parts, TENSOR) if spec(axis)[0] and self.runtime.mesh.size > 1 else parts


def _scales(shape: tuple[int, ...], axes: tuple[str | None, ...], runtime: RuntimeConfig, block: int) -> nnx.Param:
    return runtime.param((shape[-1] // block, *shape[:-1]), axes[-1], *axes[:-1], dtype="float32")


def linear(
    shape: tuple[int, ...], axes: tuple[str | None, ...], runtime: RuntimeConfig, bias: bool = False
) -> Linear | PackedLinear:
    """Builds a matrix that no checkpoint quantizes."""
    return (PackedLinear if runtime.packs_bfloat16 else Linear)(shape, axes, runtime, bias)


def projection(
    shape: tuple[int, ...], axes: tuple[str | None, ...], runtime: RuntimeConfig, bias: bool, config: ModelConfig
) -> Linear | PackedLinear | QuantizedLinear:
    """Builds one of a block's matrices. Those are all that a quantized model keeps in 8 bits."""
    if not config.quantization:
        return linear(shape, axes, runtime, bias)
    if runtime.packs_int8:
        return PackedLinear(shape, axes, runtime, bias, config.scale_block)
    return QuantizedLinear(shape, axes, runtime, bias, config.quantization.dtype, config.scale_block, runtime.matmul)
