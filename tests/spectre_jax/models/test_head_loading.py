"""What a draft head's checkpoint shares with its target, and what is refused."""

import dataclasses
import json

import jax
import pytest
import torch

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.models.drafters.head_config import parse_head_config
from spectre_jax.models.drafters.head_weights import HeadCheckpoint, build_head, fit_head
from spectre_jax.models.drafters.loading import open_draft, read_draft_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.weights.checkpoint import open_checkpoint
from tests.support.checkpoints import edit_tensors, edited_copy, write_checkpoint
from tests.support.configs import QWEN38_DFLASH2
from tests.support.heads import LAYOUTS, head_config, write_head


def fitted(folder, target_folder):
    return fit_head(open_draft(folder), open_checkpoint(target_folder)).config


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_head_is_told_from_a_model_by_its_config_alone(target_model, tmp_path, layout):
    (tmp_path / "config.json").write_text(json.dumps(head_config(target_model, layout)))
    head = open_draft(str(tmp_path))
    assert isinstance(head, HeadCheckpoint)
    assert head.config.algorithm == LAYOUTS[layout]
    assert read_draft_config(str(tmp_path / "config.json")) == head.config
    with pytest.raises(InputError, match="pass it as --draft-model"):
        open_checkpoint(str(tmp_path))


def test_a_model_opens_as_a_model(target_model):
    assert open_draft(target_model) == open_checkpoint(target_model)
    assert read_draft_config(target_model) == open_checkpoint(target_model).config


def test_default_taps_for_qwen3_8b_are_the_published_ones(target_model):
    no_ids = dict(num_hidden_layers=5, layer_types=None, dflash_config=dict(target_layer_ids=None))
    dflash = parse_head_config(head_config(target_model, "zlab-dflash", **no_ids))
    assert dflash.feature_layers(36) == tuple(layer + 1 for layer in (1, 9, 17, 25, 33))
    eagle3 = parse_head_config(head_config(target_model, "eagle-eagle3", eagle_config=None))
    assert eagle3.feature_layers(36) == (2, 18, 33)


def test_the_published_dflash2_config_gives_the_published_number_of_parameters():
    config = parse_head_config(QWEN38_DFLASH2)
    head = build_head(config, config.layers, runtime_config_for(EngineOptions(), abstract_mesh(8), "gpu"))
    assert sum(each.size for each in jax.tree.leaves(head)) == 1_924_404_480


def test_codebooks_may_be_saved_as_embeddings(target_model, tmp_path):
    def as_embeddings(tensors):
        tensors.update({f"{name}.weight": tensors.pop(name) for name in list(tensors) if name.endswith("codebook")})

    folder = write_head(tmp_path, target_model, "zlab-dflash2")
    names = open_draft(folder).inventory().keys()
    assert open_draft(edit_tensors(folder, as_embeddings)).inventory().keys() == names


@pytest.mark.parametrize(
    ("changes", "warned"),
    [
        (dict(num_hidden_layers=40, layer_types=["linear_attention"] * 40), ""),
        (dict(intermediate_size=128, attention_bias=True), "intermediate_size, attention_bias"),
        (dict(draft_vocab_size=264, mlp_bias=True), "draft_vocab_size, mlp_bias"),
    ],
)
def test_an_eagle3_heads_tensors_overrule_keys_that_were_copied_from_its_target(
    target_model, tmp_path, caplog, changes, warned
):
    folder = write_head(tmp_path / "head", target_model, "specforge-eagle3")
    assert fitted(edited_copy(folder, tmp_path / "edited", **changes), target_model) == fitted(folder, target_model)
    assert [each.args[1] for each in caplog.records if "disagrees" in each.msg] == [warned] * bool(warned)


