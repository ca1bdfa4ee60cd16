"""Drafts from a few rescored candidates, against the tokens that the target's sampler draws."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from spectre_jax.sampling.draft_tokens import top_candidates, top_rescored
from spectre_jax.sampling.sampler import by_bisection
from spectre_jax.sampling.settings import Settings

ROWS, VOCAB, CANDIDATES = 4000, 60, 8


@jax.jit
def drawn_and_drafted(logits, settings, logit_scale):
    """The drafter has the target's own logits, so only its candidates can make it wrong."""
    positions, scales = jnp.arange(ROWS) % 50, jnp.full(ROWS, logit_scale)
    scores, candidates = top_candidates(logits, positions, settings, scales, count=CANDIDATES)
    tokens, probs = top_rescored(scores, candidates, settings, scales, count=CANDIDATES)
    return by_bisection(logits, positions, settings), candidates.tokens, tokens, probs


def sample(temperature, top_k=0, top_p=1.0, min_p=0.0, logit_scale=1.0):
    logits = np.random.default_rng(0).normal(0, 2, (ROWS, VOCAB)).astype(np.float32)
    seeds, options = np.arange(ROWS, dtype=np.uint32), np.float32([temperature, top_p, min_p])
    settings = Settings(seeds // 7, seeds, np.full(ROWS, top_k, np.int32), *np.tile(options[:, None], ROWS))
    return map(np.asarray, drawn_and_drafted(logits, settings, logit_scale))


@pytest.mark.parametrize(
    "options",
    [
        dict(temperature=0),
        dict(temperature=1.3),
        dict(temperature=1.3, top_k=3),
        dict(temperature=0.7, top_p=0.8),
        dict(temperature=1, min_p=0.3),
    ],
    ids=str,
)
def test_the_first_draft_is_the_targets_token_whenever_that_is_a_candidate(options):
    drawn, candidates, tokens, _ = sample(**options)
    covered = (candidates == drawn[:, None]).any(axis=1)
    assert covered.mean() > 0.5
    np.testing.assert_array_equal(tokens[covered, 0], drawn[covered])


def test_probabilities_add_up_to_the_chance_that_the_target_draws_a_candidate():
    drawn, candidates, _, probs = sample(temperature=1)
    covered = (candidates == drawn[:, None]).any(axis=1)
    assert covered.mean() < 0.85
    assert probs.sum(axis=1).mean() == pytest.approx(covered.mean(), abs=0.02)
