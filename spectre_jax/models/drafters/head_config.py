"""A draft head's architecture, read from its config.json in each layout that docs/checkpoints.md lists.

h[i] is the target's residual stream as it enters layer i. The index after its last layer stands for its final,
normed hidden states, which only an MTP head reads.
"""

import dataclasses
from typing import Any, Literal

from spectre_jax.config.model import Json, ModelConfig, architecture
from spectre_jax.core.errors import InputError, check_int, check_number
from spectre_jax.models.families import family_named

Algorithm = Literal["EAGLE3", "DFLASH", "DSPARK", "NEXTN"]
MAX_BLOCK_SIZE = 32  # A block's rows see each other through one 32-bit word of the tree mask.
_MAX_CANDIDATES = 256  # of a DFlash2 depth. Every pair from two depths is scored, so the work goes by its square.

_DFLASH2 = ("DFlash2DraftModel", "dflash2")  # z-lab's architecture, and speculators' type
_DEEPSPEC_EAGLE3 = "Qwen3Eagle3Model"
_ARCHITECTURES: dict[str, Algorithm] = {
    "DFlashDraftModel": "DFLASH",  # z-lab and SpecForge
    "QwenDFlashDraftModel": "DFLASH",  # AngelSlim
    "DFlash2DraftModel": "DFLASH",  # z-lab. SGLang and vLLM have no other algorithm name for it either.
    "Qwen3DSparkModel": "DSPARK",  # DeepSpec
    "DSparkDraftModel": "DSPARK",  # SpecForge
    "LlamaForCausalLMEagle3": "EAGLE3",  # SpecForge and NVIDIA
    _DEEPSPEC_EAGLE3: "EAGLE3",
    "Eagle3LlamaForCausalLM": "EAGLE3",  # AngelSlim
    "LlamaForCausalLM": "EAGLE3",  # EAGLE's own files. Only draft_vocab_size shows that they are heads.
}
_SPECULATORS_TYPES: dict[str, Algorithm] = {
    "dflash": "DFLASH",
    "dflash2": "DFLASH",
    "dspark": "DSPARK",
    "eagle3": "EAGLE3",
}
_SPECULATORS_DEFAULTS: dict[str, Json] = {
    "eagle3": {"draft_vocab_size": 32_000},
    "dflash": {"draft_vocab_size": 32_000, "block_size": 8},
    "dflash2": {
        "draft_vocab_size": 32_000,
        "block_size": 8,
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {
        "draft_vocab_size": 32_000,
        "block_size": 8,
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
# Settings of related methods, which change what a head computes.
_UNSUPPORTED = {
    "attention_value_scale": "a scale on attention's values",
    "shift_label": "Domino",
    "pure_draft_prefix_len": "Domino",
    "parallel_drafting": "P-EAGLE",
    "use_swa": "a window outside layer_types",
    "causal": "a causal block without is_causal",
}


@dataclasses.dataclass(frozen=True)
class LayerMask:
    """What a row sees in one of a head's layers."""

    causal: bool = False  # within a block
    window: int | None = None  # positions, counting the row's own
    anchored: bool = False  # whether the window ends at the block's start, as the speculators library trains


@dataclasses.dataclass(frozen=True)
class HeadConfig:
    algorithm: Algorithm
    layers: ModelConfig  # the head's own. Its vocabulary is the target's.
    masks: tuple[LayerMask, ...]  # one for each layer
    target_hidden_size: int
    target_num_layers: int | None  # None where the layout doesn't record it
    taps: tuple[int, ...] | None  # the indices of h that it reads; None leaves them to the algorithm's default
    draft_vocab_size: int
    own_embedding: bool  # False uses the target's
    own_output_layer: bool

    # DFlash and DSpark.
    block_size: int = 0
    first_row: int = 0  # the first of a block's rows to predict a token: the anchor's own (0), or the next (1)
    mask_token_id: int = 0
    embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    softcap: float | None = None
    markov_rank: int = 0
    has_confidence: bool = False
    confidence_with_markov: bool = False

    # DFlash2.
    conv_taps: int = 0
    conv_groups: int = 0  # of channels, which share the projected part of a kernel
    selector_rank: int = 0
    selector_top_k: int = 0

    # EAGLE-3.
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    norm_output: bool = False

    @property
    def depth(self) -> int:
        """The number of tokens that one block predicts."""
        return self.block_size - self.first_row

    @property
    def num_taps(self) -> int:
        if self.taps is not None:
            return len(self.taps)
        return 3 if self.algorithm == "EAGLE3" else self.layers.num_layers

    @property
    def reduced_vocab(self) -> bool:
        return self.draft_vocab_size < self.layers.vocab_size

    def feature_layers(self, target_layers: int) -> tuple[int, ...]:
        """Returns the indices of h that the head reads, in a target of this depth."""
        if self.taps is not None:
            return self.taps
        if self.algorithm == "EAGLE3":
            return (2, target_layers // 2, target_layers - 3)
        if self.num_taps == 1:
            return (target_layers // 2 + 1,)
        # The outputs of layers spaced evenly from 1 to L - 3.
        return tuple(round(1 + i * (target_layers - 4) / (self.num_taps - 1)) + 1 for i in range(self.num_taps))

    def with_tables(self, *, embedding: bool, output_layer: bool) -> "HeadConfig":
        """Returns this config with its own embedding or output layer where asked, or where the target's won't fit."""
        other_width = self.layers.hidden_size != self.target_hidden_size
        return dataclasses.replace(
            self,
            own_embedding=embedding or other_width,
            own_output_layer=output_layer or other_width or self.reduced_vocab,
        )

    def check_target(self, target: ModelConfig, head_name: str, target_name: str) -> None:
        """Raises InputError, saying what differs, if the head was trained for a target of other sizes."""
        sizes: list[tuple[str, Any, int]] = [
            ("width (hidden_size)", self.target_hidden_size, target.hidden_size),
            ("depth (num_hidden_layers)", self.target_num_layers, target.num_layers),
            ("vocabulary (vocab_size)", self.layers.vocab_size, target.vocab_size),
        ]
        differences = [
            f"a {what} of {wanted}, and {target_name} has {found}"
            for what, wanted, found in sizes
            if wanted not in (None, found)
        ]
        taps = self.feature_layers(target.num_layers)
        if self.target_num_layers in (None, target.num_layers) and not all(0 <= i < target.num_layers for i in taps):
            differences.append(
                f"the inputs of layers {list(taps)}, counted from 0, "
                f"and {target_name} has a depth (num_hidden_layers) of {target.num_layers}"
            )
        if differences:
            raise InputError(f"{head_name} was made for another target: it needs {'; and '.join(differences)}")

    def check_algorithm(self, given: str, head_name: str) -> None:
        """Raises InputError unless `given`, the value of --speculative-algorithm, names this head's kind."""
        # DeepSeek publishes its DFlash heads as DSpark models without the Markov head.
        also_dflash = self.algorithm == "DSPARK" and self.markov_rank == 0
        if given.upper() != self.algorithm and not (also_dflash and given.upper() == "DFLASH"):
            raise InputError(
                f"--speculative-algorithm is {given}, but {head_name} is a head for {self.algorithm}: "
                f"pass {self.algorithm}, or leave the flag out"
            )


def mtp_config(target: ModelConfig) -> HeadConfig:
    """Returns the config of the MTP head that a target's own config declares, or raises InputError."""
    if target.mtp_layers != 1:
        raise InputError(
            f"only an MTP head of one layer is supported, and this model's has {target.mtp_layers} "
            "(mtp_num_hidden_layers): pass --mode plain, or another drafter"
        )
    return HeadConfig(
        algorithm="NEXTN",
        layers=target.mtp_block,
        masks=(LayerMask(),),
        target_hidden_size=target.hidden_size,
        target_num_layers=target.num_layers,
        taps=(target.num_layers,),
        draft_vocab_size=target.vocab_size,
        own_embedding=False,
        own_output_layer=False,
    )


def parse_head_config(raw: Json) -> HeadConfig:
    """Reads a head's config.json. Raises InputError, naming the field, for anything that we would compute wrongly."""
    speculators = "speculators_model_type" in raw
    if speculators:
        kind = str(raw["speculators_model_type"])
        algorithm = _algorithm("speculators_model_type", kind, _SPECULATORS_TYPES)
        layer, settings = _section(raw, "transformer_layer_config"), _SPECULATORS_DEFAULTS[kind] | _given(raw)
    else:
        kind = architecture(raw)
        algorithm = _algorithm("architecture", kind, _ARCHITECTURES)
        layer, settings = raw, _given(raw) | _given(_section(raw, "dflash_config"))
    if (projector := settings.get("projector_type")) is not None:
        algorithm = _algorithm("projector_type", str(projector), {"dspark": "DSPARK"})
    for key, method in _UNSUPPORTED.items():
        if settings.get(key):
            raise InputError(f"config.json sets {key} to {settings[key]!r}: {method} is not supported")

    is_eagle3 = algorithm == "EAGLE3"
    if is_eagle3 and not speculators and kind != _DEEPSPEC_EAGLE3:
        layer = _one_layer(layer)
    layers = _layers(layer, is_qwen3=not is_eagle3 or _is_qwen3_eagle3(layer, kind))
    fields = _eagle3_fields(settings, layers, kind) if is_eagle3 else _block_fields(settings, layers, algorithm, kind)
    config = HeadConfig(
        algorithm=algorithm,
        layers=layers,
        masks=_masks(layer, settings, layers.num_layers, speculators=speculators),
        target_hidden_size=_integer(settings, "target_hidden_size", layers.hidden_size),
        target_num_layers=_integer(settings, "num_target_layers") if "num_target_layers" in settings else None,
        draft_vocab_size=_integer(settings, "draft_vocab_size", layers.vocab_size, high=layers.vocab_size),
        own_embedding=False,
        own_output_layer=False,
        **fields,
    )
    if kind in _DFLASH2:
        config = _with_dflash2_parts(config, settings)
    elif stray := next((key for key in ("conv_kernel_size", "selector_rank") if settings.get(key)), None):
        raise InputError(f"config.json sets {stray}, which a {kind} head doesn't have: only {' or '.join(_DFLASH2)}")
    # Until the tensors are seen, an EAGLE-3 head is taken to have an output layer, as most do.
    return config.with_tables(embedding=False, output_layer=is_eagle3)


def _algorithm(field: str, name: str, known: dict[str, Algorithm]) -> Algorithm:
    if name not in known:
        raise InputError(f"a draft head of {field} {name} is not supported; supported are {', '.join(known)}")
    return known[name]


def _one_layer(layer: Json) -> Json:
    """EAGLE and SpecForge build one layer whatever the config says, so it may still describe the target's."""
    kinds = layer.get("layer_types")
    is_targets = isinstance(kinds, list) and len(kinds) > 1
    return layer | {"num_hidden_layers": 1, "layer_types": ["full_attention"] if is_targets else kinds}


def _is_qwen3_eagle3(layer: Json, kind: str) -> bool:
    """Tells whether an EAGLE-3 head's layer is Qwen3's, and not Llama's. Only speculators goes by `model_type`."""
    if kind not in _SPECULATORS_TYPES:
        return kind == _DEEPSPEC_EAGLE3
    if (model_type := layer.get("model_type", "qwen3")) not in ("llama", "qwen3"):
        raise InputError(f"an EAGLE-3 layer of model_type {model_type!r} is not supported; llama and qwen3 are")
    return bool(model_type == "qwen3")


def _layers(layer: Json, *, is_qwen3: bool) -> ModelConfig:
    """Reads the head's own layers. Its config often starts as a copy of the target's, so some keys are ignored."""
    model_type = layer.get("model_type", "qwen3")
    dropped = ("layer_types", "use_sliding_window", "is_causal", "quantization_config", "tie_word_embeddings")
    kept = {key: value for key, value in _given(layer).items() if key not in dropped}
    if is_qwen3 and model_type != "qwen3":  # Only Qwen3's config has a head size of its own by default.
        kept.setdefault("head_dim", _integer(kept, "hidden_size") // _integer(kept, "num_attention_heads"))
    return family_named("Qwen3ForCausalLM" if is_qwen3 else "LlamaForCausalLM").read_config(kept)


def _masks(layer: Json, settings: Json, count: int, *, speculators: bool) -> tuple[LayerMask, ...]:
    kinds = layer.get("layer_types")
    if kinds is None:  # As `transformers` fills them in.
        full = _integer(_given(layer), "max_window_layers", 28, low=0) if layer.get("use_sliding_window") else count
        kinds = ["full_attention" if index < full else "sliding_attention" for index in range(count)]
    if not isinstance(kinds, list) or len(kinds) != count:
        raise InputError(f"config.json's layer_types must list {count} layers, not {kinds!r}")
    masks = []
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"config.json sets layer_types to {kind!r}, which is not supported")
        sliding = kind == "sliding_attention"
        if sliding and layer.get("use_sliding_window") is False:
            raise InputError("config.json has a sliding_attention layer, but sets use_sliding_window to false")
        window = _integer(layer, "sliding_window") if sliding else None
        if speculators:
            causal = sliding and not _switch(settings, "sliding_window_non_causal")
        else:
            causal = _switch(settings, "is_causal", sliding)
        masks.append(LayerMask(causal, window, anchored=speculators and sliding))
    return tuple(masks)


def _block_fields(settings: Json, layers: ModelConfig, algorithm: Algorithm, kind: str) -> Json:
    taps: tuple[int, ...] | None
    if kind in _SPECULATORS_TYPES:
        taps = _required_taps(settings, "aux_hidden_state_layer_ids", 0)
    else:
        taps = _taps(settings, "target_layer_ids", 1)
    first_row = 0 if _switch(settings, "sample_from_anchor", algorithm == "DSPARK") else 1
    rank = _integer(settings, "markov_rank", 0, low=0) if algorithm == "DSPARK" else 0
    if rank and (kind := str(settings.get("markov_head_type", "vanilla")).lower()) != "vanilla":
        raise InputError(f"config.json sets markov_head_type to {kind!r}, which is not supported; vanilla is")
    # Without the switch, SpecForge has a confidence head whenever its loss has a weight.
    weighted = _number(settings, "confidence_head_alpha", 0) > 0
    has_confidence = algorithm == "DSPARK" and _switch(settings, "enable_confidence_head", weighted)
    with_markov = has_confidence and _switch(settings, "confidence_head_with_markov")
    if with_markov and not rank:
        raise InputError("config.json sets confidence_head_with_markov, which needs a markov_rank above 0")
    return {
        "taps": taps,
        "block_size": _integer(settings, "block_size", 16, low=first_row + 1, high=MAX_BLOCK_SIZE),
        "first_row": first_row,
        "mask_token_id": _integer(settings, "mask_token_id", low=0, high=layers.vocab_size - 1),
        "embedding_scale": _number(settings, "input_embedding_scale", 1),
        "output_multiplier": _number(settings, "output_multiplier", 1),
        "softcap": _number(settings, "final_logit_softcapping", 0) or None,
        "markov_rank": rank,
        "has_confidence": has_confidence,
        "confidence_with_markov": with_markov,
    }


def _with_dflash2_parts(config: HeadConfig, settings: Json) -> HeadConfig:
    hidden, vocab = config.layers.hidden_size, config.layers.vocab_size
    if config.algorithm != "DFLASH":
        raise InputError("config.json sets projector_type for a DFlash2 head, which is not supported")
    if settings.get("no_rope_layers"):
        raise InputError("config.json sets no_rope_layers: a DFlash2 head with layers without RoPE is not supported")
    if config.reduced_vocab:
        raise InputError(
            f"config.json's draft_vocab_size is {config.draft_vocab_size}, "
            f"but a DFlash2 head must have the whole vocabulary of {vocab}"
        )
    if hidden % (group_size := _integer(settings, "conv_group_size")):
        raise InputError(f"config.json's conv_group_size ({group_size}) must divide its hidden_size ({hidden})")
    return dataclasses.replace(
        config,
        conv_taps=_integer(settings, "conv_kernel_size", high=config.block_size),
        conv_groups=hidden // group_size,
        selector_rank=_integer(settings, "selector_rank"),
        selector_top_k=_integer(settings, "selector_top_k", high=min(vocab, _MAX_CANDIDATES)),
    )


def _eagle3_fields(settings: Json, layers: ModelConfig, kind: str) -> Json:
    if layers.num_layers != 1:
        raise InputError(
            f"an EAGLE-3 head with {layers.num_layers} layers (num_hidden_layers) is not supported, only 1"
        )
    nested = _given(_section(settings, "eagle_config"))
    if not _switch(nested, "use_aux_hidden_state", True):
        raise InputError("config.json sets use_aux_hidden_state to false, which is not supported")
    # Only speculators names a layer by its input. The others name it by its output.
    taps = (
        _required_taps(settings, "target_layer_ids", 1)
        if kind == _DEEPSPEC_EAGLE3
        else _taps(settings, "eagle_aux_hidden_state_layer_ids", 0)
        or _taps(nested, "eagle_aux_hidden_state_layer_ids", 1)
        or _taps(settings, "aux_hidden_states_layer_ids", 1)
    )
    # `norm_output` is read as SGLang and vLLM do. SpecForge 0.2 has a key of that name for the norm before the logits.
    switches = {name: _switch(settings, name) for name in ("fc_norm", "norm_before_residual", "norm_output")}
    norm_before_fc = _switch(nested, "norm_before_fc", _switch(settings, "norm_before_fc"))  # NVIDIA nests it.
    return {"taps": taps, "norm_before_fc": norm_before_fc, **switches}


def _taps(settings: Json, key: str, offset: int) -> tuple[int, ...] | None:
    """Returns a list of layer ids as indices of h, which are `offset` higher."""
    ids = settings.get(key)
    if ids is None:
        return None
    if not isinstance(ids, list) or not ids:
        raise InputError(f"config.json's {key} must be a list of layers, not {ids!r}")
    for layer in ids:
        check_int(f"a layer in config.json's {key}", layer, -offset)
    return tuple(layer + offset for layer in ids)


def _required_taps(settings: Json, key: str, offset: int) -> tuple[int, ...]:
    if (taps := _taps(settings, key, offset)) is None:
        raise InputError(f"config.json lacks {key}, the target's layers that the head reads")
    return taps


def _given(settings: Json) -> Json:
    return {key: value for key, value in settings.items() if value is not None}


def _section(raw: Json, key: str) -> Json:
    section = raw.get(key) or {}
    if not isinstance(section, dict):
        raise InputError(f"config.json's {key} must be an object, not {section!r}")
    return section


def _integer(settings: Json, key: str, default: int | None = None, *, low: int = 1, high: float = 2**31 - 1) -> int:
    value: Any = settings.get(key, default)
    check_int(f"config.json's {key}", value, low, high)
    return int(value)


def _number(settings: Json, key: str, default: float) -> float:
    value = settings.get(key, default)
    check_number(f"config.json's {key}", value, 0, 1e30)
    return float(value)


def _switch(settings: Json, key: str, default: bool = False) -> bool:
    value = settings.get(key, default)
    if not isinstance(value, bool):
        raise InputError(f"config.json's {key} must be true or false, not {value!r}")
    return value
