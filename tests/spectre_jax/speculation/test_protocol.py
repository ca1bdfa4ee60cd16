"""A target and its drafters, simulated, with small pools and links that misbehave."""

import collections
import dataclasses
import random

import pytest

from spectre_jax.core.draft_messages import IDLE_SECONDS
from spectre_jax.core.tree import TokenTree
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import PAPER, VOCAB, Simulation, deliver, plain_decoding


def unreliable(rng, garble=lambda message: message):
    """Drops, delays, duplicates or garbles one message in ten. A delayed one is overtaken by those that follow."""

    def tamper(message):
        if rng.random() > 0.1:
            return deliver(message)
        delay = rng.choice([0.2, 2, 20]) * rng.random()
        return rng.choice([[], [(message, delay)], [(message, 0), (message, delay)], [(garble(message), 0)]])

    return tamper


def garbler(rng):
    def garble(reply):
        nonsense = {key: TokenTree((rng.randrange(2 * VOCAB), 2 * VOCAB, 5), (-1, -1, 1)) for key in reply.drafts}
        faults = [
            dict(drafts=nonsense, drafting_seconds=float("nan")),
            dict(round_id=reply.round_id + rng.choice([-1, 1])),
            dict(lost=frozenset(reply.drafts), steps=2**32 - 1, load=2**32 - 1),
        ]
        return dataclasses.replace(reply, **rng.choice(faults))

    return garble


def storm(simulation, rng, reused=20, own=12):
    """Requests come and go on both sides while everything fails. Returns those that were aborted."""
    target, aborted = simulation.target, set()
    for link in simulation.links:
        link.tamper, link.tamper_request = unreliable(rng, garbler(rng)), unreliable(rng)
    for step in range(200):
        link = rng.choice(simulation.links)
        if rng.random() < 0.2:
            earlier = rng.choice(simulation.requests).sequence.tokens if simulation.requests else []
            prompt = earlier[: rng.randrange(reused)] + rng.choices(range(VOCAB), k=rng.randint(1, own))
            simulation.add(prompt, rng.randint(1, 30), rng.choice([target, target, target, link.drafter]))
        if target.scheduler.running and rng.random() < 0.02:
            aborted.add(victim := rng.choice(target.scheduler.running))
            target.abort(victim)
        if rng.random() < (0.02 if link.connection else 0.3):
            link.reconnect(rng.choice([None, step + 2]))
        if rng.random() < 0.02:
            link.forget()
        simulation.step()
    return aborted


def calm(simulation):
    """Mends the links, and waits until all work is done and whatever was abandoned has expired."""
    for link in simulation.links:
        link.tamper = link.tamper_request = deliver
        link.connection = link.connection or 1
    simulation.rate(400)
    for link in simulation.links:
        link.drafter.step()


def resumes(simulation):
    """Whether drafts are accepted again before the longest cooldown is well over."""
    for _ in range(15):
        simulation.add([1], 12)
        if max(simulation.rate(1) for _ in range(12)) > 2:
            return True
    return False


SHAPES = dict(paper=PAPER, tuned=Overrides(), branches=Overrides(draft_tokens=4, width=4))
STORMS = [
    pytest.param(mode, shape, marks=() if (mode, shape) == ("hybrid", "paper") else pytest.mark.slow)
    for mode in ("ordinary", "parallel", "hybrid")
    for shape in SHAPES
]


@pytest.mark.parametrize(("mode", "shape"), STORMS)
def test_tokens_and_pages_survive_any_mix_of_faults_and_speculation_resumes(mode, shape):
    seen = collections.Counter()
    for seed in range(30):
        rng = random.Random(f"{mode} {shape} {seed}")
        simulation = Simulation(
            mode,
            acceptance=1.0 if seed % 2 else 0.8,
            audit=True,
            overrides=SHAPES[shape],
            num_pages=rng.choice([16, 40]),
            drafters=rng.choice([1, 1, 3]),
            drafter_sizes=dict(num_pages=rng.choice([16, 60])),
            options=dict(draft_prompt_cap=rng.choice([None, 6]), draft_load_limit=rng.choice([None, 0])),
        )
        aborted = storm(simulation, rng)
        calm(simulation)
        for request in set(simulation.requests) - aborted:
            assert request.sequence.tokens == plain_decoding(request), seed
        for engine in (simulation.target, *(link.drafter for link in simulation.links)):
            assert engine.pool.free_pages == engine.pool.num_pages, seed
            assert not engine.status().lending.requests, seed

        seen.update(preempted=simulation.target.scheduler.preemptions)
        seen.update(drafted=simulation.stats.wanted_drafts - simulation.stats.rolled_back)
        for session in simulation.sessions:
            seen.update(late=session.rpc_stats.late, refused=session.rpc_stats.refused)
        assert resumes(simulation), seed
    assert min(seen.values()) > 10, seen


@pytest.mark.parametrize("shape", SHAPES)
def test_recurrent_states_on_both_sides_survive_any_mix_of_faults(shape):
    """The drafter may have fewer slots than its target has requests, and its own users take those too."""
    seen = collections.Counter()
    for seed in range(6):
        rng = random.Random(f"{shape} {seed}")
        simulation = Simulation(
            rng.choice(["ordinary", "parallel"]),
            audit=True,
            overrides=SHAPES[shape],
            is_hybrid=True,
            snapshots=rng.choice([1, 3, 30]),
            num_pages=rng.choice([60, 200]),
            drafter_sizes=dict(num_pages=rng.choice([70, 300]), max_running=rng.choice([2, 4])),
        )
        aborted = storm(simulation, rng, reused=90, own=40)
        calm(simulation)
        for request in set(simulation.requests) - aborted:
            assert request.sequence.tokens == plain_decoding(request), seed
        for side, engine in dict(target=simulation.target, drafter=simulation.drafter).items():
            assert engine.pool.free_pages == engine.pool.num_pages, seed
            assert not engine.scheduler.cache.lent, seed
            seen[side] += engine.runner.recurrent.restored
        seen.update(accepted=simulation.stats.accepted, rolled_back=simulation.stats.rolled_back)
        assert resumes(simulation), seed
    assert min(seen.values()) > 10, seen


def test_drafter_that_lost_a_request_is_sent_it_again():
    simulation = Simulation("ordinary", acceptance=1.0).fill()
    simulation.rate(5)
    simulation.link.forget()
    simulation.rate(3)
    assert simulation.rate(10) == pytest.approx(16)


def test_request_whose_finish_message_was_lost_expires():
    simulation = Simulation("ordinary")
    simulation.link.tamper_request = lambda message: deliver(message) if message.jobs else []
    simulation.add(range(9), 20)
    pool, held = simulation.drafter.pool, []
    for seconds in (IDLE_SECONDS / 2, IDLE_SECONDS):
        simulation.rate(int(seconds))
        simulation.drafter.step()
        held.append(pool.num_pages - pool.free_pages)
    assert held[0] > held[1] == 0


def test_draft_that_arrives_after_its_request_was_preempted_is_not_misplaced():
    simulation = Simulation("parallel", acceptance=1.0, num_pages=8, drafter_sizes=dict(num_pages=99), audit=True)
    old, young = simulation.add([1], 28), simulation.add([2], 28)
    while not simulation.target.scheduler.preemptions:
        simulation.step()
    simulation.step()
    assert simulation.sessions[0].states[young.id].prediction
    assert not young.sequence.pages
    simulation.rate(30)
    assert [old.sequence.tokens, young.sequence.tokens] == [plain_decoding(old), plain_decoding(young)]
