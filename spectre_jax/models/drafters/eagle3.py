"""EAGLE-3: one layer, whose row p pairs the target's features at p with token p + 1, and predicts token p + 2."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from kernels_pallas.tree_attention.batch import windowed
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.attention import AttentionMetadata, ForwardBatch, rope_angles
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import MLP, Decoder
from spectre_jax.models.drafters.head import HeadAttention, HeadBase
from spectre_jax.models.drafters.head_config import HeadConfig


class Eagle3Head(HeadBase):
    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        super().__init__(config, target, runtime)
        hidden, tap, eps = config.layers.hidden_size, config.target_hidden_size, config.layers.rms_norm_eps
        self.input_norm = RMSNorm(config.num_taps * tap, eps, runtime) if config.norm_before_fc else None
        self.fc_norms = nnx.List([RMSNorm(tap, eps, runtime) for _ in range(config.num_taps) if config.fc_norm])
        self.attention_norm = RMSNorm(hidden, eps, runtime)  # of the embedding
        self.carry_norm = RMSNorm(hidden, eps, runtime)
        self.attention = HeadAttention(self.sharded, runtime, 2 * hidden)
        self.mlp_norm = RMSNorm(hidden, eps, runtime)
        self.mlp = MLP(self.sharded, runtime)

    def fuse(self, features: Array) -> Array:
        """The target's `features [T, taps * its width]` as the first depth's carry, `[T, H]`."""
        if self.input_norm is not None:
            features = self.input_norm(features)
        if self.config.fc_norm:
            taps = jnp.split(features, self.config.num_taps, axis=1)
            features = jnp.concatenate([norm(tap) for norm, tap in zip(self.fc_norms, taps, strict=True)], axis=1)
        return self._project_features(features)

    def write_context(
        self,
        target: Decoder,
        fused: Array,
        next_tokens: Array,
        positions: Array,
        slot_mapping: Array,
        caches: list[Array],
    ) -> list[Array]:
        """Stores the KV of rows whose output isn't needed. A slot past the cache's end is skipped."""
        (cache,) = caches
        paired = self._pair(target, next_tokens, self.carry_norm(fused))
        return [self.attention.write(paired, rope_angles(positions, self.config.layers.rope), slot_mapping, cache)]

    def __call__(
        self, target: Decoder, carry: Array, nodes: ForwardBatch, caches: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Pairs `carry [T, H]` with the nodes' tokens, and returns the carry for the next depth.

        A window is counted back from each node's `prefix`, so a drafted node sees the context that its root sees.
        """
        (cache,), (mask,) = caches, self.config.masks
        if mask.window:
            nodes = nodes._replace(batch=windowed(nodes.batch, nodes.batch.prefix - mask.window, cache.shape[2]))
        normed = self.carry_norm(carry)
        metadata = AttentionMetadata.of(nodes, self.sharded, self.runtime)
        attended, cache = self.attention(self._pair(target, nodes.tokens, normed), cache, metadata)
        x = (normed if self.config.norm_before_residual else carry) + attended
        x = x + self.mlp(self.mlp_norm(x))
        return self.norm(x) if self.config.norm_output else x, [cache]

    def logits(self, target: Decoder, hidden: Array) -> Array:
        """Of a carry `[N, H]` that `__call__` returned."""
        return super().logits(target, hidden if self.config.norm_output else self.norm(hidden))

    def _pair(self, target: Decoder, tokens: Array, normed_carry: Array) -> Array:
        return jnp.concatenate([self.attention_norm(self._embed(target, tokens)), normed_carry], axis=1)
