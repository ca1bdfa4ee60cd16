"""How a checkpoint's projections are stored in 8 bits. Embeddings, the head, routers, norms and biases never are."""

import dataclasses
from typing import Any, Self

from spectre_jax.core.errors import InputError, check_int

INT8_METHOD = "spectre-int8"
_DTYPES = {"fp8": "float8_e4m3fn", INT8_METHOD: "int8"}
FOREIGN_ADVICE = "use the model's original release or its FP8 one; --quantization int8 makes either as small as FP8"
MODELOPT_FILE = "hf_quant_config.json"  # In its older exports, config.json does not mention the format.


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
