"""The candidates and cases of the grouped matmul and of routing."""

import dataclasses
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.grouped_matmul.api import grouped_matmul, matmul
from kernels_pallas.grouped_matmul.backend import MatmulBackend, Name, gpu_candidates, tpu_candidates
from kernels_pallas.grouped_matmul.groups import Groups, make_groups, ungroup
from kernels_pallas.grouped_matmul.reference import reference_matmul, rounded_inputs
from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.routing.api import route
from kernels_pallas.routing.reference import reference_routing
from kernels_pallas.routing.sizes import RoutingSizes
from spectre_jax.config.model import Mixture, ModelConfig
from spectre_jax.config.options import EngineOptions
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.platform.kernel_cases.case import AutotuneJob, Gpu, KernelCase, normal

_FP8 = "float8_e4m3fn"
_MOST_EXPERTS = 16  # A case holds at most the weights of so many whole experts.
_BUCKETS = (8, 64, 1024)  # for one request, a batch, and a prefill. Each is launched differently.
_UNEVEN_BUCKET = 160  # A GPU cuts it into tiles whose height is no power of two.
_SMALL_STEPS = ((8, 7),)

Steps = tuple[tuple[int, int], ...]  # buckets, each with its live tokens


def expert_jobs(
    config: ModelConfig, options: EngineOptions, runtime: RuntimeConfig, gpu: Gpu | None, *, interpret: bool
) -> dict[str, AutotuneJob]:
    """Raises Unsupported if no kernel takes the model's sizes."""
    mixture, sharded = config.mixture, runtime.sharded_sizes(config)
    # A dense matrix costs the same whatever is padding.
    steps = tuple((bucket, runtime.likely_tokens(bucket) if mixture else bucket) for bucket in _BUCKETS)
    sizes = MatmulSizes(
        "gpu" if gpu else "tpu",
        mixture,
        steps,
        experts_here=min(sharded.experts_here, _MOST_EXPERTS * sharded.expert_cuts),
        hidden=config.hidden_size,
        width=sharded.expert_width if mixture else sharded.mlp_width // sharded.mlp_cuts,
        dtype=runtime.dtype,
        weight_dtype=config.quantization.dtype if config.quantization else None,
        scale_block=config.scale_block,
    )
    rounds = options.fp8_activations and (sizes.weight_dtype, sizes.scale_block) == (_FP8, 128)
    matmuls = gpu_candidates(*gpu, rounds=rounds) if gpu else tpu_candidates()
    matmuls = [dataclasses.replace(each, interpret=interpret) for each in matmuls]
    shapes = [(2 * sizes.width, sizes.hidden), (sizes.hidden, sizes.width)]
    if config.quantization:  # The mixers' matrices use the kernel too.
        outputs = [(sharded.group + 2 + sharded.gates) * sharded.kv_heads // runtime.mesh.size * config.head_dim]
        if net := config.delta_net:
            values = net.value_heads // net.key_heads * net.value_dim
            outputs.append(2 * (net.key_dim + values) * sharded.key_heads // runtime.mesh.size)
        shapes += [(each, config.scale_block) for each in outputs]
    for shape in shapes:
        matmuls[0].check(*shape, sizes.dtype)
    jobs = {"matmul": AutotuneJob("grouped matmul", sizes, matmuls)}
    if mixture and gpu:
        routing = RouterSizes(mixture, sharded.experts_here, steps)
        jobs["routing"] = AutotuneJob("routing", routing, [Kernel("gpu", interpret), XLA])
    return jobs


def _tile_rows(mixture: Mixture, tokens: int, kernel: Name) -> int:
    return MatmulBackend(kernel).tile_rows(tokens, mixture.per_token / mixture.num_experts)


def _ranks(mixture: Mixture, tokens: int) -> np.ndarray:
    """Returns a random ranking of the experts for each token, `[tokens, experts]`."""
    return np.argsort(np.random.default_rng(0).random((tokens, mixture.num_experts)))


@dataclasses.dataclass(frozen=True)
class RouterSizes:
    mixture: Mixture
    experts_here: int
    steps: Steps

    def cases(self, *, small: bool) -> list[KernelCase]:
        return [self._case(*step) for step in (_SMALL_STEPS if small else self.steps)]

    def _case(self, tokens: int, live: int) -> KernelCase:
        mixture = self.mixture
        sizes = RoutingSizes(
            mixture.per_token, mixture.normalise, self.experts_here, _tile_rows(mixture, tokens, "gpu")
        )
        # No two scores are so close that rounding could swap them.
        scores = jnp.asarray(_ranks(mixture, tokens) * 4 / mixture.num_experts, jnp.float32)
        args = (scores, jnp.arange(tokens) < live, jnp.int32(mixture.num_experts - self.experts_here))
        op = jax.jit(lambda kernel, scores, live, first: route(scores, live, first, sizes, kernel), static_argnums=0)
        reference = functools.partial(reference_routing, sizes=sizes)
        return KernelCase(f"{live} of {tokens} tokens", op, reference, args, scores.nbytes)


@dataclasses.dataclass(frozen=True)
class MatmulSizes:
    """The sizes of an MLP, or of the experts, on one device."""

    kernel: Name
    mixture: Mixture | None  # None for a dense model that is quantized
    steps: Steps
    experts_here: int
    hidden: int
    width: int
    dtype: np.dtype
    weight_dtype: str | None = None  # if quantized
    scale_block: int = 1

    def cases(self, *, small: bool) -> list[KernelCase]:
        steps, cases = _SMALL_STEPS if small else self.steps, list[KernelCase]()
        for name, shape in {"gate and up": (2 * self.width, self.hidden), "down": (self.hidden, self.width)}.items():
            cases += self._grouped(name, shape, steps) if self.mixture else self._dense(name, shape, steps)
        if self.weight_dtype and not small:  # Attention's matrices use this kernel too.
            cases += self._dense("a square matrix", (self.hidden, self.hidden), ((_UNEVEN_BUCKET, _UNEVEN_BUCKET),))
        return cases

    def _grouped(self, name: str, shape: tuple[int, int], steps: Steps) -> Iterator[KernelCase]:
        mixture, here, is_first = self.mixture, self.experts_here, name != "down"
        assert mixture
        weights, scales = self._weights(here, *shape)
        options = {"share": mixture.per_token / mixture.num_experts, "gather": is_first, "gated": is_first}

        def op(backend: MatmulBackend, inputs: Array, weights: Array, groups: Groups, scales: Array | None) -> Array:
            live = dict(steps)[len(groups.rows)]
            return grouped_matmul(inputs, weights, groups, backend, scales, live_tokens=live, **options)  # type: ignore[arg-type]

        def reference(inputs: Array, weights: Array, groups: Groups, scales: Array | None) -> Array:
            is_here = groups.rows < len(groups.tokens)
            chosen = jnp.where(is_here, groups.experts[groups.rows // groups.tile_rows], -1)
            tokens = inputs if is_first else inputs[groups.rows.min(axis=1)]
            return reference_matmul(tokens, weights, chosen, scales, gated=is_first)

        for tokens, live in steps:
            chosen = _ranks(mixture, tokens)[:, : mixture.per_token]
            chosen = (chosen - chosen[0, 0]) % mixture.num_experts  # The first token has an expert here.
            chosen[live:] = -1
            groups = jax.jit(make_groups, static_argnums=(1, 2))(chosen, here, _tile_rows(mixture, tokens, self.kernel))
            inputs = self._inputs(tokens, shape[1])
            args = (inputs if is_first else inputs[groups.tokens], weights, groups, scales)
            bytes_read = weights.nbytes // here * len(np.intersect1d(chosen, range(here)))
            title, unpack = f"{name}, {live} of {tokens} tokens", functools.partial(jax.jit(ungroup), groups=groups)
            yield KernelCase(title, jax.jit(op, static_argnums=0), reference, args, bytes_read, unpack=unpack)

    def _dense(self, name: str, shape: tuple[int, int], steps: Steps) -> Iterator[KernelCase]:
        weights, scales = self._weights(1, *shape)

        def op(backend: MatmulBackend, inputs: Array, weights: Array, scales: Array) -> Array:
            return matmul(inputs, weights[0], scales[0], backend)

        def reference(inputs: Array, weights: Array, scales: Array) -> Array:
            return reference_matmul(inputs, weights, jnp.zeros((len(inputs), 1), jnp.int32), scales)[:, 0]

        for tokens, _ in steps:
            args = (self._inputs(tokens, shape[1]), weights, scales)
            yield KernelCase(f"{name}, {tokens} tokens", jax.jit(op, static_argnums=0), reference, args, weights.nbytes)

    def _inputs(self, tokens: int, depth: int) -> Array:
        inputs = normal((tokens, depth), self.dtype, seed=1)
        if self.weight_dtype != _FP8:
            return inputs
        # Rounded as the reference does it, so that kernels which round and kernels which don't have the same answer.
        return jax.jit(rounded_inputs, static_argnums=1)(inputs, self.scale_block).astype(self.dtype)

    def _weights(self, experts: int, outputs: int, inputs: int) -> tuple[Array, Array | None]:
        if not self.weight_dtype:
            return normal((experts, outputs, inputs), self.dtype, inputs**-0.5), None
        scales = normal((experts, inputs // self.scale_block, outputs), jnp.dtype("float32"), inputs**-0.5 / 16, seed=2)
        return normal((experts, outputs, inputs), self.dtype, 16.0).astype(self.weight_dtype), scales
