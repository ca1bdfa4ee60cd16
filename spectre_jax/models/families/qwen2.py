"""Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values, and on nothing else."""

import dataclasses

from spectre_jax.config.model import Json, ModelConfig
from spectre_jax.models.families.common import Family
from spectre_jax.models.families.llama import Llama


class Qwen2(Family):
    architecture = "Qwen2ForCausalLM"
    weights = Llama.weights
    has_window_switch = True

    def read_config(self, raw: Json) -> ModelConfig:
        return dataclasses.replace(super().read_config(raw), qkv_bias=True, out_bias=False)
