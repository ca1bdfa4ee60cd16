"""FP8 and int8 weights, against `transformers` on a float32 checkpoint of the same values."""

import contextlib

import jax
import numpy as np
import pytest
import torch

from spectre_jax import SamplingParams, SpectreError
from tests.support import forward
from tests.support.checkpoints import MOE, edit_tensors, edited_copy, reference_greedy, reference_logits, write_fp8
from tests.support.engines import complete, deploy, prompt
from tests.support.sweeps import slow

# Blocks of 128 against heads of 64, an MLP of two and a half blocks, and 4 KV heads for up to 8 devices.
SIZES = dict(hidden_size=256, intermediate_size=320, num_attention_heads=8, num_key_value_heads=4)
SCALES = "model.layers.0.self_attn.o_proj.weight_scale_inv"


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    """A dense layer, then one of experts."""
    mixture = MOE | dict(num_experts=6, moe_intermediate_size=192, mlp_only_layers=[0], attention_bias=True)
    return write_fp8(tmp_path_factory.mktemp("fp8"), **SIZES, **mixture)


@pytest.mark.parametrize(("backend", "tp_size"), [("xla", 8), slow("auto", 4), slow("xla", 1), slow("pallas", 2)])
def test_no_split_parts_a_block_from_its_scale(fp8, backend, tp_size):
    """On a CPU, `auto` widens the weights as they load. The others keep them as an accelerator would."""
    quantized, exact = fp8
    actual = forward.logits(quantized, prompt(40), moe_runner_backend=backend, tp_size=tp_size)
    np.testing.assert_allclose(actual, reference_logits(exact, prompt(40)), atol=5e-4)


@pytest.mark.slow
def test_fp8_model_serves_and_its_weights_stay_fp8(fp8):
    quantized, exact = fp8
    with contextlib.closing(deploy(quantized, quantization="fp8", moe_runner_backend="xla")) as engine:
        (answer,) = complete(engine, [(prompt(20), SamplingParams(temperature=0, max_new_tokens=16))])
        blocks = jax.tree.leaves(engine.model.blocks)
    assert answer.output_ids == reference_greedy(exact, prompt(20), 16)
    assert sum(weight.nbytes for weight in blocks) < 1.1 * sum(weight.size for weight in blocks)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda t: t.update({SCALES.removesuffix("_inv"): t.pop(SCALES)}),
            rf"lacks the tensor {SCALES}, .*_scale instead",
        ),
        (lambda t: t.update({SCALES: t[SCALES].T}), rf"{SCALES} .* has shape \(4, 2\)"),
        (lambda t: t.update({SCALES[:-10]: t[SCALES[:-10]].bfloat16()}), "o_proj.weight .* is bfloat16"),
    ],
)
def test_renamed_or_misshapen_scale_is_named(fp8, tmp_path, damage, message):
    with pytest.raises(SpectreError, match=message):
        forward.load(edit_tensors(edited_copy(fp8[0], tmp_path), damage))


def test_fp8_tensors_without_their_config_are_refused(fp8, tmp_path):
    with pytest.raises(SpectreError, match="is float8_e4m3fn, but"):
        forward.load(edited_copy(fp8[0], tmp_path, quantization_config=None))


@pytest.mark.parametrize(
    ("source", "backend", "tp_size"), [slow(0, "xla", 8), (1, "auto", 1)], ids=["from FP8", "from floats"]
)
def test_int8_rounds_each_block_of_a_row_to_its_own_grid(fp8, tmp_path, source, backend, tp_size):
    def round_by_hand(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            blocks = tensors[name].unflatten(1, (-1, 64))
            scales = blocks.abs().amax(2, keepdim=True) / 127
            tensors[name] = (torch.round(blocks / scales) * scales).flatten(1)

    rounded = edit_tensors(edited_copy(fp8[1], tmp_path), round_by_hand)
    actual = forward.logits(fp8[source], prompt(40), quantization="int8", moe_runner_backend=backend, tp_size=tp_size)
    np.testing.assert_allclose(actual, reference_logits(rounded, prompt(40)), atol=5e-4)
    assert np.abs(actual - reference_logits(fp8[1], prompt(40))).max() > 1e-2
