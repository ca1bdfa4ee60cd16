"""Llama, whose table of weights the other families extend."""

import dataclasses
from typing import ClassVar

from spectre_jax.config.model import Json, ModelConfig
from spectre_jax.models.families.common import Family, Weights


class Llama(Family):
    architecture = "LlamaForCausalLM"
    weights: ClassVar[Weights] = {
        "embedding": ["model.embed_tokens"],
        "blocks": ["model.layers"],
        "blocks.attention_norm": ["input_layernorm"],
        "blocks.attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "blocks.attention.out": ["self_attn.o_proj"],
        "blocks.mlp_norm": ["post_attention_layernorm"],
        "blocks.mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "blocks.mlp.down": ["mlp.down_proj"],
        "norm": ["model.norm"],
        "head": ["lm_head"],
    }

    def read_config(self, raw: Json) -> ModelConfig:
        return dataclasses.replace(super().read_config(raw), mlp_bias=bool(raw.get("mlp_bias")))
