"""The decoder of Llama, Qwen2, Qwen3 and Qwen3-MoE. Shapes are named as in `kernels_pallas.tree_attention.batch`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from kernels_pallas.tree_attention.api import tree_attention, write_kv
from kernels_pallas.tree_attention.batch import RaggedBatch, Tiles, make_tiles
from spectre_jax.core.config import ModelConfig
from spectre_jax.models.experts import Experts
from spectre_jax.models.layers import Linear, Placement, RMSNorm, projection, rope_angles, rotate
from spectre_jax.parallel.mesh import spec
from spectre_jax.parallel.split import Split

CACHE_AXES = (None, "heads", None, None)


class Nodes(NamedTuple):
    """A step's input: a flat, ragged batch of nodes."""

    tokens: Array  # [T]
    positions: Array  # [T]
    slot_mapping: Array  # [T], where each node's KV goes; past the cache's end for padding
    batch: RaggedBatch


class Shared(NamedTuple):
    """What every layer needs, computed once a step."""

    angles: tuple[Array, Array]
    slot_mapping: Array
    tiles: Tiles
    live: Array  # [T], false for padding

    @classmethod
    def of(cls, nodes: Nodes, split: Split, placement: Placement, *, decode_only: bool = False) -> "Shared":
        shards = placement.mesh.size
        tile_size = placement.attention.tile_size(
            1 if decode_only else len(nodes.tokens),
            len(nodes.batch.node_counts),
            split.heads // shards,
            split.kv_heads // shards,
        )
        angles = rope_angles(nodes.positions, split.config.rope)
        live = jnp.arange(len(nodes.tokens)) < nodes.batch.node_counts.sum()
        return cls(angles, nodes.slot_mapping, make_tiles(nodes.batch, tile_size), live)


class Attention(nnx.Module):
    def __init__(self, split: Split, placement: Placement) -> None:
        config = split.config
        # Fused by KV head, as its G queries, its key and its value, so that a shard holds whole groups.
        fused = (split.kv_heads, (split.group + 2) * config.head_dim, config.hidden_size)
        self.qkv = projection(fused, ("heads", None, "hidden"), placement, config.qkv_bias, config)
        self._init_rest(split, placement)

    def _init_rest(self, split: Split, placement: Placement) -> None:
        """Everything but the input's projection, which draft heads lay out differently."""
        config = split.config
        head_dim, hidden = config.head_dim, config.hidden_size
        self.out = projection((hidden, split.heads * head_dim), ("hidden", "heads"), placement, config.out_bias, config)
        self.q_norm = RMSNorm(head_dim, config.rms_norm_eps, placement) if config.qk_norm else None
        self.k_norm = RMSNorm(head_dim, config.rms_norm_eps, placement) if config.qk_norm else None
        self.head_dim = head_dim
        self.placement = placement

    def _project(self, x: Array) -> tuple[Array, Array, Array]:
        """Queries `[T, K, G, D]`, and keys and values `[T, K, 1, D]`."""
        fused = self.qkv(x)
        fused = fused.reshape(*fused.shape[:2], -1, self.head_dim)  # [T, K, G + 2, D]
        return fused[:, :, :-2], fused[:, :, -2:-1], fused[:, :, -1:]

    def __call__(self, x: Array, cache: Array, shared: Shared) -> tuple[Array, Array]:
        queries, keys, values = self._project(x)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys = self.q_norm(queries), self.k_norm(keys)
        queries = rotate(queries, shared.angles).reshape(len(x), -1, self.head_dim)
        kv = jnp.concatenate([rotate(keys, shared.angles), values], axis=-1)[:, :, 0]

        def attend(queries: Array, kv: Array, cache: Array, shared: Shared) -> tuple[Array, Array]:
            cache = write_kv(cache, shared.slot_mapping, kv)
            return tree_attention(queries, cache, shared.tiles, self.placement.attention), cache

        by_head, cache_spec = spec(None, "heads", None), spec(*CACHE_AXES)
        attended, cache = jax.shard_map(
            attend,
            mesh=self.placement.mesh,
            in_specs=(by_head, by_head, cache_spec, spec()),
            out_specs=(by_head, cache_spec),
            check_vma=False,
        )(queries, kv, cache, shared)
        return self.out(attended.reshape(len(x), -1)), cache


