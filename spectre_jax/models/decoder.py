"""The decoder that every family shares. Shapes are named as in `kernels_pallas.tree_attention.batch`."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.attention import Attention, AttentionMetadata, ForwardBatch
from spectre_jax.layers.experts import Experts
from spectre_jax.layers.linear import Linear, PackedLinear, linear, projection
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.sharded_sizes import ShardedSizes

Stream = tuple[Array, Array]  # the residual stream `[T, hidden]`, as a sum that is yet to be taken

_PAGE_SIZE = 16


class MLP(nnx.Module):
    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        hidden, width, bias = sharded.config.hidden_size, sharded.mlp_width, sharded.config.mlp_bias
        self.gate_up = projection((2, width, hidden), (None, "mlp", "hidden"), runtime, bias, sharded.config)
        self.down = projection((hidden, width), ("hidden", "mlp"), runtime, bias, sharded.config)

    def __call__(self, x: Array) -> Array:
        gate_up = self.gate_up(x)
        return self.down(jax.nn.silu(gate_up[:, 0]) * gate_up[:, 1])


class Block(nnx.Module):
    def __init__(
        self, sharded: ShardedSizes, runtime: RuntimeConfig, sparse: bool, attention: type[Attention] = Attention
    ) -> None:
        config = sharded.config
        self.attention_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, runtime)
        self.attention = attention(sharded, runtime)
        self.mlp_norm = RMSNorm(config.hidden_size, config.rms_norm_eps, runtime)
        self.mlp = None if sparse else MLP(sharded, runtime)
        self.experts = Experts(sharded, runtime) if sparse else None

    @jax.jit  # A step traces one block of each structure, and not every block.
    def __call__(
        self, residual: Array, update: Array, cache: Array, metadata: AttentionMetadata
    ) -> tuple[Array, Array, Array]:
        """The stream enters, and leaves, as a sum that is yet to be taken: each norm's kernel does one addition."""
        residual, x = self.attention_norm.after_adding(residual, update)
        attended, cache = self.attention(x, cache, metadata)
        residual, x = self.mlp_norm.after_adding(residual, attended)
        if self.experts is not None:
            return residual, self.experts(x, metadata.live), cache
        assert self.mlp is not None
        return residual, self.mlp(x), cache


def run_blocks(
    blocks: Iterable[Block], stream: Stream, caches: list[Array], metadata: AttentionMetadata
) -> tuple[Stream, list[Array], list[Array]]:
    """Returns the stream after the last block, its sum as it enters each block, and the blocks' caches."""
    residual, update = stream
    entering, written = [], []
    for block, cache in zip(blocks, caches, strict=True):
        entering.append(residual + update)
        residual, update, cache = block(residual, update, cache, metadata)
        written.append(cache)
    return (residual, update), entering, written


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, runtime: RuntimeConfig) -> None:
        if runtime.widens:
            config = dataclasses.replace(config, quantization=None)
        sharded, sparse = runtime.sharded_sizes(config), config.mixture.layers if config.mixture else ()
        table = ((sharded.vocab_size, config.hidden_size), ("vocab", "hidden"))
        self.embedding = linear(*table, runtime)
        self.blocks = nnx.List([Block(sharded, runtime, layer in sparse) for layer in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, runtime)
        self.head = None if config.tied_embeddings else linear(*table, runtime)
        self.config = config
        self.sharded = sharded
        self.runtime = runtime

    @property
    def output_layer(self) -> Linear | PackedLinear:
        return self.embedding if self.head is None else self.head

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all layers and devices."""
        elements = self.config.num_layers * self.sharded.kv_heads * 2 * self.config.head_dim
        return elements * self.runtime.kv_dtype.itemsize

    def __call__(
        self, nodes: ForwardBatch, caches: list[Array], *, decode_only: bool = False
    ) -> tuple[Array, list[Array]]:
        """Returns hidden states `[T, hidden]`, and each layer's cache with the nodes' KV written in.

        `decode_only` promises at most one node for each sequence, which allows the smallest tiles.
        """
        hidden, _, caches = self._run(nodes, caches, decode_only)
        return hidden, caches

    def with_features(
        self, nodes: ForwardBatch, caches: list[Array], layers: tuple[int, ...]
    ) -> tuple[Array, Array, list[Array]]:
        """Also returns the residual stream as it enters each of `layers`, side by side: `[T, len(layers) * hidden]`."""
        hidden, entering, caches = self._run(nodes, caches, decode_only=False)
        return hidden, jnp.concatenate([entering[layer] for layer in layers], axis=1), caches

    def _run(
        self, nodes: ForwardBatch, caches: list[Array], decode_only: bool
    ) -> tuple[Array, list[Array], list[Array]]:
        stream, metadata = self.embed(nodes, decode_only=decode_only)
        stream, entering, caches = run_blocks(self.blocks, stream, caches, metadata)
        return self.final_norm(stream), entering, caches

    def embed(self, nodes: ForwardBatch, *, decode_only: bool = False) -> tuple[Stream, AttentionMetadata]:
        metadata = AttentionMetadata.of(nodes, self.sharded, self.runtime, decode_only=decode_only)
        update = self.embedding.rows(nodes.tokens)
        return (jnp.zeros_like(update), update), metadata

    def final_norm(self, stream: Stream) -> Array:
        return self.norm.after_adding(*stream)[1]

    def logits(self, hidden: Array) -> Array:
        """`[R, hidden]` to float32 `[R, vocab]`, with -inf for the padding that evens out the shards."""
        logits = self.output_layer(hidden, jnp.float32)
        return jnp.where(jnp.arange(self.sharded.vocab_size) < self.config.vocab_size, logits, -jnp.inf)


@jax.jit
def prompt_logits(model: Decoder, tokens: Array) -> Array:
    """`[T]` to `[T, vocab]`."""
    config, slots, pages = model.config, jnp.arange(len(tokens)), -(-len(tokens) // _PAGE_SIZE)
    batch = RaggedBatch(jnp.array([len(tokens)]), jnp.arange(pages)[None], slots + 1, 0 * slots)
    cache = jnp.zeros((pages, model.sharded.kv_heads, _PAGE_SIZE, 2 * config.head_dim), model.runtime.kv_dtype)
    hidden, _ = model(ForwardBatch(tokens, slots, slots, batch), [cache] * config.num_layers)
    return model.logits(hidden)[:, : config.vocab_size]
