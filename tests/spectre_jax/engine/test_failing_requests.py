"""Whatever goes wrong with one request, the others finish and the engine lives."""

import queue
from unittest import mock

import numpy as np
import pytest

from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.tree import ROOT
from spectre_jax.engine.ipc.messages import NewRequest
from tests.support.checkpoints import reference_greedy
from tests.support.engines import assert_every_page_free, prompt
from tests.support.jobs import GREEDY


class Panic(BaseException):
    """As a Rust library raises."""


@pytest.mark.parametrize(
    "behaviour",
    [
        {"masks.side_effect": IndexError("odd")},
        {"masks.side_effect": Panic("odd")},
        {"masks.return_value": {ROOT: np.ones(2, np.uint32)}},
        {"masks.return_value": {}, "failure.side_effect": RecursionError("odd")},
    ],
    ids=["error", "panic", "short mask", "error afterwards"],
)
def test_grammar_that_breaks_fails_only_its_request(plain, target_model, behaviour):
    outputs, tokens = queue.SimpleQueue(), []
    requests = [
        NewRequest(-1, prompt(5), SamplingMetadata(GREEDY, 0, 5, grammar=mock.Mock(**behaviour)), 13),
        NewRequest(-2, prompt(6), SamplingMetadata(GREEDY, 0, 6), 14),
    ]
    plain.client.submit(requests, outputs.put)
    assert "the request's grammar failed" in str(outputs.get(timeout=60).error)
    while len(tokens) < 8:
        output = outputs.get(timeout=60)
        assert (output.request_id, output.error) == (-2, None)
        tokens += output.tokens
    assert tokens == reference_greedy(target_model, prompt(6), 8, eos_token_id=None)
    assert_every_page_free(plain)
