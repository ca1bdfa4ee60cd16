import pytest

from spectre_jax.core.batch import Candidates, Proposal, Source
from spectre_jax.core.tree import TokenTree
from tests.support.simulation import Simulation, plain_decoding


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
