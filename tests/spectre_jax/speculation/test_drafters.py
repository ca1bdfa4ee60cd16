"""How a target chooses between drafters, and leaves those that fail, on a simulated clock."""

import dataclasses
import itertools

import pytest

from spectre_jax.core.tree import TokenTree
from spectre_jax.speculation.remote.breaker import Breaker, State
from tests.support.simulation import VOCAB, Simulation, deliver


def out_of_range(reply):
    return deliver(dataclasses.replace(reply, drafts={key: TokenTree.chain([VOCAB]) for key in reply.drafts}))


FAULTS = {
    "silent": lambda link: setattr(link, "tamper", lambda reply: []),
    "slow": lambda link: setattr(link, "tamper", lambda reply: [(reply, 100.0)]),
    "nonsense": lambda link: setattr(link, "tamper", out_of_range),
    "down": lambda link: link.reconnect(None),
}


def holdings(simulation):
    return [link.drafter.status().lending.requests for link in simulation.links]


def test_breaker_opens_after_three_failures_in_a_row():
    breaker, states = Breaker(), []
    for outcome in "ffsfff":
        breaker.succeed() if outcome == "s" else breaker.fail(0)
        states.append(breaker.state)
    assert states == [State.CLOSED] * 5 + [State.OPEN]


def test_cooldown_doubles_up_to_a_limit_until_the_drafter_has_proved_itself():
    breaker, seconds = Breaker(), itertools.count()

    def cooldown():
        breaker.open(start := next(seconds))
        return next(now for now in seconds if breaker.start_probe(now, 1)) - start

    assert [cooldown() for _ in range(7)] == [1, 2, 4, 8, 16, 32, 32]
    breaker.succeed()
    assert cooldown() == 32
    for _ in range(16):
        breaker.succeed()
    assert cooldown() == 1


def test_requests_spread_evenly_and_stick():
    simulation = Simulation("ordinary", drafters=3, batch=12).fill()
    simulation.rate(60)
    asked = [{job.request_id for message in link.sent for job in message.jobs} for link in simulation.links]
    assert [len(ids) for ids in asked] == holdings(simulation) == [4, 4, 4]
    assert set().union(*asked) == set(range(12))


def test_new_requests_avoid_a_drafter_that_its_own_users_keep_busy():
    simulation = Simulation("ordinary", drafters=2, batch=8)
    for engine in [simulation.drafter] * 4 + [simulation.target] * 2:
        simulation.add([1], 999, engine)
    simulation.rate(5)
    for _ in range(6):
        simulation.add([1], 999)
    simulation.rate(5)
    assert holdings(simulation) == [2, 6]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", ["ordinary", "parallel", "hybrid"])
def test_requests_move_from_a_drafter_that_fails_and_new_ones_return(mode, fault):
    simulation = Simulation(mode, acceptance=1.0, drafters=2).fill()
    simulation.rate(10)
    FAULTS[fault](simulation.link)
    simulation.rate(40)
    assert holdings(simulation) in ([0, 4], [1, 4])  # It may hold the breaker's probe.
    assert simulation.rate(20) == pytest.approx(16)

    simulation.link.tamper, simulation.link.connection = deliver, 2
    simulation.rate(150)
    simulation.target.abort(simulation.requests[0])
    simulation.add([1], 999)
    simulation.rate(10)
    assert holdings(simulation) == [1, 3]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", ["ordinary", "parallel", "hybrid"])
def test_only_drafter_that_fails_is_seldom_asked_and_never_waited_for(mode, fault):
    simulation = Simulation(mode).fill()
    simulation.rate(10)
    FAULTS[fault](simulation.link)
    simulation.rate(30)
    simulation.link.sent.clear()
    assert simulation.rate(300) == pytest.approx(4)
    assert sum(bool(message.jobs) for message in simulation.link.sent) < 10


PREFILL_SIZES = dict(batch=2, prefill_chunk=128, buckets=(1, 2, 4, 8, 128), acceptance=1.0)


def failures_while_reading(simulation, tokens):
    breaker, failures = simulation.sessions[0].breaker, []
    breaker.fail = failures.append
    request = simulation.add(tokens, 40)
    while not request.finished:
        simulation.step()
    assert breaker.state is State.CLOSED
    assert sum(output.accepted for output in simulation.outputs[request.id]) > 0
    return len(failures)


def test_time_allowed_for_a_prefill_does_not_decay_while_no_prompt_comes():
    simulation = Simulation(
        "parallel",
        target_step=lambda nodes: 0.3 if nodes > 8 else 0.005,
        draft_step=lambda nodes: 0.25 if nodes > 8 else 0.0005,
        **PREFILL_SIZES,
    )
    simulation.add([1], 30_000)
    simulation.rate(10)
    timings = simulation.target.speculator.policy.target_steps
    for _ in range(50_000):
        timings.record(0.005, 4)
    assert timings.estimate(128) < 0.02
    assert failures_while_reading(simulation, range(100)) == 0


def test_drafter_that_reads_more_slowly_than_its_target_is_held_to_its_own_pace():
    simulation = Simulation(
        "parallel", target_step=lambda _: 0.005, draft_step=lambda nodes: 0.1 if nodes > 8 else 0.0005, **PREFILL_SIZES
    )
    simulation.add([1], 30_000)
    simulation.rate(10)
    assert failures_while_reading(simulation, range(100)) > 0
    assert failures_while_reading(simulation, range(200, 300)) == 0
