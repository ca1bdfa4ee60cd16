"""Attention over a paged KV cache. Shapes are named as in `kernels_pallas.tree_attention.batch`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.kv_cache.api import move_kv, rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.api import attend_packed
from kernels_pallas.tree_attention.batch import Tiles, make_tiles
from spectre_jax.config.model import Rope
from spectre_jax.layers.batch import ForwardBatch
from spectre_jax.layers.linear import projection
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import Pool, TokenMixer
from spectre_jax.parallel.mesh import sharding, spec
from spectre_jax.parallel.sharded_sizes import ShardedSizes

CACHE_AXES = (None, "heads", None, None)


class AttentionMetadata(NamedTuple):
    """What every attention layer needs of a batch. It is computed once for the pass."""

    angles: tuple[Array, Array]
    slot_mapping: Array
    tiles: Tiles
    live: Array  # [T], false for padding
    delta: Any = None  # the `Plan` of a hybrid's recurrent layers

    @classmethod
    def of(
        cls, batch: ForwardBatch, sharded: ShardedSizes, runtime: RuntimeConfig, *, decode_only: bool = False
    ) -> "AttentionMetadata":
        shards = runtime.mesh.size
        tile_size = runtime.attention.tile_size(
            1 if decode_only else len(batch.tokens),
            len(batch.ragged.node_counts),
            sharded.heads // shards,
            sharded.kv_heads // shards,
        )
        angles = rope_angles(batch.positions, sharded.config.rope)
        live = jnp.arange(len(batch.tokens)) < batch.ragged.node_counts.sum()
        return cls(angles, batch.slot_mapping, make_tiles(batch.ragged, tile_size), live)


class Attention(TokenMixer):
    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        config = sharded.config.at("blocks.attention")
        # Fused by KV head, as its G queries, its key, its value and any gates, so that a shard holds whole groups.
        fused = (sharded.kv_heads, (sharded.group + 2 + sharded.gates) * config.head_dim, config.hidden_size)
        self.qkv = projection(fused, ("heads", None, "hidden"), runtime, config.qkv_bias, config)
        self._init_rest(sharded, runtime)

    def _init_rest(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        """Builds all but the input's projection, which draft heads lay out differently."""
        config = sharded.config.at("blocks.attention")
        head_dim, hidden = config.head_dim, config.hidden_size
        self.out = projection((hidden, sharded.heads * head_dim), ("hidden", "heads"), runtime, config.out_bias, config)
        self.q_norm = RMSNorm(head_dim, config, runtime) if config.qk_norm else None
        self.k_norm = RMSNorm(head_dim, config, runtime) if config.qk_norm else None
        self.kv_heads = sharded.kv_heads
        self.gates = sharded.gates
        self.head_dim = head_dim
        self.eps = config.rms_norm_eps
        self.runtime = runtime

    def state_spec(self, pool: Pool) -> jax.ShapeDtypeStruct:
        shape = (pool.num_pages, self.kv_heads, pool.page_size, 2 * self.head_dim)
        return jax.ShapeDtypeStruct(shape, self.runtime.kv_dtype, sharding=sharding(self.runtime.mesh, *CACHE_AXES))

    def commit(self, states: list[Array], moves: Array) -> list[Array]:
        """A rejected token's KV is simply overwritten later, so only an accepted one's has to move."""
        move, cache_spec = functools.partial(move_kv, kernel=self.runtime.rope), spec(*CACHE_AXES)
        return self.runtime.on_each_device(move, (cache_spec, spec(), spec()), cache_spec)(states, *moves[:2])

    def _project(self, x: Array) -> Array:
        """Returns each KV head's queries, key, value and gates: `[T, K, (G + 2 + gates) * D]`."""
        return self.qkv(x)

    def __call__(self, x: Array, cache: Array, metadata: AttentionMetadata) -> tuple[Array, Array]:
        runtime = self.runtime

        def attend(qkv: Array, cache: Array, rotation: Rotation, metadata: AttentionMetadata) -> tuple[Array, Array]:
            tiles, group = metadata.tiles, qkv.shape[2] - 2 - self.gates
            rows = runtime.attention.rows(tiles, group)
            cache, packed = rope_and_store(
                qkv, cache, metadata.slot_mapping, rotation, runtime.rope, tiles, rows, self.gates
            )
            assert packed is not None
            gates = qkv if self.gates else None
            return cache, attend_packed(packed, group, cache, tiles, runtime.attention, runtime.merge, gates)

        cache, attended = self._by_head(attend, self._project(x), cache, metadata.angles, metadata)
        return self.out(attended.reshape(len(x), -1)), cache

    def write(self, x: Array, angles: tuple[Array, Array], slot_mapping: Array, cache: Array) -> Array:
        """Stores the keys and values of `x [T, inputs]`, and attends to nothing."""

        def store(qkv: Array, cache: Array, rotation: Rotation, slot_mapping: Array) -> tuple[Array, Array | None]:
            return rope_and_store(qkv, cache, slot_mapping, rotation, self.runtime.rope, None, 0, self.gates)

        return self._by_head(store, self._project_keys(x), cache, angles, slot_mapping)[0]

    def _project_keys(self, x: Array) -> Array:
        """Projects as `_project` does, though it may leave out the queries."""
        return self.qkv(x)

    def _by_head(
        self, function: Callable[..., Any], qkv: Array, cache: Array, angles: tuple[Array, Array], other: Any
    ) -> Any:
        """Calls `function(qkv, cache, rotation, other)` on each device's heads. Its results are split by head too."""
        q_norm, k_norm = (None if norm is None else norm.weight[...] for norm in (self.q_norm, self.k_norm))
        by_head, cache_spec = spec(None, "heads"), spec(*CACHE_AXES)
        on_each = self.runtime.on_each_device(function, (by_head, cache_spec, spec(), spec()), (cache_spec, by_head))
        rotation = Rotation(*angles, q_norm, k_norm, self.eps)
        return on_each(qkv.reshape(*qkv.shape[:2], -1, self.head_dim), cache, rotation, other)


def rope_angles(positions: Array, rope: Rope) -> tuple[Array, Array]:
    """Returns the cosines and sines `[T, pairs]` for `positions [T]`."""
    angles = positions[:, None].astype(jnp.float32) * np.array(rope.frequencies, np.float32)
    return rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)
