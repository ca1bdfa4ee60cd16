"""`spectre convert` on draft heads."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

from spectre_jax import SpectreError
from spectre_jax.models.drafters.head_weights import fit_head, load_head
from spectre_jax.models.drafters.loading import open_draft
from spectre_jax.weights.checkpoint import open_checkpoint
from tests.support import forward
from tests.support.heads import write_head
from tests.support.sweeps import slow


def load(folder, target_folder):
    target = forward.load(target_folder)
    head = fit_head(open_draft(str(folder)), open_checkpoint(target_folder))
    return load_head(head, target.config, target.runtime, progress=False)


def assert_same_head(actual, expected):
    assert actual.config == expected.config
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    "layout", ["deepspec-dspark", slow("speculators-dflash"), slow("zlab-dflash2"), slow("nvidia-eagle3")]
)
def test_a_converted_head_has_its_sources_parameters(convert, target_model, tmp_path, layout):
    source = write_head(tmp_path / "source", target_model, layout)
    convert(source, tmp_path / "out")
    assert_same_head(load(tmp_path / "out", target_model), load(source, target_model))


@pytest.mark.slow
def test_a_head_in_a_pytorch_file_loads_once_it_is_converted(convert, target_model, tmp_path):
    source = write_head(tmp_path / "source", target_model, "angelslim-eagle3")
    expected, file = load(source, target_model), tmp_path / "source" / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype) == (torch.int64, torch.bool)
    torch.save(tensors, file.with_name("pytorch_model.bin"))
    file.unlink()
    with pytest.raises(SpectreError, match="run `spectre convert`"):
        load(source, target_model)
    convert(source, tmp_path / "out")
    assert_same_head(load(tmp_path / "out", target_model), expected)


@pytest.mark.parametrize(
    "flags", [["--verify"], ["--quantization", "int8"], ["--json-model-override-args", '{"block_size": 4}']], ids=str
)
def test_a_flag_that_is_only_for_models_is_refused(convert, target_model, tmp_path, flags):
    source = write_head(tmp_path / "source", target_model, "zlab-dflash")
    assert f"{flags[0]} does not apply" in convert(source, tmp_path / "out", *flags, status=1)
    assert not (tmp_path / "out").exists()
