"""A healthy drafter that is reading a long prompt is not blamed for it. On a simulated clock."""

from spectre_jax.speculation.remote.breaker import State
from tests.support.simulation import Simulation

SIZES = dict(batch=2, prefill_chunk=128, buckets=(1, 2, 4, 8, 128), acceptance=1.0)


def failures_while_reading(simulation, tokens):
    breaker, failures = simulation.sessions[0].breaker, []
    breaker.fail = failures.append
    request = simulation.add(tokens, 40)
    while not request.finished:
        simulation.step()
    assert breaker.state is State.CLOSED
    assert sum(output.accepted for output in simulation.outputs[request.id]) > 0
    return len(failures)


def test_allowance_does_not_decay_while_no_prompt_comes():
    simulation = Simulation(
        "parallel",
        target_step=lambda nodes: 0.3 if nodes > 8 else 0.005,
        draft_step=lambda nodes: 0.25 if nodes > 8 else 0.0005,
        **SIZES,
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
        "parallel", target_step=lambda _: 0.005, draft_step=lambda nodes: 0.1 if nodes > 8 else 0.0005, **SIZES
    )
    simulation.add([1], 30_000)
    simulation.rate(10)
    assert failures_while_reading(simulation, range(100)) > 0
    assert failures_while_reading(simulation, range(200, 300)) == 0
