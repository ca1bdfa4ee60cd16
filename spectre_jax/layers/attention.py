"""The attention layer. Shapes are named as in `kernels_pallas.tree_attention.batch`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from kernels_pallas.kv_cache.api import move_kv, rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.tree_attention.api import attend_packed
from kernels_pallas.tree_attention.batch import RaggedBatch, Tiles, make_tiles
from spectre_jax.config.model import Rope
from spectre_jax.layers.linear import projection
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import spec
from spectre_jax.parallel.sharded_sizes import ShardedSizes

CACHE_AXES = (None, "heads", None, None)


class ForwardBatch(NamedTuple):
    """A step's input: a flat, ragged batch of nodes."""

    tokens: Array  # [T]
    positions: Array  # [T]
    slot_mapping: Array  # [T], where each node's KV goes; past the cache's end for padding
    batch: RaggedBatch


class AttentionMetadata(NamedTuple):
    """What every layer needs, computed once a step."""

    angles: tuple[Array, Array]
    slot_mapping: Array
    tiles: Tiles
    live: Array  # [T], false for padding

    @classmethod
    def of(
        cls, nodes: ForwardBatch, sharded: ShardedSizes, runtime: RuntimeConfig, *, decode_only: bool = False
    ) -> "AttentionMetadata":
        shards = runtime.mesh.size
        tile_size = runtime.attention.tile_size(
            1 if decode_only else len(nodes.tokens),
            len(nodes.batch.node_counts),
            sharded.heads // shards,
            sharded.kv_heads // shards,
        )
        angles = rope_angles(nodes.positions, sharded.config.rope)
        live = jnp.arange(len(nodes.tokens)) < nodes.batch.node_counts.sum()
        return cls(angles, nodes.slot_mapping, make_tiles(nodes.batch, tile_size), live)


class Attention(nnx.Module):
    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        config = sharded.config
        # Fused by KV head, as its G queries, its key and its value, so that a shard holds whole groups.
        fused = (sharded.kv_heads, (sharded.group + 2) * config.head_dim, config.hidden_size)
        self.qkv = projection(fused, ("heads", None, "hidden"), runtime, config.qkv_bias, config)
        self._init_rest(sharded, runtime)

    def _init_rest(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        """Everything but the input's projection, which draft heads lay out differently."""
        config = sharded.config
        head_dim, hidden = config.head_dim, config.hidden_size
        self.out = projection((hidden, sharded.heads * head_dim), ("hidden", "heads"), runtime, config.out_bias, config)
        self.q_norm = RMSNorm(head_dim, config.rms_norm_eps, runtime) if config.qk_norm else None
        self.k_norm = RMSNorm(head_dim, config.rms_norm_eps, runtime) if config.qk_norm else None
        self.head_dim = head_dim
        self.eps = config.rms_norm_eps
        self.runtime = runtime

    def _project(self, x: Array) -> Array:
        """Each KV head's queries, key and value: `[T, K, (G + 2) * D]`."""
        return self.qkv(x)

    def __call__(self, x: Array, cache: Array, metadata: AttentionMetadata) -> tuple[Array, Array]:
        runtime = self.runtime

        def attend(qkv: Array, cache: Array, rotation: Rotation, metadata: AttentionMetadata) -> tuple[Array, Array]:
            tiles, group = metadata.tiles, qkv.shape[2] - 2
            rows = runtime.attention.rows(tiles, group)
            cache, packed = rope_and_store(qkv, cache, metadata.slot_mapping, rotation, runtime.rope, tiles, rows)
            assert packed is not None
            return cache, attend_packed(packed, group, cache, tiles, runtime.attention, runtime.merge)

        cache, attended = self._by_head(attend, self._project(x), cache, metadata.angles, metadata)
        return self.out(attended.reshape(len(x), -1)), cache

    def _by_head(
        self, function: Callable[..., Any], qkv: Array, cache: Array, angles: tuple[Array, Array], other: Any
    ) -> Any:
        """Calls `function(qkv, cache, rotation, other)` on each device's heads. Its results are split by head too."""
        q_norm, k_norm = (None if norm is None else norm.weight[...] for norm in (self.q_norm, self.k_norm))
        by_head = spec(None, "heads")
        return jax.shard_map(
            function,
            mesh=self.runtime.mesh,
            in_specs=(by_head, spec(*CACHE_AXES), spec(), spec()),
            out_specs=(spec(*CACHE_AXES), by_head),
            check_vma=False,
        )(qkv.reshape(*qkv.shape[:2], -1, self.head_dim), cache, Rotation(*angles, q_norm, k_norm, self.eps), other)


def move_slots(caches: list[Array], moves: Array, runtime: RuntimeConfig) -> list[Array]:
    """Copies KV within every layer's cache. `moves [2, R]` has the sources above the destinations."""
    move, cache_spec = functools.partial(move_kv, kernel=runtime.rope), spec(*CACHE_AXES)
    in_specs = (cache_spec, spec(), spec())
    on_each = jax.shard_map(move, mesh=runtime.mesh, in_specs=in_specs, out_specs=cache_spec, check_vma=False)
    return on_each(caches, *moves)


def rope_angles(positions: Array, rope: Rope) -> tuple[Array, Array]:
    """Cosines and sines `[T, D / 2]` for `positions [T]`."""
    angles = positions[:, None].astype(jnp.float32) * np.array(rope.frequencies, np.float32)
    return rope.amplitude * jnp.cos(angles), rope.amplitude * jnp.sin(angles)
