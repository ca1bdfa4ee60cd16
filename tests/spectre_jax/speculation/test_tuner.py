"""The tuner's choices, as a function and in the simulated engine."""

import collections
import dataclasses
import itertools
import random

import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.speculation.policy.estimates import Timings
from spectre_jax.speculation.policy.mode_policy import ModePolicy
from spectre_jax.speculation.policy.threshold import Mode, better_mode
from spectre_jax.speculation.policy.tuner import Measurements, Overrides, Shape, cost_model, tune, usable_shares
from spectre_jax.tools.simulate.trace import _rescaled
from tests.support.simulation import PAPER, MadeUpModel, Simulation

CONFIG = SchedulerConfig(1000, 4096, 16, 4096, 16, 128, 8, (1, 2, 4, 8, 16, 32, 64, 128))


def padded(rows):
    return 1 << (rows - 1).bit_length()


def cpu(rows):
    """Rows cost time almost from the first."""
    return 0.27 + 0.03 * padded(rows)


def pod(rows):
    """The first 128 rows are free."""
    return 0.02 * max(1, padded(rows) / 128)


def no_link(drafted):
    return 0.0


def simulate(mode, overrides, step, requests, acceptance=0.77, draft_share=0.1):
    simulation = Simulation(
        mode, overrides=overrides, acceptance=acceptance, target_step=step, batch=max(4, requests), round_trip=0.0005,
        draft_step=lambda rows: draft_share * step(rows),
    )  # fmt: skip
    for index in range(requests):
        simulation.add([index], 30_000)
    simulation.rate(40)
    return simulation


def test_papers_threshold_is_the_special_case_without_branches():
    """The paper's example: γ = 4, L = 3, T_D = 2 ms and T_T = 30 ms give r* = 0.25, where someone always waits."""
    measured = Measurements(4096, [0.8, 0.7, 0.5], 1.0, lambda _: 0.030, lambda _: 0.002, no_link)
    assert cost_model(Shape(4, 0), measured, PAPER).threshold == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("flags", "overrides"),
    [
        ({}, Overrides()),
        (dict(speculative_branches=0, speculative_num_steps=3), dataclasses.replace(PAPER, depth=3)),
        (dict(speculative_branches=3, mode="parallel"), Overrides(mode="parallel", width=4)),
        (
            dict(speculative_num_steps=5, speculative_eagle_topk=2, speculative_num_draft_tokens=16),
            Overrides(depth=5, fan=2, draft_tokens=16),
        ),
    ],
)
def test_flags_pin_their_values_and_no_others(flags, overrides):
    assert Overrides.of(EngineOptions(drafter="any:1", **flags)) == overrides


def test_pinned_shape_is_what_gets_verified():
    simulation = simulate("ordinary", Overrides(draft_tokens=6, depth=3, fan=2, width=4, looks_up=False), pod, 2, 0.6)
    drafts = simulation.target.runner.drafts
    assert max(map(len, drafts)) == 5
    assert max(len(path) for draft in drafts for path in draft.paths()) == 3
    assert max(count for draft in drafts for count in collections.Counter(draft.parents).values()) == 2
    assert max(message.growth.width for message in simulation.link.sent) == 4


def test_drafts_shrink_as_the_batch_grows():
    probs = [0.8**rank for rank in range(1, 32)]
    measured = Measurements(1, probs, 1.0, cpu, lambda _: 0.01, no_link)
    sizes = [tune(dataclasses.replace(measured, batch=n), CONFIG, Overrides(), None).draft_tokens for n in (1, 4, 16)]
    assert sizes[0] > sizes[1] > sizes[2] == 2


@pytest.mark.parametrize("step", [cpu, pytest.param(pod, marks=pytest.mark.slow)])
def test_branches_and_trees_beat_the_papers_method_at_its_best_length(step):
    chains = [dataclasses.replace(PAPER, draft_tokens=size) for size in (4, 8)]
    ours, *papers = (simulate("hybrid", overrides, step, 1) for overrides in (Overrides(), *chains))
    assert ours.rate(500) > 1.1 * max(paper.rate(500) for paper in papers)
    assert ours.stats.rolled_back < 0.6 * min(paper.stats.rolled_back for paper in papers)


