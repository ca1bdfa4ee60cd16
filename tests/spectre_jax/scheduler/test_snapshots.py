"""The prefix cache of a hybrid. The runner audits every state that a pass starts from. Pages hold four tokens."""

import collections
import random

import pytest

from spectre_jax.speculation.policy.tuner import Overrides
from tests.support.simulation import VOCAB, Simulation, plain_decoding

TURN = VOCAB  # starts each message, and is never sampled
SYSTEM = [TURN, *range(100, 122)]


def hybrid(mode="plain", **sizes):
    sizes = dict(snapshots=8, drafters=0) | sizes
    return Simulation(mode, audit=True, is_hybrid=True, turn_token=TURN, **sizes)


def serve(simulation, *prompts, new_tokens=5):
    """Returns the tokens that each prompt found cached."""
    requests = simulation.submit(prompts, new_tokens)
    while simulation.target.busy:
        simulation.step()
    assert [each.sequence.tokens for each in requests] == [plain_decoding(each) for each in requests]
    return [each.cached_tokens for each in requests]


def question(first):
    return [TURN, *range(first, first + 9), TURN, 7, 8]  # It ends in the assistant's header.


def test_second_conversation_reuses_the_system_prompt():
    simulation = hybrid()
    assert serve(simulation, SYSTEM + question(200)) + serve(simulation, SYSTEM + question(300)) == [0, 20]


@pytest.mark.parametrize("padding", range(4))
def test_next_turn_starts_within_a_page_of_the_last_answer_though_it_drops_the_end_of_the_prompt(padding):
    simulation, first = hybrid(), SYSTEM + [5] * padding + question(200)
    serve(simulation, first)
    (cached,) = serve(simulation, [*first[:-1], 9, 9, *question(300)])
    assert 0 <= len(first) - 3 - cached < 4


def test_prefix_that_ends_within_a_message_gets_a_snapshot_once_two_prompts_have_shared_it():
    simulation, document = hybrid(), [TURN, *range(100, 141)]
    assert [serve(simulation, [*document, *range(end, end + 9), TURN]) for end in (200, 300, 400)] == [[0], [0], [40]]


def test_samples_of_one_prompt_compute_only_its_last_page_again():
    assert serve(hybrid(), *[list(range(43))] * 4) == [0, 40, 40, 40]


def test_snapshots_split_no_prefill():
    simulation = hybrid(batch=16)
    serve(simulation, SYSTEM + question(200), list(range(13)))
    assert simulation.target.runner.recurrent.saved == 3
    assert [len(batch.prefills) for batch in simulation.target.runner.calls if batch.prefills] == [2]


def test_longest_unused_snapshot_gives_way():
    simulation, (a, b, c) = hybrid(snapshots=2), (list(range(first, first + 9)) for first in (0, 10, 20))
    assert [serve(simulation, each)[0] for each in (a, b, a, c, a, b)] == [0, 0, 8, 0, 8, 0]


def test_conversations_that_take_turns_need_one_snapshot_each():
    simulation = hybrid(snapshots=5)
    conversations, last_turns = [question(100 * first) for first in range(1, 5)], [0] * 4
    for turn in range(4):
        for number, tokens in enumerate(conversations):
            (cached,) = serve(simulation, tokens, new_tokens=9)
            assert last_turns[number] - cached < 4
            last_turns[number] = len(tokens) - 3
            conversations[number] = simulation.requests[-1].sequence.tokens + question(500 + turn)


def test_snapshot_goes_with_its_page_and_is_used_again():
    simulation, first = hybrid(snapshots=1, num_pages=6), list(range(9))
    assert [serve(simulation, each, new_tokens=2)[0] for each in (first, [50] * 22, first, first)] == [0, 0, 0, 8]
    simulation.target.flush_cache()
    assert serve(simulation, first) + serve(simulation, first) == [0, 8]


def test_without_snapshots_nothing_is_reused():
    simulation = hybrid(snapshots=0)
    assert serve(simulation, SYSTEM) + serve(simulation, SYSTEM, SYSTEM) == [0, 0, 0]


def test_every_pass_starts_from_its_own_tokens_under_arrivals_aborts_stops_and_preemption():
    seen = collections.Counter()
    for seed in range(20):
        rng = random.Random(seed)
        sizes = dict(snapshots=rng.choice([1, 2, 20]), num_pages=rng.choice([20, 60]), host_step=rng.choice([0, 0.3]))
        simulation = hybrid("parallel", drafters=1, overrides=Overrides(), **sizes)
        aborted = simulation.churn(rng, reused=30, own=12)
        while simulation.target.busy:
            simulation.step()
        for request in set(simulation.requests) - aborted:
            assert request.sequence.tokens == plain_decoding(request), seed
        engine = simulation.target
        assert engine.pool.free_pages == engine.pool.num_pages
        seen.update(restored=engine.runner.recurrent.restored, preempted=engine.scheduler.preemptions)
        seen.update(accepted=simulation.stats.accepted, overlapped=simulation.stats.overlapped)
    assert min(seen.values()) > 10, seen
