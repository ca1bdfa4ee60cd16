"""DFlash and DSpark, which draft a whole block in one pass. R is the requests in a step, and B the block size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernels_pallas.tree_attention.batch import windowed
from spectre_jax.config.model import ModelConfig
from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.layers import nnx
from spectre_jax.layers.attention import AttentionMetadata, rope_angles
from spectre_jax.layers.batch import ForwardBatch, forward_batch
from spectre_jax.layers.linear import linear
from spectre_jax.layers.norm import RMSNorm
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.layers.state import Pool, PoolSizes, TokenMixer
from spectre_jax.models.decoder import Block, Decoder
from spectre_jax.models.drafters.base import Committed, TreeShape
from spectre_jax.models.drafters.head import HeadAttention, HeadBase, padded
from spectre_jax.models.drafters.head_config import HeadConfig, LayerMask
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, TopTokens

# Given the tokens `[R * W]` of a frontier and its depth, it returns what may follow each of them, `[R * W, F]`.
Ranker = Callable[[Array, Array], TopTokens]

_LEAST_WIDTH = 4


class BlockHead(HeadBase):
    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        super().__init__(config, target, runtime)
        layers, rank, table = config.layers, config.markov_rank, ("vocab", None)
        self.hidden_norm = RMSNorm(layers.hidden_size, layers, runtime)
        self.blocks = nnx.List([self._build_block() for _ in range(layers.num_layers)])
        self.markov_w1 = linear((self.sharded.vocab_size, rank), table, runtime) if rank else None
        self.markov_w2 = linear((padded(config.draft_vocab_size, runtime), rank), table, runtime) if rank else None
        inputs = layers.hidden_size + (rank if config.confidence_with_markov else 0)
        self.confidence_proj = linear((1, inputs), (None, None), runtime, True) if config.has_confidence else None

    def _build_block(self) -> Block:
        return Block(self.sharded, self.runtime, HeadAttention(self.sharded, self.runtime), sparse=False)

    @property
    def mixers(self) -> list[TokenMixer]:
        return [block.attention for block in self.blocks]

    def plan(self, wanted: TreeShape) -> LocalDrafterConfig:
        """A wider tree costs no further pass. Only a Markov head ranks the whole vocabulary for each node."""
        usual = _LEAST_WIDTH if self.config.markov_rank else max(wanted.default_width, _LEAST_WIDTH)
        width = min(wanted.width or usual, MAX_FAN)
        size, depth = self.config.block_size, self.config.depth
        return LocalDrafterConfig(width, reads_hidden_states=True, block_size=size, block_depth=depth)

    def extend(self, target: Decoder, committed: Committed, states: list[Array]) -> tuple[None, list[Array]]:
        """Every layer's keys and values come straight from the target's features."""
        context, batch = self.hidden_norm(self._project_features(committed.features)), committed.batch
        angles = rope_angles(batch.positions, self.config.layers.rope)
        written = []
        for block, cache in zip(self.blocks, states, strict=True):
            assert isinstance(block.attention, HeadAttention)
            # XLA merges products that share an input, and on a GPU would concatenate their weights at every step.
            context = lax.optimization_barrier(context)
            written.append(block.attention.write(context, angles, batch.slot_mapping, cache))
        return None, written

    def start(
        self, target: Decoder, batch: DraftBatch, roots: Nodes, latest: Array, states: list[Array]
    ) -> tuple[list[Nodes], None, list[Array]]:
        """One pass gives every depth, and the trees then grow from its states a depth at a time."""
        config, requests, width = self.config, len(batch.roots), batch.width
        deepest, anchors = batch.config.local_depth(requests), roots.tokens[:, 0]
        hidden, states = self(target, anchors, batch.roots, batch.page_table, roots.probs[:, 0] > 0, states)
        rank = self.ranker(target, batch, anchors, hidden[:, :deepest])

        def children(frontier: Nodes, depth: Array) -> Nodes:
            top = rank(frontier.tokens.ravel(), depth)
            return batch.children(frontier, TopTokens(*(part.reshape(requests, width, -1) for part in top)))

        def deepen(frontier: Array, depth: Array) -> tuple[Array, Array]:
            level = children(Nodes.of(frontier), depth)
            following, level = batch.choose(level, jnp.full(requests, 1 + depth * width), width)
            return following.table(), level.table()

        # A GPU takes a loop of a known length without the host, but only an unrolled one is part of a CUDA graph.
        unrolls = self.runtime.platform == "gpu" and not config.markov_rank
        first = jnp.pad(roots.table(), ((0, 0), (0, width - 1), (0, 0)))
        _, levels = lax.scan(deepen, first, jnp.arange(deepest), unroll=unrolls)
        return [roots, Nodes.of(levels.swapaxes(0, 1).reshape(requests, -1, levels.shape[-1]))], None, states

    def ranker(self, target: Decoder, batch: DraftBatch, anchors: Array, hidden: Array) -> Ranker:
        """Takes a block's states `[R, depths, H]`. Only a Markov head makes a depth's tokens depend on their parent."""
        config, (requests, deepest, _), width = self.config, hidden.shape, batch.width
        logits, sequence = self.logits(target, hidden.reshape(requests * deepest, -1)), jnp.arange(requests)
        if not config.markov_rank:
            depths = jnp.tile(jnp.arange(deepest), requests)
            every_depth = batch.top_tokens(logits, jnp.repeat(sequence, deepest), depths, self.token_ids())

        def rank(previous: Array, depth: Array) -> TopTokens:
            def at_depth(values: Array) -> Array:
                return jnp.repeat(values.reshape(requests, deepest, -1)[:, depth], width, axis=0)

            if config.markov_rank:
                biased = at_depth(logits) + self.markov_bias(previous)
                tokens, probs = batch.top_tokens(biased, jnp.repeat(sequence, width), depth, self.token_ids())
            else:
                tokens, probs = map(at_depth, every_depth)
            if config.has_confidence:
                # The confidence head has learnt how far the target agrees, and only the scores know the noise.
                probs = probs.at[:, 0].set((probs[:, 0] + self.confidence(at_depth(hidden), previous)) / 2)
            return TopTokens(tokens, probs)

        return rank

    def __call__(
        self, target: Decoder, anchors: Array, positions: Array, page_table: Array, live: Array, caches: list[Array]
    ) -> tuple[Array, list[Array]]:
        """Runs a block for each of `anchors [R]`, the newest committed tokens, at `positions [R]`.

        Returns normed states `[R, depth, H]`, of which `[:, j]` predicts the token j + 1 after the anchor. A block's KV
        goes to the B positions from its anchor's on. A request that isn't `live [R]` writes nothing.
        """
        config, (num_pages, _, page_size, _) = self.config, caches[0].shape
        order = jnp.argsort(~live, stable=True)  # A ragged batch has its padding at the end.
        anchors, positions, page_table, live = anchors[order], positions[order], page_table[order], live[order]

        tokens = jnp.where(jnp.arange(config.block_size) == 0, anchors[:, None], config.mask_token_id)
        pool, metadata = PoolSizes(num_pages, page_size), {}
        for mask in dict.fromkeys(config.masks):
            batch = _block_batch(pool, mask, tokens, positions, page_table, live)
            metadata[mask] = AttentionMetadata.of(batch, self.sharded, self.runtime)

        embedded = self._embed(target, tokens.ravel()) * config.embedding_scale
        stream, written = (jnp.zeros_like(embedded), embedded), []
        for block, mask, cache in zip(self.blocks, config.masks, caches, strict=True):
            stream, cache = block(stream, cache, metadata[mask])
            written.append(cache)
        hidden = self.norm((stream[0] + stream[1]).reshape(*tokens.shape, -1)[:, config.first_row :])
        return hidden[jnp.argsort(order)], written

    def markov_bias(self, previous: Array) -> Array:
        """Returns what the logits gain after the tokens `previous [N]`: float32 `[N, draft vocab]`."""
        assert self.markov_w1 is not None
        assert self.markov_w2 is not None
        return self.markov_w2(self.markov_w1.rows(previous), jnp.float32)

    def confidence(self, hidden: Array, previous: Array) -> Array:
        """Returns the probability `[N]` that the token after `previous [N]` is accepted, if all before it are."""
        assert self.confidence_proj is not None
        if self.config.confidence_with_markov:
            assert self.markov_w1 is not None
            hidden = jnp.concatenate([hidden, self.markov_w1.rows(previous)], axis=1)
        return jax.nn.sigmoid(self.confidence_proj(hidden, jnp.float32)[:, 0])


def _block_batch(
    pool: Pool, mask: LayerMask, tokens: Array, starts: Array, page_table: Array, live: Array
) -> ForwardBatch:
    """Lays out blocks `tokens [R, B]` that begin at the positions `starts [R]`, for a layer with this mask."""
    requests, size = tokens.shape
    ahead = np.arange(size) - np.arange(size)[:, None]  # of each key, from each query
    seen = ahead <= 0 if mask.causal else np.ones((size, size), bool)
    if mask.window and not mask.anchored:
        seen &= ahead < mask.window
    ancestors = jnp.tile((seen << np.arange(size)).sum(axis=1).astype(np.uint32).view(np.int32), requests)
    prefix, positions = jnp.repeat(starts, size), (starts[:, None] + jnp.arange(size)).ravel()
    counts = jnp.where(live, size, 0)
    batch = forward_batch(pool, page_table, counts, tokens.ravel(), positions, prefix=prefix, ancestors=ancestors)
    if mask.window is None:
        return batch
    first_seen = prefix - mask.window if mask.anchored else positions - mask.window + 1
    return batch._replace(ragged=windowed(batch.ragged, first_seen, pool.page_size))
