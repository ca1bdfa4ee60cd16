"""Gumbel-max sampling with noise that target and drafter share.

The noise depends only on the request's seed, the position being filled and the token id. So a token is a pure
function of its logits, whichever batch, mode or tree it was computed in, and a drafter with similar logits
tends to pick the same one.

There are two ways to that token. If every sampled row has a top-k of at most `MAX_CANDIDATE_TOP_K`, only each
row's `CANDIDATES` highest logits are filtered and given noise. Otherwise, and whenever the candidates can't settle
some row, the whole vocabulary is.

Inside a `shard_map`, `axis` names the mesh axis that splits the vocabulary. Only each shard's candidates and a few
numbers for each row then cross between devices, and never the logits.
"""

import functools
import operator
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from spectre_jax.core.params import SamplingParams
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.sampling.candidates import Axis, first_token, top_logits

MAX_CANDIDATE_TOP_K = 64
# Twice the largest top-k leaves room for ties at the cut, of which bfloat16 logits have many.
CANDIDATES = 2 * MAX_CANDIDATE_TOP_K
# Top-p compares two float32 sums, which each way adds in its own order. Rounding can't move their ratio further.
_TOP_P_ROUNDING = 4 * CANDIDATES * 2.0**-24
# Below this, dividing by the temperature could overflow, and the choice is greedy anyway.
_GREEDY_BELOW = 1e-5

Result = TypeVar("Result")


class Settings(NamedTuple):
    """The sampling options of R logit rows. Each is `[R]`.

    Every field after the seed is filled from the field of `SamplingParams` that has its name.
    """

    seed_high: Array  # uint32
    seed_low: Array  # uint32
    top_k: Array  # 0 or less keeps every token
    temperature: Array
    top_p: Array
    min_p: Array


SETTINGS_WIDTH = len(Settings._fields)
_OPTIONS = Settings._fields[2:]
_GREEDY_PARAMS = SamplingParams(temperature=0.0)
_TYPE_CODES = "II" + "".join("f" if isinstance(getattr(_GREEDY_PARAMS, name), float) else "i" for name in _OPTIONS)
_options_of = operator.attrgetter(*_OPTIONS)


def _settings_row(params: SamplingParams, seed: int) -> np.ndarray:
    return np.frombuffer(struct.pack(_TYPE_CODES, seed >> 32, seed & 0xFFFFFFFF, *_options_of(params)), np.int32)


GREEDY = _settings_row(_GREEDY_PARAMS, 0)


def pack_settings(params: SamplingParams, seed: int) -> np.ndarray:
    """Returns one row of `Settings`, with each field as the int32 that has its bits."""
    # Leaving out a greedy row's filters spares the whole batch their cost.
    return _settings_row(params, seed) if params.temperature else GREEDY


def unpack_settings(packed: Array) -> Settings:
    """Takes `[R, SETTINGS_WIDTH]`."""
    return Settings(*(lax.bitcast_convert_type(packed[:, at], np.dtype(code)) for at, code in enumerate(_TYPE_CODES)))


def by_vocab(mesh: Any, function: Callable[..., Result], logits: Array, *others: Any) -> Result:
    """Calls a function that takes an `axis` on each device's part of the logits, and on all of the `others`."""
    in_specs = (spec(None, "vocab"), *[spec()] * len(others))
    on_shard = functools.partial(function, axis=TENSOR)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=in_specs, out_specs=spec(), check_vma=False)(logits, *others)


def sample(logits: Array, positions: Array, settings: Settings, axis: Axis = ()) -> Array:
    """Chooses the tokens `[R]` that will stand at `positions [R]`, from float32 `logits [R, vocab]`."""

    def from_candidates() -> tuple[Array, Array]:
        scores, ids, settled = _candidate_scores(logits, positions, settings, axis, count=1)
        is_best = scores == scores.max(axis=1, keepdims=True)
        return jnp.where(is_best, ids, jnp.iinfo(jnp.int32).max).min(axis=1), settled

    def from_vocabulary() -> Array:
        return _best(_scores(logits, positions, settings, axis), axis)[0]

    return lax.cond(
        _is_greedy(settings).all(),
        lambda: _best(logits, axis)[0],
        lambda: _prefer_candidates(settings, from_candidates, from_vocabulary),
    )


