"""Every family against `transformers`, on checkpoints that it wrote."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import torch

from spectre_jax import SamplingParams
from spectre_jax.models.families import common, family_named, parse_config
from spectre_jax.models.families.qwen3_moe import Qwen3Moe
from spectre_jax.weights import snapshot
from tests.support import forward
from tests.support.checkpoints import (
    MOE,
    edit_tensors,
    edited_copy,
    load_reference,
    reference_greedy,
    reference_logits,
    write_checkpoint,
)
from tests.support.configs import QWEN3_235B
from tests.support.engines import complete, deploy, prompt
from tests.support.sweeps import slow

VARIANTS = {
    "qwen3": dict(family="qwen3", head_dim=128, tie_word_embeddings=True),
    "qwen3 with biases": dict(family="qwen3", attention_bias=True),
    "qwen2": dict(family="qwen2", head_dim=16, shard_size="100KB"),
    "llama": dict(family="llama", hidden_size=72, num_attention_heads=9, num_key_value_heads=3),
    "llama with biases": dict(family="llama", attention_bias=True, mlp_bias=True, num_key_value_heads=4),
    "qwen3 moe": MOE,
    "qwen3 moe with dense layers": MOE
    | dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3], norm_topk_prob=False),
}


@pytest.mark.parametrize("variant", [slow(name) if " with " in name else name for name in VARIANTS])
@mock.patch.object(snapshot, "SETTLE_SECONDS", 0)
def test_logits_match_transformers(tmp_path, variant):
    model = write_checkpoint(tmp_path, **VARIANTS[variant])
    np.testing.assert_allclose(forward.logits(model, prompt(90)), reference_logits(model, prompt(90)), atol=5e-4)


@pytest.mark.slow
def test_greedy_output_matches_transformers(tmp_path):
    model, prompts = write_checkpoint(tmp_path, **VARIANTS["llama"]), [prompt(length) for length in (1, 15, 16, 17, 70)]
    with contextlib.closing(deploy(model)) as engine:
        completions = complete(engine, [(ids, SamplingParams(temperature=0, max_new_tokens=24)) for ids in prompts])
    assert [c.output_ids for c in completions] == [reference_greedy(model, ids, 24) for ids in prompts]


@pytest.mark.parametrize("backend", ["xla", slow("pallas")])
def test_bfloat16_is_as_close_to_float32_as_in_transformers(target_model, backend):
    exact = reference_logits(target_model, prompt(90))
    with torch.no_grad():
        theirs = load_reference(target_model).bfloat16()(torch.tensor([prompt(90)])).logits[0].float().numpy()
    ours = forward.logits(target_model, prompt(90), dtype="bfloat16", attention_backend=backend)
    assert 0 < np.abs(ours - exact).mean() < 1.5 * np.abs(theirs - exact).mean()


@pytest.mark.parametrize("options", [{}, dict(quantization="int8", moe_runner_backend="xla", tp_size=2)], ids=str)
def test_family_whose_tensors_have_other_names_needs_only_its_table(moe_model, tmp_path, options):
    def renamed(name):
        return name.replace("model.", "net.").replace("_proj", "_matrix").replace("lm_head", "output")

    def rename_all(tensors):
        tensors.update({renamed(name): tensors.pop(name) for name in list(tensors)})

    folder = edit_tensors(edited_copy(moe_model, tmp_path, architectures=["RenamedForCausalLM"]), rename_all)
    family_named("LlamaForCausalLM")  # The real families must be found outside the patch.
    with mock.patch.dict(common.REGISTERED):

        class Renamed(Qwen3Moe):
            architecture = "RenamedForCausalLM"
            weights = {module: list(map(renamed, names)) for module, names in Qwen3Moe.weights.items()}  # noqa: RUF012

        forward.assert_same_weights(folder, moe_model, **options)


def test_config_shows_no_address_since_its_repr_keys_the_program_cache():
    assert not re.search(r"0x|<", repr(parse_config(QWEN3_235B)))
