"""Qwen3's mixture of experts, split by expert, by width, or by both.

Every device already holds every token, after attention's all-reduce. So each multiplies the tokens that chose
its own experts, by its own part of their width, and one all-reduce adds up the results, just as it does for a dense
MLP. No token moves. A shared expert is always split by width, and its parts join the same all-reduce.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.api import apply_gate, grouped_matmul, matmul
from kernels_pallas.grouped_matmul.groups import Groups, ungroup
from kernels_pallas.packed_matmul.api import packed_matmul
from kernels_pallas.routing.api import route
from kernels_pallas.routing.sizes import RoutingSizes
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.linear import linear, packed_param, product
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.parallel.sharded_sizes import ShardedSizes


class Stack(nnx.Module):
    """Each device's part of one matrix of each of its experts: `[devices * E, out, in]`.

    If it is quantized, its scales are `[devices * E, in / block, out]`.
    """

    def __init__(
        self, config: ModelConfig, experts_here: int, outputs: int, inputs: int, runtime: RuntimeConfig
    ) -> None:
        axes = ("experts", None, None)
        dtype = config.quantization.dtype if config.quantization else None
        parts = runtime.mesh.size * experts_here
        shape = (parts, outputs, inputs)
        self.is_packed = runtime.packs_int8 if dtype else runtime.packs_bfloat16
        self.weight = (
            packed_param(shape, axes, runtime, dtype or "bfloat16", stacked=True)
            if self.is_packed
            else runtime.param(shape, *axes, dtype=dtype)
        )
        scales = (parts, inputs // config.scale_block, outputs)
        self.scales = runtime.param(scales, *axes, dtype="float32") if dtype else None
        self.outputs = outputs
        self.runtime = runtime

    def __call__(self, x: Array, groups: Groups, share: float, *, gated: bool = False) -> Array:
        """Multiplies on one device. A `gated` stack takes the tokens, and any other takes the rows of `groups`."""
        weights, scales = self.weight[...], None if self.scales is None else self.scales[...]
        if not self.is_packed:
            backend, live = self.runtime.matmul, self.runtime.likely_tokens(len(groups.rows))
            return grouped_matmul(
                x, weights, groups, backend, scales, share=share, live_tokens=live, gather=gated, gated=gated
            )
        outputs = packed_matmul(x[groups.tokens] if gated else x, weights, self.outputs, scales, groups)
        return apply_gate(outputs) if gated else outputs

    def dense(self, x: Array) -> Array:
        """Multiplies every token by the only matrix on this device."""
        weights, scales = self.weight[...], None if self.scales is None else self.scales[...]
        if self.is_packed:
            return packed_matmul(x, weights, self.outputs, scales)
        if scales is not None:
            return matmul(x, weights[0], scales[0], self.runtime.matmul)
        return product(x, weights[0], x.dtype, on_cpu=self.runtime.platform == "cpu").astype(x.dtype)


class SharedExpert(nnx.Module):
    """An expert that every token takes. Every parameter has the devices on its first axis."""

    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        config, hidden = sharded.config.at("blocks.experts.shared"), sharded.config.hidden_size
        self.gate_up = Stack(config, 1, 2 * sharded.shared_width, hidden, runtime)
        self.down = Stack(config, 1, hidden, sharded.shared_width, runtime)
        self.gate = runtime.param((runtime.mesh.size, hidden), "experts", None)

    def __call__(self, x: Array) -> Array:
        """Returns this device's part of the weighted output, in float32."""
        # A sum of products fuses with its neighbours, where a matmul with one row would be a launch.
        weight = jax.nn.sigmoid((x.astype(jnp.float32) * self.gate[...]).sum(axis=1, keepdims=True))
        return weight * self.down.dense(apply_gate(self.gate_up.dense(x)))


class Experts(nnx.Module):
    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        mixture, hidden = sharded.config.mixture, sharded.config.hidden_size
        assert mixture
        self.router = linear((mixture.num_experts, hidden), (None, "hidden"), runtime)
        self.gate_up = Stack(sharded.config, sharded.experts_here, 2 * sharded.expert_width, hidden, runtime)
        self.down = Stack(sharded.config, sharded.experts_here, hidden, sharded.expert_width, runtime)
        self.shared = SharedExpert(sharded, runtime) if mixture.shared_width else None
        self.mixture = mixture
        self.sharded = sharded
        self.runtime = runtime

    def __call__(self, x: Array, live: Array) -> Array:
        """Takes `x [T, hidden]`. A token that isn't `live [T]` is padding, and costs no expert any work."""
        in_specs = (spec(), spec(), spec(), *[spec("experts")] * 3)
        on_each = self.runtime.on_each_device(self._on_device, in_specs, spec())
        return on_each(x, live, self.router(x, jnp.float32), self.gate_up, self.down, self.shared)

    def _on_device(
        self, x: Array, live: Array, scores: Array, gate_up: Stack, down: Stack, shared: SharedExpert | None
    ) -> Array:
        mixture, backend, here = self.mixture, self.runtime.matmul, self.sharded.experts_here
        share = mixture.per_token / mixture.num_experts
        sizes = RoutingSizes(mixture.per_token, mixture.normalise, here, backend.tile_rows(len(x), share))
        first = lax.axis_index(TENSOR) // self.sharded.expert_cuts * here
        groups, shares = route(scores, live, first, sizes, self.runtime.routing)

        outputs = ungroup(down(gate_up(x, groups, share, gated=True), groups, share), groups)
        routed = (outputs * shares[..., None]).sum(axis=1)
        return lax.psum((routed if shared is None else routed + shared(x)).astype(x.dtype), TENSOR)