@pytest.mark.parametrize(
    ("layout", "tied"), [("deepspec-dspark", False), ("deepspec-dspark", True), ("deepspec-eagle3", False)]
)
def test_frozen_copies_of_the_targets_tables_are_left_on_disk(tmp_path, layout, tied):
    target = write_checkpoint(tmp_path / "target", tie_word_embeddings=tied)
    config = fitted(write_head(tmp_path / "head", target, layout), target)
    assert (config.own_embedding, config.own_output_layer) == (False, False)


@pytest.mark.parametrize(
    ("name", "rows", "own"),
    [("embed_tokens.weight", 25, (True, False)), ("lm_head.weight", slice(None), (False, True))],
    ids=["only the mask token's embedding", "the output layer"],
)
def test_a_table_that_was_trained_is_kept(target_model, tmp_path, name, rows, own):
    folder = write_head(tmp_path, target_model, "deepspec-dspark", mask_token_id=25)
    config = fitted(edit_tensors(folder, lambda tensors: tensors[name][rows].add_(0.01)), target_model)
    assert (config.own_embedding, config.own_output_layer) == own


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("zlab-dflash", dict(hidden_size=96), r"width \(hidden_size\) of 64, and T has 96"),
        ("zlab-dflash", dict(num_layers=3), r"depth \(num_hidden_layers\) of 2, and T has 3"),
        ("specforge-eagle3", dict(vocab_size=300), r"vocabulary \(vocab_size\) of 264, and T has 300"),
        ("speculators-dspark", dict(num_layers=1), r"layers \[0, 1, 1\].*T has a depth \(num_hidden_layers\) of 1"),
    ],
)
def test_a_head_for_another_target_is_refused_with_what_differs(target_model, layout, change, message):
    head, target = parse_head_config(head_config(target_model, layout)), open_checkpoint(target_model).config
    head.check_target(target, "H", "T")
    with pytest.raises(InputError, match=message):
        head.check_target(dataclasses.replace(target, **change), "H", "T")


@pytest.mark.parametrize("given", ["DFLASH", "DSPARK", "EAGLE3", "STANDALONE"])
@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ("zlab-dflash", ["DFLASH"]),
        ("zlab-dflash2", ["DFLASH"]),
        ("deepspec-dflash", ["DFLASH", "DSPARK"]),
        ("deepspec-dspark", ["DSPARK"]),
    ],
)
def test_the_algorithm_flag_must_name_the_heads_kind(target_model, layout, names, given):
    config = parse_head_config(head_config(target_model, layout))
    if given in names:
        config.check_algorithm(given, "H")
    else:
        with pytest.raises(InputError, match=f"is {given}, but H is a head for {names[-1]}"):
            config.check_algorithm(given, "H")


