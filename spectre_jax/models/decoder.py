"""The decoder that every family shares. Shapes are named as in `kernels_pallas.tree_attention.batch`."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.gated_delta.api import make_plan
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.attention import Attention, AttentionMetadata
from spectre_jax.layers.batch import ForwardBatch, forward_batch, whole_prompt
from spectre_jax.layers.experts import Experts
from spectre_jax.layers.gated_delta import GatedDeltaNet
from spectre_jax.layers.linear import Linear, PackedLinear, linear, projection
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import PoolSizes, StatefulModel, TokenMixer
from spectre_jax.parallel.sharded_sizes import ShardedSizes

# The residual stream `[T, hidden]`, as two parts that are yet to be added. The next norm's kernel adds them.
Stream = tuple[Array, Array]

_PAGE_SIZE = 16


class MLP(nnx.Module):
    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        hidden, width, bias = sharded.config.hidden_size, sharded.mlp_width, sharded.config.mlp_bias
        axis = None if runtime.copies_mlps else "mlp"
        self.gate_up = projection((2, width, hidden), (None, axis, "hidden"), runtime, bias, sharded.config)
        self.down = projection((hidden, width), ("hidden", axis), runtime, bias, sharded.config)

    def __call__(self, x: Array) -> Array:
        gate_up = self.gate_up(x)
        return self.down(jax.nn.silu(gate_up[:, 0]) * gate_up[:, 1])


class Block(nnx.Module):
    """A token mixer and then an MLP or experts, each behind a norm."""

    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig, mixer: TokenMixer, *, sparse: bool) -> None:
        config = sharded.config
        self.attention_norm = RMSNorm(config.hidden_size, config, runtime)
        self.attention = mixer
        self.mlp_norm = RMSNorm(config.hidden_size, config, runtime)
        self.mlp = None if sparse else MLP(sharded, runtime)
        self.experts = Experts(sharded, runtime) if sparse else None

    @jax.jit  # A pass traces one block of each structure, and not every block.
    def __call__(self, stream: Stream, state: Any, metadata: AttentionMetadata) -> tuple[Stream, Any]:
        residual, x = self.attention_norm.after_adding(*stream)
        mixed, state = self.attention(x, state, metadata)
        residual, x = self.mlp_norm.after_adding(residual, mixed)
        if self.experts is not None:
            return (residual, self.experts(x, metadata.live)), state
        assert self.mlp is not None
        return (residual, self.mlp(x)), state


def run_blocks(
    blocks: Iterable[Block], stream: Stream, states: list[Any], metadata: AttentionMetadata
) -> tuple[Stream, list[Array], list[Any]]:
    """Returns the stream after the last block, its sum as it enters each block, and the blocks' new states."""
    entering, written = [], []
    for block, state in zip(blocks, states, strict=True):
        entering.append(stream[0] + stream[1])
        stream, state = block(stream, state, metadata)
        written.append(state)
    return stream, entering, written


class Decoder(StatefulModel):
    def __init__(self, config: ModelConfig, runtime: RuntimeConfig) -> None:
        if runtime.widens:
            config = dataclasses.replace(config, quantization=None)
        sharded, sparse = runtime.sharded_sizes(config), config.mixture.layers if config.mixture else ()
        table = ((sharded.vocab_size, config.hidden_size), ("vocab", "hidden"))
        self.embedding = linear(*table, runtime)
        recurrent = config.delta_net.layers if config.delta_net else ()
        kinds = [GatedDeltaNet if layer in recurrent else Attention for layer in range(config.num_layers)]
        self.blocks = nnx.List(
            [
                Block(sharded, runtime, kind(sharded, runtime), sparse=layer in sparse)
                for layer, kind in enumerate(kinds)
            ]
        )
        self.norm = RMSNorm(config.hidden_size, config, runtime)
        self.head: Any = None if config.tied_embeddings else linear(*table, runtime)
        self.config = config
        self.sharded = sharded
        self.runtime = runtime

    @property
    def output_layer(self) -> Linear | PackedLinear:
        return self.embedding if self.head is None else self.head

    @property
    def mixers(self) -> list[TokenMixer]:
        return [block.attention for block in self.blocks]

    def __call__(
        self, batch: ForwardBatch, states: list[Any], *, feature_layers: Sequence[int] = (), decode_only: bool = False
    ) -> tuple[Array, list[Array], list[Any]]:
        """Returns the hidden states `[T, hidden]`, the stream as it enters each of `feature_layers`, and the states.

        The layer after the last stands for the hidden states themselves. `decode_only` promises at most one token for
        each sequence, which allows the smallest tiles.
        """
        stream, metadata = self.embed(batch, decode_only=decode_only)
        stream, entering, states = run_blocks(self.blocks, stream, states, metadata)
        hidden = self.final_norm(stream)
        return hidden, [[*entering, hidden][layer] for layer in feature_layers], states

    def embed(self, batch: ForwardBatch, *, decode_only: bool = False) -> tuple[Stream, AttentionMetadata]:
        metadata = AttentionMetadata.of(batch, self.sharded, self.runtime, decode_only=decode_only)
        if self.config.delta_net:
            assert batch.runs
            metadata = metadata._replace(delta=make_plan(batch.ragged, batch.runs, self.runtime.delta))
        update = self.embedding.rows(batch.tokens)
        return (jnp.zeros_like(update), update), metadata

    def final_norm(self, stream: Stream) -> Array:
        return self.norm.after_adding(*stream)[1]

    def logits(self, hidden: Array, layer: Any = None) -> Array:
        """Maps `[R, hidden]` to float32 `[R, vocab]`, with -inf for the padding that evens out the shards.

        A drafter may give a cheaper `layer` in place of the output layer.
        """
        logits = (self.output_layer if layer is None else layer)(hidden, jnp.float32)
        return jnp.where(jnp.arange(self.sharded.vocab_size) < self.config.vocab_size, logits, -jnp.inf)


@jax.jit
def prompt_logits(model: Decoder, tokens: Array) -> Array:
    """Returns the logits `[T, vocab]` of a whole prompt `[T]`, outside any engine."""
    pool = PoolSizes(-(-len(tokens) // _PAGE_SIZE), _PAGE_SIZE, max_running=1)
    page_table, positions = jnp.arange(pool.num_pages)[None], jnp.arange(len(tokens))
    batch = forward_batch(pool, page_table, jnp.array([len(tokens)]), tokens, positions, runs=whole_prompt(len(tokens)))
    states = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), model.state_specs(pool))
    return model.logits(model(batch, states)[0])[:, : model.config.vocab_size]
