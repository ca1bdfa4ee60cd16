"""Compares a converted checkpoint's logits with those that `transformers` gets from its source."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from convert.sources import require
from spectre_jax.config.model import ROPE_SPELLINGS
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import SpectreError, first_line
from spectre_jax.models.decoder import Decoder, prompt_logits
from spectre_jax.parallel.mesh import abstract_mesh, make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.platform.host import host_bytes
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.loader import load_decoder
from spectre_jax.weights.tokenizer import Tokenizer

TEXT = (
    "A lighthouse keeper on a northern island wrote down the weather four times a day for thirty-one years. When the "
    "light was automated in 1987, she gave the notebooks to a museum, where nobody opened them until a student needed "
    "old records of sea ice. Question: if each notebook holds 180 days, how many did she fill? Answer: 31 years are "
    "about 11,323 days, and 11,323 / 180 = 62.9, so she began 63 notebooks.\n\n"
    "def mean(values):\n    total = 0\n    for value in values:\n        total += value\n"
    "    return total / len(values)\n\n"
    "La mer était calme ce matin-là. Das Meer war ruhig. 那天早上海面很平静。"
)
# Of the largest logit. In float32 rounding gives about a hundredth of this, and a misplaced tensor a hundred times.
_TOLERANCE = 1e-3
_FLOAT32 = EngineOptions(dtype="float32")


@dataclasses.dataclass(frozen=True)
class Comparison:
    tokens: int
    largest_difference: float
    largest_logit: float
    same_top_token: float  # as a share of the positions
    mean_divergence: float  # Kullback-Leibler, of ours from theirs, in nats

    @classmethod
    def of(cls, ours: np.ndarray, theirs: np.ndarray) -> Self:
        """Compares two arrays of logits, `[tokens, vocab]`."""
        ours_log, theirs_log = (np.asarray(jax.nn.log_softmax(logits)) for logits in (ours, theirs))
        return cls(
            len(ours),
            float(np.abs(ours - theirs).max()),
            float(np.abs(theirs).max()),
            float(np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))),
            max(0.0, float((np.exp(theirs_log) * (theirs_log - ours_log)).sum(axis=1).mean())),
        )

    def __str__(self) -> str:
        return (
            f"Against transformers, over {self.tokens} tokens: the largest logit difference is "
            f"{self.largest_difference:.3g} (logits reach {self.largest_logit:.3g}), the top token is the same for "
            f"{self.same_top_token:.1%}, and the mean KL divergence is {self.mean_divergence:.2g}."
        )


def check_possible(source: Checkpoint) -> None:
    require("--verify", "torch", "transformers", *["accelerate"] * bool(source.stored_config.quantization))
    whole = Decoder(source.config, runtime_config_for(_FLOAT32, abstract_mesh(1), "cpu"))
    needed, memory = 1.5 * bytes_per_device(whole), host_bytes()
    if needed > memory:
        raise SpectreError(
            f"--verify runs the whole model in float32, which takes about {needed / 1e9:.0f} GB, and this machine "
            f"has {memory / 1e9:.0f} GB; converting alone needs little"
        )


def compare(source: Checkpoint, converted: Path) -> Comparison:
    """Runs both models. Raises SpectreError if they differ by more than rounding, unless this conversion quantized."""
    result = open_checkpoint(str(converted))
    tokens = Tokenizer(result).encode(TEXT)[: result.config.max_positions]
    model = load_decoder(result, runtime_config_for(_FLOAT32, make_mesh(1)), progress=True)
    ours = np.asarray(prompt_logits(model, np.array(tokens)))
    del model  # There may be room for only one.
    comparison = Comparison.of(ours, reference_logits(source, tokens))
    allowed = _TOLERANCE * comparison.largest_logit if source.config == source.stored_config else np.inf
    if not comparison.largest_difference <= allowed:  # Written so that NaN fails.
        raise SpectreError(f"the conversion is wrong, and has been left in {converted.parent}. {comparison}")
    return comparison


def _config_for_transformers(source: Checkpoint) -> dict[str, Any]:
    """Returns config.json with YaRN's whole amplitude filled in, since `transformers` ignores `attn_factor`."""
    config = dict(source.raw_config.get("text_config") or source.raw_config)
    for key in ROPE_SPELLINGS:
        if (config.get(key) or {}).get("attn_factor"):
            config[key] = config[key] | {"attention_factor": source.config.rope.amplitude}
    if not source.raw_config.get("text_config"):
        return config
    # Only the language model is built, and from its own settings alone.
    return source.raw_config | {"text_config": config | {"tie_word_embeddings": source.config.tied_embeddings}}


def reference_logits(source: Checkpoint, tokens: list[int]) -> np.ndarray:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        # The config is passed as we read it: with the user's overrides, and without a byte-order mark.
        config = transformers.AutoConfig.for_model(**_config_for_transformers(source))
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder,
            config=config,
            generation_config=transformers.GenerationConfig(),
            dtype=torch.float32,
            trust_remote_code=False,
            weights_only=True,
        )
        with torch.no_grad():
            return model(torch.tensor([tokens])).logits[0].float().numpy()
    except Exception as error:
        raise SpectreError(f"transformers cannot run {source.name}, to verify it: {first_line(error)}") from error
