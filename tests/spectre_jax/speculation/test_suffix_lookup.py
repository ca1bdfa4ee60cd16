"""Lookup across requests. The made-up model's tokens are random, so a request's own text has nothing to offer."""

import random
import tracemalloc

import pytest

from spectre_jax.core.batch import Batch, Source
from spectre_jax.core.params import SamplingParams, tenant_of
from spectre_jax.core.request import PagedSequence, Request, SamplingMetadata
from spectre_jax.speculation.policy.tuner import Overrides
from spectre_jax.speculation.suffix_lookup import AnswerIndex, SuffixLookup
from tests.support.simulation import Simulation, plain_decoding

PROMPT = list(range(100, 150))


def request_of(number, prompt, output=(), *, seed=0, salt=None, new_tokens=10**6):
    params = SamplingParams(cache_salt=salt)
    sequence = PagedSequence([*prompt, *output], tenant=tenant_of(params))
    return Request(number, sequence, SamplingMetadata(params, seed, len(prompt)), len(prompt) + new_tokens)


def simulate(across_prompts=False, **options):
    options = dict(drafters=0, batch=2, buckets=(1, 2, 4, 8, 16, 32, 64), draft_tokens=32) | options
    return Simulation("hybrid", overrides=Overrides(looks_across_prompts=across_prompts), audit=True, **options)


def add(simulation, prompt=PROMPT, new_tokens=200, **options):
    request = request_of(len(simulation.requests), prompt, new_tokens=new_tokens, **options)
    simulation.requests.append(request)
    simulation.target.add(request)
    return request


def finish(simulation, request):
    """Its outputs, one for each pass."""
    while simulation.target.busy:
        simulation.step()
    assert request.sequence.tokens == plain_decoding(request)
    return simulation.outputs[request.id]


def answer(simulation, *args, **options):
    return finish(simulation, add(simulation, *args, **options))


def drafted(outputs):
    return sum(output.drafted for output in outputs)


def remember(lookup, request):
    lookup.find([request])
    request.finished = True
    lookup.release(request)


def next_tokens(lookup, request, count=3):
    (match,) = lookup.find([request])
    return match and lookup.draft(match, count)


@pytest.mark.parametrize("prompt", [PROMPT, [7]], ids=["long prompt", "one token"])
def test_repeated_prompt_gets_whole_drafts_from_its_first_token_on(prompt):
    simulation = simulate()
    assert len(answer(simulation, prompt, 1 + 6 * 32)) == 1 + 6 * 32
    assert [len(output.tokens) for output in answer(simulation, prompt, 1 + 6 * 32)] == [1] + [32] * 6


def test_repeat_is_drafted_while_a_step_is_in_flight():
    simulation = simulate(host_step=0.5)
    answer(simulation)
    overlapped = simulation.stats.overlapped
    assert len(answer(simulation)) <= 10
    assert simulation.stats.overlapped >= overlapped + 5


def test_rollout_follows_one_that_is_still_running():
    simulation = simulate()
    ahead = add(simulation, new_tokens=400)
    simulation.rate(120)
    behind = add(simulation, new_tokens=100)
    while not behind.finished:
        simulation.step()
    assert not ahead.finished
    assert len(finish(simulation, behind)) <= 8


def test_large_batch_takes_turns_and_every_request_finds_its_match():
    lookup = SuffixLookup(AnswerIndex(), across_prompts=True)
    remember(lookup, request_of(0, [1], range(100, 200)))
    requests = [request_of(1 + number, [2], [3]) for number in range(128)]
    assert not any(lookup.find(requests))
    for token in range(100, 111):
        for request in requests:
            request.sequence.tokens.append(token)
        matches = lookup.find(requests)
        lookup.record(Batch(requests))
    assert [lookup.draft(match, 2) for match in matches] == [[111, 112]] * 128


def test_aborted_answer_is_drafted_from():
    simulation = simulate()
    aborted = add(simulation)
    simulation.rate(120)
    for _ in range(2):
        simulation.target.abort(aborted)
    assert len(answer(simulation, new_tokens=97)) == 4


@pytest.mark.parametrize(("first", "second"), [("a", "b"), ("a", None), (None, "a")])
def test_another_salt_gets_no_drafts_and_no_cached_tokens(first, second):
    simulation = simulate()
    answer(simulation, salt=first)
    outputs = answer(simulation, salt=second)
    assert (drafted(outputs), outputs[0].cached_tokens) == (0, 0)
    outputs = answer(simulation, salt=first)
    assert len(outputs) < 10
    assert outputs[0].cached_tokens == 48


