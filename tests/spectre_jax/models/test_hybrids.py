"""Qwen3.5 and Qwen3-Next against `transformers`, and their MTP head against a reference made of its layers."""

import functools
import json
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from convert.conversion import convert
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.layers.batch import forward_batch, whole_prompt
from spectre_jax.layers.state import PoolSizes
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.models.drafters.base import Committed
from spectre_jax.models.drafters.mtp_weights import load_mtp, new_head, open_mtp
from spectre_jax.weights import snapshot
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.staging import stage_weights
from tests.support import forward
from tests.support.checkpoints import (
    EOS,
    HYBRID,
    HYBRID_MOE,
    NEXT,
    edit_tensors,
    edited_copy,
    in_bfloat16,
    load_reference,
    reference_logits,
    write_checkpoint,
    write_fp8,
)
from tests.support.engines import prompt
from tests.support.gpu import on_gpu
from tests.support.mtp import mtp_reference
from tests.support.sweeps import slow

TOKENS = prompt(90)
KINDS = {
    "dense": HYBRID | dict(vision=True),
    "moe": HYBRID_MOE | dict(vision=True),
    "next": NEXT | dict(mlp_only_layers=[1], norm_topk_prob=False),
    "tied text": HYBRID | dict(tie_word_embeddings=True),
}


@pytest.fixture(autouse=True)
def files_need_not_settle():
    with mock.patch.object(snapshot, "SETTLE_SECONDS", 0):
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_checkpoint(tmp_path_factory.mktemp("hybrid"), mtp=True, **own) for kind, own in KINDS.items()}


def load_both(folder, **options):
    target = forward.load(folder, **options)
    head = open_mtp(open_checkpoint(str(folder), EngineOptions(**options)))
    return target, load_mtp(head, target.config, target.runtime, progress=False)


def assert_same(models, expected):
    for found, wanted in zip(jax.tree.leaves(models), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(found, wanted)


@jax.jit
def both_logits(target, head, tokens):
    """The target's logits and the head's. The head's pass stores nothing, so it attends to what `extend` stored."""
    pool, count = PoolSizes(6, 16, max_running=1), len(tokens)
    places = (pool, jnp.arange(6)[None], jnp.array([count]), tokens, jnp.arange(count))
    states, caches = (
        jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), each.state_specs(pool)) for each in (target, head)
    )
    batch = forward_batch(*places, runs=whole_prompt(count))
    hidden, (features,), _ = target(batch, states, feature_layers=head.feature_layers)
    paired, caches = head.extend(target, Committed(batch, features, jnp.roll(tokens, -1)), caches)
    drafted, _ = head(paired, forward_batch(*places, stores=False), caches)
    return [target.logits(each)[:, : target.config.vocab_size] for each in (hidden, drafted[:-1])]


@torch.no_grad()
def both_references(folder):
    reference = mtp_reference(folder)
    drafted = reference.target.lm_head(reference.run(TOKENS, reference.hidden(TOKENS[:-1])))
    return reference_logits(folder, TOKENS), drafted.numpy()


def assert_logits(folder, exact, **options):
    found = both_logits(*load_both(folder, **options), np.array(TOKENS))
    for ours, theirs in zip(found, both_references(exact), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=5e-4)


@pytest.mark.parametrize(
    ("kind", "devices"),
    [
        ("dense", 1),
        ("moe", 8),
        slow("next", 1),
        slow("dense", 8),
        slow("moe", 1),
        slow("next", 8),
        slow("tied text", 3),
    ],
)
def test_logits_of_the_model_and_of_its_head_match_transformers(models, kind, devices):
    assert_logits(models[kind], models[kind], tp_size=devices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("moe", dict(moe_runner_backend="xla", tp_size=3)),
        ("next", dict(matrices=r"(_proj|_qkvz|_ba|\.fc)\.weight$")),
        ("moe", dict(moe_runner_backend="xla", matrices=r"^model.*experts\.\d+\.\w+\.weight$")),
    ],
    ids=["as Qwen's", "with the small matrices too", "with only the model's routed experts"],
)
def test_fp8_gives_the_logits_of_the_same_values_in_float32(tmp_path, kind, options):
    sizes = KINDS[kind] | {key: value for key, value in options.items() if key == "matrices"}
    flags = {key: value for key, value in options.items() if key != "matrices"}
    assert_logits(*write_fp8(tmp_path, block=16, mtp=True, **sizes), **flags)


