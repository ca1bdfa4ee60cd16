"""Qwen3.5-MoE: Qwen3.5 with experts in every layer, beside a shared one that has a gate of its own."""

import dataclasses
from typing import ClassVar

from spectre_jax.config.model import Json, ModelConfig, read_size, text_settings
from spectre_jax.models.families.qwen3_5 import Qwen35
from spectre_jax.models.families.qwen3_moe import Qwen3Moe, read_mixture


class Qwen35Moe(Qwen35):
    architecture = "Qwen3_5MoeForCausalLM"
    aliases: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForConditionalGeneration",)
    weights = (Qwen3Moe.weights | Qwen35.weights) | {
        "blocks.experts.shared.gate_up": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        "blocks.experts.shared.down": ["mlp.shared_expert.down_proj"],
        "blocks.experts.shared.gate": ["mlp.shared_expert_gate.weight"],
    }

    def read_config(self, raw: Json) -> ModelConfig:
        raw = self.with_mixture_keys(text_settings(raw))
        config = super().read_config(raw)
        shared_width, mixture = read_size(raw, "shared_expert_intermediate_size"), read_mixture(raw, config.num_layers)
        return dataclasses.replace(config, mixture=mixture and dataclasses.replace(mixture, shared_width=shared_width))

    def with_mixture_keys(self, raw: Json) -> Json:
        """Fixes the keys that this family doesn't read. It has no dense layer, and always renormalises."""
        fixed = {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}
        return raw | fixed | {"intermediate_size": read_size(raw, "moe_intermediate_size")}
