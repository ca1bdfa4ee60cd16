"""RMSNorm, alone or fused with the addition to the residual stream."""

import functools

from jax import Array

from kernels_pallas.add_and_norm.api import add_and_norm
from kernels_pallas.add_and_norm.reference import rms_norm
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import spec


class RMSNorm(nnx.Module):
    """A model with a `norm_offset` has it added to the weight as that loads. In bfloat16 the sum would be rounded."""

    def __init__(self, size: int, config: ModelConfig, runtime: RuntimeConfig) -> None:
        self.weight = runtime.param((size,), None, dtype="float32" if config.norm_offset else None)
        self.eps = config.rms_norm_eps
        self.runtime = runtime

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self.weight[...], self.eps)

    def after_adding(self, residual: Array, update: Array) -> tuple[Array, Array]:
        """Returns the sum of two `[T, size]`, and its norm. Every device computes both in full."""
        fused = functools.partial(add_and_norm, eps=self.eps, kernel=self.runtime.norm)
        return self.runtime.on_each_device(fused, spec(), spec())(residual, update, self.weight[...])
