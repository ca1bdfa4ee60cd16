"""A model's sizes, RoPE and quantization. Its family, in `models/families`, reads them from config.json."""

import dataclasses
import math
import re
from typing import Any, Self

import numpy as np

from spectre_jax.core.errors import InputError, check_int, check_number

Json = dict[str, Any]

INT8_METHOD = "spectre-int8"
_DTYPES = {"fp8": "float8_e4m3fn", INT8_METHOD: "int8"}
SPARABLE = ("blocks.attention", "blocks.delta_net", "blocks.experts.shared")  # parts of the decoder
FOREIGN_ADVICE = "use the model's original release or its FP8 one; --quantization int8 makes either as small as FP8"
MODELOPT_FILE = "hf_quant_config.json"  # Older ModelOpt exports name their format only here.

ROPE_SPELLINGS = ("rope_scaling", "rope_parameters")  # If both are given, the first counts.
# The RoPE settings that each rope_type accepts.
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
    """How a model's 8-bit weights are stored. A weight is its stored value times the scale of its block."""

    dtype: str
    block: tuple[int, int]  # rows and columns
    spared: tuple[str, ...] = ()  # those of `SPARABLE` whose matrices the checkpoint leaves as they were

    @classmethod
    def from_json(cls, raw: Json) -> Self | None:
        """Reads a whole config.json, and returns None if the model is not quantized."""
        older = raw.get("compression_config")  # compressed-tensors' old key. Unquantized models may have it too.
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
    """RoPE's frequencies after scaling. Each kind of scaling slows a different share of them to stretch the context."""

    frequencies: tuple[float, ...]  # in radians a position, for each pair of a head's leading elements
    amplitude: float  # of the cosines and sines
    max_positions: int

    @classmethod
    def from_json(cls, raw: Json, head_dim: int, max_positions: int) -> Self:
        kind, settings = _rope_settings(raw)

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
            # The indices of the pairs that make beta_fast and beta_slow turns.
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


def _rope_settings(raw: Json) -> tuple[str, Json]:
    """Returns the rope_type and its settings, from whichever of its two spellings the config uses."""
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
class Mixture:
    """The experts that stand in for the MLP in `layers`."""

    layers: tuple[int, ...]
    num_experts: int
    per_token: int
    width: int
    normalise: bool  # whether the chosen experts' weights are scaled to add up to 1
    shared_width: int = 0  # of an expert that every token takes, with a weight from a gate of its own


@dataclasses.dataclass(frozen=True)
class DeltaNet:
    """The Gated DeltaNet mixers that stand in for attention in `layers`."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """What the decoder is built from. Its `repr` keys the program cache, so it holds only plain values."""

    architecture: str  # names its family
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
    delta_net: DeltaNet | None = None
    output_gate: bool = False  # whether attention's output is multiplied by a sigmoid, projected beside the queries
    norm_offset: int = 0  # added to every stored weight of an RMSNorm. Such norms are wholly float32.
    mtp_layers: int = 0  # of the draft head that the checkpoint should hold beside the model

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def attention_layers(self) -> int:
        return self.num_layers - (len(self.delta_net.layers) if self.delta_net else 0)

    @property
    def scale_block(self) -> int:
        """Returns how many columns share a scale in memory: as many of a stored block's as divide every width."""
        if not self.quantization:
            return 1
        widths = [self.mixture.width, self.mixture.shared_width] if self.mixture else []
        if net := self.delta_net:
            widths.append(net.value_heads // net.key_heads * net.value_dim)
        if not self.mixture or len(self.mixture.layers) < self.num_layers:
            widths.append(self.intermediate_size)
        return math.gcd(self.quantization.block[1], self.hidden_size, self.head_dim, *widths)

    @property
    def mtp_block(self) -> Self:
        """Returns the config of an MTP head's layer: attention, and then experts if the model has any."""
        mixture = self.mixture and dataclasses.replace(self.mixture, layers=(0,))
        return dataclasses.replace(self, num_layers=1, mixture=mixture, delta_net=None, mtp_layers=0)

    def at(self, part: str) -> Self:
        """Returns the config for the matrices of a part of the decoder, such as "blocks.attention"."""
        is_spared = self.quantization and part.startswith(self.quantization.spared)
        return dataclasses.replace(self, quantization=None) if is_spared else self

    def quantized(self, method: str | None) -> Self:
        """Returns this config as `--quantization` changes it."""
        stored = self.quantization.dtype if self.quantization else None
        if method == "fp8" and stored != "float8_e4m3fn":
            raise InputError("quantization fp8 needs a checkpoint that is FP8 already; int8 takes any")
        if method != "int8" or stored == "int8":
            return self
        widest = dataclasses.replace(self, quantization=Quantization("int8", (1, 128)))
        return dataclasses.replace(self, quantization=Quantization("int8", (1, widest.scale_block)))


def read_size(raw: Json, key: str, default: int | None = None) -> int:
    """Returns a positive integer of config.json, or raises InputError. A null counts as missing."""
    value = default if raw.get(key) is None else raw[key]
    check_int(f"config.json's {key}", value, 1)
    return int(value or 0)


def text_settings(raw: Json) -> Json:
    """Returns config.json with the language model's keys at the top, where a multimodal one nests them."""
    nested = raw.get("text_config")
    if nested is None:
        return raw
    if not isinstance(nested, dict):
        raise InputError(f"config.json's text_config must be an object, not {nested!r}")
    outer = {key: value for key, value in raw.items() if key != "text_config" and value is not None}
    whole_model = {key: outer[key] for key in ("tie_word_embeddings", "quantization_config") if key in outer}
    return outer | nested | whole_model


def architecture(raw: Json) -> str:
    model_type = str(raw.get("model_type", "unnamed")).removesuffix("_text")
    names = raw.get("architectures") or [re.sub(r"_(?!\d)", "", model_type.title()) + "ForCausalLM"]
    return str(names[0] if isinstance(names, list) else names)


def is_head(raw: Json) -> bool:
    """Tells whether a config.json is a draft head's, including kinds that we can't run."""
    named = any(method in architecture(raw).lower() for method in ("eagle", "dflash", "dspark"))
    return named or bool(raw.keys() & {"speculators_model_type", "dflash_config", "draft_vocab_size"})
