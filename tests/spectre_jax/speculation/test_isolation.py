"""What one client has generated changes no draft of another's, unless they share a prompt or a salt."""

import random
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.params import SamplingParams, tenant_of
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import Simulation

COMMON = [7, 8, 9, 10]  # Both clients' outputs have it, again and again.


def text(seed, first_token):
    """An output of COMMON between runs of distinct tokens, from `first_token` up."""
    rng, own = random.Random(seed), iter(range(first_token, 1000))
    return [token for _ in range(6) for token in COMMON + [next(own) for _ in range(rng.randint(1, 6))]]


def serve(jobs, *, together=False, drafters=0, **options):
    """Runs (prompt, salt, output) in turn, and returns each one's drafts on offer and its outputs."""
    overrides = Overrides.of(EngineOptions(speculative_algorithm="NGRAM", speculative_num_draft_tokens=4, **options))
    simulation = Simulation(
        "ordinary" if drafters else "hybrid", drafters=drafters, overrides=overrides, options=options
    )

    def scripted(seed, position, previous):
        prompt, _, output = jobs[seed]
        return (output + [0] * 99)[position - len(prompt)]

    requests = []
    with mock.patch("tests.support.simulation.next_token", scripted):
        for number, (prompt, salt, output) in enumerate(jobs):
            params = SamplingParams(temperature=0, cache_salt=salt)
            sequence, sampling = (
                PagedSequence(list(prompt), tenant=tenant_of(params)),
                SamplingMetadata(params, number, len(prompt)),
            )
            requests.append(Request(number, sequence, sampling, len(prompt) + len(output)))
            simulation.target.add(requests[-1])
            for _ in range(20 if together and number + 1 < len(jobs) else 1000):
                if simulation.target.busy:
                    simulation.step()
    assert [request.sequence.tokens for request in requests] == [prompt + output for prompt, _, output in jobs]
    offers = [each for batch in simulation.target.runner.calls for each in batch.proposal.candidates]
    drafts = [[(each.base, each.tree.tokens) for each in offers if each.request is request] for request in requests]
    return drafts, [simulation.outputs[request.id] for request in requests], simulation


prompts = st.lists(st.sampled_from([1, 2, *COMMON]), min_size=1, max_size=12)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    heads=st.tuples(prompts, prompts).filter(lambda pair: pair[0] != pair[1]),
    shared_tail=st.sampled_from([[], COMMON, COMMON * 150]),
    salts=st.sampled_from([(None, None), ("", None), ("a", None), (None, "b"), ("a", "b")]),
    seeds=st.tuples(st.integers(0, 999), st.integers(0, 999)),
    together=st.booleans(),
)
def test_another_clients_output_changes_no_draft(heads, shared_tail, salts, seeds, together):
    """The second client guesses the first one's secrets in one world, and is wrong about all of them in the other."""
    first, second = (head + shared_tail for head in heads)
    top_tokens = text(seeds[0], 100) + text(seeds[1], 300)
    worlds = [[(first, salts[0], text(seeds[0], secrets)), (second, salts[1], top_tokens)] for secrets in (100, 500)]
    (right, right_outputs, _), (wrong, wrong_outputs, _) = (serve(jobs, together=together) for jobs in worlds)
    assert right[1]
    assert right[1] == wrong[1]
    assert right_outputs[1] == wrong_outputs[1]  # with their counts of drafted, accepted and cached tokens


@pytest.mark.parametrize(
    ("prompt", "salt", "options", "is_drafted"),
    [
        ([1], None, {}, True),
        ([2], None, {}, False),
        ([2], "a", {}, True),
        ([2], None, dict(lookup_across_prompts=True), True),
        ([1], None, dict(disable_radix_cache=True), False),
        ([1], "a", dict(disable_radix_cache=True), False),
    ],
)
def test_who_is_drafted_an_earlier_output(prompt, salt, options, is_drafted):
    drafts, *_ = serve([([1], salt, [*COMMON, 901, 902, 903]), (prompt, salt, [*COMMON, 901, 12, 13])], **options)
    assert any(902 in tokens for _, tokens in drafts[1]) == is_drafted


@pytest.mark.parametrize("disabled", [False, True])
def test_without_the_radix_cache_neither_a_target_nor_its_drafter_reuses_a_page(disabled):
    job = (list(range(100, 200)), None, list(range(20)))
    _, outputs, simulation = serve([job, job], drafters=1, disable_radix_cache=disabled)
    read = sum(sum(call.values()) for call in simulation.drafter.runner.calls if isinstance(call, dict))
    assert simulation.stats.accepted > 10
    assert (outputs[1][0].cached_tokens, read >= 2 * 99) == ((0, True) if disabled else (96, False))
