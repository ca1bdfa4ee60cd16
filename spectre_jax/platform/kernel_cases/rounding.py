"""The cases that decide whether a drafter's weights are rounded to 8 bits: a kernel must beat XLA's 16-bit product."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.grouped_matmul.api import matmul
from kernels_pallas.grouped_matmul.backend import MatmulBackend, gpu_candidates, tpu_candidates
from kernels_pallas.kernel import XLA, Kernel, Unsupported
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.linear import product
from spectre_jax.layers.rounding import scale_block
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.platform.kernel_cases.case import AutotuneJob, Gpu, KernelCase, normal

UNROUNDED = XLA  # as a candidate
_TOKENS = (8, 128)  # in a draft step for one request, and for a batch
_MOST_WEIGHTS = 1 << 27  # in a case, which is still more than any cache holds


def rounding_jobs(
    config: ModelConfig, runtime: RuntimeConfig, gpu: Gpu | None, *, forced: bool, interpret: bool
) -> dict[str, AutotuneJob]:
    """Takes the model whose pass costs what the drafter's does. Unless rounding is `forced`, it has to win."""
    sharded, hidden, shards = runtime.sharded_sizes(config), config.hidden_size, runtime.mesh.size
    kernels = gpu_candidates(*gpu, rounds=False) if gpu else tpu_candidates()
    kernels = [dataclasses.replace(each, interpret=interpret) for each in kernels[:2]]
    shapes = {"int8_output": [(sharded.vocab_size // shards, hidden)]}
    if not (config.quantization or config.mixture):
        width, queries = sharded.mlp_width // sharded.mlp_cuts, sharded.heads // shards * config.head_dim
        shapes["int8_layers"] = [(2 * width, hidden), (hidden, width), (hidden, queries)]
    jobs = {}
    for field, own in shapes.items():
        try:
            for outputs, depth in own:
                kernels[0].check(outputs, scale_block(depth), runtime.dtype)
        except Unsupported:
            continue
        name = f"a drafter's {field.removeprefix('int8_')} in 8 bits"
        jobs[field] = AutotuneJob(name, RoundingSizes((*own,), runtime.dtype), [UNROUNDED] * (not forced) + [*kernels])
    return jobs


@dataclasses.dataclass(frozen=True)
class RoundingSizes:
    shapes: tuple[tuple[int, int], ...]  # of one device's matrices
    dtype: np.dtype

    def cases(self, *, small: bool) -> list[KernelCase]:
        return [self._case(tokens, *shape) for tokens in _TOKENS[: 1 if small else None] for shape in self.shapes]

    def _case(self, tokens: int, outputs: int, depth: int) -> KernelCase:
        unit = math.gcd(outputs, 1024)  # A cut matrix keeps the divisors that choose a kernel's tiles.
        outputs = min(outputs, (_MOST_WEIGHTS // depth // unit | 1) * unit)
        weights = normal((outputs, depth), self.dtype, 16.0).astype(jnp.int8)
        # Powers of two, so that both forms of the matrix are the same to the bit.
        powers = jnp.rint(normal((depth // scale_block(depth), outputs), jnp.dtype("float32"), seed=2))
        scales = jnp.ldexp(1.0, powers.astype(jnp.int32) - 8)
        wide = jax.jit(lambda ints, by: (ints * jnp.repeat(by.T, scale_block(depth), axis=1)).astype(self.dtype))

        def op(kernel: MatmulBackend | Kernel, inputs: Array, weights: Array, scales: Array, wide: Array) -> Array:
            if isinstance(kernel, MatmulBackend):
                return matmul(inputs, weights, scales, kernel)
            return product(inputs, wide, inputs.dtype, on_cpu=False)

        def reference(inputs: Array, _weights: Array, _scales: Array, wide: Array) -> Array:
            return jnp.matmul(inputs.astype(jnp.float32), wide.astype(jnp.float32).T, precision="highest")

        args = (normal((tokens, depth), self.dtype, seed=1), weights, scales, wide(weights, scales))
        name = f"{outputs} by {depth}, {tokens} tokens"
        return KernelCase(name, jax.jit(op, static_argnums=0), reference, args, weights.nbytes)
