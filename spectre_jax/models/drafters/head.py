"""The parts that every draft head has. H is a head's width."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.attention import Attention
from spectre_jax.layers.linear import linear
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.base import LocalDrafter
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.parallel.mesh import sharding
from spectre_jax.parallel.sharded_sizes import ShardedSizes


def padded(size: int, runtime: RuntimeConfig) -> int:
    """Rounds a size up so that every device gets an equal part."""
    return -(-size // runtime.mesh.size) * runtime.mesh.size


class HeadAttention(Attention):
    """Queries have a matrix of their own, since a context row needs none and slicing a fused one would copy it."""

    def __init__(self, sharded: ShardedSizes, runtime: RuntimeConfig, inputs: int | None = None) -> None:
        config, axes = sharded.config, ("heads", None, "hidden")
        head_dim, inputs = config.head_dim, inputs or config.hidden_size
        self.q = linear((sharded.kv_heads, sharded.group * head_dim, inputs), axes, runtime, config.qkv_bias)
        self.kv = linear((sharded.kv_heads, 2 * head_dim, inputs), axes, runtime, config.qkv_bias)
        self._init_rest(sharded, runtime)

    def _project(self, x: Array) -> Array:
        # XLA merges products that share an input, and on a GPU would concatenate their weights at every step.
        return jnp.concatenate([self.q(lax.optimization_barrier(x)), self.kv(x)], axis=2)

    def _project_keys(self, x: Array) -> Array:
        return self.kv(x)


class HeadBase(LocalDrafter):
    """A small drafter that reads the target's hidden states, and may borrow its embedding and output layer."""

    config: HeadConfig

    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        sharded, hidden = runtime.sharded_sizes(config.layers), config.layers.hidden_size
        draft_vocab, table = padded(config.draft_vocab_size, runtime), ("vocab", "hidden")
        features = padded(config.num_taps * config.target_hidden_size, runtime)
        self.fc = linear((hidden, features), ("hidden", "mlp"), runtime)
        self.norm = RMSNorm(hidden, config.layers, runtime)
        self.embedding = linear((sharded.vocab_size, hidden), table, runtime) if config.own_embedding else None
        self.output_layer = linear((draft_vocab, hidden), table, runtime) if config.own_output_layer else None
        self.draft_tokens = runtime.param((draft_vocab,), None, dtype="int32") if config.reduced_vocab else None
        self.feature_layers = config.feature_layers(target.num_layers)
        self.algorithm = config.algorithm
        self.config = config
        self.sharded = sharded
        self.runtime = runtime

    @property
    def as_model(self) -> ModelConfig:
        return dataclasses.replace(self.config.layers, vocab_size=self.config.draft_vocab_size)

    @property
    def extend_weights(self) -> int:
        config, layers = self.config, self.config.layers
        keys_and_values = 2 * layers.num_layers * layers.num_kv_heads * layers.head_dim
        return layers.hidden_size * (config.num_taps * config.target_hidden_size + keys_and_values)

    def token_ids(self) -> Array | None:
        """Returns the target's token for each column of the logits, or None if the head has the whole vocabulary."""
        return None if self.draft_tokens is None else self.draft_tokens[...]

    def logits(self, target: Decoder, hidden: Array) -> Array:
        """Maps `[N, H]` to float32 `[N, draft vocab]`, with -inf for the padding that evens out the shards."""
        config = self.config
        logits = self.output_layer_in(target)(hidden, jnp.float32) * config.output_multiplier
        if config.softcap:
            logits = jnp.tanh(logits / config.softcap) * config.softcap
        return jnp.where(jnp.arange(logits.shape[1]) < config.draft_vocab_size, logits, -jnp.inf)

    def _embed(self, target: Decoder, tokens: Array) -> Array:
        return (target.embedding if self.embedding is None else self.embedding).rows(tokens)

    def _project_features(self, features: Array) -> Array:
        """Each device multiplies its own columns, and an all-reduce adds them up."""
        features = jnp.pad(features, ((0, 0), (0, -features.shape[1] % self.runtime.mesh.size)))
        return self.fc(lax.with_sharding_constraint(features, sharding(self.runtime.mesh, None, "mlp")))
