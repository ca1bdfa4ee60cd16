import json
import math
import os
import shutil

import numpy as np
import pytest
import transformers
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from spectre_jax import SpectreError
from spectre_jax.config.options import EngineOptions
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.tokenizer import Tokenizer
from tests.support import forward
from tests.support.checkpoints import (
    EMBEDDING,
    EOS,
    HEAD,
    edit_tensors,
    edited_copy,
    load_reference,
    reference_logits,
    write_checkpoint,
    write_tokenizer,
)
from tests.support.engines import prompt
from tests.support.sweeps import slow

NAME = "model.layers.1.self_attn.k_proj.weight"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(architectures=["GPT2LMHeadModel"]), "unsupported architecture GPT2LMHeadModel"),
        (dict(rope_parameters={"type": "dynamic", "factor": 4}), "rope_type to 'dynamic'"),
        (dict(rope_parameters={"rope_type": "llama3", "factor": 8}), "low_freq_factor"),
        (dict(rope_parameters={"rope_type": "yarn"}), "factor"),
        (dict(rope_parameters={"rope_type": "yarn", "factor": 4, "ramp": 0.9}), "ramp"),
        (dict(rope_scaling={"type": "yarn", "factor": 4}), "both rope_scaling and rope_parameters"),
        (dict(rope_parameters={"factor": 4}), "a factor but no rope_type"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(layer_types=["full_attention", "sliding_attention"]), "layer_types"),
        (dict(dual_chunk_attention_config={"chunk_size": 64}), "dual_chunk_attention_config"),
        (dict(use_sliding_window=True), "use_sliding_window"),
        (dict(rope_is_neox_style=False), "rope_is_neox_style"),
        (dict(final_logit_softcapping=30.0), "final_logit_softcapping"),
        (dict(logit_scale=0.5), "logit_scale"),
        (dict(attention_chunk_size=64, layer_types=None), "attention_chunk_size"),
        (
            dict(architectures=["LlamaForCausalLM"], sliding_window=64, use_sliding_window=None, layer_types=None),
            "sets sliding_window",
        ),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(quantization_config={"quant_method": "awq"}), "AWQ is not supported"),
        (dict(quantization_config={"quant_method": "gptq"}), "GPTQ is not supported"),
        (dict(quantization_config={"quant_method": "fp8", "activation_scheme": "static"}), "activation_scheme"),
        (dict(quantization_config={"quant_method": "fp8"}), "weight_block_size"),
        (dict(quantization_config={"quant_method": "compressed-tensors"}), "'compressed-tensors'"),
        (dict(compression_config={"config_groups": {"group_0": {}}}), "compressed-tensors"),
        (dict(quantization_config={"quant_algo": "FP8", "producer": {"name": "modelopt"}}), "ModelOpt's FP8"),
        (dict(hidden_size=None), "hidden_size"),
        (dict(intermediate_size=128), "mlp.down_proj.weight .* has shape"),
        (dict(num_hidden_layers=1), "holds the tensor model.layers.1"),
    ],
)
def test_config_that_we_would_compute_wrongly_is_refused_by_name(target_model, tmp_path, config, message):
    with pytest.raises(SpectreError, match=message):
        forward.load(edited_copy(target_model, tmp_path, **config))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"lacks the tensor {NAME}"),
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].astype(np.int8)}), f"{NAME} .* is int8"),
        (lambda tensors: tensors.update({NAME.replace("weight", "qweight"): tensors.pop(NAME)}), "AWQ or GPTQ"),
    ],
)
def test_bad_tensor_is_named(target_model, tmp_path, damage, message):
    folder = edited_copy(target_model, tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    damage(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SpectreError, match=message):
        forward.load(folder)


def test_cut_or_missing_shard_is_named(tmp_path):
    folder = write_checkpoint(tmp_path, shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(SpectreError, match=f"{shard.name} is cut short"):
        forward.load(folder)
    shard.unlink()
    with pytest.raises(SpectreError, match=f"has no {shard.name}"):
        forward.load(folder)


def assert_logits_match(folder, reference=None, **options):
    expected = reference_logits(reference or folder, prompt(90))
    np.testing.assert_allclose(forward.logits(folder, prompt(90), **options), expected, atol=5e-4)


def old_rope(**scaling):
    return dict(rope_parameters=None, rope_theta=900, rope_scaling=scaling or None)


YARN = dict(factor=4.0, original_max_position_embeddings=128)
CONFIGS = {
    "tied, yet with a head of its own": dict(tie_word_embeddings=True),
    "the older spellings": old_rope() | dict(dtype=None, torch_dtype="bfloat16"),
    "yarn by rope_scaling and type": old_rope(type="yarn", **YARN),
    "yarn by rope_scaling and rope_type": old_rope(rope_type="yarn", factor=2, attention_factor=1.3, beta_fast=8),
    "yarn by rope_parameters and type": dict(rope_parameters=dict(type="yarn", truncate=False, **YARN)),
    "yarn by rope_parameters and rope_type": dict(
        rope_parameters=dict(rope_type="yarn", rope_theta=500, mscale=2.0, mscale_all_dim=0.5, **YARN)
    ),
    "a window that is off": dict(sliding_window=16, layer_types=None, rope_is_neox_style=True),
    "llama3": old_rope(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN),
    "linear": old_rope(type="linear", factor=3.0),
}


@pytest.mark.parametrize(
    "config", [name if name == "yarn by rope_scaling and type" else slow(name) for name in CONFIGS]
)
def test_config_is_read_as_transformers_reads_it(target_model, tmp_path, config):
    assert_logits_match(edited_copy(target_model, tmp_path, **CONFIGS[config]))


def test_attn_factor_multiplies_yarns_amplitude(target_model, tmp_path):
    given = edited_copy(target_model, tmp_path / "given", **old_rope(rope_type="yarn", attn_factor=0.878, **YARN))
    # SGLang's amplitude, under the key by which `transformers` takes it whole.
    same = old_rope(rope_type="yarn", attention_factor=0.878 * (1 + 0.1 * math.log(4)), **YARN)
    assert_logits_match(given, edited_copy(target_model, tmp_path / "same", **same))


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_override_turns_yarn_on_keeps_theta_and_stretches_the_context(target_model, tmp_path, spelling):
    yarn = dict(rope_type="yarn", **YARN)
    overrides = json.dumps({spelling: yarn})
    by_hand = edited_copy(target_model, tmp_path, rope_parameters=yarn | dict(rope_theta=5000))
    assert_logits_match(target_model, by_hand, json_model_override_args=overrides)
    assert open_checkpoint(target_model, EngineOptions(json_model_override_args=overrides)).config.max_positions == 512


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(json_model_override_args="{rope_scaling: 1}"), "not valid JSON"),
        (dict(json_model_override_args="[]"), "must be a JSON object"),
        (dict(json_model_override_args={"rope_scalling": {}}), "sets rope_scalling"),
        (dict(revision="v2"), "a revision goes with a hub id"),
        (dict(quantization="fp8"), "FP8 already"),
        (dict(quantization="awq"), "int8, fp8, not 'awq'"),
    ],
)
def test_option_that_cannot_apply_is_refused(target_model, options, message):
    with pytest.raises(SpectreError, match=message):
        forward.load(target_model, **options)


