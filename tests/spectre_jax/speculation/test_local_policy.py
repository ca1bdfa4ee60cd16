"""The scheduler and the policy with a local drafter, on a simulated clock."""

import collections
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.core.batch import Source
from spectre_jax.speculation.policy.threshold import Mode
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import PAPER, Simulation, plain_decoding

MODEL, BLOCK = LocalDrafterConfig(2), LocalDrafterConfig(4, reads_hidden_states=True, block_size=16, block_depth=15)
TUNED = Overrides(looks_up=False)
BUCKETS = tuple(2**power for power in range(10))


def test_any_mix_of_arrivals_aborts_preemption_and_modes_keeps_both_models_pages_right():
    seen = collections.Counter()

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        seed=st.integers(0, 2**32),
        mode=st.sampled_from(["parallel", "hybrid", "ordinary", "plain"]),
        overrides=st.sampled_from([PAPER, Overrides()]),
        num_pages=st.sampled_from([16, 30, 100]),
        host_step=st.sampled_from([0, 0.5]),
        local_step=st.sampled_from([0.05, 3.0]),
        drafters=st.integers(0, 1),
    )
    def run(seed, **conditions):
        rng = random.Random(seed)
        simulation = Simulation(**conditions, local=MODEL, audit=True, prefill_chunk=8)
        target = simulation.target
        aborted = simulation.churn(rng, reused=24, own=6)
        while target.busy:
            simulation.step()
        for request in set(simulation.requests) - aborted:
            assert request.sequence.tokens == plain_decoding(request)
            seen.update(cached=request.cached_tokens > 0)
        assert target.pool.free_pages == target.pool.num_pages
        seen.update(simulation.stats.accepted_by, overlapped=simulation.stats.overlapped)
        seen.update(preempted=target.scheduler.preemptions)

    run()
    assert min(seen[what] for what in ("cached", "preempted", Source.REMOTE)) > 10, seen
    assert min(seen["overlapped"], seen[Source.LOCAL]) > 500, seen


@pytest.mark.parametrize("host_step", [0, 0.3])
def test_chains_run_at_the_speed_of_the_closed_form(host_step):
    simulation = Simulation("ordinary", drafters=0, local=MODEL, local_step=0.1, host_step=host_step).fill()
    simulation.rate(30)
    assert simulation.rate(400) == pytest.approx(4 * (1 + 0.8 + 0.8**2 + 0.8**3) / (1 + 3 * 0.1), rel=0.03)


def by_rows(rows):
    """A pass that is bound by memory up to 16 rows, and by arithmetic beyond."""
    return max(1.0, rows / 16)


@pytest.mark.parametrize("host_step", [0, 0.3])
@pytest.mark.parametrize(("batch", "least"), [(1, 3.0), pytest.param(8, 1.4, marks=pytest.mark.slow), (32, 0.98)])
def test_a_head_is_pruned_as_the_batch_grows_and_never_loses_to_plain_decoding(batch, least, host_step):
    conditions = dict(drafters=0, batch=batch, target_step=by_rows, host_step=host_step, overrides=TUNED)
    simulation = Simulation(
        "hybrid", local=BLOCK, local_step=0.2, draft_tokens=16, buckets=BUCKETS, **conditions
    ).fill()
    simulation.rate(40)
    assert simulation.rate(300) > least * batch / by_rows(batch)


def test_a_drafter_that_was_useless_is_taken_up_again_when_it_becomes_good():
    conditions = dict(drafters=0, local_acceptance=0.02, local_step=0.3, overrides=TUNED, buckets=BUCKETS)
    simulation = Simulation("hybrid", local=MODEL, **conditions)
    simulation.fill().rate(30)
    assert simulation.rate(300) > 0.98 * 4
    assert simulation.stats.rounds[Mode.PLAIN] > 300
    simulation.target.runner.model.acceptance = 0.9
    simulation.rate(400)
    assert simulation.rate(50) > 1.5 * 4


@pytest.mark.slow
@pytest.mark.parametrize("host_step", [0, 0.3])
def test_two_sources_are_as_fast_as_the_better_one(host_step):
    """One model in both places. It is too far away to wait for, and too slow to run in every round."""

    def rate(**sources):
        times = dict(draft_step=0.08, round_trip=0.4, local_step=0.15, host_step=host_step)
        simulation = Simulation("hybrid", batch=1, overrides=TUNED, buckets=BUCKETS, **times, **sources).fill()
        simulation.rate(50)
        return simulation.rate(300)

    assert rate(local=MODEL) > 0.97 * max(rate(), rate(local=MODEL, drafters=0))


@pytest.mark.parametrize("host_step", [0, 0.3])
def test_in_the_papers_parallel_mode_a_head_leaves_no_request_without_a_draft(host_step):
    alone, filled = (Simulation("parallel", host_step=host_step, local=local).fill() for local in (None, BLOCK))
    assert filled.rate(200) > 1.2 * alone.rate(200)
    assert alone.stats.undrafted > 0.3 * alone.stats.speculated
    assert filled.stats.undrafted == 0
    assert filled.stats.accepted_by[Source.REMOTE] > 0


def test_it_takes_over_while_the_remote_drafter_is_down():
    simulation = Simulation("hybrid", local=MODEL, local_acceptance=0.6, acceptance=0.95, overrides=TUNED).fill()
    accepted = simulation.stats.accepted_by
    simulation.rate(80)
    assert accepted[Source.REMOTE] > accepted[Source.LOCAL]
    simulation.link.connection = None
    simulation.rate(5)
    before = accepted[Source.REMOTE]
    assert simulation.rate(50) > 1.7 * 4
    assert accepted[Source.REMOTE] == before
    simulation.link.reconnect(2)
    simulation.rate(150)
    assert accepted[Source.REMOTE] > before + 300


def test_in_ordinary_mode_it_drafts_in_every_round_until_the_remote_drafter_is_back():
    simulation = Simulation("ordinary", local=MODEL, host_step=0.3, overrides=TUNED).fill()
    stats = simulation.stats
    simulation.link.connection = None
    simulation.rate(20)
    assert min(stats.overlapped, stats.accepted_by[Source.LOCAL]) > 10
    simulation.link.reconnect(2)
    simulation.rate(60)
    assert set(stats.rounds) == {Mode.ORDINARY}
    assert stats.accepted_by[Source.REMOTE] > 100


def test_fresh_tuner_loses_nothing_where_every_row_costs_its_share():
    conditions = dict(drafters=0, batch=32, target_step=by_rows, overrides=TUNED, buckets=BUCKETS)
    simulation = Simulation("hybrid", local=MODEL, local_step=0.1, **conditions)
    for rows in BUCKETS:
        simulation.target.speculator.policy.target_steps.seed(by_rows(rows), rows)
    simulation.target.speculator.policy.local.passes.seed(0.1, 32)
    simulation.fill().rate(1)
    assert simulation.rate(50) > 0.99 * 32 / by_rows(32)
