"""Activations that aren't finite fail their own request, and change no other."""

import contextlib
import dataclasses

import pytest

from tests.support.checkpoints import EOS, MOE, in_bfloat16, reference_greedy
from tests.support.engines import TUNED, deploy, pair, prompt
from tests.support.gpu import on_gpu
from tests.support.overflow import (
    BAD,
    SHORT,
    SIZES,
    assert_overflow_stays_in_its_request,
    outputs_of,
    write_overflowing_pair,
)

pytestmark = pytest.mark.slow

TREES = dict(draft_placement="shared", mode="ordinary", speculative_eagle_topk=2, speculative_num_steps=2)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_overflowing_pair(tmp_path_factory.mktemp("overflow"))


@pytest.fixture(scope="module")
def speculating(models):
    with contextlib.closing(deploy(models[0], draft_model=models[1], **TREES | SIZES)) as deployment:
        yield deployment


def test_overflow_stays_in_its_request_and_is_logged(speculating, models, caplog):
    assert_overflow_stays_in_its_request(speculating, models[0])
    assert len([record for record in caplog.records if "logits are not finite" in record.message]) == 1


@pytest.mark.parametrize(("backend", "kernel"), [("pallas", "tpu"), on_gpu("pallas", "gpu"), ("auto", "cpu")])
def test_overflow_stays_in_its_request_on_each_kernel(models, tmp_path, backend, kernel):
    target = in_bfloat16(models[0], tmp_path) if kernel == "cpu" else models[0]
    with contextlib.closing(
        deploy(target, draft_model=models[1], attention_backend=backend, **TREES | SIZES)
    ) as engine:
        assert engine.model.runtime.attention.name == kernel
        assert_overflow_stays_in_its_request(engine, models[0])


@pytest.mark.usefixtures("no_late_replies")
def test_overflow_stays_in_its_request_with_experts_on_two_devices_and_a_remote_drafter(tmp_path):
    target, drafter = write_overflowing_pair(tmp_path, **MOE)
    with pair(
        target, drafter, SIZES, warm=False, tp_size=2, **SIZES | TUNED | dict(speculative_num_draft_tokens=4)
    ) as (engine, _):
        assert_overflow_stays_in_its_request(engine, target)


@pytest.mark.parametrize("sampling", [{}, dict(temperature=1.0, seed=1), dict(temperature=0.7, top_k=5, seed=1)])
def test_a_request_that_generates_the_token_gets_it_and_then_the_error(speculating, sampling):
    outputs = outputs_of(speculating, prompt(4), dataclasses.replace(SHORT, logit_bias={BAD: 100}, **sampling))
    assert [token for output in outputs for token in output.tokens] == [BAD]
    assert "logits are not finite" in str(outputs[-1].error)


def test_an_accepted_stop_token_ends_a_request_before_its_overflow(models):
    """Plain decoding never runs the model on its last token, but a verify does."""
    model, params, accepted = models[1], dataclasses.replace(SHORT, ignore_eos=False, stop_token_ids=[BAD]), 0
    with contextlib.closing(deploy(model, draft_model=model, **TREES | SIZES)) as engine:
        for seed in range(8):
            outputs = outputs_of(engine, prompt(4, seed), params)
            tokens = [token for output in outputs for token in output.tokens]
            assert (tokens, outputs[-1].error) == (
                reference_greedy(model, prompt(4, seed), 12, eos_token_id=[BAD, EOS]),
                None,
            )
            accepted += tokens[-1] == BAD and outputs[-1].accepted == len(outputs[-1].tokens)
    assert accepted


def test_prompt_logprobs_that_are_not_finite_are_an_error(speculating):
    scoring = dataclasses.replace(SHORT, max_new_tokens=0, logprob_start_len=0)
    (output,) = outputs_of(speculating, [3, BAD, 4, 5], scoring)
    assert "logits are not finite" in str(output.error)
    (output,) = outputs_of(speculating, [3, 4, BAD], scoring)  # Nothing is read from the last token's logits.
    assert (output.error, len(output.prompt_logprobs)) == (None, 2)
