"""Submissions take turns at prefill chunks and at slots. It all runs on the simulated clock."""

import hashlib
import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import VOCAB, Simulation, plain_decoding

CHUNK, SLOTS, PAGE = 32, 8, 4
FEW_STEPS = 4  # One may be in flight, one owed to a prompt that was overtaken, one its own, and one to see the token.


def simulate(**options):
    sizes = dict(drafters=0, batch=SLOTS, prefill_chunk=CHUNK, buckets=(8, 16, 32, 64), overrides=Overrides())
    return Simulation("hybrid", **sizes | options)


def tokens(rng, count):
    return rng.choices(range(VOCAB), k=count)


def steps_until(simulation, condition, most=20_000):
    for steps in range(most):
        if condition():
            return steps
        simulation.step()
    raise AssertionError("it starves")


def assert_all_end_right(simulation):
    steps_until(simulation, lambda: not simulation.target.busy)
    assert all(request.sequence.tokens == plain_decoding(request) for request in simulation.requests)
    assert simulation.target.pool.free_pages == simulation.target.pool.num_pages
    assert simulation.target.status().waiting_tokens == 0


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), host_step=st.sampled_from([0.0, 0.5]))
def test_a_short_request_gets_its_first_token_within_a_few_steps(seed, host_step):
    """Long prompts and large `n` come at random, but never so many that each could have only one slot."""
    rng, simulation = random.Random(seed), simulate(host_step=host_step)
    large, waits = [], []
    for _ in range(12):
        large = [each for each in large if not all(request.finished for request in each)]
        if len(large) < 3 and rng.random() < 0.7:
            length, samples = rng.choice([(2000, 1), (700, 1), (6, 128), (300, 40)])
            large.append(simulation.submit([tokens(rng, length)] * samples, rng.randint(20, 80)))
        for _ in range(rng.randrange(8)):
            simulation.step()
        (short,) = simulation.submit([tokens(rng, rng.randint(1, 8))], 2)
        waits.append(steps_until(simulation, lambda short=short: short.has_output))
    assert max(waits) <= FEW_STEPS
    assert_all_end_right(simulation)


@pytest.mark.slow
@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    pages=st.sampled_from([110, 200, 4000]),
    host_step=st.sampled_from([0.0, 0.5]),
    local=st.sampled_from(
        [None, LocalDrafterConfig(1), LocalDrafterConfig(1, reads_hidden_states=True, hash_lookahead=1)]
    ),
)
def test_nothing_starves_under_an_endless_overload_of_short_requests(seed, pages, host_step, local):
    """The smallest pool holds little more than the longest prompt. The audit checks each page that is read."""
    rng = random.Random(seed)
    simulation = simulate(num_pages=pages, context_length=pages * PAGE, host_step=host_step, local=local, audit=True)
    lengths, watched = rng.choice([[3], [CHUNK], [2 * CHUNK], [1, 8, CHUNK, 70]]), []

    def overload_until(condition):
        def overloading():
            while sum(request not in watched for request in simulation.target.scheduler.waiting) < 4:
                simulation.submit([tokens(rng, rng.choice(lengths))], rng.randint(1, 6))
            return condition()

        steps_until(simulation, overloading, most=3000)

    for length, samples in rng.sample([(400, 1), (400, 1), (150, 3), (5, 20), (150, 1)], 3):
        watched += simulation.submit([tokens(rng, length)] * samples, 8)
        overload_until(lambda: rng.random() < 0.3)
    overload_until(lambda: all(request.finished for request in watched))
    assert_all_end_right(simulation)


def test_a_long_prompt_loses_only_the_tokens_that_overtake_it():
    rng, simulation = random.Random(0), simulate()
    (long,) = simulation.submit([tokens(rng, 100 * CHUNK)], 1)
    for _ in range(8):
        simulation.rate(10)
        simulation.submit([tokens(rng, 8)], 1)
    assert 80 + steps_until(simulation, lambda: long.finished) == 100 + 8 * 8 // CHUNK


