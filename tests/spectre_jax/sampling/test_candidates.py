"""Sampling on candidates gives the tokens of sampling on the whole vocabulary."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from spectre_jax.sampling import sampler
from spectre_jax.sampling.candidates import top_logits
from spectre_jax.sampling.sampler import (
    CANDIDATES,
    MAX_CANDIDATE_TOP_K,
    Settings,
    gumbel_noise,
    sample,
    top_draft_tokens,
)

ROWS = 24
GUESSES = 4
OPTIONS = [  # temperature, top-k, top-p, min-p
    (0.6, 20, 0.95, 0.0),
    (1.0, 50, 1.0, 0.0),
    (0.0, 0, 1.0, 0.0),
    (1.7, MAX_CANDIDATE_TOP_K, 0.8, 0.02),
    (1.0, 1, 1.0, 0.0),
    (3.0, 40, 0.0, 0.0),
    (0.0, 2, 0.1, 0.5),
    (2.0, 40, 1.0, 0.3),
]
NO_TOP_K = (1.0, 0, 1.0, 0.0)


def settings_for(options, rng):
    temperature, top_k, top_p, min_p = np.resize(np.array(options, np.float32), (ROWS, 4)).T
    seed_high, seed_low = rng.integers(2**32, size=(2, ROWS), dtype=np.uint32)
    return Settings(seed_high, seed_low, top_k.astype(np.int32), temperature, top_p, min_p)


def by_vocab(function, shards):
    mesh = Mesh(jax.devices()[:shards], ("vocab",))
    specs = dict(in_specs=(PartitionSpec(None, "vocab"), PartitionSpec()), out_specs=PartitionSpec())
    return jax.jit(jax.shard_map(function, mesh=mesh, check_vma=False, **specs))


class Sampler:
    """Compiled for one vocabulary and count of shards."""

    def __init__(self, vocab, shards):
        self.vocab = vocab
        self.positions = np.arange(ROWS, dtype=np.int32)
        self._program = by_vocab(self._trace, shards)

    def _trace(self, logits, settings):
        inputs = (logits, jnp.asarray(self.positions), settings)
        tokens = sample(*inputs, "vocab")
        guessed, probs = top_draft_tokens(*inputs, jnp.full(ROWS, 1.5), axis="vocab", count=GUESSES)
        return tokens, guessed, probs, sampler._candidate_scores(*inputs, "vocab", count=GUESSES)[2]

    def check(self, logits, settings):
        """Holds the results to the bisection's. Returns them, and whether the candidates were enough."""
        logits = logits.astype(np.float32)
        tokens, guessed, probs, settled = jax.device_get(self._program(logits, settings))
        # One row without a top-k sends the whole batch to the bisection.
        neighbour = settings_for([NO_TOP_K], np.random.default_rng(0))
        spoiled = Settings(*(np.append(ours[:-1], its[-1]) for ours, its in zip(settings, neighbour, strict=True)))
        expected = jax.device_get(self._program(logits, spoiled))
        np.testing.assert_array_equal(tokens[:-1], expected[0][:-1])
        np.testing.assert_array_equal(guessed[:-1], expected[1][:-1])
        np.testing.assert_allclose(probs[:-1], expected[2][:-1], rtol=1e-4, atol=1e-30)
        return tokens, guessed, probs, settled

    def check_with_sorting(self, logits, settings):
        """Also holds them to NumPy's. Returns whether the candidates were enough."""
        tokens, guessed, probs, settled = self.check(logits, settings)
        noise = np.asarray(gumbel_noise(settings.seed_high, settings.seed_low, self.positions, self.vocab))
        for row, options in enumerate(zip(settings.temperature, settings.top_k, *settings[4:], strict=True)):
            scores = reference_scores(logits[row].astype(np.float32), noise[row], *options)
            best = np.argsort(-scores, kind="stable")[:GUESSES]
            weights = np.exp(1.5 * (options[0] or 1) * (scores.astype(np.float64) - scores.max()))
            assert tokens[row] == best[0]
            np.testing.assert_array_equal(guessed[row], np.where(np.isfinite(scores[best]), best, 0))
            np.testing.assert_allclose(probs[row], weights[best] / weights.sum(), rtol=1e-3, atol=1e-30)
        return settled


def reference_scores(logits, noise, temperature, top_k, top_p, min_p):
    if not temperature:
        return logits
    scaled = logits / temperature
    scaled -= scaled.max()
    falling = np.sort(scaled)[::-1]
    falling = falling[falling >= falling[:top_k][-1]]
    mass = np.exp(falling.astype(np.float64)).cumsum()
    cut = falling[np.searchsorted(mass, top_p * mass[-1]) if top_p < 1 else -1]
    return np.where((scaled >= cut) & (np.exp(scaled) >= min_p), scaled + noise, -np.inf)


