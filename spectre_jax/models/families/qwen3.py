"""Qwen3: Llama with an RMSNorm on each query head and key head."""

from typing import ClassVar

from spectre_jax.models.families.common import Family
from spectre_jax.models.families.llama import Llama


class Qwen3(Family):
    architecture = "Qwen3ForCausalLM"
    weights = Llama.weights | {
        "blocks.attention.q_norm": ["self_attn.q_norm"],
        "blocks.attention.k_norm": ["self_attn.k_norm"],
    }
    default_head_dim: ClassVar[int | None] = 128
    has_window_switch = True
