"""RoPE's frequencies, from a config in any of its spellings."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from spectre_jax.core.errors import InputError, check_number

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
