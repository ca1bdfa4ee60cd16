"""A drafter's 8-bit matrices, against rounding done in NumPy."""

import jax
import numpy as np
import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.layers.rounding import rounded
from spectre_jax.platform.autotuning import autotune, choose_rounding
from spectre_jax.platform.kernel_cases.case import KernelCase
from spectre_jax.platform.kernel_cases.rounding import UNROUNDED, rounding_jobs
from tests.support import forward
from tests.support.checkpoints import in_bfloat16, load_reference


@pytest.fixture(scope="module")
def folder(target_model, tmp_path_factory):
    return in_bfloat16(target_model, tmp_path_factory.mktemp("target"))


@pytest.mark.parametrize("dtype", ["auto", "float32"], ids=["packed", "unpacked"])
@pytest.mark.parametrize("tp_size", [1, 2])
def test_copy_multiplies_as_the_rounded_matrix_does(folder, dtype, tp_size):
    model, reference = forward.load(folder, dtype=dtype, tp_size=tp_size), load_reference(folder)
    # The first is split by its rows, and the second by its columns.
    pairs = [
        (model.output_layer, reference.lm_head),
        (model.blocks[0].mlp.down, reference.model.layers[0].mlp.down_proj),
    ]
    for layer, original in pairs:
        copy, matrix = rounded(layer, model.runtime, model.runtime.matmul), original.weight.detach().numpy()
        blocks = matrix.reshape(len(matrix), len(copy.scales[...]), -1)
        scales = np.abs(blocks).max(axis=2, keepdims=True) / 127
        expected = (np.rint(blocks / scales) * scales).reshape(matrix.shape)
        found = jax.jit(lambda copy, x: copy(x))(copy, np.eye(matrix.shape[1], dtype=np.float32)).T
        assert 2 * copy.weight[...].nbytes <= layer.weight[...].nbytes
        assert np.abs(found - matrix).max() <= 0.501 * scales.max()
        assert np.isclose(found, expected, atol=1e-6).mean() > 0.99  # A tie may round either way.


@pytest.mark.slow
@pytest.mark.parametrize("is_faster", [False, True])
def test_accelerator_rounds_only_if_its_kernel_is_right_and_faster(folder, is_faster, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(KernelCase, "seconds", lambda _, kernel: 1 + ((kernel == UNROUNDED) == is_faster))
    model = forward.load(folder, dtype="float32")
    job = rounding_jobs(model.config, model.runtime, None, forced=False, interpret=True)["int8_output"]
    assert autotune(job).name == ("tpu" if is_faster else "xla")


def test_flag_keeps_or_rounds_the_weights_on_any_hardware(folder):
    model = forward.load(folder, dtype="float32")

    def kernels(choice):
        options = EngineOptions(dtype="float32", speculative_draft_model_quantization=choice)
        runtime = choose_rounding(model.config, options, model.runtime, autotune)
        return [bool(runtime.int8_layers), bool(runtime.int8_output)]

    assert [kernels(choice) for choice in ("auto", "unquant", "int8")] == [[False] * 2, [False] * 2, [True] * 2]
