"""Staged weights against those that a start from the same checkpoint loads."""

import shutil
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import NamedSharding, PartitionSpec

from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError, SpectreError
from spectre_jax.weights import staging
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.fingerprint import full_fingerprint
from tests.support import forward
from tests.support.checkpoints import EMBEDDING, HEAD, edit_tensors, edited_copy, write_checkpoint, write_fp8
from tests.support.compiling import nothing_compiled


def stage(served, source, check_alive=lambda: None, **flags):
    model, options = forward.load(served, **flags), EngineOptions(**flags)
    return model, staging.stage_weights(model, open_checkpoint(served, options), options, source, check_alive)


def arrays_of(folder):
    return safetensors.numpy.load_file(Path(folder, "model.safetensors"))


def assert_installs(served, source, folder, **flags):
    model, staged = stage(served, source, **flags)
    staged.install()
    for found, wanted in zip(jax.tree.leaves(model), jax.tree.leaves(forward.load(folder, **flags)), strict=True):
        assert (found.sharding, found.dtype) == (wanted.sharding, wanted.dtype)
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    "flags", [dict(tp_size=8, dtype="bfloat16"), dict(quantization="int8", moe_runner_backend="xla")]
)
def test_folder_is_cut_and_quantized_as_at_start_up(target_model, draft_model, flags):
    assert_installs(target_model, draft_model, draft_model, **flags)


def test_arrays_may_have_any_sharding_and_nothing_is_compiled_to_read_them(target_model, draft_model):
    mesh = jax.make_mesh((2, 4), ("data", "model"))
    specs = {1: PartitionSpec("model"), 2: PartitionSpec("model", "data")}
    arrays = {name: jax.device_put(a, NamedSharding(mesh, specs[a.ndim])) for name, a in arrays_of(draft_model).items()}
    arrays[HEAD] = np.asarray(arrays[HEAD])
    with nothing_compiled():
        assert_installs(target_model, arrays, draft_model, tp_size=2)
    assert not arrays[EMBEDDING].is_deleted()


def test_arrays_that_do_not_make_up_the_model_are_refused(target_model):
    arrays, donated = arrays_of(target_model), jnp.zeros(1)
    donated.delete()
    for source, message in [
        ({EMBEDDING: arrays[EMBEDDING]}, "the mapping of arrays lacks the tensor model.layers.0"),
        (arrays | {"value_head.weight": np.zeros(3)}, "holds the tensor value_head.weight"),
        (arrays | {HEAD: arrays[HEAD].tolist()}, "must be a JAX or NumPy array, not list"),
        (arrays | {HEAD: arrays[HEAD].astype(np.int32)}, "is int32"),
        (arrays | {HEAD: donated}, "has been deleted"),
        (list(arrays), "not list"),
    ]:
        with pytest.raises(InputError, match=message):
            stage(target_model, source)


def test_tied_weights_fill_an_output_layer_but_an_output_layer_cannot_be_tied(target_model, tmp_path):
    tied = write_checkpoint(tmp_path / "tied", tie_word_embeddings=True)
    model, staged = stage(target_model, tied)
    staged.install()
    np.testing.assert_array_equal(model.head.weight[...], arrays_of(tied)[EMBEDDING])
    with pytest.raises(InputError, match=f"has an {HEAD} of its own"):
        stage(tied, target_model)


def test_other_quantization_is_refused(tmp_path):
    quantized, exact = write_fp8(tmp_path, block=16)
    with pytest.raises(InputError, match=r"the quantization of .* is none"):
        stage(quantized, exact)


def test_read_that_fails_half_way_is_an_error_of_staging(target_model, draft_model, tmp_path):
    folder, calls = edited_copy(draft_model, tmp_path), iter(range(1000))

    def lose_the_file():
        if next(calls) == 5:
            Path(folder, "model.safetensors").unlink()

    with pytest.raises(InputError, match="cannot read"):
        stage(target_model, folder, lose_the_file)


def test_update_that_a_containers_memory_cannot_hold_is_refused(target_model, tmp_path):
    (tmp_path / "memory.max").write_text("5000000\n")
    (tmp_path / "memory.stat").write_text("anon 4900000\nfile 90000\nshmem 0\n")
    with mock.patch.object(staging, "_CGROUP", tmp_path):
        assert staging.free_host_bytes() == 100_000
        with pytest.raises(SpectreError, match="wait in the host's memory"):
            stage(target_model, target_model)
        (tmp_path / "memory.max").write_text("max\n")
        assert staging.free_host_bytes() > 5_000_000


def test_fingerprint_follows_the_values_and_not_the_files(target_model, tmp_path):
    resharded = write_checkpoint(tmp_path / "shards", shard_size="100kB")
    name = "model.layers.1.self_attn.v_proj.weight"
    tuned = edit_tensors(edited_copy(target_model, tmp_path / "tuned"), lambda tensors: tensors[name].mul_(1.001))
    same, also_same, other = (stage(target_model, each)[1].fingerprint for each in (target_model, resharded, tuned))
    assert same == also_same != other


def test_full_fingerprint_follows_every_value_and_the_small_files(moe_model, tmp_path):
    def of(folder):
        return full_fingerprint(open_checkpoint(folder))

    found = [of(moe_model), of(edited_copy(moe_model, tmp_path / "config", rms_norm_eps=0.1))]
    for name in (EMBEDDING, "model.layers.1.mlp.experts.11.down_proj.weight"):
        tuned = shutil.copytree(moe_model, tmp_path / name)
        found.append(of(edit_tensors(tuned, lambda tensors, name=name: tensors[name][-1, -1].add_(0.001))))
    assert len(set(found)) == 4
    assert of(edit_tensors(shutil.copytree(moe_model, tmp_path / "saved again"), lambda _: None)) == found[0]
