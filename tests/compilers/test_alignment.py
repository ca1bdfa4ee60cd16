"""Mosaic GPU refuses, at run time, an input that isn't aligned to 256 bytes.

XLA hands a kernel the address of a slice instead of copying it, whatever the slice's offset.
"""

import re

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.families import parse_config
from spectre_jax.runner.programs.program_set import ProgramSet
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.rehearsal import plan
from tests.support.configs import QWEN3_06B


def test_the_slices_of_a_steps_inputs_that_reach_a_kernel_are_aligned_on_an_h100():
    model, sizes, _ = plan(
        parse_config(QWEN3_06B | {"num_hidden_layers": 1}), EngineOptions(), *parse_hardware("h100:1")
    )
    text = ProgramSet(model, sizes).lowerings["forward", 160]().compile().as_text()
    assert "tree_attention_hopper" in text
    starts = [
        int(found[1])
        for each in hlo.instructions(text)
        if each.op == "slice"
        and each.result.startswith("s32")
        and (found := re.search(r"slice=\{\[(\d+):(\d+)\]\}", each.rest))
        if int(found[2]) - int(found[1]) == sizes.max_running * sizes.pages_per_sequence
    ]
    assert starts  # of the page table
    assert not [start for start in starts if 4 * start % 256]
