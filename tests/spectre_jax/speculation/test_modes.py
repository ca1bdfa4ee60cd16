"""The modes, on a simulated clock."""

import itertools

import pytest

from tests.support.simulation import Simulation


def rate(mode, batch, **conditions):
    return Simulation(mode, batch=batch, **conditions).fill().rate({1: 600, 4: 250, 32: 100}[batch])


@pytest.mark.slow
def test_hybrid_is_within_3_percent_of_the_better_mode():
    wins, ratios = {"ordinary": 0, "parallel": 0}, {}
    for point in itertools.product((1, 4, 32), (0.4, 0.6, 0.8, 0.95), (0.02, 0.1, 0.2, 0.35)):
        batch, acceptance, draft_step = point
        ordinary, parallel, hybrid = (
            rate(mode, batch, acceptance=acceptance, draft_step=draft_step, round_trip=0.01)
            for mode in ("ordinary", "parallel", "hybrid")
        )
        ratios[point] = hybrid / max(ordinary, parallel)
        wins["ordinary"] += ordinary > 1.05 * parallel
        wins["parallel"] += parallel > 1.05 * ordinary
    print(f"worst {min(ratios.values()):.3f} of {len(ratios)} points; wins by over 5%: {wins}")
    assert {point: ratio for point, ratio in ratios.items() if ratio < 0.97} == {}
    assert min(wins.values()) >= 5


def test_throughput_matches_the_closed_forms():
    p, step = 0.7, 0.05
    length, rolled_back = (1 - p**4) / (1 - p), (1 - p**4) / (1 - p**4 + p)
    assert rate("ordinary", 32, acceptance=p, draft_step=step) == pytest.approx(32 * length / (1 + 3 * step), rel=0.02)
    expected = 32 * (rolled_back + (1 - rolled_back) * length)
    assert rate("parallel", 32, acceptance=p, draft_step=step) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("mode", ["ordinary", "parallel", "hybrid"])
def test_perfect_drafter_is_hidden_entirely_behind_the_verify(mode):
    simulation = Simulation(mode, acceptance=1.0, draft_step=0.2).fill()
    simulation.rate(2)
    assert simulation.rate(50) == pytest.approx(4 * 4)


@pytest.mark.parametrize(
    "conditions",
    [dict(acceptance=0.0), dict(draft_step=2.0), dict(target_step=float), dict(round_trip=3.5)],
    ids=["useless drafter", "slow drafter", "compute-bound target", "distant drafter"],
)
def test_hybrid_decodes_plainly_where_speculation_loses(conditions):
    conditions = {"target_step": lambda nodes: 1 + nodes / 50, **conditions}
    assert rate("hybrid", 4, **conditions) > 0.95 * rate("plain", 4, **conditions)


def test_hybrid_returns_when_the_drafter_gets_better():
    simulation = Simulation("hybrid", acceptance=0.0, target_step=lambda nodes: 1 + nodes / 50).fill()
    before = simulation.rate(600)
    assert simulation.stats.rounds["plain"] > 300
    simulation.drafter.runner.model.acceptance = 0.9
    simulation.rate(400)
    assert simulation.rate(100) > 2 * before


@pytest.mark.parametrize("mode", ["ordinary", "parallel", "hybrid"])
def test_silent_drafter_costs_one_deadline_and_is_used_again(mode):
    simulation = Simulation(mode).fill()
    healthy = simulation.rate(50)
    answer, simulation.link.tamper = simulation.link.tamper, lambda reply: []
    simulation.rate(3)
    assert simulation.rate(15) == pytest.approx(4)
    assert simulation.sessions[0].rpc_stats.late == 1
    simulation.link.tamper = answer
    simulation.rate(30)
    assert simulation.rate(50) > 0.8 * healthy


def test_draft_requests_carry_only_new_tokens():
    simulation = Simulation("ordinary")
    simulation.add(range(100), 200)
    simulation.rate(40)
    sizes = [len(job.tokens) for message in simulation.link.sent for job in message.jobs]
    assert sum(sizes[:7]) == 100  # The prompt, a chunk at a time.
    assert max(sizes[7:]) <= 4


def test_hybrid_returns_after_a_spell_of_slow_verifies():
    simulation = Simulation("hybrid", batch=1, acceptance=0.85, draft_step=0.15).fill()
    healthy, runner = simulation.rate(300), simulation.target.runner
    runner.seconds = lambda nodes: 1.0 if nodes == 1 else 6.0
    simulation.rate(20)
    assert simulation.stats.rounds["plain"] > 5
    runner.seconds = lambda nodes: 1.0
    simulation.rate(300)
    assert simulation.rate(300) > 0.9 * healthy


def test_drafter_that_keeps_slowing_does_not_lengthen_the_wait_without_limit():
    simulation = Simulation("ordinary", draft_step=0.002, target_step=lambda nodes: 0.02).fill()
    delays = (0.001 * 1.1**count for count in itertools.count())
    simulation.link.tamper = lambda reply: [(reply, next(delays))]
    slowest = min(simulation.rate(1) for _ in range(600))
    assert simulation.sessions[0].rpc_stats.late
    assert 4 / slowest < 2 * (3 * (16 + 1) * 0.02 + 0.05)  # two waits of the longest deadline
