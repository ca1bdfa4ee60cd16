"""Samples of one prompt share its prefill, on the real programs."""

import dataclasses

import pytest

from tests.support.engines import assert_every_page_free, complete, prompt
from tests.support.jobs import GREEDY, SCHEMA
from tests.support.logprobs import assert_logprobs

OPTIONS = [
    dict(max_new_tokens=2),
    dict(repetition_penalty=1.5),
    dict(ignore_eos=False, json_schema=SCHEMA),
    dict(top_k=5),
    dict(max_new_tokens=6),  # It has to wait for a slot.
]


@pytest.mark.parametrize("length", [1, 13, 32, 47])
def test_each_sample_has_the_tokens_of_its_seed_alone_and_the_logprobs_of_transformers(plain, target_model, length):
    sampled = dataclasses.replace(GREEDY, temperature=1.0, max_new_tokens=10, logprobs=1)
    jobs = [
        (prompt(length, "samples"), dataclasses.replace(sampled, seed=seed, **options))
        for seed, options in enumerate(OPTIONS)
    ]
    together = complete(plain, jobs)
    assert [completion.cached_tokens for completion in together] == [0] + [length - 1] * 4
    for (tokens, params), completion in zip(jobs, together, strict=True):
        (alone,) = complete(plain, [(tokens, dataclasses.replace(params, cache_salt=str(params.seed)))])
        assert completion.output_ids == alone.output_ids
        assert_logprobs(target_model, params, completion)
    assert_every_page_free(plain)
