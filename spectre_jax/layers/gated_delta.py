"""Gated DeltaNet, a recurrent token mixer. Shapes are named as in `kernels_pallas.gated_delta.batch`."""

import functools

import jax
from jax import Array

from kernels_pallas.gated_delta.api import Sizes, State, Weights, gated_delta, move_log, state_shapes
from spectre_jax.layers.attention import AttentionMetadata
from spectre_jax.layers.linear import linear, projection
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import Pool, TokenMixer
from spectre_jax.parallel.mesh import sharding, spec
from spectre_jax.parallel.sharded_sizes import ShardedSizes


class GatedDeltaNet(TokenMixer):
    """Everything is laid out by key head, so that a shard holds whole key heads with their value heads."""

    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        config, net = sharded.config.at("blocks.delta_net"), sharded.config.delta_net
        assert net
        heads, group, hidden = sharded.key_heads, net.value_heads // net.key_heads, config.hidden_size
        values, by_head = group * net.value_dim, ("heads", None, "hidden")
        # A key head's rows are its query, its key, its values and their gates; and then each value head's b and a.
        # Those are never quantized. Where the others aren't either, one matrix holds all, which saves launches.
        sizes = Sizes(heads, group, net.key_dim, net.value_dim, net.conv_taps)
        rows = sizes.projected if config.quantization else sizes.joined
        self.qkvz = projection((heads, rows, hidden), by_head, runtime, False, config)
        self.ba = linear((heads, 2 * group, hidden), by_head, runtime) if config.quantization else None
        self.conv = runtime.param((heads, net.conv_taps, 2 * net.key_dim + values), "heads", None, None)
        self.a_log = runtime.param((heads, group), "heads", None, dtype="float32")
        self.dt_bias = runtime.param((heads, group), "heads", None, dtype="float32")
        self.norm = runtime.param((net.value_dim,), None)
        self.out = projection((hidden, heads * values), ("hidden", "heads"), runtime, False, config)
        self.sizes = sizes
        self.eps = config.rms_norm_eps
        self.runtime = runtime

    def state_spec(self, pool: Pool) -> State:
        slots = (pool.max_running, pool.snapshots, pool.log_size)
        # To read or write one cell of a bfloat16 log, XLA on a CPU would convert all of it.
        is_wide = self.runtime.platform == "cpu" and self.runtime.delta.name == "xla"
        shapes = state_shapes(self.sizes, "float32" if is_wide else self.runtime.dtype, *slots)
        by_head = sharding(self.runtime.mesh, None, "heads")
        return jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=by_head), shapes)

    def commit(self, states: list[State], moves: Array) -> list[State]:
        """The accepted tokens move into a chain in the log, which the next pass folds into the state."""
        move, by_head = functools.partial(move_log, kernel=self.runtime.delta), spec(None, "heads")
        return self.runtime.on_each_device(move, (by_head, spec(), spec()), by_head)(states, *moves[2:])

    def __call__(self, x: Array, state: State, metadata: AttentionMetadata) -> tuple[Array, State]:
        weights = Weights(self.conv[...], self.a_log[...], self.dt_bias[...], self.norm[...])
        mix, by_head = functools.partial(gated_delta, eps=self.eps, kernel=self.runtime.delta), spec(None, "heads")
        in_specs = (by_head, by_head, Weights._make([*[spec("heads")] * 3, spec()]), by_head, spec())
        on_each = self.runtime.on_each_device(mix, in_specs, (by_head, by_head))
        mixed, state = on_each(self.qkvz(x), None if self.ba is None else self.ba(x), weights, state, metadata.delta)
        return self.out(mixed.reshape(len(x), -1)), state
