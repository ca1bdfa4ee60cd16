"""Corrects an EAGLE-3 head's config where its tensors leave no doubt.

Such a config often starts as a copy of the target's, and the code that trained the head may never have read a key.
"""

import dataclasses

from spectre_jax.core.errors import InputError
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.weights.stored import Tensors

_LAYER = "layers.0."
_LATER_LAYERS = ("layers.1.", "midlayer.1.")


def with_stored_sizes(config: HeadConfig, tensors: Tensors, name: str) -> HeadConfig:
    """Takes the MLP's width, the draft vocabulary and the biases from the tensors.

    A size is taken only if all the tensors that have it agree, so a damaged file still fails the usual checks.
    """
    if later := [key for key in tensors if key.startswith(_LATER_LAYERS)]:
        raise InputError(f"{name} holds {min(later)}: an EAGLE-3 head with several layers is not supported")
    shapes = {key.removeprefix(_LAYER).removeprefix("midlayer."): tensor.shape for key, tensor in tensors.items()}

    def size(key: str, axis: int = 0) -> int:
        return shapes[key][axis] if len(shapes.get(key, ())) > axis else 0

    def agreed(first: int, *others: int) -> int:
        return first if all(other == first for other in others) else 0

    def has_bias(*modules: str) -> bool:
        return any(f"{module}.bias" in shapes for module in modules)

    vocab = config.layers.vocab_size
    draft_vocab = agreed(size("lm_head.weight"), size("d2t") or vocab)
    width = agreed(size("mlp.gate_proj.weight"), size("mlp.up_proj.weight"), size("mlp.down_proj.weight", 1))
    layers = dataclasses.replace(
        config.layers,
        intermediate_size=width or config.layers.intermediate_size,
        qkv_bias=has_bias("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out_bias=has_bias("self_attn.o_proj"),
        mlp_bias=has_bias("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    )
    draft_vocab = draft_vocab if 0 < draft_vocab <= vocab else config.draft_vocab_size
    return dataclasses.replace(config, layers=layers, draft_vocab_size=draft_vocab)


def corrected_keys(declared: HeadConfig, stored: HeadConfig) -> list[str]:
    """Names the keys of config.json that `with_stored_sizes` has overruled."""

    def by_key(config: HeadConfig) -> dict[str, object]:
        layers = config.layers
        return {
            "intermediate_size": layers.intermediate_size,
            "draft_vocab_size": config.draft_vocab_size,
            "attention_bias": (layers.qkv_bias, layers.out_bias),
            "mlp_bias": layers.mlp_bias,
        }

    return [key for key, value in by_key(declared).items() if value != by_key(stored)[key]]
