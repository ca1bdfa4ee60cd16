"""Which of a step's launches XLA captures in CUDA graphs, by its own dump."""

import re

import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.rehearsal import plan
from tests.support.configs import QWEN3_32B, QWEN3_235B


def launches(lowering, folder):
    lowering().compile({"xla_dump_to": str(folder)})
    (dump,) = folder.glob("*thunk_sequence_after_thunk_passes.txt")
    return re.findall(r"^(?:\d+: )?(k\w+)", dump.read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("config", "hardware", "collectives"),
    [(QWEN3_32B, "h100:1", False), (QWEN3_235B, "h100:8", True)],
    ids=["32B", "235B"],
)
def test_a_whole_pass_is_one_graph(config, hardware, collectives, tmp_path):
    config = parse_config(config | {"num_hidden_layers": 1})
    options = EngineOptions(cuda_graph_collectives=collectives)
    model, sizes, _ = plan(config, options, *parse_hardware(hardware))
    assert launches(ProgramSet(model, sizes).lowerings["forward", 8], tmp_path) == ["kCommandBuffer"]


def test_sampling_is_one_graph(tmp_path):
    """Outside a graph, the host chooses a branch itself, and for that waits until the forward pass has ended."""
    config = parse_config(QWEN3_32B | {"num_hidden_layers": 1})
    model, sizes, _ = plan(config, EngineOptions(), *parse_hardware("h100:1"))
    assert launches(ProgramSet(model, sizes).lowerings["sample", 8], tmp_path) == ["kCommandBuffer"]
