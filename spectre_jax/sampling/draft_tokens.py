"""A drafter's likeliest tokens, under the noise that its target will draw.

A draft token that is wrong costs only speed. So one approximation serves every setting, with one collective, and no
program that runs a drafter has to be compiled for each sampler. The filters see only a shortlist: each shard's highest
logits, and the few others that have the most noise. They are exact wherever their cut lies among the former.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from spectre_jax.sampling.candidates import Axis, first_token, from_all_shards, top_logits, weight_above
from spectre_jax.sampling.noise import gumbel_noise, noise_bound
from spectre_jax.sampling.settings import Settings

_LIKELIEST, _LIKELIEST_OF_A_SHARD = 64, 32
_NOISIEST = 8


def top_draft_tokens(
    logits: Array,
    positions: Array,
    settings: Settings,
    logit_scale: Array,
    token_ids: Array | None = None,
    axis: Axis = (),
    *,
    count: int,
) -> tuple[Array, Array]:
    """Returns the `count` best tokens `[R, count]` and the probability of each, which is 0 where too few are left.

    The noise is known, so the only doubt is how the target's logits differ from these. Each probability is thus a
    softmax of the noisy scores in units of logits, whatever the temperature, times `logit_scale [R]`.
    A head that covers only part of the vocabulary gives `token_ids`, the token of each column over all shards.
    """
    is_greedy, divisor, logit_scale = settings.is_greedy[:, None], settings.divisor[:, None], logit_scale[:, None]
    noise_keys = (settings.seed_high, settings.seed_low, positions)
    likeliest = min(_LIKELIEST_OF_A_SHARD if axis else _LIKELIEST, logits.shape[1])

    def tokens_at(columns: Array) -> Array:
        columns += first_token(logits, axis)
        return columns if token_ids is None else token_ids.at[columns].get(mode="clip")

    def if_greedy() -> tuple[Array, Array]:
        values, columns = top_logits(logits, count)
        padding = ((0, 0), (0, likeliest + _NOISIEST - values.shape[1]))
        return jnp.pad(values, padding, constant_values=-jnp.inf), jnp.pad(columns, padding)

    def if_sampled() -> tuple[Array, Array]:
        values, columns = top_logits(logits, likeliest)
        bounds = logits / divisor + noise_bound(*noise_keys, tokens_at(jnp.arange(logits.shape[1])))
        bounds, others, own = top_logits(jnp.where(logits < values[:, -1:], bounds, -jnp.inf), _NOISIEST, beside=logits)
        return jnp.hstack([values, jnp.where(bounds > -jnp.inf, own, -jnp.inf)]), jnp.hstack([columns, others])

    # Neither branch has a collective or a loop, so a GPU takes this one within a CUDA graph, without the host.
    values, columns = lax.cond(is_greedy.all(), if_greedy, if_sampled)
    # A greedy row needs the sum for its probabilities, and a sampled one for top-p.
    slope, peaks = jnp.where(is_greedy, logit_scale, 1 / divisor), jnp.maximum(values[:, :1], -1e30)
    sums = jnp.exp(slope * (logits - peaks)).sum(axis=1, keepdims=True)
    values, tokens, peaks, sums = from_all_shards(axis, values, tokens_at(columns), peaks, sums)
    highest = peaks.max(axis=1, keepdims=True)
    total = (sums * jnp.exp(slope * (peaks - highest))).sum(axis=1, keepdims=True)

    scaled = (values - highest) / divisor
    noisy = jnp.where(_kept(scaled, total, settings, likeliest), scaled + gumbel_noise(*noise_keys, tokens), -jnp.inf)
    scores = jnp.where(is_greedy, scaled, noisy)
    best, places = lax.top_k(scores, count)
    scale = logit_scale * divisor
    total = jnp.where(is_greedy, total, jnp.exp(scale * (scores - best[:, :1])).sum(axis=1, keepdims=True))
    probs = jnp.exp(scale * (best - best[:, :1])) / total
    return jnp.take_along_axis(tokens, places, axis=1, mode="clip"), jnp.nan_to_num(probs)


class Candidates(NamedTuple):
    """The K tokens to which a drafter confines each row, before it scores them anew."""

    tokens: Array  # [R, K]
    noise: Array  # [R, K], the target's
    coverage: Array  # [R, 1], the probability that the target's token is one of them
    tempered_share: Array  # [R, 1], their share of the vocabulary's weight at the row's temperature, for top-p


def top_candidates(
    logits: Array, positions: Array, settings: Settings, logit_scale: Array, axis: Axis = (), *, count: int
) -> tuple[Array, Candidates]:
    """Returns each row's `count` highest logits and their tokens, with one collective.

    The noise has no say in the choice, since a selector has learnt to score only the likeliest tokens.
    """
    values, columns = top_logits(logits, count)
    peaks, slopes = jnp.maximum(values[:, :1], -1e30), (logit_scale[:, None], 1 / settings.divisor[:, None])
    sums = [jnp.exp(slope * (logits - peaks)).sum(axis=1, keepdims=True) for slope in slopes]
    values, tokens, peaks, *sums = from_all_shards(axis, values, columns + first_token(logits, axis), peaks, *sums)
    if axis:
        values, places = top_logits(values, count)
        tokens = jnp.take_along_axis(tokens, places, axis=1, mode="clip")

    def share(slope: Array, sums: Array) -> Array:
        total = (sums * jnp.exp(slope * (peaks - values[:, :1]))).sum(axis=1, keepdims=True)
        return jnp.exp(slope * (values - values[:, :1])).sum(axis=1, keepdims=True) / total

    noise = gumbel_noise(settings.seed_high, settings.seed_low, positions, tokens)
    return values, Candidates(tokens, noise, *map(share, slopes, sums))


def top_rescored(
    scores: Array, candidates: Candidates, settings: Settings, logit_scale: Array, *, count: int
) -> tuple[Array, Array]:
    """Does as `top_draft_tokens`, given new logits `scores [R, K]` for the candidates. Past K, the tokens are -1.

    The scores only say how the candidates share their coverage. Without that factor, a row whose logits are spread
    far beyond its candidates would look as sure as any other, and take nodes of the tree from likelier paths.
    """
    size, divisor = scores.shape[1], settings.divisor[:, None]
    scaled = (scores - scores.max(axis=1, keepdims=True)) / divisor
    total = jnp.exp(scaled).sum(axis=1, keepdims=True) / candidates.tempered_share
    noisy = jnp.where(_kept(scaled, total, settings, size), scaled + candidates.noise, -jnp.inf)
    ranked = jnp.where(settings.is_greedy[:, None], scaled, noisy)
    best, places = top_logits(ranked, count)
    scale = logit_scale[:, None] * divisor
    total = jnp.exp(scale * (ranked - best[:, :1])).sum(axis=1, keepdims=True)
    probs = candidates.coverage * jnp.exp(scale * (best - best[:, :1])) / total
    tokens = jnp.take_along_axis(candidates.tokens, places, axis=1, mode="clip")
    padding = ((0, 0), (0, max(0, count - size)))
    return jnp.pad(tokens, padding, constant_values=-1), jnp.pad(jnp.nan_to_num(probs), padding)


def _kept(scaled: Array, total: Array, settings: Settings, likeliest: int) -> Array:
    """Applies the filters to a shortlist `[R, N]`. `total [R, 1]` is the weight of the whole vocabulary."""
    top_k, top_p = settings.top_k[:, None], settings.top_p[:, None]
    passes_top_k = (top_k <= 0) | (weight_above(scaled, jnp.ones_like(scaled), scaled) < top_k)
    weights = jnp.where(passes_top_k, jnp.exp(scaled), 0)
    total = jnp.where((top_k > 0) & (top_k <= 2 * likeliest), weights.sum(axis=1, keepdims=True), total)
    passes_top_p = (top_p >= 1) | (scaled == 0) | (weight_above(scaled, weights, scaled) < top_p * total)
    return passes_top_k & passes_top_p & (scaled >= jnp.log(settings.min_p)[:, None])
