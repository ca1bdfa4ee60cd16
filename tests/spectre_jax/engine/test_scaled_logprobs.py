"""`logprobs_mode="scaled"` gives SGLang's values: after penalties, bias and temperature, and before any cut."""

import contextlib
import dataclasses

import numpy as np
import pytest
import scipy.special

from tests.support.checkpoints import EOS, reference_logits
from tests.support.engines import complete, deploy, prompt
from tests.support.jobs import GREEDY
from tests.support.logprobs import assert_logprobs

RAW = dataclasses.replace(GREEDY, max_new_tokens=12, logprobs=3, logprob_start_len=0, token_ids_logprob=[7, EOS])
SAMPLED = dataclasses.replace(RAW, temperature=0.5, top_k=2, seed=1)
PENALIZED = dataclasses.replace(SAMPLED, presence_penalty=1.5, logit_bias={7: 2.0}, ignore_eos=False, min_new_tokens=12)


def expected_rows(model, params, completion):
    rows = reference_logits(model, completion.prompt_ids + completion.output_ids)[completion.prompt_tokens - 1 : -1]
    for index, row in enumerate(rows):
        row[list(set(completion.output_ids[:index]))] -= params.presence_penalty
        row[7] += params.logit_bias.get(7, 0)
        row[EOS] -= np.inf if index < params.min_new_tokens else 0
    return scipy.special.log_softmax(rows / (params.temperature or 1), axis=1)


@pytest.mark.slow
def test_scaled_and_raw_requests_share_a_speculating_batch(target_model, draft_model):
    scaled = [dataclasses.replace(params, logprobs_mode="scaled") for params in (RAW, SAMPLED, PENALIZED)]
    batch = [*scaled, PENALIZED, SAMPLED, scaled[2]]
    options = dict(draft_model=draft_model, draft_placement="shared", mode="ordinary")
    with contextlib.closing(deploy(target_model, **options)) as engine:
        completions = complete(engine, [(prompt(5, seed), params) for seed, params in enumerate(batch)])
        assert engine.loop.engine.stats.accepted > 10

    for params, completion in zip(batch, completions, strict=True):
        if params.logprobs_mode == "raw":
            assert_logprobs(target_model, params, completion)
            continue
        assert_logprobs(target_model, params, dataclasses.replace(completion, output_ids=[], logprobs=[]))  # the prompt
        rows = expected_rows(target_model, params, completion)
        for row, token, logprob in zip(rows, completion.output_ids, completion.logprobs, strict=True):
            named = dict(logprob.top + logprob.listed) | {token: logprob.value}
            assert np.isfinite(list(named.values())).all()  # JSON has no -inf for the banned token.
            assert np.clip(list(named.values()), -1e20, 0) == pytest.approx(
                row[list(named)].astype(float).clip(-1e20), abs=1e-3
            )
            assert [token for token, _ in logprob.top] == np.argsort(-row)[:3].tolist()