def test_a_long_prompt_that_is_nearly_all_cached_counts_as_short():
    rng, simulation = random.Random(0), simulate()
    (turn,) = simulation.submit([tokens(rng, 3000)], 1)
    steps_until(simulation, lambda: turn.finished)
    simulation.submit([tokens(rng, 2000)], 1)
    simulation.step()
    (next_turn,) = simulation.submit([turn.sequence.tokens + tokens(rng, 5)], 1)
    assert steps_until(simulation, lambda: next_turn.finished) <= FEW_STEPS


def test_a_short_request_passes_a_cached_prompt_that_waits_for_pages():
    rng, simulation = random.Random(0), simulate(num_pages=150, context_length=600)
    (turn,) = simulation.submit([tokens(rng, 400)], 1)
    steps_until(simulation, lambda: turn.finished)
    (running,) = simulation.submit([tokens(rng, 198)], 200)
    steps_until(simulation, lambda: running.has_output)
    (next_turn,) = simulation.submit([turn.sequence.tokens + tokens(rng, 5)], 1)
    (short,) = simulation.submit([tokens(rng, 8)], 1)
    assert steps_until(simulation, lambda: short.finished) <= FEW_STEPS
    assert not next_turn.has_output
    assert_all_end_right(simulation)


def test_prompts_of_like_length_keep_their_order_and_share_their_prefix():
    rng, simulation = random.Random(0), simulate()
    prefix = tokens(rng, 400)
    requests = [simulation.submit([prefix + tokens(rng, own)], 1)[0] for own in (40, 30, 20, 10)]
    assert_all_end_right(simulation)
    assert [request.cached_tokens for request in requests] == [0, 400, 400, 400]


def test_small_groups_start_whole_and_in_order_without_preempting():
    rng, simulation = random.Random(0), simulate(batch=32, buckets=(32, 64, 128))
    groups = [simulation.submit([tokens(rng, 10)] * 4, 5) for _ in range(24)]
    assert_all_end_right(simulation)
    started = [request for batch in simulation.target.runner.calls for request in batch.admitted]
    assert started == [request for group in groups for request in group]
    assert simulation.target.scheduler.preemptions == 0


def test_two_large_submissions_come_to_equal_shares_of_the_slots():
    simulation = simulate()
    first = simulation.submit([[1]] * 128, 10)
    simulation.rate(5)
    simulation.submit([[2]] * 128, 10)
    simulation.rate(30)
    assert {sum(each in first for each in batch.sampled) for batch in simulation.target.runner.calls[-10:]} == {
        SLOTS // 2
    }


def test_an_update_holds_only_submissions_that_have_not_started():
    rng, simulation = random.Random(0), simulate()
    long, passed = (simulation.submit([tokens(rng, 500)], 1) for _ in range(2))
    simulation.step()
    samples = simulation.submit([[1]] * 20, 3)
    simulation.step()
    simulation.target.scheduler.waiting.holds_new = True
    steps_until(simulation, lambda: not simulation.target.scheduler.has_work)
    assert all(request.finished for request in long + samples)
    assert list(simulation.target.scheduler.waiting) == passed


@pytest.mark.parametrize("arrivals", [False, True], ids=["alone", "while others come and go"])
def test_each_page_of_a_request_that_waits_for_kv_is_hashed_once(arrivals):
    rng, simulation = random.Random(0), simulate(num_pages=150, context_length=600)
    (running,) = simulation.submit([tokens(rng, 400)], 100)
    steps_until(simulation, lambda: running.has_output)
    (waiting,) = simulation.submit([running.sequence.tokens[:200] + tokens(rng, 300)], 1)
    with mock.patch("hashlib.sha256", wraps=hashlib.sha256) as sha256:
        for _ in range(50):
            if arrivals:
                simulation.submit([[1]], 1)
            simulation.step()
        assert waiting.index is None
        assert_all_end_right(simulation)
    assert sha256.call_count == 500 // PAGE + 99 // PAGE  # its prompt's, and those of the other's output
