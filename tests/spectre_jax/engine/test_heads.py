"""Heads in the engine: tokens against plain decoding, and drafts and passes against their authors' code."""

import contextlib
import dataclasses

import jax.numpy as jnp
import pytest

from spectre_jax import SamplingParams
from spectre_jax.core.batch import Source
from spectre_jax.core.errors import InputError
from spectre_jax.core.samplers import Sampler
from spectre_jax.engine.ipc.messages import UpdateWeights
from spectre_jax.sampling.sampler import SAMPLERS, UNSETTLED
from spectre_jax.speculation.policy.threshold import Mode
from tests.support.checkpoints import reference_greedy
from tests.support.engines import answers, assert_every_page_free, complete, deploy, prompt
from tests.support.heads import LAYOUTS, reference_draft, reference_passes, train_head, write_deep_target, write_head
from tests.support.jobs import MIXED, SCORED
from tests.support.logprobs import assert_logprobs
from tests.support.sources import drafting, recorded_drafts
from tests.support.sweeps import exhaustive

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_late_replies")]

PROMPTS = [prompt(19), prompt(33)]
GREEDY = SamplingParams(temperature=0, max_new_tokens=24, ignore_eos=True)
SEEDED = dataclasses.replace(GREEDY, temperature=0.3, seed=1)
LEARNT = [(each, params) for params in (GREEDY, SEEDED) for each in PROMPTS]
SIZES = dict(max_running_requests=2, chunked_prefill_size=8, page_size=4, speculative_num_draft_tokens=None)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    return write_deep_target(tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    """It must be wrong at times, or no request would roll back for a head to fill in."""
    disturbed = write_deep_target(tmp_path_factory.mktemp("disturbed"), noise=0.04)
    with contextlib.closing(
        deploy(disturbed, draft_port=0, warm=False, max_running_requests=2, chunked_prefill_size=8)
    ) as each:
        yield each


@pytest.fixture(scope="module")
def learnt(deep_model):
    return [(each, reference_greedy(deep_model, each, 24, eos_token_id=None)) for each in PROMPTS]


@pytest.fixture(scope="module", params=["DFLASH", "DSPARK", "EAGLE3"])
def head(request, deep_model, learnt, tmp_path_factory):
    return request.param, train_head(tmp_path_factory.mktemp("head"), deep_model, request.param, learnt)


def deploy_head(deep_model, head, remote, **options):
    algorithm, folder = head
    flags = dict(speculative_algorithm=algorithm, speculative_draft_model_path=folder, speculative_eagle_topk=2)
    return contextlib.closing(
        deploy(deep_model, drafter=f"127.0.0.1:{remote.draft_port}", warm=False, **flags, **SIZES | options)
    )


@pytest.fixture(scope="module")
def target(deep_model, head, remote):
    with deploy_head(deep_model, head, remote) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def expected(target, deep_model):
    """Plain decoding's answers to LEARNT, and then to the last of MIXED."""
    with drafting(target, mode=Mode.PLAIN) as stats:
        found = answers(target, LEARNT + MIXED[4:])
    assert not stats.drafted_by
    assert found[0][0] == reference_greedy(deep_model, PROMPTS[0], 24, eos_token_id=None)
    return found


@pytest.mark.parametrize("overlap", [False, True], ids=["in series", "overlapped"])
def test_trees_give_plain_tokens(target, expected, overlap):
    with drafting(target, overlap=overlap) as stats:
        assert answers(target, LEARNT + MIXED[4:]) == expected
    assert stats.accepted_by[Source.LOCAL] > 30
    assert_every_page_free(target)


def test_prompts_and_listed_tokens_are_scored_beside_drafts(target, deep_model):
    jobs = [(PROMPTS[0], dataclasses.replace(GREEDY, logprob_start_len=3, token_ids_logprob=[4])), *SCORED[1:4]]
    with drafting(target, overlap=True) as stats:
        for (_, params), completion in zip(jobs, complete(target, jobs), strict=True):
            assert_logprobs(deep_model, params, completion)
    assert stats.accepted_by[Source.LOCAL] > 5


@pytest.mark.parametrize("shape", [{}, dict(fan=1)], ids=["trees", "chains"])
def test_a_learnt_answer_takes_no_more_passes_than_in_the_authors_loop(target, deep_model, head, shape):
    algorithm, folder = head
    if algorithm == "EAGLE3":
        shape = shape | dict(depth=3, draft_tokens=4 if shape else 8)
    target.loop.flush_cache().result()
    for tokens in PROMPTS:
        theirs = reference_passes(folder, deep_model, tokens, 24)
        assert theirs <= 6
        for cached in (False, True):
            with drafting(target, **shape):
                (answer,) = complete(target, [(tokens, GREEDY)])
            assert (answer.cached_tokens >= 16) == cached
            assert answer.spec_verify_ct <= theirs


@pytest.mark.parametrize(
    ("layout", "devices"),
    [
        ("zlab-dflash2", 1),
        exhaustive("speculators-dflash2", 8),
        *(exhaustive(layout, 1) for layout in ("nvidia-eagle3", "v3.1-eagle3", "deepspec-eagle3")),
    ],
)
def test_another_layout_gives_plain_tokens_and_its_authors_drafts(deep_model, learnt, tmp_path, layout, devices):
    folder, algorithm = train_head(tmp_path, deep_model, layout, learnt), LAYOUTS[layout]
    flags = dict(speculative_algorithm=algorithm, speculative_draft_model_path=folder, speculative_eagle_topk=2)
    chains = dict(fan=1, depth=3, draft_tokens=4) if algorithm == "EAGLE3" else dict(fan=1)
    with contextlib.closing(deploy(deep_model, warm=False, tp_size=devices, **flags, **SIZES)) as target:
        with drafting(target, mode=Mode.PLAIN):
            expected = answers(target, LEARNT)
        assert [each[0] for each in expected[:2]] == [answer for _, answer in learnt]
        for jobs, accepted in ((slice(0, 2), 30), (slice(2, 4), 2)):  # A sampled answer soon leaves the learnt one.
            with drafting(target) as stats:
                assert answers(target, LEARNT[jobs]) == expected[jobs]
            assert stats.accepted_by[Source.LOCAL] > accepted

        for tokens in PROMPTS:
            with drafting(target, **chains):
                (answer,) = complete(target, [(tokens, GREEDY)])
            assert answer.spec_verify_ct <= reference_passes(folder, deep_model, tokens, 24) <= 6

        with drafting(target, **chains), recorded_drafts(target) as drafts:  # of a text that it has never seen
            complete(target, [(prompt(5), dataclasses.replace(GREEDY, max_new_tokens=10))])
    assert len(drafts) > 3
    for tokens, draft in drafts:
        assert draft == reference_draft(folder, deep_model, tokens)[: len(draft)]


def test_dflash2_drafts_under_the_targets_noise_at_every_depth(target_model, tmp_path):
    """At this temperature the noise alone picks each token, so even a random head is right if it has the candidate."""
    folder = write_head(tmp_path, target_model, "zlab-dflash2", dflash_config=dict(selector_top_k=256))
    jobs = [(each, dataclasses.replace(GREEDY, temperature=1e3, seed=seed)) for seed, each in enumerate(PROMPTS)]
    with contextlib.closing(deploy(target_model, warm=False, draft_model=folder, **SIZES)) as target:
        with drafting(target, mode=Mode.PLAIN):
            expected = answers(target, jobs)
        with drafting(target, fan=1) as stats:
            assert answers(target, jobs) == expected
    assert stats.accepted_by[Source.LOCAL] > 30


def test_drafts_are_the_authors_after_accepted_branches_and_on_pages_that_another_text_left(target, deep_model, head):
    """The second prompt leaves the first one's answer at a page's end, where EAGLE's last row no longer holds."""
    target.loop.flush_cache().result()
    with drafting(target):
        (first,) = complete(target, [(PROMPTS[0], GREEDY)])
    known = (PROMPTS[0] + first.output_ids)[:40]
    jobs = [(tokens, dataclasses.replace(GREEDY, max_new_tokens=7)) for tokens in (known + prompt(1), prompt(3))]
    with drafting(target, overlap=True, draft_tokens=4, fan=1), recorded_drafts(target) as drafts:
        assert complete(target, jobs)[0].cached_tokens == (36 if head[0] == "EAGLE3" else 40)
    assert len(drafts) > 6
    for tokens, draft in drafts:
        assert draft == reference_draft(head[1], deep_model, tokens)[: len(draft)]


def test_drafts_are_the_authors_from_a_page_that_was_copied_from_another_sample(target, deep_model, head):
    """A bias gives each its own first token, on which EAGLE's last row of the prompt depends."""
    jobs = [(prompt(7), dataclasses.replace(GREEDY, logit_bias={token: 100}, max_new_tokens=5)) for token in (1, 2)]
    with drafting(target, overlap=True, draft_tokens=4, fan=1), recorded_drafts(target) as drafts:
        first, second = complete(target, jobs)
    assert second.cached_tokens == 6
    assert first.output_ids[0] != second.output_ids[0]
    assert len(drafts) > 3
    for tokens, draft in drafts:
        assert draft == reference_draft(head[1], deep_model, tokens)[: len(draft)]


def test_head_that_borrows_from_the_target_drafts_on_after_a_weight_update(target, deep_model, expected):
    target.client.ask(UpdateWeights(deep_model)).result(120)
    with drafting(target) as stats:
        assert answers(target, LEARNT[:1]) == expected[:1]
    assert stats.accepted_by[Source.LOCAL] > 10


@pytest.mark.parametrize("head", ["DSPARK", "EAGLE3"], indirect=True)  # DSpark is DFlash with more.
def test_head_and_remote_drafter_together_give_plain_tokens_on_8_devices(deep_model, head, remote, expected):
    with deploy_head(deep_model, head, remote, tp_size=8, speculative_num_draft_tokens=4) as target:
        with drafting(target, draft_tokens=4) as stats:
            assert answers(target, LEARNT) == expected[: len(LEARNT)]
        assert stats.accepted_by[Source.LOCAL] > 30
        assert_both_sources_give(target, expected)


def test_head_and_remote_drafter_together_give_plain_tokens(target, expected):
    assert_both_sources_give(target, expected)


def assert_both_sources_give(target, expected):
    with drafting(target, remote=True, mode=Mode.PARALLEL, draft_tokens=3, width=1) as stats:
        for _ in range(20):  # Drafts can be late on a busy machine.
            assert answers(target, LEARNT) == expected[: len(LEARNT)]
            if stats.accepted_by[Source.REMOTE] and stats.accepted_by[Source.LOCAL]:
                return
    raise AssertionError(stats)


def test_flags_that_do_not_fit_a_head_are_refused_before_anything_loads(deep_model, target_model, tmp_path):
    head = write_head(tmp_path, deep_model, "zlab-dflash")
    for model, options, message in [
        (target_model, dict(draft_model=head), r"depth \(num_hidden_layers\) of 7, and .* has 2"),
        (deep_model, dict(draft_model=head, speculative_algorithm="EAGLE3"), "is a head for DFLASH"),
        (deep_model, dict(draft_model=head, draft_placement="process"), "runs on its target's devices"),
        (deep_model, dict(draft_model=head, mode="parallel"), "--mode parallel is for a drafter process"),
        (deep_model, dict(draft_model=target_model, speculative_algorithm="DFLASH"), "its algorithm is STANDALONE"),
    ]:
        with pytest.raises(InputError, match=message):
            deploy(model, **options)


def test_head_drafts_on_after_rows_that_are_unsettled(deep_model, head, remote, expected, monkeypatch):
    def doubtful(logits, positions, settings, axis):
        return jnp.where(positions % 7 == 5, UNSETTLED, SAMPLERS[Sampler.BISECTION](logits, positions, settings, axis))

    nearly_greedy = dataclasses.replace(SEEDED, temperature=1e-4)
    monkeypatch.setitem(SAMPLERS, Sampler.GENERAL, doubtful)
    with deploy_head(deep_model, head, remote) as target:
        for overlap in (False, True):
            with drafting(target, overlap=overlap) as stats:
                assert answers(target, [(each, nearly_greedy) for each in PROMPTS]) == expected[:2]
            assert stats.accepted_by[Source.LOCAL] > 10
        assert target.loop.engine.scheduler.preemptions >= 2  # A prompt's first token is at such a position.
