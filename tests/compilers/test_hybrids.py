"""Qwen3.5 with its MTP head, at its real widths and a few layers, as the GPU compiler makes it. Nothing here runs."""

import math

import jax
import pytest

from spectre_jax.config.options import EngineOptions
from spectre_jax.engine.draft_placement import declared_head
from spectre_jax.models.families import parse_config
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.launches import Launches, smallest
from spectre_jax.tools.preflight.rehearsal import cut_short, plan
from spectre_jax.tools.preflight.waits import host_work
from tests.support.configs import FP8, QWEN35_27B, QWEN35_397B

MODELS = {"h100:1": QWEN35_27B, "h200:8": QWEN35_397B | FP8}
LARGE = 1 << 20  # elements

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize("hardware", MODELS)
def test_no_program_with_layers_waits_for_the_host_or_copies_a_state_or_a_weight(hardware):
    config = parse_config(MODELS[hardware])
    options, head = declared_head(EngineOptions(max_running_requests=24), config)
    programs = ProgramSet(*cut_short(plan(config, options, *parse_hardware(hardware), head), layers=1))
    model, drafter = programs.context.model, programs.context.drafter
    held = jax.tree.leaves([(each, each.state_specs(programs.config)) for each in (model, drafter)])
    sizes = {size for each in held if (size := math.prod(each.sharding.shard_shape(each.shape))) >= LARGE}
    chosen = {
        name: each
        for name, each in smallest(programs).items()
        if name in ("forward_short", "compact", "local_extend_short", "local_draft", "local_deepen")
    }
    assert len(chosen) == 5
    for name, lowering in chosen.items():
        lowered = lowering()
        assert host_work(lambda lowered=lowered: lowered).waits == 0, name
        written = [each for each in hlo.device_operations(lowered.compile().as_text()) if each.sizes & sizes]
        assert written, name  # Each updates some state, which only our kernels may do, since they work in place.
        assert [each for each in written if "mosaic_gpu" not in each.rest] == [], name


@pytest.mark.parametrize(("hardware", "attention", "recurrent"), [("h100:1", 13, 14)])
def test_device_operations_of_each_kind_of_layer(hardware, attention, recurrent):
    """A recurrent layer has 2 norms, 4 matmuls, 3 sums of their splits, the MLP's activation and our 4 kernels."""
    launches = Launches.count(parse_config(MODELS[hardware]), EngineOptions(), *parse_hardware(hardware))
    assert 7 <= launches.per_layer <= attention
    assert 7 <= launches.per_recurrent_layer <= recurrent
