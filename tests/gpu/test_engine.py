"""Whole engines on the kernels that start-up chooses, against `transformers` on the CPU. `make test-gpu` runs them."""

import contextlib

import numpy as np
import pytest
import scipy.special
import torch

from spectre_jax import SamplingParams
from tests.support import overflow
from tests.support.checkpoints import (
    HYBRID,
    MOE,
    load_reference,
    reference_greedy,
    reference_logits,
    write_checkpoint,
    write_fp8,
)
from tests.support.engines import complete, deploy, prompt
from tests.support.heads import train_head, write_deep_target

SHAPE = dict(hidden_size=256, intermediate_size=384, num_attention_heads=8, head_dim=128, max_position_embeddings=1024)
EXPERTS = MOE | dict(moe_intermediate_size=128)
RECURRENT = SHAPE | HYBRID | dict(head_dim=256, linear_key_head_dim=128, linear_value_head_dim=128)
PROMPTS, TOKENS = [prompt(2), prompt(63), prompt(700)], 24  # The last spans pages, chunks and splits.
GREEDY = SamplingParams(temperature=0, max_new_tokens=TOKENS, ignore_eos=True, logprobs=0)
SIZES = dict(max_running_requests=2, chunked_prefill_size=16)
TREES = dict(draft_placement="shared", mode="ordinary", speculative_eagle_topk=2, speculative_num_steps=2)


def speculate(target, drafter, prompts=PROMPTS, **options):
    with contextlib.closing(deploy(target, draft_model=drafter, warm=True, **SIZES | options)) as engine:
        completions = complete(engine, [(ids, GREEDY) for ids in prompts])
        assert engine.loop.engine.stats.accepted > 10
        runtime = engine.model.runtime  # A kernel that failed its check would leave XLA to pass the test.
        assert runtime.attention.name == ("xla" if runtime.dtype == "float32" else "gpu")
        config = engine.model.config
        assert runtime.matmul.name == (runtime.attention.name if config.mixture or config.quantization else "xla")
        assert not config.delta_net or runtime.dtype == "float32" or runtime.delta.name == "gpu"
        return completions


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (SHAPE, TREES),
        (SHAPE, dict(draft_placement="process", mode="ordinary")),
        (SHAPE | EXPERTS, TREES),
        (RECURRENT, TREES),
    ],
    ids=["local drafter", "drafter process", "experts", "hybrid"],
)
def test_float32_gives_the_tokens_of_transformers(tmp_path, shape, options):
    target = write_checkpoint(tmp_path / "target", **shape)
    drafter = write_checkpoint(tmp_path / "drafter", noise=0.02, **shape)
    completions = speculate(target, drafter, dtype="float32", **options)
    expected = [reference_greedy(target, ids, TOKENS, eos_token_id=None) for ids in PROMPTS]
    assert [each.output_ids for each in completions] == expected


@pytest.mark.parametrize("algorithm", ["DFLASH", "DSPARK", "EAGLE3"])
def test_a_head_gives_the_tokens_of_transformers(tmp_path, algorithm):
    target, prompts = write_deep_target(tmp_path / "target"), [prompt(19), prompt(33)]
    expected = [reference_greedy(target, ids, TOKENS, eos_token_id=None) for ids in prompts]
    (tmp_path / "head").mkdir()
    head = train_head(tmp_path / "head", target, algorithm, list(zip(prompts, expected, strict=True)))
    completions = speculate(target, head, prompts, dtype="float32", mode="ordinary")
    assert [each.output_ids for each in completions] == expected


def errors_against_float32(exact, completions):
    """The mean error in the logprobs of the tokens chosen: ours, and that of `transformers` in bfloat16."""
    rounded, ours, theirs = load_reference(exact).to(torch.bfloat16), [], []
    for completion in completions:
        tokens = completion.prompt_ids + completion.output_ids
        with torch.no_grad():
            both = np.stack([reference_logits(exact, tokens), rounded(torch.tensor([tokens])).logits[0].float()])
        chosen = scipy.special.log_softmax(both[:, -TOKENS - 1 : -1], axis=2)[:, range(TOKENS), completion.output_ids]
        ours.append([logprob.value for logprob in completion.logprobs] - chosen[0])
        theirs.append(chosen[1] - chosen[0])
    return np.abs(ours).mean(), np.abs(theirs).mean()


# FP8 has 3 bits of mantissa to bfloat16's 7, so its rounding is 16 times as coarse.
@pytest.mark.parametrize(
    ("shape", "options", "allowed"),
    [
        (SHAPE, {}, 2),
        (SHAPE | EXPERTS, {}, 2),
        (SHAPE, dict(quantization="int8"), 4),
        (SHAPE, dict(kv_cache_dtype="fp8_e4m3"), 16),
        (RECURRENT, {}, 2),
    ],
    ids=["dense", "experts", "int8", "FP8 KV", "hybrid"],
)
def test_bfloat16_is_about_as_close_to_float32_as_in_transformers(tmp_path, shape, options, allowed):
    target = write_checkpoint(tmp_path, **shape)
    ours, theirs = errors_against_float32(target, speculate(target, target, **TREES | options))
    print(f"mean logprob error: {ours:.4f}, and {theirs:.4f} in transformers")
    assert ours < allowed * theirs


@pytest.mark.parametrize(("rounds", "allowed"), [(False, 2), (True, 16)], ids=["default", "FP8 activations"])
@pytest.mark.parametrize("shape", [SHAPE, SHAPE | EXPERTS], ids=["dense", "experts"])
def test_fp8_weights_are_as_close_to_float32_as_their_activations_allow(tmp_path, shape, rounds, allowed):
    quantized, exact = write_fp8(tmp_path, **shape)
    ours, theirs = errors_against_float32(exact, speculate(quantized, quantized, fp8_activations=rounds, **TREES))
    print(f"mean logprob error: {ours:.4f}, and {theirs:.4f} in transformers")
    assert ours < allowed * theirs


def test_overflow_stays_in_its_request(tmp_path):
    target, drafter = overflow.write_overflowing_pair(tmp_path)
    with contextlib.closing(
        deploy(target, draft_model=drafter, warm=True, dtype="float32", **TREES | overflow.SIZES)
    ) as engine:
        overflow.assert_overflow_stays_in_its_request(engine, target)
