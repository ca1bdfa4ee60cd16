"""A real drafter's layer, as the GPU compiler makes it."""

import jax
import jax.numpy as jnp

from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.models.families import parse_config
from spectre_jax.parallel.mesh import sharding
from spectre_jax.tools.preflight import hlo
from spectre_jax.tools.preflight.hardware import parse_hardware
from spectre_jax.tools.preflight.rehearsal import cut_short, plan
from tests.support.configs import QWEN3_06B, QWEN3_235B


def test_small_drafter_on_8_h100s_has_one_all_reduce_a_layer():
    whole = plan(parse_config(QWEN3_235B), EngineOptions(), *parse_hardware("h100:8"), parse_config(QWEN3_06B))
    model = cut_short(whole, layers=3).drafter.model
    tokens = jax.ShapeDtypeStruct((8,), jnp.int32, sharding=sharding(model.runtime.mesh))
    text = prompt_logits.lower(model, tokens).compile().as_text()
    reduced = [each for each in hlo.instructions(text) if each.op in ("all-reduce", "all-reduce-start")]
    assert len(reduced) == 3 + 1  # The embedding has one too.