def test_tenants_stay_apart_even_if_their_hashes_collide():
    index = AnswerIndex()
    lookup = SuffixLookup(index)
    remember(lookup, request_of(0, PROMPT, range(20), salt="a"))
    (stored,) = index.answers.values()
    assert next_tokens(lookup, request_of(1, PROMPT, [0], salt="a")) == [1, 2, 3]
    stored.origin = stored.origin._replace(tenant=b"another, with the same hash")
    assert next_tokens(lookup, request_of(2, PROMPT, [0], salt="a")) is None


def test_flush_forgets_the_answers():
    simulation = simulate()
    answer(simulation)
    assert simulation.target.flush_cache()
    assert drafted(answer(simulation)) == 0
    assert drafted(answer(simulation)) > 0


def test_longest_match_wins_over_the_latest():
    lookup, text = SuffixLookup(AnswerIndex(), across_prompts=True), list(range(200, 220))
    remember(lookup, request_of(0, [1], [*text, 11, 12, 13]))
    remember(lookup, request_of(1, [2], [*text[-5:], 21, 22, 23]))
    assert next_tokens(lookup, request_of(2, [3], text)) == [11, 12, 13]
    assert next_tokens(lookup, request_of(3, [3], text[-4:])) == [21, 22, 23]


def test_answer_to_the_same_prompt_is_found_among_prompts_that_end_alike():
    lookup = SuffixLookup(AnswerIndex(), across_prompts=True)
    for number in range(5):
        remember(lookup, request_of(number, [number, *PROMPT], [9, 10 + number]))
    assert [next_tokens(lookup, request_of(5 + n, [n, *PROMPT], [9])) for n in range(5)] == [[10 + n] for n in range(5)]


def test_rollout_that_strays_finds_its_way_back_after_two_tokens():
    lookup = SuffixLookup(AnswerIndex())
    remember(lookup, request_of(0, PROMPT, range(30)))
    request, found = request_of(1, PROMPT, seed=1), []
    for token in (0, 1, 999, 10, 11):
        request.sequence.tokens.append(token)
        found.append(next_tokens(lookup, request, 1))
    assert found == [[1], [2], None, None, [12]]


def test_probabilities_are_learnt_apart_for_another_seed(monkeypatch):
    def strays(seed, position, previous):
        is_own = random.Random(f"{seed} {position}").random() < 0.2
        return random.Random(f"{seed if is_own else ''}/{position}").randrange(1000)

    def first_probs(request):
        calls = simulation.target.runner.calls
        offers = [each for batch in calls for each in batch.proposal.candidates if each.request is request]
        return [each.tree.probs[0] for each in offers if each.source == Source.LOOKUP]

    monkeypatch.setattr("tests.support.simulation.next_token", strays)
    simulation = simulate()
    for seed in (1, 2):
        answer(simulation, new_tokens=600, seed=seed)
    probs = first_probs(simulation.requests[-1])[-100:]
    assert sum(probs) / len(probs) == pytest.approx(0.8**2, abs=0.08)  # Neither of the two strays.
    answer(simulation, new_tokens=600, seed=2)
    assert min(first_probs(simulation.requests[-1])) > 0.95


def test_own_text_is_preferred_to_a_weaker_match_elsewhere(monkeypatch):
    def counts(seed, position, previous):
        return (previous + 1) % 11 if seed else previous + 1

    monkeypatch.setattr("tests.support.simulation.next_token", counts)
    simulation = simulate(across_prompts=True)
    answer(simulation, [0], 100, seed=0)
    assert [len(output.tokens) for output in answer(simulation, [5], 400, seed=1)][-6:-1] == [32] * 5


@pytest.mark.parametrize("length", [1, 300, 6000], ids=["tiny answers", "usual", "larger than the index"])
def test_memory_is_bounded_however_many_tenants_there_are(length):
    capacity, rng = 4096, random.Random(0)
    lookup = SuffixLookup(AnswerIndex(capacity))
    tracemalloc.start()
    try:
        for number in range(max(10, 20_000 // (length + 20))):
            remember(lookup, request_of(number, [1], rng.choices(range(1000), k=length), salt=str(number)))
        lookup.find([request_of(-1, [1])])
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 3 * 4 * capacity  # 4 bytes a token, and the allocators' slack


def test_oldest_answers_are_evicted_first():
    lookup = SuffixLookup(AnswerIndex(4096))
    for number in range(10):
        remember(lookup, request_of(number, [number], range(800), salt=str(number)))
    found = [next_tokens(lookup, request_of(10 + n, [n], range(700), salt=str(n))) for n in range(10)]
    assert found == [None] * 6 + [[700, 701, 702]] * 4


def test_running_answer_whose_start_is_evicted_goes_on_being_indexed(monkeypatch):
    monkeypatch.setattr("spectre_jax.speculation.lookup.AnswerIndex", lambda: AnswerIndex(512))
    simulation = simulate(across_prompts=True)
    answer(simulation, new_tokens=600)
    outputs = answer(simulation, simulation.requests[0].sequence.tokens[:-100], 100)
    assert len(outputs) <= 8