@pytest.mark.parametrize("saved", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_tied_embedding_may_be_saved_under_either_name_or_both(target_model, tmp_path, saved):
    def keep(names, folder):
        def edit(tensors):
            table, _ = tensors.pop(EMBEDDING), tensors.pop(HEAD)
            tensors.update({name: table.clone() for name in names})

        return edit_tensors(edited_copy(target_model, tmp_path / folder, tie_word_embeddings=True), edit)

    folder = keep(saved, "saved")
    assert_logits_match(folder, keep([EMBEDDING], "usual"))
    assert forward.load(folder).head is None


def test_experts_may_be_saved_stacked(moe_model, tmp_path):
    folder = edited_copy(moe_model, tmp_path)
    load_reference(moe_model).save_pretrained(folder, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    forward.assert_same_weights(folder, moe_model, tp_size=2)


def test_shards_load_without_an_index_or_with_one_of_an_earlier_save(target_model, tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    folder = write_checkpoint(tmp_path, shard_size="200KB")
    stale = index.read_text().replace("-of-0", "-of-9")
    index.unlink()
    save_file({"lora": np.ones(2)}, tmp_path / "adapter_model.safetensors")
    forward.assert_same_weights(folder, target_model)
    index.write_text(stale)
    forward.assert_same_weights(folder, target_model)


def test_later_of_two_saves_into_one_folder_loads(target_model, draft_model, tmp_path):
    folder = write_checkpoint(tmp_path, shard_size="200KB")
    shards = sorted(tmp_path.glob("model-*"))
    single = shutil.copy(f"{draft_model}/model.safetensors", tmp_path)
    forward.assert_same_weights(folder, draft_model)
    os.utime(single, (0, 0))
    forward.assert_same_weights(folder, target_model)
    for shard in shards:  # Saving with `transformers` removes the old shards, and may leave their index.
        shard.unlink()
    forward.assert_same_weights(folder, draft_model)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"",
        lambda data: data + b"\0",
        lambda data: data[:50],
        lambda data: data.replace(b'"shape":[64]', b'"shape":[65]', 1),
        lambda data: data.replace(b'"shape":[64]', b'"shape":"64"', 1),
        lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[4,'),
        lambda _: b"version https://git-lfs.github.com/spec/v1",
        lambda _: (2).to_bytes(8, "little") + b"[]",
    ],
)
def test_file_that_the_safetensors_library_refuses_is_refused(target_model, tmp_path, damage):
    file = tmp_path / "model.safetensors"
    folder = edited_copy(target_model, tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(SafetensorError):
        load_file(file)
    with pytest.raises(SpectreError, match="is not a safetensors file"):
        open_checkpoint(folder).tensors()


def test_gguf_is_named(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for name in (tmp_path, tmp_path / "model-Q4_K_M.gguf", "Qwen/Qwen3-8B-GGUF"):
        with pytest.raises(SpectreError, match="GGUF format"):
            open_checkpoint(str(name))


def test_index_may_not_point_outside_its_folder(target_model, tmp_path):
    folder = edited_copy(target_model, tmp_path / "model")
    index = {"weight_map": {NAME: "../other.safetensors"}}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SpectreError, match="outside its folder"):
        forward.load(folder)


def test_files_saved_on_windows_and_a_list_of_end_tokens(target_model, tmp_path):
    folder = edited_copy(target_model, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    for path in tmp_path.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    checkpoint, original = open_checkpoint(folder), open_checkpoint(target_model)
    assert (checkpoint.config, checkpoint.eos_ids) == (original.config, {3, 4, EOS})
    assert Tokenizer(checkpoint).fingerprint == Tokenizer(original).fingerprint


@pytest.mark.parametrize("named_in", ["tokenizer_config.json", "special_tokens_map.json"])
def test_end_tokens_are_those_of_both_configs_and_the_tokenizer(target_model, tmp_path, named_in):
    folder = edited_copy(target_model, tmp_path, eos_token_id=0)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 9999]}))
    tokenizer = write_tokenizer(tmp_path)
    tokenizer.add_tokens(["<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    file = tmp_path / named_in
    settings = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(settings | {"eos_token": "<|im_end|>"}))
    own = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    assert own not in (None, EOS)
    assert open_checkpoint(folder).eos_ids == {0, 3, own}
    assert open_checkpoint(folder, EngineOptions(json_model_override_args={"eos_token_id": 5})).eos_ids == {5}


def test_fingerprint_ignores_an_added_token(target_model, tmp_path):
    folder = edited_copy(target_model, tmp_path)
    tokenizer = write_tokenizer(tmp_path)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(tmp_path)
    assert Tokenizer(open_checkpoint(folder)).fingerprint == Tokenizer(open_checkpoint(target_model)).fingerprint


def test_sampling_default_that_is_out_of_range_is_ignored_with_a_warning(target_model, tmp_path, caplog):
    model = edited_copy(target_model, tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 7}))
    assert open_checkpoint(model).sampling_defaults == {"temperature": 0.6}
    assert "top_p" in caplog.text
