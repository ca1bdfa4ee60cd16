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


def test_rest_doubles_up_to_a_limit_until_the_drafter_has_proved_itself():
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
    asked = [{job.request_id for order in link.sent for job in order.jobs} for link in simulation.links]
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
    assert holdings(simulation) in ([0, 4], [1, 4])  # It may hold a trial.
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
    assert sum(bool(order.jobs) for order in simulation.link.sent) < 10