class MLP(nnx.Module):
    def __init__(self, split: Split, placement: Placement) -> None:
        hidden, width, bias = split.config.hidden_size, split.mlp_width, split.config.mlp_bias
        self.gate_up = projection((2, width, hidden), (None, "mlp", "hidden"), placement, bias, split.config)
        self.down = projection((hidden, width), ("hidden", "mlp"), placement, bias, split.config)

    def __call__(self, x: Array) -> Array:
        gate_up = self.gate_up(x)
        return self.down(jax.nn.silu(gate_up[:, 0]) * gate_up[:, 1])


class Block(nnx.Module):
    def __init__(
        self, split: Split, placement: Placement, sparse: bool, attention: type[Attention] = Attention
    ) -> None:
        config = split.config
        self.attention_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, placement)
        self.attention = attention(split, placement)
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, placement)
        self.mlp = None if sparse else MLP(split, placement)
        self.experts = Experts(split, placement) if sparse else None

    @jax.jit  # A step traces one block of each structure, and not every block.
    def __call__(self, x: Array, cache: Array, shared: Shared) -> tuple[Array, Array]:
        attended, cache = self.attention(self.attention_norm(x), cache, shared)
        x = x + attended
        if self.experts is not None:
            return x + self.experts(self.mlp_norm(x), shared.live), cache
        assert self.mlp is not None
        return x + self.mlp(self.mlp_norm(x)), cache


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        if placement.widens:
            config = dataclasses.replace(config, quantization=None)
        split, sparse = Split.of(config, placement.mesh.size), config.mixture.layers if config.mixture else ()
        table = ((split.vocab_size, config.hidden_size), ("vocab", "hidden"))
        self.embedding = Linear(*table, placement)
        self.blocks = nnx.List([Block(split, placement, layer in sparse) for layer in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, placement)
        self.head = None if config.tied_embeddings else Linear(*table, placement)
        self.config = config
        self.split = split
        self.placement = placement

    @property
    def output_layer(self) -> Linear:
        return self.embedding if self.head is None else self.head

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers and devices."""
        return self.config.num_layers * self.split.kv_heads * 2 * self.config.head_dim * self.placement.dtype.itemsize

    def __call__(self, nodes: Nodes, caches: list[Array], *, decode_only: bool = False) -> tuple[Array, list[Array]]:
        """Returns hidden states `[T, hidden]`, and each layer's cache with the nodes' KV written in.

        `decode_only` promises at most one node for each sequence, which allows the smallest tiles.
        """
        hidden, _, caches = self._run(nodes, caches, decode_only)
        return hidden, caches

    def with_features(
        self, nodes: Nodes, caches: list[Array], layers: tuple[int, ...]
    ) -> tuple[Array, Array, list[Array]]:
        """Also returns the residual stream as it enters each of `layers`, side by side: `[T, len(layers) * hidden]`."""
        hidden, entering, caches = self._run(nodes, caches, decode_only=False)
        return hidden, jnp.concatenate([entering[layer] for layer in layers], axis=1), caches

    def _run(self, nodes: Nodes, caches: list[Array], decode_only: bool) -> tuple[Array, list[Array], list[Array]]:
        shared = Shared.of(nodes, self.split, self.placement, decode_only=decode_only)
        x = self.embedding.rows(nodes.tokens)
        entering, written = [], []
        for block, cache in zip(self.blocks, caches, strict=True):
            entering.append(x)
            x, cache = block(x, cache, shared)
            written.append(cache)
        return self.norm(x), entering, written

    def logits(self, hidden: Array) -> Array:
        """`[R, hidden]` to float32 `[R, vocab]`, with -inf for the padding that evens out the shards."""
        logits = self.output_layer(hidden, jnp.float32)
        return jnp.where(jnp.arange(self.split.vocab_size) < self.config.vocab_size, logits, -jnp.inf)
