"""Holds logprobs to those of `transformers`."""

import numpy as np
import pytest
import scipy.special

from tests.support.checkpoints import reference_logits


def assert_logprobs(model, params, completion):
    """Of the prompt and of the output, within 1e-3."""
    tokens, start = completion.prompt_ids + completion.output_ids, params.logprob_start_len
    expected = scipy.special.log_softmax(reference_logits(model, tokens), axis=1)
    found = completion.logprobs if start is None else completion.prompt_logprobs[1:] + completion.logprobs
    first = completion.prompt_tokens if start is None else min(start + 1, completion.prompt_tokens)
    for position, logprob in zip(range(first, len(tokens)), found, strict=True):
        row = expected[position - 1]
        assert logprob.value == pytest.approx(row[tokens[position]], abs=1e-3)
        assert [value for _, value in logprob.top] == pytest.approx(-np.sort(-row)[: params.logprobs], abs=1e-3)
        assert tuple(token for token, _ in logprob.listed) == params.token_ids_logprob
        named = dict(logprob.top + logprob.listed)
        assert list(named.values()) == pytest.approx(row[list(named)], abs=1e-3)
