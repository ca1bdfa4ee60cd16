"""A draft model on the target's own devices, against plain decoding."""

import contextlib
import dataclasses

import pytest

from spectre_jax.core.batch import Source
from spectre_jax.core.params import SamplingParams
from tests.support.engines import TUNED, answers, assert_every_page_free, complete, deploy, prompt

SHARED = dict(draft_placement="shared", mode="ordinary")
GREEDY = SamplingParams(temperature=0, max_new_tokens=24, ignore_eos=True)
SEEDED = dataclasses.replace(GREEDY, temperature=0.7, top_k=20, seed=3)
JOBS = [(prompt(length), params) for length in (1, 7, 37) for params in (GREEDY, SEEDED)]


@pytest.fixture(scope="module")
def shared(target_model, draft_model):
    options = SHARED | TUNED | dict(speculative_eagle_topk=2, max_total_tokens=160)
    with contextlib.closing(deploy(target_model, draft_model=draft_model, **options)) as deployment:
        yield deployment


def test_tokens_are_plain_decodings(shared, plain):
    assert answers(shared, JOBS) == answers(plain, JOBS)
    stats = shared.loop.engine.stats
    print(stats)
    assert stats.accepted_by[Source.LOCAL] > 40
    assert shared.drafter_process is None
    assert_every_page_free(shared)
