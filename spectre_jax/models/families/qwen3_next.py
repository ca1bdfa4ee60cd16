"""Qwen3-Next: Qwen3.5-MoE's forerunner. It stores DeltaNet's matrices fused by key head, and may have dense layers."""

from spectre_jax.config.model import Json
from spectre_jax.models.families.qwen3_5_moe import Qwen35Moe


class Qwen3Next(Qwen35Moe):
    architecture = "Qwen3NextForCausalLM"
    weights = Qwen35Moe.weights | {
        "blocks.delta_net.qkvz": ["linear_attn.in_proj_qkvz"],
        "blocks.delta_net.ba": ["linear_attn.in_proj_ba"],
    }
    default_mtp_layers = 1  # Its config.json doesn't mention its head.

    def with_mixture_keys(self, raw: Json) -> Json:
        return {"norm_topk_prob": True} | raw
