"""The estimated speed-up, against the same requests under plain decoding on a simulated clock."""

import dataclasses
import random

import pytest

from spectre_jax.config.scheduler import LocalDrafterConfig
from spectre_jax.engine.engine import Engine
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import PAPER, AuditedRunner, MadeUpModel, Simulation
from tests.support.sweeps import exhaustive

BUCKETS = tuple(2**power for power in range(13))
HEAD = LocalDrafterConfig(4, reads_hidden_states=True, block_size=16, block_depth=15)
SOURCES = {
    "remote, waited for": dict(mode="ordinary", overrides=PAPER, round_trip=0.1),
    "remote, in parallel": dict(mode="parallel", overrides=PAPER),
    "remote, tuned": {},
    "draft model": dict(drafters=0, local=LocalDrafterConfig(2), local_step=0.1),
    "head": dict(drafters=0, local=HEAD, local_step=0.2),
    "local and remote": dict(local=LocalDrafterConfig(2)),
    "lookup": dict(drafters=0, repeats=True),
}


class Repeating(MadeUpModel):
    """Most of its tokens follow a short cycle, which lookup can find."""

    def next_token(self, sampling, position, previous):
        noise = super().next_token(sampling, position, previous)
        return position % 9 if noise % 25 else noise


def pass_seconds(rows):
    return 1 + rows / 24


@dataclasses.dataclass
class Run:
    """Requests that are served `batch` at a time. A pass takes `slowdown(now)` times what it did at start-up."""

    batch: int
    lengths: list
    host_step: float = 0.0
    prompt_tokens: int = 3
    kv_share: float = 0.0
    slowdown: object = lambda now: 1.0
    seeded: object = pass_seconds

    def serve(self, *, speculates, mode="hybrid", repeats=False, **options):
        """Returns the simulation, and the time from the first token to the last."""
        options = dict(overrides=Overrides(), buckets=BUCKETS, prefill_chunk=BUCKETS[-1]) | options
        simulation = Simulation(mode, batch=self.batch, target_step=self.seeded, host_step=self.host_step, **options)
        world, runner = simulation.world, simulation.target.runner

        def seconds(step):
            reading = self.kv_share * pass_seconds(1) * step.sequences * step.context
            return 1e-3 if step.kind == "prefill" else self.slowdown(world.now) * (pass_seconds(step.tokens) + reading)

        runner.cost = dataclasses.replace(runner.cost, seconds=seconds)
        runner.model = Repeating(0) if repeats else runner.model
        speculator = simulation.target.speculator if speculates else None
        engine = simulation.target = Engine(runner, speculator, world.clock, kv_share=self.kv_share)
        times = []
        engine.send_outputs = lambda _: times.append(world.now)
        for number, length in enumerate(self.lengths):
            simulation.add([100 + number] * self.prompt_tokens, length)
        while engine.busy:
            simulation.step()
        return simulation, times[-1] - times[0]

    def check(self, *, useful=True, **source):
        """Returns the speculating run's simulation, and its measured speed-up."""
        _, plain = self.serve(speculates=False, **source)
        simulation, seconds = self.serve(speculates=True, **source)
        assert simulation.target.status().estimated_speed_up == pytest.approx(plain / seconds, rel=0.1)
        assert simulation.stats.drafted_by.total() > 0
        assert simulation.stats.accepted > 0.2 * sum(self.lengths) if useful else not simulation.stats.accepted
        return simulation, plain / seconds


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("batch", "host_step"), [(1, 0), (8, 0.3), exhaustive(1, 0.3), exhaustive(8, 0)])
def test_estimate_is_within_a_tenth_of_the_measured_speed_up(source, batch, host_step):
    simulation, speed_up = Run(batch, [200] * max(2, batch), host_step).check(**SOURCES[source])
    assert speed_up > 1.1
    if source != "remote, waited for":
        assert bool(simulation.stats.overlapped) == bool(host_step)


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("source", ["remote, waited for", "draft model"])
def test_useless_drafter_that_must_draft_shows_as_a_loss(source, batch):
    useless = SOURCES[source] | dict(mode="ordinary", overrides=PAPER, acceptance=0, local_acceptance=0)
    _, speed_up = Run(batch, [100] * batch).check(useful=False, **useless)
    assert speed_up < 0.8


def test_useless_drafter_that_the_tuner_drops_shows_no_gain():
    _, speed_up = Run(4, [400] * 4).check(useful=False, acceptance=0)
    assert 0.9 < speed_up <= 1


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(Run(8, [100] * 8, prompt_tokens=500, kv_share=1 / 2000), id="long contexts"),
        pytest.param(Run(8, [100] * 8, slowdown=lambda now: 2.0), id="a machine that has slowed"),
        pytest.param(Run(8, [100] * 8, host_step=3.0), id="a host that is slower than the device"),
        pytest.param(Run(16, [32] * 16), id="a batch that empties early"),
        pytest.param(Run(4, [20, 40, 80, 300]), id="unequal lengths"),
        pytest.param(Run(4, random.Random(0).choices(range(40, 120), k=24)), id="a queue"),
        pytest.param(Run(1, [30] * 40, seeded=lambda rows: 1 + rows / 6), id="wrong times from start-up"),
    ],
)
def test_estimate_holds_where_service_differs_from_start_up(run):
    run.check(**SOURCES["remote, waited for"] | dict(draft_step=0.01, round_trip=0))


def test_machine_that_changes_speed_changes_no_estimate():
    source = dict(mode="ordinary", overrides=PAPER, draft_step=1e-3)
    _, steady = Run(4, [200] * 4).check(**source)
    drifting, _ = Run(4, [200] * 4, slowdown=lambda now: 1 + now // 20 % 3).serve(speculates=True, **source)
    assert drifting.target.status().estimated_speed_up == pytest.approx(steady, rel=0.05)


def test_slow_host_is_not_charged_for_queueing_drafts_in_plain_decoding(monkeypatch):
    dispatch = AuditedRunner.dispatch

    def slower_with_drafts(runner, batch):
        runner._world.sleep(2.0 * bool(batch.proposal.budget))
        return dispatch(runner, batch)

    monkeypatch.setattr(AuditedRunner, "dispatch", slower_with_drafts)
    Run(1, [2] + [100] * 2, host_step=3.0).check(mode="ordinary", **SOURCES["draft model"])


def test_idle_time_and_prefill_are_left_out():
    simulation = Simulation("plain", drafters=0)
    for _ in range(2):
        simulation.world.sleep(100)
        simulation.add(range(40), 11)
        while simulation.target.busy:
            simulation.step()
    status = simulation.target.status()
    assert (status.decode_seconds, status.plain_decode_seconds) == pytest.approx((20, 20))
