"""What a family declares, and the part of config.json that all families read alike."""

from typing import ClassVar

from spectre_jax.config.model import Json, ModelConfig, Quantization, Rope, read_size
from spectre_jax.core.errors import InputError, check_number

Weights = dict[str, list[str]]

REGISTERED: dict[str, "Family"] = {}  # by architecture

# The only value that the decoder implements for each of these keys.
_IMPLEMENTED = {
    "hidden_act": "silu",
    "use_sliding_window": False,
    "rope_is_neox_style": True,
    "is_causal": True,
    "dual_chunk_attention_config": None,
}


class Family:
    """A Hugging Face architecture that the decoder can run. Defining a subclass registers it.

    `weights` maps each module of the decoder to the checkpoint's modules that fill it. Names have no ".weight" or
    ".bias", unless they fill a bare parameter. Those of a block are relative to its layer, which is the "blocks" entry
    followed by the layer's number.
    """

    architecture: ClassVar[str]  # as in config.json's `architectures`
    aliases: ClassVar[tuple[str, ...]] = ()  # architectures that wrap it, as with a vision tower
    weights: ClassVar[Weights]
    nested_prefix: ClassVar[str] = "model."  # what such a wrapper's tensors have in place of "model."
    ignored_prefixes: ClassVar[tuple[str, ...]] = ()  # of the wrapper's own tensors
    has_mtp: ClassVar[bool] = False  # whether its checkpoints may hold a multi-token prediction head
    default_head_dim: ClassVar[int | None] = None  # None divides the hidden size among the heads.
    has_window_switch: ClassVar[bool] = False  # whether `sliding_window` means nothing without `use_sliding_window`

    def __init_subclass__(cls) -> None:
        assert cls.architecture not in REGISTERED, f"{cls.__name__} needs an architecture of its own"
        REGISTERED.update(dict.fromkeys((cls.architecture, *vars(cls).get("aliases", ())), cls()))

    def read_config(self, raw: Json) -> ModelConfig:
        """Reads the layers of a model or of a draft head. A family that departs from them overrides this."""
        for key, implemented in _IMPLEMENTED.items():
            require(key, raw.get(key), implemented)
        layer_types = raw.get("layer_types")
        for kind in layer_types if isinstance(layer_types, list) else [layer_types]:
            require("layer_types", kind, "full_attention")

        heads, eps = read_size(raw, "num_attention_heads"), raw.get("rms_norm_eps", 1e-6)
        kv_heads = read_size(raw, "num_key_value_heads", heads)
        head_dim = read_size(raw, "head_dim", self.default_head_dim or read_size(raw, "hidden_size") // heads)
        check_number("config.json's rms_norm_eps", eps, 0, 1)
        if head_dim % 2:
            raise InputError(f"config.json's head_dim must be even, not {head_dim}")
        if heads % kv_heads:
            raise InputError(f"config.json's num_key_value_heads ({kv_heads}) must divide its {heads} heads")
        return ModelConfig(
            architecture=self.architecture,
            vocab_size=read_size(raw, "vocab_size"),
            hidden_size=read_size(raw, "hidden_size"),
            intermediate_size=read_size(raw, "intermediate_size"),
            num_layers=read_size(raw, "num_hidden_layers"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            rms_norm_eps=float(eps),
            rope=self.read_rope(raw, head_dim),
            tied_embeddings=bool(raw.get("tie_word_embeddings")),
            qkv_bias=bool(raw.get("attention_bias")),
            out_bias=bool(raw.get("attention_bias")),
            mlp_bias=False,
            qk_norm="blocks.attention.q_norm" in self.weights,
            mixture=None,
            quantization=Quantization.from_json(raw),
        )

    def read_rope(self, raw: Json, head_dim: int) -> Rope:
        return Rope.from_json(raw, head_dim, read_size(raw, "max_position_embeddings"))

    def check_whole_model(self, raw: Json, config: ModelConfig) -> None:
        """Refuses keys that change a model's output in `transformers`, SGLang or vLLM. Draft heads read their own."""
        require("final_logit_softcapping", raw.get("final_logit_softcapping"), 0)
        require("logit_scale", raw.get("logit_scale"), 1)
        if raw.get("layer_types"):  # It overrules either kind of window.
            return
        is_off = self.has_window_switch or raw.get("use_sliding_window") is False
        for key in ["attention_chunk_size"] if is_off else ["attention_chunk_size", "sliding_window"]:
            if raw.get(key) and read_size(raw, key) < config.max_positions:
                require(key, raw[key], None)


def require(key: str, value: object, implemented: object) -> None:
    """Raises InputError if config.json gives this key another value than the one that is implemented."""
    if value not in (None, implemented):
        raise InputError(f"config.json sets {key} to {value!r}, which is not supported")