@pytest.mark.parametrize(("acceptance", "draft_share"), [(0.0, 0.1), (0.3, 0.1), (0.77, 0.1), (0.77, 2.0)])
@pytest.mark.parametrize("requests", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 16)), 64])
def test_never_much_slower_than_plain_decoding(requests, acceptance, draft_share):
    rate = simulate("hybrid", Overrides(), cpu, requests, acceptance, draft_share).rate(80)
    assert rate >= 0.95 * requests / cpu(requests)


def test_untried_bucket_is_charged_what_context_adds_to_a_smaller_one():
    steps = Timings(padded)
    for rows, seconds in {32: 1.5, 64: 3.0, 128: 6.0, 256: 12.0}.items():
        steps.seed(seconds, rows)
    for _ in range(2):
        steps.record(4.0, 64)
    assert [steps.estimate(rows) for rows in (32, 64, 128, 256)] == [1.5, 4.0, 7.0, 13.0]
    steps.record(6.5, 128)
    for _ in range(7):
        steps.record(5.0, 64)
    assert [steps.estimate(rows) for rows in (128, 256)] == [6.5, 14.0]  # A measurement stands.


@pytest.mark.slow
def test_passes_that_keep_proving_too_slow_are_tried_ever_more_rarely():
    simulation = simulate("hybrid", Overrides(), lambda rows: 0.01 * padded(rows), 8)  # No draft is worth its rows.
    simulation.rate(3000)
    assert simulation.rate(1000) >= 0.99 * 100


