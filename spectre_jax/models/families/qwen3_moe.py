"""Qwen3-MoE: Qwen3 with experts in place of the MLP, in some layers or in all."""

import dataclasses

from spectre_jax.config.model import Json, Mixture, ModelConfig, read_size
from spectre_jax.core.errors import InputError, check_int
from spectre_jax.models.families.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    architecture = "Qwen3MoeForCausalLM"
    weights = Qwen3.weights | {
        "blocks.experts.router": ["mlp.gate"],
        "blocks.experts.gate_up": ["mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"],
        "blocks.experts.down": ["mlp.experts.{expert}.down_proj"],
    }
    default_head_dim = None

    def read_config(self, raw: Json) -> ModelConfig:
        config = super().read_config(raw)
        return dataclasses.replace(config, mixture=read_mixture(raw, config.num_layers))


def read_mixture(raw: Json, num_layers: int) -> Mixture | None:
    """Returns None if no layer has experts."""
    experts = read_size(raw, "num_experts", raw.get("num_local_experts"))
    per_token, step = read_size(raw, "num_experts_per_tok"), read_size(raw, "decoder_sparse_step", 1)
    check_int("config.json's num_experts_per_tok", per_token, 1, experts)
    dense = raw.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise InputError(f"config.json's mlp_only_layers must be a list, not {dense!r}")
    layers = tuple(layer for layer in range(step - 1, num_layers, step) if layer not in dense)
    width = read_size(raw, "moe_intermediate_size")
    return Mixture(layers, experts, per_token, width, bool(raw.get("norm_topk_prob"))) if layers else None