@pytest.mark.parametrize(
    ("layout", "overrides", "message"),
    [
        ("zlab-dflash", dict(architectures=["DFlash3DraftModel"]), "DFlash3DraftModel is not supported"),
        ("zlab-dflash", dict(dflash_config=dict(selector_rank=8)), "selector_rank, which a DFlashDraftModel head"),
        ("zlab-dflash", dict(dflash_config=dict(attention_value_scale=0.6)), "attention_value_scale"),
        ("zlab-dflash2", dict(dflash_config=dict(selector_rank=None)), "selector_rank"),
        ("zlab-dflash2", dict(dflash_config=dict(selector_top_k=0)), "selector_top_k must be between 1 and 256"),
        ("zlab-dflash2", dict(dflash_config=dict(conv_kernel_size=7)), "conv_kernel_size must be between 1 and 6"),
        ("zlab-dflash2", dict(dflash_config=dict(conv_group_size=24)), r"conv_group_size \(24\) must divide"),
        ("zlab-dflash2", dict(dflash_config=dict(projector_type="dspark")), "projector_type"),
        ("zlab-dflash2", dict(no_rope_layers=[0, 1]), "no_rope_layers"),
        ("speculators-dflash2", dict(draft_vocab_size=203), "must have the whole vocabulary"),
        ("zlab-dflash", dict(block_size=33), "block_size must be between 2 and 32"),
        ("zlab-dflash", dict(dflash_config=dict(mask_token_id=None)), "mask_token_id"),
        ("zlab-dflash", dict(dflash_config=dict(mask_token_id=264)), "mask_token_id must be between 0 and 263"),
        ("zlab-dflash", dict(dflash_config=dict(target_layer_ids=[-2])), "target_layer_ids must be at least -1"),
        ("zlab-dflash", dict(layer_types=["linear_attention"] * 2), "linear_attention"),
        ("zlab-dflash", dict(layer_types=["sliding_attention"] * 2), "sliding_window"),
        ("zlab-dflash", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("specforge-dflash", dict(dflash_config=dict(projector_type="domino")), "domino is not supported"),
        ("deepspec-dspark", dict(markov_head_type="rnn"), "markov_head_type to 'rnn'"),
        ("deepspec-dspark", dict(markov_rank=0), "confidence_head_with_markov"),
        ("speculators-dflash", dict(speculators_model_type="peagle"), "peagle is not supported"),
        ("speculators-dflash", dict(aux_hidden_state_layer_ids=None), "lacks aux_hidden_state_layer_ids"),
        ("speculators-eagle3", dict(transformer_layer_config=dict(num_hidden_layers=2)), "with 2 layers"),
        ("speculators-eagle3", dict(fc_norm="false"), "fc_norm must be true or false"),
        ("specforge-eagle3", dict(norm_output=1), "norm_output must be true or false"),
        ("deepspec-eagle3", dict(target_layer_ids=None), "lacks target_layer_ids"),
        ("deepspec-eagle3", dict(num_hidden_layers=2), "with 2 layers"),
        ("specforge-eagle3", dict(eagle_config=dict(use_aux_hidden_state=False)), "use_aux_hidden_state"),
    ],
)
def test_a_setting_that_we_would_compute_wrongly_is_refused_by_name(target_model, layout, overrides, message):
    with pytest.raises(InputError, match=message):
        parse_head_config(head_config(target_model, layout, **overrides))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("midlayer.hidden_norm.weight"), "lacks the tensor midlayer.hidden_norm.weight"),
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda t: t.update({"lm_head.weight": t["lm_head.weight"][1:]}), r"lm_head.weight .* \(202, 64\)"),
        (lambda t: t.update({"midlayer.mlp.up_proj.weight": torch.zeros(80, 64)}), r"up_proj.weight .* \(80, 64\)"),
        (lambda t: t.update({"midlayer.self_attn.q_proj.bias": torch.zeros(256)}), "lacks .*k_proj.bias"),
        (lambda t: t.update({"layers.1.hidden_norm.weight": torch.zeros(64)}), "several layers"),
        (lambda t: t.pop("d2t"), "lacks the tensor d2t"),
        (lambda t: t.update({"fc.weight": torch.zeros(64, 128)}), r"fc.weight .* \(64, 128\).* \(64, 192\)"),
        (lambda t: t.update({"fc.bias": torch.zeros(64)}), "holds the tensor fc.bias"),
        (lambda t: t.update(d2t=t["d2t"] + torch.arange(len(t["d2t"]))), "d2t .* must hold offsets"),
        (lambda t: t.update({"fc.weight": t["fc.weight"].to(torch.float8_e4m3fn)}), "quantized head"),
    ],
)
def test_a_missing_misshapen_or_unknown_tensor_is_named(target_model, tmp_path, edit, message):
    folder = edit_tensors(write_head(tmp_path, target_model, "specforge-eagle3"), edit)
    with pytest.raises(InputError, match=message):
        fitted(folder, target_model)


def test_inventory_of_a_model_or_a_head_has_just_the_tensors_that_are_used(target_model, tmp_path):
    model, head = open_draft(target_model), open_draft(write_head(tmp_path, target_model, "angelslim-eagle3"))
    assert model.inventory().keys() == model.tensors().keys()
    stored = {name.replace("midlayer.", "layers.0.") for name in head.tensors()}
    assert stored - head.inventory().keys() == {"t2d"}