def is_sound(logits: Array, axis: Axis = ()) -> Array:
    """Tells whether each row is free of NaN and +inf. A -inf only rules out its token."""
    return lax.psum(logits.sum(axis=1), axis) < jnp.inf  # A CPU's `max` may skip a NaN, which a sum never does.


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
    """Returns a drafter's `count` best tokens `[R, count]`, the first being `sample`'s, and the probability of each.

    The noise is known, so the only doubt is how the target's logits differ from these. Each probability is thus a
    softmax of the noisy scores in units of logits, whatever the temperature, times `logit_scale [R]`.
    A head that covers only part of the vocabulary gives `token_ids`, the token of each column over all shards.
    """
    scale = (logit_scale * divisor(settings))[:, None]

    def total(scores: Array, top: Array) -> Array:
        return jnp.exp(scale * (scores - top)).sum(axis=1, keepdims=True)

    def from_candidates() -> tuple[tuple[Array, Array], Array]:
        scores, ids, settled = _candidate_scores(logits, positions, settings, axis, count=count, token_ids=token_ids)
        negated, ids = lax.sort((-scores, ids), num_keys=2)
        best = -negated[:, :count]
        top = best[:, :1]
        # Where too few tokens are left, an argmax over the vocabulary gives token 0.
        tokens = jnp.where(best == -jnp.inf, 0, ids[:, :count])
        # Nothing filters a greedy row, so its softmax is over the whole vocabulary.
        totals = jnp.where(_is_greedy(settings)[:, None], lax.psum(total(logits, top), axis), total(scores, top))
        return (tokens, jnp.exp(scale * (best - top)) / totals), settled

    def from_vocabulary() -> tuple[Array, Array]:
        scores = _scores(logits, positions, settings, axis, token_ids)
        ids = first_token(scores, axis) + jnp.arange(scores.shape[1])

        def take_best(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
            token, score = _best(left, axis)
            return jnp.where(ids == token[:, None], -jnp.inf, left), (token, score)

        _, (tokens, best) = lax.scan(take_best, scores, length=count)
        top = best[0][:, None]
        return tokens.T, jnp.exp(scale * (best.T - top)) / lax.psum(total(scores, top), axis)

    if count > min(MAX_CANDIDATE_TOP_K, logits.shape[1]):
        columns, probs = from_vocabulary()
    else:
        columns, probs = _prefer_candidates(settings, from_candidates, from_vocabulary)
    return _tokens_at(columns, token_ids), jnp.nan_to_num(probs)


def _tokens_at(columns: Array, token_ids: Array | None) -> Array:
    return columns if token_ids is None else token_ids.at[columns].get(mode="clip")


def _is_greedy(settings: Settings) -> Array:
    return settings.temperature < _GREEDY_BELOW


def divisor(settings: Settings) -> Array:
    """Returns what each row's logits are divided by: the temperature, or 1 if the choice is greedy."""
    return jnp.where(_is_greedy(settings), 1.0, settings.temperature)


def _prefer_candidates(
    settings: Settings, from_candidates: Callable[[], tuple[Result, Array]], from_vocabulary: Callable[[], Result]
) -> Result:
    """Falls back to the vocabulary unless `from_candidates` says that it settled every row. All shards branch alike."""
    attempt = jax.jit(from_candidates)  # so that it is traced once

    def unsettled() -> tuple[Result, Array]:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt))

    has_small_top_k = (settings.top_k > 0) & (settings.top_k <= MAX_CANDIDATE_TOP_K)
    result, settled = lax.cond((has_small_top_k | _is_greedy(settings)).all(), attempt, unsettled)
    return lax.cond(settled, lambda: result, from_vocabulary)


def _candidate_scores(
    logits: Array, positions: Array, settings: Settings, axis: Axis, *, count: int, token_ids: Array | None = None
) -> tuple[Array, Array, Array]:
    """Returns `_scores` for the candidates alone `[R, C]`, their ids, and whether that settles every row.

    A greedy row needs its `count` highest logits among them, and a sampled row all that its top-k keeps.
    """
    values, ids = top_logits(logits, CANDIDATES, axis)
    greedy = _is_greedy(settings)[:, None]
    # Both steps keep the order, but their rounding can make ties. So the cuts come after, as in `truncate`.
    scaled = values / divisor(settings)[:, None]
    scaled = jnp.where(greedy, values, scaled - scaled[:, :1])

    rank = jnp.where(greedy, count, settings.top_k[:, None])
    top_k_cut = jnp.take_along_axis(scaled, rank - 1, axis=1, mode="clip")
    lowest = scaled[:, -1:]
    has_every_tie = (lowest < top_k_cut) | (lowest == -jnp.inf)

    weights = jnp.where(scaled < top_k_cut, 0.0, jnp.exp(scaled))
    weight_above = jnp.where(scaled[:, None, :] > scaled[:, :, None], weights[:, None, :], 0.0).sum(axis=2)
    top_p = settings.top_p[:, None]
    needed = top_p * weights.sum(axis=1, keepdims=True)
    passes_others = (scaled >= top_k_cut) & (scaled >= jnp.log(settings.min_p)[:, None])

    def kept(error: float) -> Array:
        passes_top_p = (top_p >= 1) | (scaled == 0) | (weight_above < (1 + error) * needed)
        return passes_top_p & passes_others

    noisy = scaled + _noise_of(settings.seed_high, settings.seed_low, positions, _tokens_at(ids, token_ids))
    is_best = noisy == jnp.where(kept(_TOP_P_ROUNDING), noisy, -jnp.inf).max(axis=1, keepdims=True)
    rounding_decides = is_best & ~kept(-_TOP_P_ROUNDING) & ~greedy

    settled = jnp.isfinite(scaled[:, :1]) & has_every_tie & ~rounding_decides
    return jnp.where(greedy, values, jnp.where(kept(0.0), noisy, -jnp.inf)), ids, settled.all()


