"""Every program lowers for a TPU. That needs no libtpu, and so shows less than tests/compilers does."""

import dataclasses

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from spectre_jax.core.config import ModelConfig
from spectre_jax.core.options import EngineOptions
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.runtime.autotuning import autotune_jobs
from spectre_jax.runtime.compiler import lowerings_for
from spectre_jax.runtime.setup import choose_scheduler_config, place
from tests.support.configs import QWEN3_32B, QWEN3_235B


@pytest.mark.parametrize(("config", "drafts"), [(QWEN3_32B, True), (QWEN3_235B, False)], ids=["drafter", "MoE target"])
def test_programs_lower_with_the_tpu_kernels(config, drafts):
    config, options = ModelConfig.from_json(config | {"num_hidden_layers": 1}), EngineOptions(drafter="any:1")
    axes, device = abstract_mesh(8), AbstractDevice("TPU v6 lite", 1, "tpu")
    mesh = AbstractMesh(axes.axis_sizes, axes.axis_names, axes.axis_types, abstract_device=device)
    placement = place(options, mesh, "tpu")
    kernels = {field: job.candidates[0] for field, job in autotune_jobs(config, options, placement).items()}
    model = Decoder(config, dataclasses.replace(placement, **kernels))
    lowerings = lowerings_for(model, choose_scheduler_config(model, options, 32e9, drafts=drafts))

    for name, key in {key[0]: key for key in sorted(lowerings)}.items():  # each program's largest bucket
        jitted, args = lowerings[key].func.__self__, lowerings[key].args
        with jax.sharding.use_abstract_mesh(mesh):
            text = jitted.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
        runs_layers = name in ("forward", "draft")
        assert ("tpu_custom_call" in text and "tree_attention_tpu" in text) == runs_layers, name
        assert ("grouped_matmul_tpu" in text) == (runs_layers and bool(config.mixture)), name
