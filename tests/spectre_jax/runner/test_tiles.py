"""How often attention reads a request's context on a GPU: once for each tile. The programs are only traced."""

import dataclasses
import math
from unittest import mock

import pytest

from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.options import EngineOptions
from spectre_jax.layers import attention
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.runner.sizing import choose_scheduler_config
from tests.support.configs import QWEN3_32B
from tests.support.gpu import CARDS


@pytest.mark.gpu_kernel
@pytest.mark.parametrize(("nodes", "sequences", "reads"), [(32, 1, 1), (256, 1, 8), (256, 16, 1), (256, 64, 1)])
def test_tiles_follow_the_count_of_sequences(nodes, sequences, reads):
    config = parse_config(QWEN3_32B | dict(num_hidden_layers=1, num_attention_heads=32))  # Qwen3-8B's heads
    options = EngineOptions(drafter="any:1")
    runtime = dataclasses.replace(
        runtime_config_for(options, abstract_mesh(1), "gpu"), attention=Backend("gpu", card=CARDS["wgmma"])
    )
    model = Decoder(config, runtime)
    programs = ProgramSet(model, choose_scheduler_config(model, options, 79e9))
    (forward,) = programs.pass_for(nodes, sequences)
    with mock.patch.object(attention, "make_tiles", wraps=attention.make_tiles) as make_tiles:
        programs.lowerings[forward.name, nodes].trace()
    batch, tile_size = make_tiles.call_args.args
    assert len(batch.node_counts) >= sequences
    assert math.ceil(nodes / sequences / tile_size) == reads