@pytest.mark.parametrize("requests", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_shape_holds_still_under_noisy_step_times(requests):
    rng = random.Random(0)
    simulation = simulate("hybrid", Overrides(), lambda rows: cpu(rows) * rng.uniform(0.95, 1.05), requests)
    simulation.rate(100)
    shapes = [(simulation.step(), simulation.stats.shape)[1] for _ in range(400)]
    assert sum(before != after for before, after in itertools.pairwise(shapes)) <= 12


def test_branches_are_shed_while_the_drafter_has_users_of_its_own():
    simulation = simulate("parallel", Overrides(draft_tokens=4, width=4), pod, 1)
    runner, widths = simulation.drafter.runner, []
    grow = runner.grow
    runner.grow = lambda jobs: (widths.append(jobs[0].width), grow(jobs))[1]

    def widest(users):
        for _ in range(users):
            simulation.add([5], 30_000, simulation.drafter)
        simulation.rate(2)
        widths.clear()
        simulation.rate(20)
        return max(widths)

    assert [widest(0), widest(1), widest(2)] == [4, 3, 1]


def test_mode_holds_on_the_threshold_and_changes_well_past_it():
    def at(trip):
        measured = Measurements(1, [0.8**n for n in range(1, 32)], 1.5, lambda _: 1.0, lambda _: 0.01, lambda _: trip)
        return cost_model(Shape(8, 4), measured, Overrides())

    edge = next(n / 1000 for n in range(900) if better_mode(at(n / 1000))[0] is Mode.PARALLEL)
    jittered, policy = [at(edge + offset) for offset in (-0.01, 0.01) * 5], ModePolicy(Overrides(), CONFIG)
    assert len({better_mode(costs)[0] for costs in jittered}) == 2
    assert {policy.choose(costs) for costs in jittered} == {Mode.ORDINARY}
    assert policy.choose(at(edge + 0.2)) is Mode.PARALLEL


def test_trees_shrink_where_a_large_reply_takes_longer_to_arrive():
    def run(seconds_per_node, tokens):
        simulation = simulate("parallel", Overrides(), pod, 16, draft_share=0.05)
        nodes = []

        def delay(reply):
            nodes.append(sum(map(len, reply.drafts.values())))
            return [(reply, seconds_per_node * nodes[-1])]

        simulation.link.tamper = delay
        rate = simulation.rate(tokens)
        return rate, sorted(nodes)[len(nodes) // 2]

    (free_rate, free_nodes), (rate, nodes) = run(0.0, 100), run(3e-5, 400)
    assert nodes < free_nodes / 8
    assert rate > 0.6 * free_rate


def test_drafts_shrink_as_requests_near_their_length_limit():
    measured = Measurements(4, [0.9**rank for rank in range(1, 32)], 1.0, cpu, lambda _: 0.01, no_link)
    early, late = (dataclasses.replace(measured, usable=usable_shares([left] * 4)) for left in (500, 2))
    assert tune(early, CONFIG, Overrides(), None).draft_tokens > tune(late, CONFIG, Overrides(), None).draft_tokens == 2


def test_shared_budget_gives_sure_requests_the_nodes_and_beats_a_fixed_size():
    def run(overrides):
        simulation = simulate("ordinary", overrides, lambda rows: 0.02 * max(1, rows / 32), 8, mixed, 0.02)
        return simulation, simulation.rate(60)

    def mixed(seed):
        return 0.97 if seed % 2 else 0.3

    (shared, shared_rate), (_, fixed_rate) = run(Overrides()), run(Overrides(draft_tokens=4))
    unsure, sure = (sum(output.drafted for output in shared.outputs[number]) for number in (0, 1))
    assert sure > 2 * unsure
    assert shared_rate > 1.1 * fixed_rate


@pytest.mark.parametrize(
    ("step", "wanted", "budget"),
    [(cpu, 18, 16), (cpu, 16, 16), (cpu, 40, 48), (pod, 18, 48)],
    ids=["barely over", "full", "well over", "free rows"],
)
def test_shared_budget_fills_the_bucket_that_pays(step, wanted, budget):
    policy = ModePolicy(Overrides(), CONFIG)
    for rows in CONFIG.buckets:
        policy.target_steps.seed(step(rows), rows)
    costs = dataclasses.replace(policy.tune([100] * 16, lambda *_: 0.001, no_link), draft_tokens=3)
    assert policy.shared_budget(16, wanted, costs) == budget


@pytest.mark.slow
def test_honest_drafters_probabilities_stay_as_they_are_in_a_large_batch(monkeypatch):
    """The shared budget ranks nodes of different requests by them."""
    honest, seen = MadeUpModel.top_tokens, []

    def top_tokens(*args):
        seen.append(args[-1])
        return _rescaled(honest(*args), args[-1])

    monkeypatch.setattr(MadeUpModel, "top_tokens", top_tokens)
    simulation = simulate("parallel", Overrides(width=2), pod, requests=128)
    assert simulation.stats.accepted > 1000
    assert 0.8 < min(seen) < max(seen) < 1.25


def test_a_new_request_does_not_inherit_the_short_drafts_of_one_that_was_ending():
    def sizes(*remaining):
        policy = ModePolicy(Overrides(), CONFIG)
        for rows in CONFIG.buckets:
            policy.target_steps.seed(cpu(rows), rows)
        policy.last_step = cpu(1)
        policy.host_steps[True].record(0.05 * cpu(1))  # enough that not every round compares all shapes
        return [policy.tune([left], lambda *_: 0.01 * cpu(1), no_link).draft_tokens for left in remaining]

    ending, following = sizes(2, 1000)
    assert ending < following == sizes(1000)[0]


def test_on_a_machine_that_drifts_every_bucket_follows_the_one_in_use():
    timings = Timings(lambda size: size, drifts=True)
    for size in (1, 8, 16):
        timings.seed(size, size)
    for size, seconds in ((16, 40), (8, 16), (8, 8)):  # It runs at half speed, and 16 is slower than its seed said.
        for _ in range(8):
            timings.record(seconds, size)
    assert [timings.estimate(size) for size in (1, 8, 16)] == pytest.approx([1, 8, 20])
