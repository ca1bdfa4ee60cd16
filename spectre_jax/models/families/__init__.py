"""The families of models that we serve, one in each file. A file is found by being here, and must not import JAX.

To add a family, subclass `common.Family` or the nearest existing family, as `qwen3.py` does.
"""

import functools
import importlib
import pkgutil

from spectre_jax.config.model import Json, ModelConfig, architecture, is_head, text_settings
from spectre_jax.core.errors import InputError
from spectre_jax.models.families.common import REGISTERED, Family


def family_named(name: str) -> Family:
    """Returns the family of an architecture such as "LlamaForCausalLM", or raises InputError."""
    families = _families()
    if name not in families:
        raise InputError(f"unsupported architecture {name}; supported are {', '.join(sorted(families))}")
    return families[name]


def parse_config(raw: Json) -> ModelConfig:
    """Reads a model's config.json. Raises InputError, naming the field, for anything that we would compute wrongly."""
    name = architecture(raw)
    if is_head(raw):
        raise InputError(
            f"this is a draft head ({name}), which cannot run alone: "
            "pass it as --draft-model, and the model that it was trained for as --model"
        )
    family = family_named(name)
    config = family.read_config(raw)
    family.check_whole_model(text_settings(raw), config)
    return config


@functools.cache
def _families() -> dict[str, Family]:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return REGISTERED
