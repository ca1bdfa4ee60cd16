"""Qwen3.5, 3.6 and 3.8: most layers have Gated DeltaNet in place of attention, whose output has a gate."""

import dataclasses
from typing import ClassVar

from spectre_jax.config.model import ROPE_SPELLINGS, DeltaNet, Json, ModelConfig, Rope, read_size, text_settings
from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.models.families.common import require
from spectre_jax.models.families.qwen3 import Qwen3

# The sections choose which of an image's three positions feeds each frequency, and in text the three are equal.
_MULTIMODAL_ROPE = ("mrope_section", "mrope_interleaved")
_PARTIAL = "partial_rotary_factor"


class Qwen35(Qwen3):
    architecture = "Qwen3_5ForCausalLM"
    aliases: ClassVar[tuple[str, ...]] = ("Qwen3_5ForConditionalGeneration",)
    weights = Qwen3.weights | {
        "blocks.delta_net.qkvz": ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
        "blocks.delta_net.ba": ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        "blocks.delta_net.conv": ["linear_attn.conv1d.weight"],
        "blocks.delta_net.a_log": ["linear_attn.A_log"],
        "blocks.delta_net.dt_bias": ["linear_attn.dt_bias"],
        "blocks.delta_net.norm": ["linear_attn.norm.weight"],
        "blocks.delta_net.out": ["linear_attn.out_proj"],
    }
    nested_prefix = "model.language_model."
    ignored_prefixes = ("model.visual.",)
    has_mtp = True
    default_head_dim = 256
    default_mtp_layers: ClassVar[int] = 0

    def read_config(self, raw: Json) -> ModelConfig:
        raw = text_settings(raw)
        require("attn_output_gate", raw.get("attn_output_gate"), True)
        if raw.get("output_gate_type") != "swish":  # It is DeltaNet's gate, and these are two names of one function.
            require("output_gate_type", raw.get("output_gate_type"), "silu")
        config = super().read_config(raw | {"layer_types": None})
        mtp_layers = raw.get("mtp_num_hidden_layers")
        mtp_layers = self.default_mtp_layers if mtp_layers is None else mtp_layers
        check_int("config.json's mtp_num_hidden_layers", mtp_layers, 0)
        delta_net = _delta_net(raw, config.num_layers)
        return dataclasses.replace(config, delta_net=delta_net, output_gate=True, norm_offset=1, mtp_layers=mtp_layers)

    def read_rope(self, raw: Json, head_dim: int) -> Rope:
        """Reads it as the RoPE of a smaller head, which is the leading share of this one."""
        plain, shares = raw | {_PARTIAL: None}, [raw.get(_PARTIAL), 0.25]
        for key in reversed(ROPE_SPELLINGS):
            if isinstance(settings := raw.get(key), dict):
                shares.insert(0, settings.get(_PARTIAL))
                plain[key] = {
                    name: each for name, each in settings.items() if name not in (_PARTIAL, *_MULTIMODAL_ROPE)
                }
        share = next(share for share in shares if share is not None)
        check_number(f"config.json's {_PARTIAL}", share, 0, 1)
        size = int(head_dim * share)
        if not size or size % 2:
            raise InputError(f"config.json's {_PARTIAL} must leave an even number of a head's elements, not {size}")
        return super().read_rope(plain, size)


def _delta_net(raw: Json, num_layers: int) -> DeltaNet | None:
    kinds = raw.get("layer_types")
    if kinds is None:
        interval = read_size(raw, "full_attention_interval", 4)
        kinds = ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(num_layers)]
    if not isinstance(kinds, list) or len(kinds) != num_layers:
        raise InputError(f"config.json's layer_types must list its {num_layers} layers (num_hidden_layers)")
    if unknown := [kind for kind in kinds if kind not in ("linear_attention", "full_attention")]:
        raise InputError(f"config.json sets layer_types to {unknown[0]!r}, which is not supported")
    if "full_attention" not in kinds:
        raise InputError("config.json's layer_types has no full_attention layer, which is not supported")
    net = DeltaNet(
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == "linear_attention"),
        key_heads=read_size(raw, "linear_num_key_heads", 16),
        value_heads=read_size(raw, "linear_num_value_heads", 32),
        key_dim=read_size(raw, "linear_key_head_dim", 128),
        value_dim=read_size(raw, "linear_value_head_dim", 128),
        conv_taps=read_size(raw, "linear_conv_kernel_dim", 4),
    )
    check_int("config.json's linear_conv_kernel_dim", net.conv_taps, 2)
    if net.value_heads % net.key_heads:
        raise InputError(
            f"config.json's linear_num_key_heads ({net.key_heads}) must divide its {net.value_heads} value heads"
        )
    return net if net.layers else None
