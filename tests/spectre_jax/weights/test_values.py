"""Weights that are not finite, have become zeros, or are rounded."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

from convert.conversion import convert
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.models.drafters.head_weights import fit_head, load_head
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.inventory import Inspection
from spectre_jax.weights.staging import stage_weights
from spectre_jax.weights.stored import Stored
from tests.support import forward
from tests.support.checkpoints import (
    EMBEDDING,
    HEAD,
    edit_tensors,
    edited_copy,
    in_bfloat16,
    write_checkpoint,
    write_fp8,
)
from tests.support.heads import write_head

NAME = "model.layers.1.self_attn.v_proj.weight"


def update(served, source, **flags):
    options = EngineOptions(**flags)
    return stage_weights(forward.load(served, **flags), open_checkpoint(served, options), options, source)


def with_values(folder, name, value, where=-1):
    def edit(tensors):
        wide = tensors[name].float()
        wide[where] = value
        tensors[name] = wide.to(tensors[name].dtype)

    return edit_tensors(folder, edit)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_exactly_the_values_that_numpy_calls_finite_pass(dtype):
    def passes(array):
        tensor = Stored(array.shape, array.dtype.name, array.__getitem__)
        try:
            return Inspection({"w": tensor}, "m").tensors["w"].read(tensor.whole) is not None
        except InputError:
            return False

    size = np.dtype(dtype).itemsize
    leading = np.arange(2 ** min(8 * size, 12), dtype=f"u{size}") << max(0, 8 * size - 12)  # every sign and exponent
    floats = np.concatenate([leading, ~leading]).view(dtype)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(floats)
    assert passes(floats[finite])
    assert not any(passes(np.array([-1, value, 1], dtype)) for value in floats[~finite])


@pytest.mark.parametrize(
    ("name", "value", "flags"),
    [
        (EMBEDDING, torch.nan, {}),
        (NAME, -torch.inf, dict(quantization="int8")),
        ("model.norm.weight", torch.inf, dict(tp_size=2)),
    ],
)
def test_weight_that_is_not_finite_is_refused_by_name(target_model, tmp_path, name, value, flags):
    folder = with_values(in_bfloat16(target_model, tmp_path / "model"), name, value)
    for read in (
        lambda: forward.load(folder, **flags),
        lambda: update(target_model, folder, **flags),
        lambda: convert(folder, str(tmp_path / "out"), EngineOptions(**flags)),
    ):
        with pytest.raises(InputError, match=f"{name} in .* holds NaN or infinity"):
            read()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [NAME, f"{NAME}_scale_inv"])
def test_fp8_value_or_scale_that_is_nan_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} in .* holds NaN"):
        forward.load(with_values(write_fp8(tmp_path, block=16)[0], name, torch.nan))


def test_head_with_a_nan_is_refused(target_model, tmp_path):
    folder = with_values(write_head(tmp_path / "head", target_model, "zlab-dflash"), "fc.weight", torch.nan)
    head, target = fit_head(open_draft(folder), open_checkpoint(target_model)), forward.load(target_model)
    with pytest.raises(InputError, match=r"fc\.weight in .* holds NaN"):
        load_head(head, target.config, target.runtime, progress=False)
    with pytest.raises(InputError, match=r"fc\.weight in .* holds NaN"):
        convert(folder, str(tmp_path / "out"), EngineOptions())


@pytest.mark.parametrize("written", [0.5, 0.99, 0.9999])
def test_update_from_a_file_that_ends_in_zeros_is_refused(target_model, draft_model, tmp_path, written):
    file = Path(edited_copy(draft_model, tmp_path), "model.safetensors")
    content = file.read_bytes()
    kept = min(int(written * len(content)), len(content) - 256)  # The last tensor is the final norm.
    file.write_bytes(content[:kept].ljust(len(content), b"\0"))
    with pytest.raises(InputError, match="half written"):
        update(target_model, str(tmp_path))


@pytest.mark.parametrize("flags", [dict(tp_size=2), dict(quantization="int8")])
@pytest.mark.parametrize(("name", "row"), [(NAME, 0), (NAME, 70), (HEAD, 200)])
def test_update_whose_matrix_now_ends_in_zeros_is_refused(target_model, tmp_path, name, row, flags):
    folder = with_values(edited_copy(target_model, tmp_path), name, 0, slice(row, None))
    with pytest.raises(InputError, match=f"{name} in .* is " + (f"zeros from row {row} on" if row else "all zeros")):
        update(target_model, folder, **flags)


def test_zeros_that_a_whole_checkpoint_may_have_are_accepted(tmp_path):
    served = write_checkpoint(tmp_path / "served", vocab_size=320, attention_bias=True)
    with_values(served, NAME, 0, slice(None))
    folder = edited_copy(served, tmp_path / "new")
    with_values(folder, HEAD, 0, slice(257, None))  # the padding after the last token
    with_values(folder, NAME.replace("v_proj", "k_proj"), 0)  # one dead row
    with_values(folder, NAME.replace("weight", "bias"), 0, slice(None))
    staged = update(served, folder)
    staged.install()
    assert not np.asarray(staged.model.head.weight[...])[257:].any()


def test_rounding_to_bfloat16_is_logged(target_model, tmp_path, caplog):
    def halve(tensors):
        tensors.update({name: each.half() for name, each in tensors.items()})

    float16 = edit_tensors(edited_copy(target_model, tmp_path / "float16"), halve)
    bfloat16 = in_bfloat16(target_model, tmp_path / "bfloat16")
    forward.load(float16)
    update(bfloat16, bfloat16, dtype="bfloat16")
    assert "rounded" not in caplog.text
    forward.load(float16, dtype="bfloat16")  # as on an accelerator
    assert f"{float16} is stored in float16, and is rounded to bfloat16" in caplog.text
    update(bfloat16, target_model, dtype="bfloat16")
    assert f"{target_model} is stored in float32, and is rounded to bfloat16" in caplog.text