@pytest.fixture(
    scope="module",
    params=[(8200, 4), *(pytest.param(each, marks=pytest.mark.slow) for each in [(5003, 1), (384, 8), (40, 2)])],
    ids=["blocks in shards", "ragged blocks", "narrow shards", "narrow vocabulary"],
)
def compiled(request):
    return Sampler(*request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16], ids=["float32", "bfloat16"])
def test_candidates_settle_ordinary_logits(compiled, rng, dtype):
    for spread in (0.1, 1, 4):
        logits = rng.normal(0, spread, (ROWS, compiled.vocab)).astype(dtype)
        settled = compiled.check_with_sorting(logits, settings_for(OPTIONS, rng))
        assert settled or compiled.vocab < CANDIDATES


def test_best_logits_may_all_lie_together(compiled, rng):
    logits = np.sort(rng.normal(0, 1, (ROWS, compiled.vocab)))
    compiled.check_with_sorting(logits, settings_for(OPTIONS, rng))
    compiled.check_with_sorting(logits[:, ::-1], settings_for(OPTIONS, rng))


@pytest.mark.parametrize("tied", [30, CANDIDATES - 1, CANDIDATES, 3 * CANDIDATES])
@pytest.mark.parametrize("option", [(1.0, 20, 0.9, 0.0), (0.0, 0, 1.0, 0.0)], ids=["sampled", "greedy"])
def test_every_tie_at_the_cut_is_kept(compiled, rng, option, tied):
    logits = rng.permuted(np.tile(np.arange(compiled.vocab) < tied, (ROWS, 1)), axis=1) - 1.0
    logits[(logits == 0) & (rng.random(logits.shape) < 0.5)] = -0.0
    settled = compiled.check_with_sorting(logits, settings_for([option], rng))
    assert settled == (tied < min(CANDIDATES, compiled.vocab))


def test_ties_that_rounding_makes_are_kept(compiled, rng):
    """The logits all differ, but not once the highest is taken from them."""
    logits = rng.permuted(np.tile(np.arange(compiled.vocab) * 2.0**-40, (ROWS, 1)), axis=1)
    logits[:, 7] = 1
    assert not compiled.check_with_sorting(logits, settings_for([(1.3, 20, 1.0, 0.0)], rng))


@pytest.mark.parametrize("allowed", [1, 3, 30])
def test_candidates_settle_rows_that_a_grammar_has_masked(compiled, rng, allowed):
    mask = rng.permuted(np.tile(np.arange(compiled.vocab) < allowed, (ROWS, 1)), axis=1)
    logits = np.where(mask, rng.normal(0, 1, mask.shape), -np.inf)
    assert compiled.check_with_sorting(logits, settings_for(OPTIONS, rng))


def test_bisection_decides_where_rounding_could_move_the_top_p_cut(compiled, rng):
    logits = rng.normal(0, 0.3, (ROWS, compiled.vocab)).astype(np.float32)
    mass = np.exp(np.sort(logits)[:, :-6:-1].astype(np.float64)).cumsum(axis=1)
    settings = settings_for([(1.0, 5, 1.0, 0.0)], rng)._replace(top_p=(mass[:, 1] / mass[:, -1]).astype(np.float32))
    assert not compiled.check(logits, settings)[3]


@pytest.mark.parametrize("broken", [np.nan, -np.nan, np.inf, "all masked"], ids=["nan", "-nan", "inf", "all masked"])
def test_bisection_decides_broken_rows(compiled, rng, broken):
    logits = rng.normal(0, 1, (ROWS, compiled.vocab))
    if broken == "all masked":
        logits[:3] = -np.inf
    else:
        logits[:3, 17] = broken
    assert not compiled.check(logits, settings_for(OPTIONS, rng))[3]


def test_top_k_past_the_limit_keeps_all_its_tokens(compiled, rng):
    logits = rng.normal(0, 0.1, (ROWS, compiled.vocab))
    compiled.check_with_sorting(logits, settings_for([*OPTIONS, (1.0, 3 * CANDIDATES, 1.0, 0.0)], rng))


@pytest.mark.parametrize("shards", [1, 8])
def test_top_logits_of_a_real_vocabulary_are_a_sort_s(rng, shards):
    logits = rng.normal(0, 3, (2, 151_936)).astype(jnp.bfloat16).astype(np.float32)
    top = functools.partial(top_logits, count=CANDIDATES, axis="vocab")
    values, ids = jax.device_get(by_vocab(lambda logits, _: top(logits), shards)(logits, ()))
    np.testing.assert_array_equal(values, np.sort(logits)[:, ::-1][:, :CANDIDATES])
    np.testing.assert_array_equal(np.take_along_axis(logits, ids, axis=1), values)
    assert [len(set(row)) for row in ids] == [CANDIDATES] * 2
