"""A model's architecture, read from a Hugging Face config.json."""

import dataclasses
import functools
import math
from typing import Any, Self

from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.core.quantization import Quantization
from spectre_jax.core.rope import Rope


@dataclasses.dataclass(frozen=True)
class Family:
    """How a family departs from Llama. A bias is always on (True), off (False), or set by the named key."""

    qkv_bias: bool | str = "attention_bias"
    out_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    qk_norm: bool = False
    head_dim: int | None = None  # where the config gives none; None divides the hidden size
    experts: bool = False


FAMILIES = {
    "LlamaForCausalLM": Family(mlp_bias="mlp_bias"),
    "Qwen2ForCausalLM": Family(qkv_bias=True, out_bias=False),
    "Qwen3ForCausalLM": Family(qk_norm=True, head_dim=128),
    "Qwen3MoeForCausalLM": Family(qk_norm=True, experts=True),
}


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The experts that stand in for the MLP in `layers`."""

    layers: tuple[int, ...]
    num_experts: int
    per_token: int
    width: int
    normalise: bool  # whether the chosen experts' weights are scaled to add up to 1


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rms_norm_eps: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    mixture: Mixture | None
    quantization: Quantization | None

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def scale_block(self) -> int:
        """Columns that share a scale in memory: as many of a stored block's as divide every head and matrix."""
        widths = [self.mixture.width] if self.mixture else []
        if not self.mixture or len(self.mixture.layers) < self.num_layers:
            widths.append(self.intermediate_size)
        return (
            math.gcd(self.quantization.block[1], self.hidden_size, self.head_dim, *widths) if self.quantization else 1
        )

    def quantized(self, method: str | None) -> Self:
        """This model as `--quantization` would have it."""
        stored = self.quantization.dtype if self.quantization else None
        if method == "fp8" and stored != "float8_e4m3fn":
            raise InputError("quantization fp8 needs a checkpoint that is FP8 already; int8 takes any")
        if method != "int8" or stored == "int8":
            return self
        widest = dataclasses.replace(self, quantization=Quantization("int8", (1, 128)))
        return dataclasses.replace(self, quantization=Quantization("int8", (1, widest.scale_block)))

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Self:
        """Raises InputError, naming the field, for anything that we would compute wrongly."""
        if is_head(raw):
            raise InputError(
                f"this is a draft head ({architecture(raw)}), which cannot run alone: "
                "pass it as --draft-model, and the model that it was trained for as --model"
            )
        config = cls.of_family(raw)
        _refuse_outside_heads(raw, config.max_positions)
        return config

    @classmethod
    def of_family(cls, raw: dict[str, Any]) -> Self:
        """The layers that `raw` describes, whether they are a model's or a draft head's."""
        family = _family(raw)
        _refuse_unimplemented(raw)
        size = functools.partial(_size, raw)

        def switch(setting: bool | str) -> bool:
            return bool(raw.get(setting)) if isinstance(setting, str) else setting

        heads, eps = size("num_attention_heads"), raw.get("rms_norm_eps", 1e-6)
        kv_heads = size("num_key_value_heads", heads)
        head_dim = size("head_dim", family.head_dim or size("hidden_size") // heads)
        check_number("config.json's rms_norm_eps", eps, 0, 1)
        if head_dim % 2:
            raise InputError(f"config.json's head_dim must be even, not {head_dim}")
        if heads % kv_heads:
            raise InputError(f"config.json's num_key_value_heads ({kv_heads}) must divide its {heads} heads")
        return cls(
            vocab_size=size("vocab_size"),
            hidden_size=size("hidden_size"),
            intermediate_size=size("intermediate_size"),
            num_layers=size("num_hidden_layers"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            rms_norm_eps=float(eps),
            rope=Rope.from_json(raw, head_dim, size("max_position_embeddings")),
            tied_embeddings=switch("tie_word_embeddings"),
            qkv_bias=switch(family.qkv_bias),
            out_bias=switch(family.out_bias),
            mlp_bias=switch(family.mlp_bias),
            qk_norm=family.qk_norm,
            mixture=_mixture(raw) if family.experts else None,
            quantization=Quantization.from_json(raw),
        )


def _size(raw: dict[str, Any], key: str, default: int | None = None) -> int:
    value = default if raw.get(key) is None else raw[key]
    check_int(f"config.json's {key}", value, 1)
    return int(value or 0)


def _mixture(raw: dict[str, Any]) -> Mixture | None:
    experts = _size(raw, "num_experts", raw.get("num_local_experts"))
    per_token, step = _size(raw, "num_experts_per_tok"), _size(raw, "decoder_sparse_step", 1)
    check_int("config.json's num_experts_per_tok", per_token, 1, experts)
    dense = raw.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise InputError(f"config.json's mlp_only_layers must be a list, not {dense!r}")
    layers = tuple(layer for layer in range(step - 1, _size(raw, "num_hidden_layers"), step) if layer not in dense)
    width = _size(raw, "moe_intermediate_size")
    return Mixture(layers, experts, per_token, width, bool(raw.get("norm_topk_prob"))) if layers else None


def architecture(raw: dict[str, Any]) -> str:
    names = raw.get("architectures") or [f"{str(raw.get('model_type', 'unnamed')).title().replace('_', '')}ForCausalLM"]
    return str(names[0] if isinstance(names, list) else names)


def is_head(raw: dict[str, Any]) -> bool:
    """Whether a config.json is a draft head's, be it of a kind that we run or not."""
    named = any(method in architecture(raw).lower() for method in ("eagle", "dflash", "dspark"))
    return named or bool(raw.keys() & {"speculators_model_type", "dflash_config", "draft_vocab_size"})


def _family(raw: dict[str, Any]) -> Family:
    name = architecture(raw)
    if name not in FAMILIES:
        raise InputError(f"unsupported architecture {name}; supported are {', '.join(FAMILIES)}")
    return FAMILIES[name]


def _refuse_unimplemented(raw: dict[str, Any]) -> None:
    layer_types = raw.get("layer_types") if isinstance(raw.get("layer_types"), list) else [raw.get("layer_types")]
    for field, value, implemented in (
        ("hidden_act", raw.get("hidden_act"), "silu"),
        ("use_sliding_window", raw.get("use_sliding_window"), False),
        ("rope_is_neox_style", raw.get("rope_is_neox_style"), True),
        ("is_causal", raw.get("is_causal"), True),
        ("dual_chunk_attention_config", raw.get("dual_chunk_attention_config"), None),
        *(("layer_types", kind, "full_attention") for kind in layer_types or ()),
    ):
        if value not in (None, implemented):
            raise _unsupported(field, value)


def _refuse_outside_heads(raw: dict[str, Any], max_positions: int) -> None:
    """These keys change a model's output in `transformers`, SGLang or vLLM. A draft head's layout reads its own."""
    for field, neutral in (("final_logit_softcapping", 0), ("logit_scale", 1)):
        if raw.get(field) not in (None, neutral):
            raise _unsupported(field, raw[field])
    # Qwen's configs name a window that only use_sliding_window turns on, and layer_types overrules either key.
    has_switch = architecture(raw).startswith("Qwen") or raw.get("use_sliding_window") is False
    for field in ("attention_chunk_size",) if has_switch else ("attention_chunk_size", "sliding_window"):
        if raw.get(field) and not raw.get("layer_types") and _size(raw, field) < max_positions:
            raise _unsupported(field, raw[field])


def _unsupported(field: str, value: object) -> InputError:
    return InputError(f"config.json sets {field} to {value!r}, which is not supported")
