"""EAGLE-3: one layer, whose row p pairs the target's features at p with token p + 1, and predicts token p + 2."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from kernels_pallas.tree_attention.batch import windowed
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.attention import AttentionMetadata, rope_angles
from spectre_jax.layers.batch import ForwardBatch
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import TokenMixer
from spectre_jax.models.decoder import MLP, Decoder
from spectre_jax.models.drafters.base import Committed, TreeShape
from spectre_jax.models.drafters.head import HeadAttention, HeadBase
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, Rows, TopTokens


class Eagle3Head(HeadBase):
    carries = True

    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        super().__init__(config, target, runtime)
        layers, hidden, tap = config.layers, config.layers.hidden_size, config.target_hidden_size
        self.input_norm = RMSNorm(config.num_taps * tap, layers, runtime) if config.norm_before_fc else None
        self.fc_norms = nnx.List([RMSNorm(tap, layers, runtime) for _ in range(config.num_taps) if config.fc_norm])
        self.attention_norm = RMSNorm(hidden, layers, runtime)  # of the embedding
        self.carry_norm = RMSNorm(hidden, layers, runtime)
        self.attention = HeadAttention(self.sharded, runtime, 2 * hidden)
        self.mlp_norm = RMSNorm(hidden, layers, runtime)
        self.mlp = MLP(self.sharded, runtime)

    def fuse(self, features: Array) -> Array:
        """Turns the target's `features [T, taps * its width]` into the first depth's carry, `[T, H]`."""
        if self.input_norm is not None:
            features = self.input_norm(features)
        if self.config.fc_norm:
            taps = jnp.split(features, self.config.num_taps, axis=1)
            features = jnp.concatenate([norm(tap) for norm, tap in zip(self.fc_norms, taps, strict=True)], axis=1)
        return self._project_features(features)

    @property
    def mixers(self) -> list[TokenMixer]:
        return [self.attention]

    def plan(self, wanted: TreeShape) -> LocalDrafterConfig:
        """A page's last row pairs with the token after the page, so the page's hash must cover that one too."""
        return LocalDrafterConfig(wanted.width_by_depth, reads_hidden_states=True, hash_lookahead=1)

    def extend(self, target: Decoder, committed: Committed, states: list[Array]) -> tuple[Array, list[Array]]:
        (cache,), batch, fused = states, committed.batch, self.fuse(committed.features)
        paired = self._pair(target, committed.next_tokens, self.carry_norm(fused))
        angles = rope_angles(batch.positions, self.config.layers.rope)
        return fused, [self.attention.write(paired, angles, batch.slot_mapping, cache)]

    def start(
        self, target: Decoder, batch: DraftBatch, roots: Nodes, latest: Array, states: list[Array]
    ) -> tuple[list[Nodes], Array, list[Array]]:
        """Its cache lies one position behind the target's, and `extend` has stored the roots' KV already."""
        inputs = batch.paired_roots(roots)
        carry, states = self(target, latest, inputs, states)
        return batch.sprout(roots, self.logits(target, carry), self.token_ids()), carry, states

    def expand(
        self, target: Decoder, batch: DraftBatch, rows: Rows, above: Array | None, states: list[Array]
    ) -> tuple[TopTokens, Array, list[Array]]:
        assert above is not None
        carry, states = self(target, above, dataclasses.replace(batch, roots=batch.roots - 1).inputs(rows), states)
        return batch.rank(rows, self.logits(target, carry), self.token_ids()), carry, states

    def __call__(
        self, target: Decoder, carry: Array, batch: ForwardBatch, caches: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Pairs `carry [T, H]` with the batch's tokens, and returns the carry for the next depth.

        A window is counted back from each node's `prefix`, so a drafted node sees the context that its root sees.
        """
        (cache,), (mask,) = caches, self.config.masks
        if mask.window:
            batch = batch._replace(ragged=windowed(batch.ragged, batch.ragged.prefix - mask.window, cache.shape[2]))
        normed = self.carry_norm(carry)
        metadata = AttentionMetadata.of(batch, self.sharded, self.runtime)
        attended, cache = self.attention(self._pair(target, batch.tokens, normed), cache, metadata)
        x = (normed if self.config.norm_before_residual else carry) + attended
        x = x + self.mlp(self.mlp_norm(x))
        return self.norm(x) if self.config.norm_output else x, [cache]

    def logits(self, target: Decoder, hidden: Array) -> Array:
        """Takes a carry `[N, H]` that `__call__` returned."""
        return super().logits(target, hidden if self.config.norm_output else self.norm(hidden))

    def _pair(self, target: Decoder, tokens: Array, normed_carry: Array) -> Array:
        return jnp.concatenate([self.attention_norm(self._embed(target, tokens)), normed_carry], axis=1)
