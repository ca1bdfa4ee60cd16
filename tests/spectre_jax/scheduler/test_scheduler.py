import dataclasses
import random

import pytest

from spectre_jax.core.batch import Candidates, Proposal, Source
from spectre_jax.core.tree import TokenTree
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import PAPER, Simulation, plain_decoding


def test_prefill_chunks_share_steps_with_decoding():
    simulation = Simulation("plain", prefill_chunk=8)
    simulation.add([1], 50)
    simulation.rate(1)
    simulation.add(range(20), 50)
    simulation.rate(4)
    batches = simulation.target.runner.calls
    counts = [[1] * len(batch.decodes) + [chunk.end - chunk.start for chunk in batch.prefills] for batch in batches]
    assert counts == [[1], [1, 8], [1, 8], [1, 4], [1, 1]]


def test_waiting_request_takes_a_freed_place_at_once():
    simulation = Simulation("plain", batch=2)
    for new_tokens in (2, 9, 9):
        simulation.add([1], new_tokens)
    simulation.rate(3)
    assert [len(request.sequence.tokens) - 1 for request in simulation.requests] == [2, 3, 1]


def test_youngest_is_preempted_and_resumes():
    simulation = Simulation("plain", num_pages=6, audit=True)
    old, young = simulation.add([1], 20), simulation.add([2], 20)
    simulation.rate(20)
    assert (old.remaining, young.remaining, simulation.target.scheduler.preemptions) == (0, 8, 1)
    simulation.rate(9)
    assert young.sequence.tokens == plain_decoding(young)


@pytest.mark.parametrize(
    ("prompt_tokens", "elastic", "budget"),
    [(3, True, 9), (7, True, 5), (8, True, 12), (3, False, 12), (29, True, 12)],
)
def test_shared_budget_gives_way_to_a_prefill_that_barely_overflows_the_bucket(prompt_tokens, elastic, budget):
    """Four decodes and twelve draft nodes fill the bucket of 16. Without any draft, 29 more would pass 32 too."""
    simulation = Simulation("plain", batch=16)
    decoding = [simulation.add([index], 50) for index in range(4)]
    simulation.rate(1)
    simulation.add(range(prompt_tokens), 50)
    candidates = [Candidates(each, Source.REMOTE, 2, TokenTree.chain([1, 2, 3]), 3, 0.5) for each in decoding]
    batch = simulation.target.scheduler.schedule(Proposal(candidates, 12, elastic=elastic), overlapped=False)
    assert (batch.proposal.budget, batch.num_nodes) == (budget, 4 + prompt_tokens + budget)


@pytest.mark.parametrize("overrides", [PAPER, Overrides(looks_up=False)], ids=["pinned", "tuned"])
def test_prefill_keeps_a_share_of_steps_that_drafts_could_fill(overrides):
    """Alone beside the 15 decodes, its 500 tokens would take 5 passes of 128 nodes."""
    sizes = dict(draft_tokens=8, prefill_chunk=128, buckets=(1, 4, 8, 16, 32, 64, 128))
    simulation = Simulation("ordinary", acceptance=1.0, batch=16, overrides=overrides, audit=True, **sizes)
    for index in range(15):
        simulation.add([index], 400)
    simulation.rate(10)
    request, accepted = simulation.add(range(500), 2), simulation.stats.accepted
    simulation.rate(6)
    assert request.has_output
    assert simulation.stats.accepted > accepted
    simulation.rate(100)
    assert all(each.sequence.tokens == plain_decoding(each) for each in simulation.requests)


@pytest.mark.parametrize("host_step", [0.0, 0.3], ids=["in series", "overlapped"])
@pytest.mark.parametrize("length", range(9, 13))
def test_drafts_accepted_past_a_stop_are_not_counted(host_step, length):
    simulation = Simulation("parallel", acceptance=1.0, host_step=host_step)
    request = simulation.add([1], 50)
    request.sampling = dataclasses.replace(request.sampling, stop_ids=frozenset([plain_decoding(request)[length]]))
    simulation.rate(20)
    outputs, status = simulation.outputs[request.id], simulation.target.status()
    assert (len(request.sequence.tokens), simulation.stats.overlapped > 0) == (1 + length, host_step > 0)
    assert [each.accepted for each in outputs] == [min(each.drafted, len(each.tokens)) for each in outputs]
    assert status.accepted_tokens["remote"] == sum(each.accepted for each in outputs) > 0
    assert status.drafted_tokens["remote"] == sum(each.drafted for each in outputs)


def test_waiting_tokens_follow_arrivals_admissions_preemptions_and_aborts():
    simulation, rng, most = Simulation("plain", num_pages=12), random.Random(0), 0
    for _ in range(100):
        simulation.add(rng.choices(range(99), k=rng.randint(1, 12)), 20)
        simulation.target.abort(rng.choice(simulation.requests))
        simulation.step()
        waiting = [each for each in simulation.requests if each.index is None and not each.finished]
        assert simulation.target.status().waiting_tokens == sum(each.sampling.prompt_len for each in waiting)
        most = max(most, len(waiting))
    assert most > 2
    assert simulation.target.scheduler.preemptions