@pytest.mark.parametrize("kernel", [slow("tpu"), on_gpu("gpu")])
def test_interpreted_kernels_give_the_logits_of_transformers(tmp_path, kernel):
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"], num_experts=4)
    heads = dict(
        head_dim=256, num_attention_heads=6, num_key_value_heads=1, linear_key_head_dim=128, linear_value_head_dim=128
    )
    folder = write_checkpoint(tmp_path, **HYBRID_MOE | layers | heads)
    model = forward.load(folder, attention_backend="pallas", moe_runner_backend="pallas")
    assert model.runtime.attention.name == model.runtime.rope.name == model.runtime.matmul.name == kernel
    assert model.runtime.merge.name == model.runtime.norm.name == ("xla" if kernel == "tpu" else kernel)
    np.testing.assert_allclose(
        prompt_logits(model, np.array(TOKENS[:16])), reference_logits(folder, TOKENS[:16]), atol=5e-4
    )


@pytest.mark.slow
def test_cpu_kernels_give_the_same_logits_from_bfloat16_and_nearly_so_from_int8(models, tmp_path):
    folder = in_bfloat16(models["moe"], tmp_path)
    assert forward.load(folder).runtime.packs_bfloat16
    assert_logits(folder, folder)
    rounded = both_logits(*load_both(folder, quantization="int8", tp_size=2), np.array(TOKENS))
    for ours, theirs in zip(rounded, both_references(folder), strict=True):
        assert 0 < np.median(np.abs(ours - theirs)) < 0.15


@pytest.mark.slow
def test_bfloat16_is_as_close_to_float32_as_in_transformers(models):
    exact = reference_logits(models["dense"], TOKENS)
    with torch.no_grad():
        theirs = load_reference(models["dense"]).bfloat16()(torch.tensor([TOKENS])).logits[0].float().numpy()
    ours = forward.logits(models["dense"], TOKENS, dtype="bfloat16")
    assert 0 < np.abs(ours - exact).mean() < 1.5 * np.abs(theirs - exact).mean()


def test_norm_weight_too_small_to_change_a_bfloat16_one_is_kept(models, tmp_path):
    name = "model.language_model.norm.weight"
    folder = edit_tensors(edited_copy(models["dense"], tmp_path), lambda tensors: tensors[name].fill_(2**-10))
    np.testing.assert_array_equal(forward.load(folder, dtype="bfloat16").norm.weight[...], 1 + 2**-10)


def test_each_layer_may_have_its_own_layout_of_experts_and_any_save_either_prefix(models, tmp_path):
    def restack(tensors):
        tensors.update({name.replace(".language_model", ""): tensors.pop(name) for name in list(tensors)})
        for at in ("model.layers.1.mlp.experts", "mtp.layers.0.mlp.experts"):
            gate, up, down = (
                torch.stack([tensors.pop(f"{at}.{expert}.{kind}_proj.weight") for expert in range(8)])
                for kind in ("gate", "up", "down")
            )
            tensors |= {f"{at}.gate_up_proj": torch.cat([gate, up], dim=1), f"{at}.down_proj": down}

    folder = edit_tensors(edited_copy(models["moe"], tmp_path), restack)
    assert_same(load_both(folder), load_both(models["moe"]))


