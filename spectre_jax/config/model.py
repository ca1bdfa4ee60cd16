"""A model's architecture, RoPE and quantization, read from a Hugging Face config.json."""

import dataclasses
import functools
import math
from typing import Any, Self

import numpy as np

from spectre_jax.core.errors import InputError, check_int, check_number

INT8_METHOD = "spectre-int8"
_DTYPES = {"fp8": "float8_e4m3fn", INT8_METHOD: "int8"}
FOREIGN_ADVICE = "use the model's original release or its FP8 one; --quantization int8 makes either as small as FP8"
MODELOPT_FILE = "hf_quant_config.json"  # In its older exports, config.json does not mention the format.

_ANY_TYPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_SCALED = _ANY_TYPE | {"factor", "original_max_position_embeddings"}
_KEYS = {
    "default": _SCALED,
    "linear": _SCALED,
    "llama3": _SCALED | {"low_freq_factor", "high_freq_factor"},
    "yarn": _SCALED
    | {"attention_factor", "attn_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"}
    | {"truncate", "finetuned"},
}


@dataclasses.dataclass(frozen=True)
class Quantization:
    """A weight is its stored value times the scale of its block."""

    dtype: str
    block: tuple[int, int]  # rows and columns

    @classmethod
    def from_json(cls, raw: dict[str, Any]) -> Self | None:
        """Takes all of config.json."""
        older = raw.get("compression_config")  # compressed-tensors' first key, which dense models may have too
        if isinstance(older, dict) and older.get("config_groups"):
            raise InputError(f"config.json asks for compressed-tensors, which is not supported: {FOREIGN_ADVICE}")
        settings = raw.get("quantization_config")
        if not settings:
            return None
        if not isinstance(settings, dict):
            raise InputError(f"config.json's quantization_config must be an object, not {settings!r}")
        method = str(settings.get("quant_method", "an unnamed method"))
        if "quant_algo" in settings or method.startswith("modelopt"):
            algorithm = settings.get("quant_algo", "quantization")
            raise InputError(f"config.json asks for ModelOpt's {algorithm}, which is not supported: {FOREIGN_ADVICE}")
        if method not in _DTYPES:
            raise InputError(
                f"config.json's quant_method is {method!r}, and {method.upper()} is not supported: {FOREIGN_ADVICE}"
            )
        for key, implemented in (("fmt", "e4m3"), ("activation_scheme", "dynamic")):
            if settings.get(key) not in (None, implemented):
                raise InputError(
                    f"config.json's quantization_config sets {key} to {settings[key]!r}, not {implemented}"
                )
        block = settings.get("weight_block_size")
        if not isinstance(block, list) or len(block) != 2:
            raise InputError(f"config.json's weight_block_size must be two sizes, not {block!r}: FP8 needs blocks")
        for side in block:
            check_int("config.json's weight_block_size", side, 1)
        return cls(_DTYPES[method], (block[0], block[1]))


@dataclasses.dataclass(frozen=True)
class Rope:
    """Each kind of scaling slows some of the frequencies by a factor, to stretch the context. They differ in which."""

    frequencies: tuple[float, ...]  # in radians a position, for each pair of a head's elements
    amplitude: float  # of the cosines and sines
    max_positions: int

    @classmethod
    def from_json(cls, raw: dict[str, Any], head_dim: int, max_positions: int) -> Self:
        kind, settings = _settings(raw)

        def number(key: str, default: float | None = None, low: float = 1e-6) -> float:
            value = default if settings.get(key) is None else settings[key]
            check_number(f"config.json's RoPE setting {key}", value, low, 1e30)
            return float(value or 0)

        theta = number("rope_theta", raw.get("rope_theta", 10_000), low=1.001)
        frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
        if kind == "default":
            return cls(tuple(frequencies.tolist()), 1.0, max_positions)

        original = number("original_max_position_embeddings", max_positions)
        factor = number("factor", max_positions / original if kind == "yarn" and "factor" in settings else None, low=1)
        turns = original * frequencies / (2 * math.pi)  # that each pair makes in the original context
        slowed, amplitude = np.ones_like(frequencies), 1.0
        if kind == "llama3":
            low, high = number("low_freq_factor"), number("high_freq_factor")
            slowed = np.clip((high - turns) / max(high - low, 1e-9), 0, 1)
        elif kind == "yarn":
            # Where, among the pairs, the turns fall to each beta.
            first, last = (
                head_dim * math.log(turns[0] / beta) / (2 * math.log(theta))
                for beta in (number("beta_fast", 32), number("beta_slow", 1))
            )
            if settings.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            slowed = np.clip((np.arange(len(frequencies)) - first) / (last - first or 0.001), 0, 1)
            both = settings.get("mscale") and settings.get("mscale_all_dim")
            above, below = (number("mscale"), number("mscale_all_dim")) if both else (1, 0)
            growth = 0.1 * math.log(factor)
            amplitude = number("attention_factor", (1 + growth * above) / (1 + growth * below))
            amplitude *= number("attn_factor", 1)  # As in SGLang. `transformers` ignores this key.
        # Qwen has users turn YaRN on without raising max_position_embeddings. Llama 3 states its own limit.
        reach = max_positions if kind == "llama3" else max(max_positions, int(original * factor))
        return cls(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), amplitude, reach)


def _settings(raw: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    old, new = raw.get("rope_scaling") or {}, raw.get("rope_parameters") or {}
    if not isinstance(old, dict) or not isinstance(new, dict):
        raise InputError("config.json's rope_scaling and rope_parameters must be objects")
    if old and "rope_theta" in new and new["rope_theta"] != old.get("rope_theta", raw.get("rope_theta")):
        # `transformers` would drop the new one's theta without a word.
        raise InputError("config.json has both rope_scaling and rope_parameters, and they differ in rope_theta")
    settings = old or new
    kind = settings.get("rope_type") or settings.get("type") or "default"
    if not isinstance(kind, str) or kind not in _KEYS:
        raise InputError(f"config.json sets rope_type to {kind!r}, which is not supported; {', '.join(_KEYS)} are")
    if not settings.keys() & {"rope_type", "type"} and settings.get("factor") not in (None, 1):
        raise InputError("config.json's RoPE setting has a factor but no rope_type, such as yarn")
    if unknown := [key for key, value in settings.items() if key not in _KEYS[kind] and value is not None]:
        raise InputError(f"config.json's RoPE setting {unknown[0]} is not supported with rope_type {kind}")
    if (partial := settings.get("partial_rotary_factor", raw.get("partial_rotary_factor"))) not in (None, 1):
        raise InputError(f"config.json sets partial_rotary_factor to {partial!r}, which is not supported")
    if "original_max_position_embeddings" in raw:
        settings = settings | {"original_max_position_embeddings": raw["original_max_position_embeddings"]}
    return kind, settings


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
