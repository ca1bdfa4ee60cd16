"""Models split over virtual CPU devices, against `transformers`."""

import contextlib

import jax
import numpy as np
import pytest
import scipy.special

from spectre_jax import SamplingParams
from spectre_jax.runner.sizing import bytes_per_device
from tests.support import forward
from tests.support.checkpoints import MOE, reference_greedy, reference_logits, write_checkpoint
from tests.support.engines import answers, assert_every_page_free, complete, deploy, eventually, prompt, set_mode
from tests.support.sweeps import first_and_slow, slow

AWKWARD = {
    "9 heads over 3, an odd MLP and vocabulary": dict(
        family="llama",
        hidden_size=72,
        num_attention_heads=9,
        num_key_value_heads=3,
        intermediate_size=101,
        vocab_size=259,
        attention_bias=True,
        mlp_bias=True,
        tie_word_embeddings=True,
    ),
    "12 heads over 2, as in R1-Distill-1.5B": dict(family="qwen2", num_attention_heads=12, head_dim=16),
    "fewer heads and experts than devices": MOE | dict(num_experts=5, num_attention_heads=2, num_key_value_heads=1),
}


@pytest.fixture(scope="module", params=first_and_slow(AWKWARD))
def awkward_model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), **AWKWARD[request.param])


@pytest.mark.parametrize("tp_size", [8, slow(2)])
def test_sizes_that_the_devices_do_not_divide_give_the_same_logits(awkward_model, tp_size):
    actual = forward.logits(awkward_model, prompt(40), tp_size=tp_size)
    np.testing.assert_allclose(actual, reference_logits(awkward_model, prompt(40)), atol=5e-4)


@pytest.mark.slow
def test_eight_devices_give_the_tokens_of_transformers_with_a_drafter_and_without(moe_model):
    """The drafter is the same checkpoint, in a process and on two devices of its own."""
    model, prompts = moe_model, [prompt(length) for length in (1, 16, 37)]
    jobs = [(ids, SamplingParams(temperature=0, max_new_tokens=16)) for ids in prompts]
    with contextlib.closing(deploy(model, tp_size=8, draft_model=model, draft_tp_size=2)) as target:

        def accepts_drafts():
            completions = complete(target, jobs)
            assert [c.output_ids for c in completions] == [reference_greedy(model, ids, 16) for ids in prompts]
            return any(c.spec_verify_ct < len(c.output_ids) - 1 for c in completions)

        set_mode(target, "plain")
        assert not accepts_drafts()
        for mode in ("ordinary", "parallel"):
            set_mode(target, mode)
            eventually(accepts_drafts)  # Drafts can be late on a busy machine.
        assert_every_page_free(target)


@pytest.mark.slow
def test_tokens_and_logprobs_are_the_same_on_a_split_and_padded_vocabulary(tmp_path):
    model = write_checkpoint(tmp_path, vocab_size=259, num_hidden_layers=1)
    options = [
        dict(temperature=1000),  # Nearly uniform, so a padding id would soon turn up.
        dict(top_k=20, top_p=0.9),
        dict(min_p=0.05, repetition_penalty=1.3, logit_bias={3: 4.0, 258: 5.0}),
        dict(json_schema={"type": "string", "minLength": 200}, stop_token_ids=[258]),
    ]
    jobs = [(prompt(5), SamplingParams(seed=7, max_new_tokens=120, ignore_eos=True, **one)) for one in options]
    with contextlib.closing(deploy(model)) as whole, contextlib.closing(deploy(model, tp_size=4)) as sharded:
        assert answers(sharded, jobs) == answers(whole, jobs)
        params = SamplingParams(seed=1, max_new_tokens=9, ignore_eos=True, logprobs=20, logit_bias={258: 4.0})
        (scored,) = complete(sharded, [(prompt(5), params)])
    expected = scipy.special.log_softmax(reference_logits(model, prompt(5) + scored.output_ids)[4:-1], axis=1)
    for token, logprob, row in zip(scored.output_ids, scored.logprobs, expected, strict=True):
        assert logprob.value == pytest.approx(row[token], abs=1e-3)
        assert dict(logprob.top) == pytest.approx({best: row[best] for best in np.argsort(-row)[:20]}, abs=1e-3)


def test_a_device_holds_only_its_part_of_the_weights(moe_model):
    model = forward.load(moe_model, tp_size=4)
    whole = [weight.shape for weight in jax.tree.leaves(model) if weight.addressable_shards[0].data.size == weight.size]
    assert {shape for shape in whole if len(shape) > 1} == {(16, 64)}  # the routers
    held = sum(weight.addressable_shards[3].data.nbytes for weight in jax.tree.leaves(model))
    assert held == bytes_per_device(model) < 1.1 * bytes_per_device(forward.load(moe_model)) / 4