@pytest.mark.parametrize(
    "name",
    [
        "model.language_model.layers.2.mlp.shared_expert.up_proj.weight",
        "model.language_model.layers.0.mlp.shared_expert_gate.weight",
        "model.language_model.layers.1.linear_attn.A_log",
        "mtp.layers.0.mlp.shared_expert.down_proj.weight",
    ],
)
def test_missing_tensor_is_an_error_that_names_it(models, tmp_path, name):
    folder = edit_tensors(edited_copy(models["moe"], tmp_path), lambda tensors: tensors.pop(name))
    with pytest.raises(InputError, match=f"lacks the tensor {re.escape(name)}"):
        load_both(folder)


def test_end_token_and_overrides_reach_the_text_config(models, tmp_path):
    text = json.loads(Path(models["dense"], "config.json").read_text())["text_config"]
    folder = edited_copy(models["dense"], tmp_path, text_config=text | dict(eos_token_id=7))
    assert open_checkpoint(folder).eos_ids == {7, EOS}
    yarn = dict(rope_parameters=dict(rope_type="yarn", factor=4, mrope_section=[3, 3, 2], mrope_interleaved=True))
    for overrides in (yarn, dict(text_config=yarn)):
        rope = open_checkpoint(folder, EngineOptions(json_model_override_args=overrides)).config.rope
        assert (rope.max_positions, len(rope.frequencies)) == (1024, 8)


@pytest.mark.parametrize(
    "change",
    [
        dict(attn_output_gate=False),
        dict(output_gate_type="sigmoid"),
        dict(layer_types=["sliding_attention", *["full_attention"] * 3]),
        dict(layer_types=["full_attention"]),
        dict(linear_num_key_heads=4),
        dict(final_logit_softcapping=30),
    ],
    ids=str,
)
def test_text_config_that_would_be_computed_wrongly_is_refused(models, tmp_path, change):
    text = json.loads(Path(models["dense"], "config.json").read_text())["text_config"]
    with pytest.raises(InputError, match=next(iter(change))):
        open_checkpoint(edited_copy(models["dense"], tmp_path, text_config=text | change))


@pytest.mark.parametrize("options", [{}, slow(dict(quantization="int8", moe_runner_backend="xla", tp_size=2))], ids=str)
def test_update_replaces_the_head_too_and_keeps_it_if_there_is_no_new_one(models, tmp_path, options):
    newer = write_checkpoint(tmp_path / "newer", noise=0.1, mtp=True, **KINDS["moe"])
    headless = write_checkpoint(tmp_path / "headless", noise=0.2, **HYBRID_MOE)
    flags, (target, head) = EngineOptions(**options), load_both(models["moe"], **options)
    served, (new_target, newer_head) = open_checkpoint(models["moe"], flags), load_both(newer, **options)
    for source, expected in ((newer, new_target), (headless, forward.load(headless, **options))):
        stage_weights(target, served, flags, source, other_parts=functools.partial(new_head, head)).install()
        assert_same((target, head), (expected, newer_head))


def test_update_of_an_fp8_head_with_one_that_is_not_quantized_is_refused(tmp_path):
    served, _ = write_fp8(tmp_path / "served", block=16, mtp=True, **HYBRID)
    newer, _ = write_fp8(tmp_path / "newer", block=16, matrices=r"^model.*_proj(_qkv|_z)?\.weight$", mtp=True, **HYBRID)
    target, head = load_both(served)
    with pytest.raises(InputError, match=r"MTP head of .* is not quantized as the served one is"):
        stage_weights(
            target, open_checkpoint(served), EngineOptions(), newer, other_parts=functools.partial(new_head, head)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("moe", {}), ("next", dict(quantization="int8")), ("tied text", {})])
def test_conversion_keeps_the_model_and_its_head(models, tmp_path, kind, options):
    result = convert(models[kind], str(tmp_path / "out"), EngineOptions(**options), compare=not options)
    assert options or result.comparison.same_top_token == 1
    assert_same(load_both(tmp_path / "out"), load_both(models[kind], **options))
