"""What a drafter gets of a long prompt."""

import pytest

from tests.support.simulation import Simulation, plain_decoding


def contexts(simulation):
    """The first request's context after each job, worked out from the draft requests as the .proto describes."""
    context = []
    for job in (job for message in simulation.link.sent for job in message.jobs):
        context = context[: job.keep] + job.tokens
        yield context


@pytest.mark.parametrize(
    ("options", "length", "kept"),
    [
        (dict(draft_prompt_share=1), 900, 900),
        (dict(draft_prompt_share=0.5), 900, 450),
        (dict(draft_prompt_share=0.1), 900, 90),
        (dict(draft_prompt_share=0.1), 200, 64),
        (dict(draft_prompt_share=0.1), 50, 50),
        (dict(draft_prompt_share=0.5, draft_prompt_cap=20), 900, 20),
    ],
)
def test_drafter_gets_the_head_and_tail_and_still_draws_the_targets_noise(options, length, kept):
    simulation = Simulation("ordinary", acceptance=1.0, options=options, audit=True)
    request = simulation.add(range(length), 999)
    simulation.rate(70)
    assert simulation.rate(10) == pytest.approx(4)  # The made-up model's token depends on its position.
    *_, context = contexts(simulation)
    assert context[:kept] == [*range(kept // 2), *range(length - kept // 2, length)]
    assert context[kept:] == plain_decoding(request)[length : length + len(context) - kept]


@pytest.mark.parametrize("length", [10, 300])
def test_request_that_passes_the_drafters_context_is_cut_to_fit(length):
    simulation = Simulation("ordinary", acceptance=1.0, drafter_sizes=dict(context_length=100), audit=True)
    request = simulation.add(range(length), 1000)
    simulation.rate(30)
    assert simulation.rate(200) > 3.8
    assert request.sequence.tokens == plain_decoding(request)[: len(request.sequence.tokens)]
    assert all(len(context) < 100 and context[:10] == [*range(10)] for context in contexts(simulation))
