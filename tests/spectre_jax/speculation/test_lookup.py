import random

import pytest

from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.speculation.lookup import Lookup, continuation
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import Simulation, plain_decoding


def request_of(tokens):
    return Request(0, PagedSequence(tokens), SamplingMetadata(SamplingParams(), 0), 10**6)


def search(tokens):
    for length in (4, 3, 2):
        for distance in range(1, len(tokens) - length + 1):
            if tokens[-length - distance : -distance] == tokens[-length:]:
                return length - 2, distance
    return None


@pytest.mark.parametrize("alphabet", [[0, 1, 2], [7, 0xD800, 151_935, 2_000_000, 9]])
def test_match_is_the_longest_and_then_the_latest(alphabet):
    lookup, request, rng = Lookup(), request_of([]), random.Random(0)
    for _ in range(150):
        request.sequence.tokens += rng.choices(alphabet, k=rng.randint(1, 2))
        assert lookup.find(request) == search(request.sequence.tokens)


def test_short_period_is_repeated_to_fill_the_draft():
    assert continuation([9, 1, 2, 3], 3, 7) == [1, 2, 3, 1, 2, 3, 1]
    assert continuation([9, 1, 2, 3], 4, 2) == [9, 1]


@pytest.mark.parametrize("drafters", [0, 1], ids=["no drafter", "a useless one"])
def test_text_that_repeats_is_drafted_from_itself(drafters, monkeypatch):
    monkeypatch.setattr("tests.support.simulation.next_token", lambda seed, position, previous: (previous + 1) % 11)
    simulation = Simulation("hybrid", acceptance=0.0, drafters=drafters, batch=2, overrides=Overrides())
    requests = [simulation.add([first], 400) for first in (0, 5)]
    simulation.rate(40)
    assert simulation.rate(20) == 8  # all the rows of a pass
    simulation.rate(100)
    assert [request.sequence.tokens for request in requests] == [plain_decoding(request) for request in requests]


def test_matches_that_lead_nowhere_stop_being_verified_where_rows_cost_time(monkeypatch):
    def noise(seed, position, previous):
        rng = random.Random(position)
        return rng.randrange(1000) if position % 3 == 0 else position % 3

    monkeypatch.setattr("tests.support.simulation.next_token", noise)
    simulation = Simulation(
        "hybrid", drafters=0, batch=1, overrides=Overrides(), target_step=lambda rows: rows**0.9
    ).fill()
    simulation.rate(100)
    assert simulation.rate(200) >= 0.99
