"""The multi-token prediction (MTP) head that comes with Qwen3.5 and Qwen3-Next.

It is one of the target's attention blocks. Row p pairs the target's final hidden state at p with token p + 1, and
predicts token p + 2. A deeper row takes the head's own final hidden state instead. H is the target's width.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from spectre_jax.config.model import ModelConfig
from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.layers import nnx
from spectre_jax.layers.attention import Attention, AttentionMetadata, rope_angles
from spectre_jax.layers.batch import ForwardBatch
from spectre_jax.layers.linear import linear
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import TokenMixer
from spectre_jax.models.decoder import Block, Decoder
from spectre_jax.models.drafters.base import Committed, LocalDrafter, TreeShape
from spectre_jax.models.drafters.head import padded
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, Rows, TopTokens
from spectre_jax.parallel.mesh import sharding


class MtpHead(LocalDrafter):
    """It borrows the target's embedding and output layer."""

    config: HeadConfig
    algorithm = "NEXTN"
    carries = follows_updates = True

    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        layers = dataclasses.replace(config.layers, quantization=None) if runtime.widens else config.layers
        sharded, hidden = runtime.sharded_sizes(layers), layers.hidden_size
        self.embedding_norm = RMSNorm(hidden, layers, runtime)
        self.hidden_norm = RMSNorm(hidden, layers, runtime)
        self.fc = linear((hidden, padded(2 * hidden, runtime)), ("hidden", "mlp"), runtime)
        self.blocks = nnx.List([Block(sharded, runtime, Attention(sharded, runtime), sparse=bool(layers.mixture))])
        self.norm = RMSNorm(hidden, layers, runtime)
        self.feature_layers = (target.num_layers,)
        self.config = config
        self.sharded = sharded
        self.runtime = runtime

    @property
    def mixers(self) -> list[TokenMixer]:
        return [self.blocks[0].attention]

    @property
    def as_model(self) -> ModelConfig:
        return self.sharded.config

    @property
    def extend_weights(self) -> int:
        """The keys and values share a matrix with the queries and their gates, so all of that is multiplied."""
        layers = self.config.layers
        return (
            2 * layers.hidden_size * (layers.hidden_size + (layers.num_heads + layers.num_kv_heads) * layers.head_dim)
        )

    def plan(self, wanted: TreeShape) -> LocalDrafterConfig:
        """A page's last row pairs with the token after the page, so the page's hash must cover that one too."""
        return LocalDrafterConfig(wanted.width_by_depth, reads_hidden_states=True, hash_lookahead=1)

    def extend(self, target: Decoder, committed: Committed, states: list[Array]) -> tuple[Array, list[Array]]:
        (cache,), (block,), batch = states, self.blocks, committed.batch
        paired = self.pair(target, committed.next_tokens, committed.features)
        assert isinstance(block.attention, Attention)
        angles = rope_angles(batch.positions, self.config.layers.rope)
        return paired, [block.attention.write(block.attention_norm(paired), angles, batch.slot_mapping, cache)]

    def start(
        self, target: Decoder, batch: DraftBatch, roots: Nodes, latest: Array, states: list[Array]
    ) -> tuple[list[Nodes], Array, list[Array]]:
        """Its cache lies one position behind the target's. `extend` has paired the roots, and stored their KV."""
        inputs = batch.paired_roots(roots)
        hidden, states = self(latest, inputs, states, decode_only=True)
        return batch.sprout(roots, target.logits(hidden, self.output_layer_in(target))), hidden, states

    def expand(
        self, target: Decoder, batch: DraftBatch, rows: Rows, above: Array | None, states: list[Array]
    ) -> tuple[TopTokens, Array, list[Array]]:
        assert above is not None
        inputs = dataclasses.replace(batch, roots=batch.roots - 1).inputs(rows)
        hidden, states = self(self.pair(target, inputs.tokens, above), inputs, states, decode_only=batch.width == 1)
        return batch.rank(rows, target.logits(hidden, self.output_layer_in(target))), hidden, states

    def pair(self, target: Decoder, tokens: Array, hidden: Array) -> Array:
        """Returns the block's input `[T, H]`, for `tokens [T]` and the hidden states `[T, H]` that led to them."""
        both = jnp.concatenate([self.embedding_norm(target.embedding.rows(tokens)), self.hidden_norm(hidden)], axis=1)
        both = jnp.pad(both, ((0, 0), (0, -both.shape[1] % self.runtime.mesh.size)))
        return self.fc(lax.with_sharding_constraint(both, sharding(self.runtime.mesh, None, "mlp")))

    def __call__(
        self, paired: Array, batch: ForwardBatch, caches: list[Array], *, decode_only: bool = False
    ) -> tuple[Array, list[Array]]:
        """Runs the block on `paired [T, H]`, and returns the normed hidden states."""
        metadata = AttentionMetadata.of(batch, self.sharded, self.runtime, decode_only=decode_only)
        stream, cache = self.blocks[0]((jnp.zeros_like(paired), paired), *caches, metadata)
        return self.norm.after_adding(*stream)[1], [cache]
