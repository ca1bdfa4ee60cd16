"""A draft model on the target's own devices: tokens against plain decoding, and drafts against `transformers`."""

import contextlib
import dataclasses

import pytest

from spectre_jax.core.batch import Source
from spectre_jax.speculation.policy.threshold import Mode
from tests.support.checkpoints import reference_greedy, write_checkpoint
from tests.support.compiling import nothing_compiled
from tests.support.engines import answers, assert_every_page_free, complete, deploy, prompt
from tests.support.jobs import GREEDY, MIXED, SCORED
from tests.support.logprobs import assert_logprobs
from tests.support.sources import drafting, recorded_drafts

EITHER_WAY = pytest.mark.parametrize("overlap", [False, True], ids=["in series", "overlapped"])


@pytest.fixture(scope="module")
def remote(draft_model):
    with contextlib.closing(deploy(draft_model, draft_port=0)) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def shared(target_model, draft_model, remote):
    options = dict(speculative_eagle_topk=2, max_total_tokens=256, drafter=f"127.0.0.1:{remote.draft_port}")
    with contextlib.closing(deploy(target_model, draft_model=draft_model, **options)) as deployment:
        yield deployment


@EITHER_WAY
@pytest.mark.parametrize(
    "shape", [{}, dict(draft_tokens=4), dict(draft_tokens=4, fan=1)], ids=["tuned", "trees", "chains"]
)
def test_every_sampling_option_gives_plain_tokens(shared, plain, overlap, shape):
    with drafting(shared, overlap=overlap, **shape) as stats:
        assert answers(shared, MIXED) == answers(plain, MIXED)
    assert stats.accepted_by[Source.LOCAL] > 40
    assert (stats.overlapped > 0) == overlap
    assert_every_page_free(shared)


@EITHER_WAY
def test_prompts_and_listed_tokens_are_scored_beside_drafts(shared, target_model, overlap):
    with drafting(shared, overlap=overlap) as stats:
        for (_, params), completion in zip(SCORED, complete(shared, SCORED), strict=True):
            assert_logprobs(target_model, params, completion)
    assert stats.accepted_by[Source.LOCAL] > 10


@EITHER_WAY
def test_drafts_are_the_small_models_own_from_cached_pages_and_after_preemption(shared, draft_model, overlap):
    first = prompt(40, overlap)
    params, preemptions = dataclasses.replace(GREEDY, max_new_tokens=50), shared.loop.engine.scheduler.preemptions
    with drafting(shared, overlap=overlap, mode=Mode.PLAIN):  # It falls behind, and must catch up by itself.
        (answer,) = complete(shared, [(first, params)])
    jobs = [(first + answer.output_ids, params), *((prompt(30 + n, overlap), params) for n in range(3))]
    with drafting(shared, overlap=overlap, draft_tokens=4, fan=1), recorded_drafts(shared) as drafts:
        assert complete(shared, jobs)[0].cached_tokens >= 64
    assert shared.loop.engine.scheduler.preemptions > preemptions
    assert len(drafts) > 40
    for tokens, draft in drafts:
        assert draft == reference_greedy(draft_model, tokens, len(draft), eos_token_id=None)


@EITHER_WAY
def test_drafts_are_the_small_models_own_from_a_copied_page(shared, draft_model, overlap):
    """Four samples share a pass, and the fifth copies from one that is still running."""
    jobs = [(prompt(27, overlap), dataclasses.replace(GREEDY, max_new_tokens=count)) for count in (2, 20, 20, 20, 8)]
    with drafting(shared, overlap=overlap, draft_tokens=4, fan=1) as stats, recorded_drafts(shared) as drafts:
        assert [completion.cached_tokens for completion in complete(shared, jobs)] == [0, 26, 26, 26, 26]
    assert stats.accepted_by[Source.LOCAL] > 10
    for tokens, draft in drafts:
        assert draft == reference_greedy(draft_model, tokens, len(draft), eos_token_id=None)


@pytest.mark.slow
def test_a_model_that_drafts_for_itself_is_always_right_when_sampling(moe_model):
    """On 8 devices, which its 4 KV heads don't divide. So the drafter draws the target's noise, shard by shard."""
    options = dict(tp_size=8, max_running_requests=2, chunked_prefill_size=8, speculative_eagle_topk=2)
    with contextlib.closing(deploy(moe_model, draft_model=moe_model, warm=False, **options)) as target:
        assert target.drafters.process is None  # No device is spare.
        jobs = [(prompt(9), GREEDY), *MIXED[:3]]
        with drafting(target, mode=Mode.PLAIN):
            expected = answers(target, jobs)
        assert expected[0][0] == reference_greedy(moe_model, prompt(9), 30, eos_token_id=None)
        for shape in (dict(draft_tokens=4, fan=1), {}):
            with drafting(target, **shape) as stats:
                assert answers(target, jobs) == expected
            assert stats.accepted > 40
            assert not shape or stats.accepted == stats.drafted_by[Source.LOCAL]


@pytest.mark.slow
def test_a_drafter_with_more_embeddings_never_offers_a_token_that_the_target_lacks(target_model, plain, tmp_path):
    larger = write_checkpoint(tmp_path, vocab_size=800, num_attention_heads=3, num_key_value_heads=3, head_dim=32)
    options = dict(speculative_draft_model_path=larger, max_running_requests=1, chunked_prefill_size=4)
    with (
        contextlib.closing(deploy(target_model, mode="ordinary", **options)) as target,
        recorded_drafts(target) as drafts,
    ):
        assert answers(target, MIXED[:1]) == answers(plain, MIXED[:1])
    assert drafts
    assert max(token for _, draft in drafts for token in draft) < 264


@EITHER_WAY
@pytest.mark.usefixtures("no_late_replies")
def test_it_fills_in_for_the_requests_that_roll_back(shared, plain, overlap):
    with drafting(shared, remote=True, overlap=None if overlap else False, mode=Mode.PARALLEL, draft_tokens=4) as stats:
        for _ in range(20):  # Drafts can be late on a busy machine.
            assert answers(shared, MIXED[:2]) == answers(plain, MIXED[:2])
            if min(stats.accepted_by[Source.REMOTE], stats.accepted_by[Source.LOCAL]) > 10:
                break
    assert min(stats.accepted_by[Source.REMOTE], stats.accepted_by[Source.LOCAL]) > 10
    assert stats.rolled_back > 0
    assert stats.undrafted == 0


def test_a_repeated_answer_is_looked_up_where_that_promises_more(shared):
    job = (prompt(12), dataclasses.replace(GREEDY, max_new_tokens=80))
    with drafting(shared, looks_up=True, draft_tokens=4) as stats:
        first, *_, last = (complete(shared, [job])[0] for _ in range(3))
    assert last.output_ids == first.output_ids
    assert last.spec_verify_ct < first.spec_verify_ct
    assert min(stats.accepted_by[Source.LOOKUP], stats.accepted_by[Source.LOCAL]) > 10
    status = shared.loop.engine.status()
    assert status.drafted_tokens["local"] > status.accepted_tokens["local"] == stats.accepted_by[Source.LOCAL]


def test_nothing_compiles_while_it_drafts(shared):
    with nothing_compiled(), drafting(shared, looks_up=True) as stats:
        complete(shared, MIXED)
    assert stats.accepted