def _scores(logits: Array, positions: Array, settings: Settings, axis: Axis, token_ids: Array | None = None) -> Array:
    """Returns `[R, vocab]`: filtered logits plus noise, or a greedy row's plain logits. The highest is the token."""
    greedy = _is_greedy(settings)
    first = first_token(logits, axis)

    def noisy_scores() -> Array:
        scaled = logits / divisor(settings)[:, None]
        noise = gumbel_noise(settings.seed_high, settings.seed_low, positions, logits.shape[1], first, token_ids)
        return jnp.where(greedy[:, None], logits, truncate(scaled, settings, axis) + noise)

    # The branch also keeps XLA from fusing the noise into each reduction that follows, which is slower.
    return lax.cond(greedy.all(), lambda: logits, noisy_scores)


def _best(scores: Array, axis: Axis) -> tuple[Array, Array]:
    """Returns each row's first token with the highest score, and that score."""
    best = scores.max(axis=1)
    token = jnp.argmax(scores, axis=1).astype(jnp.int32) + first_token(scores, axis)
    highest = lax.pmax(best, axis)
    return lax.pmin(jnp.where(best < highest, jnp.iinfo(jnp.int32).max, token), axis), highest


def gumbel_noise(
    seed_high: Array,
    seed_low: Array,
    positions: Array,
    tokens: int,
    first: Array | int = 0,
    token_ids: Array | None = None,
) -> Array:
    """Returns the noise `[R, tokens]` of the columns from `first` on."""
    return _noise_of(seed_high, seed_low, positions, _tokens_at(first + jnp.arange(tokens), token_ids))


def _noise_of(seed_high: Array, seed_low: Array, positions: Array, ids: Array) -> Array:
    """Threefry is called directly: `jax.random` lays out its bits by shape and by setting."""
    counters = (positions.astype(jnp.uint32)[:, None], ids.astype(jnp.uint32))
    bits, _ = threefry2x32_p.bind(*jnp.broadcast_arrays(seed_high[:, None], seed_low[:, None], *counters))
    # Large noise comes from uniforms near 0, where float32 keeps all 32 bits. Rare tokens need that tail.
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def truncate(logits: Array, settings: Settings, axis: Axis = ()) -> Array:
    """Applies top-k, top-p and min-p in turn, as `transformers` does. Ties at a cut are all kept."""
    logits -= lax.pmax(logits.max(axis=1, keepdims=True), axis)
    has_top_k, has_top_p = settings.top_k > 0, settings.top_p < 1

    def total(values: Array) -> Array:
        return lax.psum(values.sum(axis=1), axis)

    def top_k(logits: Array) -> Array:
        cut = _highest_cut(logits, lambda kept: total(kept) >= settings.top_k, axis)
        return jnp.where(has_top_k[:, None] & (logits < cut), -jnp.inf, logits)

    def top_p(logits: Array) -> Array:
        weights = jnp.exp(logits)
        needed = settings.top_p * total(weights)
        cut = _highest_cut(logits, lambda kept: total(jnp.where(kept, weights, 0.0)) >= needed, axis)
        return jnp.where(has_top_p[:, None] & (logits < cut), -jnp.inf, logits)

    logits = lax.cond(has_top_k.any(), top_k, lambda logits: logits, logits)
    logits = lax.cond(has_top_p.any(), top_p, lambda logits: logits, logits)
    return jnp.where(logits < jnp.log(settings.min_p)[:, None], -jnp.inf, logits)


def _highest_cut(logits: Array, enough: Callable[[Array], Array], axis: Axis) -> Array:
    """Returns the highest value `[R, 1]` for which `enough(logits >= value)` holds, given `logits <= 0`.

    It bisects the value's bits, since non-negative floats order as their bit patterns do. That is exact, and
    avoids sorting the vocabulary, which is slow on a TPU and across shards.
    """
    depths = lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def settle_bit(step: Array, depth: Array) -> Array:
        bit = jnp.int32(1 << 30) >> step
        return jnp.where(enough(depths <= depth + (bit - 1))[:, None], depth, depth + bit)

    # A loop would keep the branches around it out of a CUDA graph, and the host would wait for the pass to choose one.
    # On several cards, the all-reduces keep them out by default anyway.
    is_one_card = not axis or lax.axis_size(axis) == 1
    bisect = functools.partial(lax.fori_loop, 0, 31, settle_bit)
    start = jnp.zeros((len(logits), 1), jnp.int32)
    depth = lax.platform_dependent(start, cuda=functools.partial(bisect, unroll=is_one_card), default=bisect)
    infinite = lax.bitcast_convert_type(jnp.float32(jnp.inf), jnp.int32)
    return -lax.bitcast_convert_type(jnp.minimum(depth, infinite), jnp.float32)
