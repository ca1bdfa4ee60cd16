"""Samples of one prompt, on the simulated device, which checks that each reads its own tokens' KV."""

import random

import pytest

from spectre_jax.config.scheduler import LocalDrafterConfig
from tests.support.simulation import Simulation, plain_decoding

HEAD = LocalDrafterConfig(1, reads_hidden_states=True, hash_lookahead=1)


def run(simulation):
    """Returns each step's count of prefill tokens."""
    while simulation.target.busy:
        simulation.step()
    assert simulation.target.pool.free_pages == simulation.target.pool.num_pages
    batches = simulation.target.runner.calls
    return [sum(chunk.end - chunk.start for chunk in batch.prefills) for batch in batches if batch.prefills]


def sized(page_size, chunk, batch=16, **others):
    buckets = tuple(2**power for power in range(12))
    sizes = dict(page_size=page_size, prefill_chunk=chunk, buckets=buckets, num_pages=512)
    return Simulation("plain", batch=batch, drafters=0, audit=True, **sizes | others)


@pytest.mark.parametrize("page_size", [16, 64, 128, 500])
@pytest.mark.parametrize(("chunk", "steps"), [(128, [128] * 7 + [104]), (500, [500, 500]), (2048, [1000])])
def test_sixteen_samples_take_the_tokens_and_steps_of_one(page_size, chunk, steps):
    simulation = sized(page_size, chunk)
    requests = [simulation.add(range(1000), 3) for _ in range(16)]
    assert run(simulation) == steps
    assert all(request.sequence.tokens == plain_decoding(request) for request in requests)


def test_many_samples_of_a_long_prompt_start_over_several_steps_and_still_share_it():
    simulation = sized(16, 2048, batch=64)
    requests = [simulation.add(range(1000), 3) for _ in range(64)]
    assert run(simulation) == [1000, 1]
    assert [len(batch.admitted) for batch in simulation.target.runner.calls[:2]] == [33, 31]
    assert all(request.sequence.tokens == plain_decoding(request) for request in requests)


def test_under_a_head_each_further_sample_runs_its_last_token_in_the_next_step():
    simulation = sized(128, 2048, local=HEAD)
    for _ in range(16):
        simulation.add(range(1000), 3)
    assert run(simulation) == [1000, 15]


def test_sample_that_waited_for_a_slot_copies_from_one_that_runs():
    simulation = sized(128, 2048, batch=2)
    for new_tokens in (20, 2, 2, 2):
        simulation.add(range(1000), new_tokens)
    assert run(simulation) == [1000, 1, 1]


def test_other_salts_share_nothing():
    simulation = sized(16, 2048)
    for tenant in (b"a", b"b"):
        simulation.add(range(40), 3).sequence.tenant = tenant
    assert run(simulation) == [80]


@pytest.mark.parametrize("local", [None, HEAD])
@pytest.mark.parametrize("steps", [0, 3, 8])
def test_samples_go_on_when_the_first_is_aborted(local, steps):
    simulation = sized(64, 128, local=local)
    first, *others = (simulation.add(range(1000), 3) for _ in range(4))
    for _ in range(steps):
        simulation.step()
    simulation.target.abort(first)
    assert sum(run(simulation)) <= 1000 + 64
    assert all(request.sequence.tokens == plain_decoding(request) for request in others)


@pytest.mark.parametrize("local", [None, HEAD, LocalDrafterConfig(1)])
@pytest.mark.parametrize("seed", range(4))
def test_samples_among_aborts_and_preemptions_give_plain_tokens(local, seed):
    rng = random.Random(seed)
    simulation = Simulation("ordinary", batch=6, audit=True, num_pages=14, host_step=0.1 * (seed % 2), local=local)
    aborted = set()
    for _ in range(40):
        prompt = [*range(rng.choice([0, 8])), *rng.choices(range(2), k=rng.randint(1, 5))]
        for _ in range(rng.choice([0, 0, 1, 4])):
            simulation.add(prompt, rng.randint(1, 12))
        if simulation.requests and rng.random() < 0.2:
            aborted.add(victim := rng.choice(simulation.requests[-6:]))
            simulation.target.abort(victim)
        simulation.step()
    run(simulation)
    assert any(batch.copies.before or batch.copies.after for batch in simulation.target.runner.calls)
    assert simulation.stats.accepted
    assert all(each.sequence.tokens == plain_decoding(each) for each in simulation.requests if each not in aborted)
