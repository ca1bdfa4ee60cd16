"""Qwen3's mixture of experts, split by expert, by width, or by both.

Every device already holds every token, after attention's all-reduce. So each multiplies the tokens that chose
its own experts, by its own part of their width, and one all-reduce adds up the results, just as it does for a dense
MLP. No token moves.
"""

import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.grouped_matmul.api import apply_gate, grouped_matmul
from kernels_pallas.grouped_matmul.groups import Groups, ungroup
from kernels_pallas.packed_matmul.api import packed_matmul
from kernels_pallas.routing.api import route
from kernels_pallas.routing.sizes import RoutingSizes
from spectre_jax.layers import nnx
from spectre_jax.layers.linear import linear, packed_param
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.parallel.sharded_sizes import ShardedSizes


class Stack(nnx.Module):
    """Each device's part of one matrix of each of its experts: `[devices * E, out, in]`.

    If it is quantized, its scales are `[devices * E, in / block, out]`.
    """

    def __init__(self, sharded: ShardedSizes, outputs: int, inputs: int, runtime: RuntimeConfig) -> None:
        config, axes = sharded.config, ("experts", None, None)
        dtype = config.quantization.dtype if config.quantization else None
        parts = runtime.mesh.size * sharded.experts_here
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


class Experts(nnx.Module):
    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        mixture, hidden = sharded.config.mixture, sharded.config.hidden_size
        assert mixture
        self.router = linear((mixture.num_experts, hidden), (None, "hidden"), runtime)
        self.gate_up = Stack(sharded, 2 * sharded.expert_width, hidden, runtime)
        self.down = Stack(sharded, hidden, sharded.expert_width, runtime)
        self.mixture = mixture
        self.sharded = sharded
        self.runtime = runtime

    def __call__(self, x: Array, live: Array) -> Array:
        """Takes `x [T, hidden]`. A token that isn't `live [T]` is padding, and costs no expert any work."""
        in_specs = (spec(), spec(), spec(), spec("experts"), spec("experts"))
        on_each = self.runtime.on_each_device(self._on_device, in_specs, spec())
        return on_each(x, live, self.router(x, jnp.float32), self.gate_up, self.down)

    def _on_device(self, x: Array, live: Array, scores: Array, gate_up: Stack, down: Stack) -> Array:
        mixture, backend, here = self.mixture, self.runtime.matmul, self.sharded.experts_here
        share = mixture.per_token / mixture.num_experts
        sizes = RoutingSizes(mixture.per_token, mixture.normalise, here, backend.tile_rows(len(x), share))
        first = lax.axis_index(TENSOR) // self.sharded.expert_cuts * here
        groups, shares = route(scores, live, first, sizes, self.runtime.routing)

        outputs = ungroup(down(gate_up(x, groups, share, gated=True), groups, share), groups)
        return lax.psum((outputs * shares[..., None]).sum(axis=1).astype(x.dtype), TENSOR)
