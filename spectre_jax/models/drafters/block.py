"""DFlash and DSpark, which draft a whole block in one pass. R is the requests in a step, and B the block size."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from kernels_pallas.tree_attention.batch import RaggedBatch, windowed
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.attention import AttentionMetadata, ForwardBatch, rope_angles
from spectre_jax.layers.linear import linear
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Block, Decoder
from spectre_jax.models.drafters.head import HeadAttention, HeadBase, padded
from spectre_jax.models.drafters.head_config import HeadConfig, LayerMask


class BlockHead(HeadBase):
    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        super().__init__(config, target, runtime)
        layers, rank, table = config.layers, config.markov_rank, ("vocab", None)
        self.hidden_norm = RMSNorm(layers.hidden_size, layers.rms_norm_eps, runtime)
        self.blocks = nnx.List([Block(self.sharded, runtime, False, HeadAttention) for _ in range(layers.num_layers)])
        self.markov_w1 = linear((self.sharded.vocab_size, rank), table, runtime) if rank else None
        self.markov_w2 = linear((padded(config.draft_vocab_size, runtime), rank), table, runtime) if rank else None
        inputs = layers.hidden_size + (rank if config.confidence_with_markov else 0)
        self.confidence_proj = linear((1, inputs), (None, None), runtime, True) if config.has_confidence else None

    def write_context(self, features: Array, positions: Array, slot_mapping: Array, caches: list[Array]) -> list[Array]:
        """Stores every layer's KV for the target's `features [T, taps * H]`. A slot past the cache's end is skipped."""
        context = self.hidden_norm(self._project_features(features))
        angles = rope_angles(positions, self.config.layers.rope)
        written = []
        for block, cache in zip(self.blocks, caches, strict=True):
            assert isinstance(block.attention, HeadAttention)
            # XLA merges products that share an input, and on a GPU would concatenate their weights at every step.
            context = lax.optimization_barrier(context)
            written.append(block.attention.write(context, angles, slot_mapping, cache))
        return written

    def __call__(
        self, target: Decoder, anchors: Array, positions: Array, page_table: Array, live: Array, caches: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Runs a block for each of `anchors [R]`, the newest committed tokens, at `positions [R]`.

        Returns normed states `[R, depth, H]`, of which `[:, j]` predicts the token j + 1 after the anchor. A block's KV
        goes to the B slots from its anchor's on. A request that isn't `live [R]` writes nothing.
        """
        config, (num_pages, _, page_size, _) = self.config, caches[0].shape
        order = jnp.argsort(~live, stable=True)  # A ragged batch has its padding at the end.
        anchors, positions, page_table, live = anchors[order], positions[order], page_table[order], live[order]

        rows = jnp.arange(config.block_size)
        tokens = jnp.where(rows == 0, anchors[:, None], config.mask_token_id).ravel()
        slots = positions[:, None] + rows
        pages = jnp.take_along_axis(page_table, slots // page_size, axis=1, mode="fill", fill_value=num_pages)
        slot_mapping = (jnp.where(live[:, None], pages, num_pages) * page_size + slots % page_size).ravel()
        metadata = {}
        for mask in dict.fromkeys(config.masks):
            batch = _block_batch(mask, slots, page_table, live, page_size)
            metadata[mask] = AttentionMetadata.of(
                ForwardBatch(tokens, slots.ravel(), slot_mapping, batch), self.sharded, self.runtime
            )

        x = self._embed(target, tokens) * config.embedding_scale
        residual, written = jnp.zeros_like(x), []
        for block, mask, cache in zip(self.blocks, config.masks, caches, strict=True):
            residual, x, cache = block(residual, x, cache, metadata[mask])
            written.append(cache)
        hidden = self.norm((residual + x).reshape(*slots.shape, -1)[:, config.first_row :])
        return hidden[jnp.argsort(order)], written

    def markov_bias(self, previous: Array) -> Array:
        """What the logits gain after the tokens `previous [N]`: float32 `[N, draft vocab]`."""
        assert self.markov_w1 is not None
        assert self.markov_w2 is not None
        return self.markov_w2(self.markov_w1.rows(previous), jnp.float32)

    def confidence(self, hidden: Array, previous: Array) -> Array:
        """The chance `[N]` that a row's token is accepted if all before it are. `previous [N]` is the token before."""
        assert self.confidence_proj is not None
        if self.config.confidence_with_markov:
            assert self.markov_w1 is not None
            hidden = jnp.concatenate([hidden, self.markov_w1.rows(previous)], axis=1)
        return jax.nn.sigmoid(self.confidence_proj(hidden, jnp.float32)[:, 0])


def _block_batch(mask: LayerMask, slots: Array, page_table: Array, live: Array, page_size: int) -> RaggedBatch:
    """What each row sees, for blocks in `slots [R, B]`."""
    requests, size = slots.shape
    ahead = np.arange(size) - np.arange(size)[:, None]  # of each key, from each query
    seen = ahead <= 0 if mask.causal else np.ones((size, size), bool)
    if mask.window and not mask.anchored:
        seen &= ahead < mask.window
    ancestors = (seen << np.arange(size)).sum(axis=1).astype(np.uint32).view(np.int32)
    prefix = jnp.repeat(slots[:, 0], size)
    batch = RaggedBatch(jnp.where(live, size, 0), page_table, prefix, jnp.tile(ancestors, requests))
    if mask.window is None:
        return batch
    return windowed(batch, prefix - mask.window if mask.anchored else slots.ravel() - mask.window + 1, page_size)
