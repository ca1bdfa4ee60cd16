"""DFlash2: DFlash with short convolutions along the block, and a selector that scores a token by its parent.

R  requests      B  rows of a block      D  depths      K  candidates at a depth      W  a tree's width
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.products import precision_for
from spectre_jax.config.model import ModelConfig
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.layers import nnx
from spectre_jax.layers.attention import AttentionMetadata
from spectre_jax.layers.linear import linear
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Block, Decoder, Stream
from spectre_jax.models.drafters.block import BlockHead, Ranker
from spectre_jax.models.drafters.head import HeadAttention, padded
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.models.drafters.trees import DraftBatch, TopTokens
from spectre_jax.parallel.sharded_sizes import ShardedSizes
from spectre_jax.sampling.candidates import by_vocab
from spectre_jax.sampling.draft_tokens import Candidates, top_candidates, top_rescored
from spectre_jax.sampling.settings import unpack_settings

_INPUT, _OUTPUT = 0, 1  # the sides of a sublayer, in the order of a convolution's kernels


class Convolution(nnx.Module):
    """Filters a sublayer's input and its output along each block, with kernels that depend on the input's row."""

    def __init__(self, config: HeadConfig, runtime: RuntimeConfig) -> None:
        hidden, taps = config.layers.hidden_size, config.conv_taps
        self.base_kernel = runtime.param((2, taps, hidden), None, dtype="float32")
        # Every device has the whole matrix, since reading it takes less time than one more all-reduce.
        self.kernel_projection = linear((2 * taps * config.conv_groups, hidden), (None, "hidden"), runtime)
        self.block_size = config.block_size

    def filter(self, x: Array, projected: Array, side: int) -> Array:
        """Filters whole blocks `x [R * B, H]`. `projected` is the `kernel_projection` of the sublayer's input."""
        base, size = self.base_kernel[...][side], self.block_size
        taps = len(base)
        by_group = projected.reshape(len(x) // size, size, 2, taps, -1, 1)[:, :, side]
        blocks = x.reshape(-1, size, by_group.shape[3], x.shape[1] // by_group.shape[3]).astype(jnp.float32)
        kernels = base.reshape(taps, *blocks.shape[2:]) + by_group
        filtered = kernels[:, :, 0] * blocks
        for tap in range(1, taps):
            filtered += kernels[:, :, tap] * jnp.pad(blocks[:, :-tap], ((0, 0), (tap, 0), (0, 0), (0, 0)))
        return filtered.reshape(x.shape).astype(x.dtype)


class ConvolvedBlock(Block):
    """A decoder layer with a convolution around its attention, and another around its MLP."""

    def __init__(self, config: HeadConfig, sharded: ShardedSizes, runtime: RuntimeConfig) -> None:
        super().__init__(sharded, runtime, HeadAttention(sharded, runtime), sparse=False)
        self.attention_conv = Convolution(config, runtime)
        self.mlp_conv = Convolution(config, runtime)

    @jax.jit  # A pass traces one layer, and not every layer.
    def __call__(self, stream: Stream, cache: Array, metadata: AttentionMetadata) -> tuple[Stream, Array]:
        assert self.mlp is not None
        residual, x = self.attention_norm.after_adding(*stream)
        projected = self.attention_conv.kernel_projection(x)
        x, cache = self.attention(self.attention_conv.filter(x, projected, _INPUT), cache, metadata)
        residual, x = self.mlp_norm.after_adding(residual, self.attention_conv.filter(x, projected, _OUTPUT))
        projected = self.mlp_conv.kernel_projection(x)
        x = self.mlp(self.mlp_conv.filter(x, projected, _INPUT))
        return (residual, self.mlp_conv.filter(x, projected, _OUTPUT)), cache


class CandidateSelector(nnx.Module):
    """Scores the step from token p to token c, at a state h, as Σ predecessor[p] · projection(h) · successor[c].

    The devices split that sum's terms. So each looks up its own part of every row, and only scores are exchanged.
    """

    def __init__(self, config: HeadConfig, runtime: RuntimeConfig) -> None:
        layers, rank = config.layers, padded(config.selector_rank, runtime)
        dtype = "bfloat16" if runtime.packs_bfloat16 else None
        self.predecessor_codebook = runtime.param((layers.vocab_size, rank), None, "mlp", dtype=dtype)
        self.successor_codebook = runtime.param((layers.vocab_size, rank), None, "mlp", dtype=dtype)
        self.hidden_projection = linear((rank, layers.hidden_size), ("mlp", "hidden"), runtime)

    def __call__(self, hidden: Array, parents: Array, children: Array) -> Array:
        """Returns float32 `[N, P, C]`, for every step from `parents [N, P]` to `children [N, C]` at `hidden [N, H]`."""
        before = self.predecessor_codebook[...].at[parents].get(mode="clip").astype(hidden.dtype)
        after = self.successor_codebook[...].at[children].get(mode="clip").astype(hidden.dtype)
        context, precision = before * self.hidden_projection(hidden)[:, None], precision_for(hidden.dtype)
        return jnp.einsum("npr,ncr->npc", context, after, precision=precision, preferred_element_type=jnp.float32)


class DFlash2Head(BlockHead):
    def __init__(self, config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> None:
        super().__init__(config, target, runtime)
        self.candidate_selector = CandidateSelector(config, runtime)

    def _build_block(self) -> Block:
        return ConvolvedBlock(self.config, self.sharded, self.runtime)

    def ranker(self, target: Decoder, batch: DraftBatch, anchors: Array, hidden: Array) -> Ranker:
        """A node is one of its depth's K candidates, so every step that a tree can take is scored at once.

        That leaves a depth with no weights to read and no collective, only `[R * W, K]` scores to rank.
        """
        (requests, deepest, _), count, width = hidden.shape, self.config.selector_top_k, batch.width
        hidden, sequence = hidden.reshape(requests * deepest, -1), jnp.repeat(jnp.arange(requests), deepest)
        positions = (batch.lengths[:, None] + jnp.arange(deepest)).ravel()
        others = (positions, unpack_settings(batch.settings[sequence]), batch.logit_scales[sequence])
        select = functools.partial(top_candidates, count=count)
        logits, candidates = by_vocab(batch.mesh, select, self.logits(target, hidden), *others)

        above = candidates.tokens.reshape(requests, deepest, count)[:, :-1]
        parents = jnp.concatenate([jnp.broadcast_to(anchors[:, None, None], (requests, 1, count)), above], axis=1)
        scores = logits[:, None] + self.candidate_selector(hidden, parents.reshape(-1, count), candidates.tokens)
        scores = scores.reshape(requests, deepest, count, count)
        settings = unpack_settings(jnp.repeat(batch.settings, width, axis=0))

        def rank(previous: Array, depth: Array) -> TopTokens:
            def at_depth(values: Array) -> Array:
                return jnp.repeat(values.reshape(requests, deepest, -1)[:, depth], width, axis=0)

            places = (previous.reshape(requests, width, 1) == parents[:, depth, None]).argmax(axis=2)
            own = jnp.take_along_axis(scores[:, depth], places[..., None], axis=1, mode="clip").reshape(-1, count)
            here, logit_scales = Candidates(*map(at_depth, candidates)), jnp.repeat(batch.logit_scales, width)
            return TopTokens(*top_rescored(own, here, settings, logit_scales, count=MAX_FAN))

        return rank
