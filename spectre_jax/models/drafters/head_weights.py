"""Opens a draft head's checkpoint, checks its tensors against its config, and loads them."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.model import Json, ModelConfig
from spectre_jax.core.errors import InputError
from spectre_jax.layers import nnx
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.drafters.block import BlockHead
from spectre_jax.models.drafters.dflash2 import DFlash2Head
from spectre_jax.models.drafters.eagle3 import Eagle3Head
from spectre_jax.models.drafters.eagle3_sizes import corrected_keys, with_stored_sizes
from spectre_jax.models.drafters.head_config import HeadConfig, parse_head_config
from spectre_jax.parallel.mesh import abstract_mesh
from spectre_jax.parallel.sharded_sizes import ShardedSizes
from spectre_jax.weights.checkpoint import (
    Checkpoint,
    CheckpointFiles,
    OpenPytorch,
    read_manifest,
)
from spectre_jax.weights.inventory import FLOATS, Expected, Inspection, check_tensors, model_tensors
from spectre_jax.weights.loader import exact_runtime, fill_parameters, log_rounding, named_parameters
from spectre_jax.weights.name_map import Piece, finish_pieces, module_pieces, table_names, whole
from spectre_jax.weights.snapshot import Snapshot
from spectre_jax.weights.stored import Stored, Tensors
from spectre_jax.weights.text_files import read_json

logger = logging.getLogger(__name__)

Head = BlockHead | Eagle3Head

EMBEDDING, OUTPUT_LAYER, D2T = "embed_tokens.weight", "lm_head.weight", "d2t"

# Training needs these, and some checkpoints keep them.
_UNUSED = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")
_BANDS, _BAND_ROWS = 8, 16  # of a table, compared with the target's
# Why each of these flags is refused for a head.
_MODEL_FLAGS = {
    "--quantization": "a head is stored unquantized, whatever its target is",
    "--verify": "transformers cannot run a head",
    "--json-model-override-args": "edit its config.json",
}


def build_head(config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> Head:
    """Builds a head with abstract parameters, which `load_head` fills in."""
    if config.algorithm == "EAGLE3":
        return Eagle3Head(config, target, runtime)
    return (DFlash2Head if config.selector_rank else BlockHead)(config, target, runtime)


def _parameters(head: Head) -> list[tuple[nnx.Param, list[Piece]]]:
    params = named_parameters(head)
    return [(param, _pieces(path.split("."), head.config, head.sharded)) for path, param in params.items()]


def _pieces(path: list[str], config: HeadConfig, sharded: ShardedSizes) -> list[Piece]:
    """Returns the pieces of the parameter at `path` in the head, such as ["blocks", "3", "mlp", "down", "weight"]."""
    if path == ["draft_tokens"]:
        return [whole(D2T, (config.draft_vocab_size,))]
    if shape := _dflash2_shape(path, config):
        return [whole(".".join(path).replace("blocks.", "layers."), shape)]
    *module, kind = path
    hidden, vocab, draft_vocab = config.layers.hidden_size, config.layers.vocab_size, config.draft_vocab_size
    features, rank = config.num_taps * config.target_hidden_size, config.markov_rank
    outside = {
        "fc": ("fc", (hidden, features)),
        "norm": ("norm", (hidden,)),
        "embedding": ("embed_tokens", (vocab, hidden)),
        "output_layer": ("lm_head", (draft_vocab, hidden)),
        "hidden_norm": ("hidden_norm", (hidden,)),
        "markov_w1": ("markov_head.markov_w1", (vocab, rank)),
        "markov_w2": ("markov_head.markov_w2", (draft_vocab, rank)),
        "confidence_proj": ("confidence_head.proj", (1, hidden + (rank if config.confidence_with_markov else 0))),
        "input_norm": ("input_norm", (features,)),
        "fc_norms": (f"fc_norm.{module[-1]}", (config.target_hidden_size,)),
        "carry_norm": ("layers.0.hidden_norm", (hidden,)),
    }
    if module[0] in outside:
        return finish_pieces([whole(*outside[module[0]])], "", kind)

    layer, name = (module[1], ".".join(module[2:])) if module[0] == "blocks" else ("0", ".".join(module))
    if name in ("attention.q", "attention.kv"):
        pieces = list(_projection_pieces(name, sharded, 2 * hidden if config.algorithm == "EAGLE3" else hidden))
    else:
        pieces = module_pieces(f"blocks.{name}", sharded)
    return finish_pieces(pieces, f"layers.{layer}.", kind)


def _dflash2_shape(path: list[str], config: HeadConfig) -> tuple[int, ...] | None:
    """Returns the stored shape of a convolution's or a selector's parameter. These keep their checkpoint's names."""
    hidden, codebook = config.layers.hidden_size, (config.layers.vocab_size, config.selector_rank)
    shapes = {
        "base_kernel": (2, config.conv_taps, hidden),
        "kernel_projection": (2 * config.conv_taps * config.conv_groups, hidden),
        "predecessor_codebook": codebook,
        "successor_codebook": codebook,
        "hidden_projection": (config.selector_rank, hidden),
    }
    return next((shapes[part] for part in path if part in shapes), None)


def _projection_pieces(module: str, sharded: ShardedSizes, inputs: int) -> Iterator[Piece]:
    """Yields the queries, or the keys and values, of a decoder's fused matrix. A head holds them apart."""
    queries = sharded.group * sharded.config.head_dim
    for piece in module_pieces("blocks.attention.qkv", sharded, inputs=inputs):
        kv_head, row, _ = piece.corner
        if (row < queries) == (module == "attention.q"):
            yield piece._replace(corner=(kv_head, row if row < queries else row - queries, 0))


@dataclasses.dataclass(frozen=True)
class HeadCheckpoint(CheckpointFiles):
    """A draft head whose config has been accepted."""

    has_tokenizer = False

    config: HeadConfig

    def inventory(self) -> Tensors:
        return take_head_inventory(self.tensors(), self.config, self.name)

    def for_conversion(self, open_pytorch: OpenPytorch) -> tuple[Tensors, Json]:
        tensors = take_head_inventory(self.tensors(open_pytorch), self.config, self.name)
        return Inspection(tensors, self.name).tensors, self.raw_config

    def as_model(self, flag: str) -> NoReturn:
        raise InputError(f"{flag} does not apply to {self.name}, which is a draft head: {_MODEL_FLAGS[flag]}")


def open_head(name: str, snapshot: Snapshot) -> HeadCheckpoint:
    manifest, raw = read_manifest(snapshot.folder, name), read_json(snapshot.folder / "config.json")
    return HeadCheckpoint(name, snapshot, raw, manifest, parse_head_config(raw))


def fit_head(head: HeadCheckpoint, target: Checkpoint) -> HeadCheckpoint:
    """Checks a head against its target, and makes it share each embedding or output layer that is only a copy."""
    head.config.check_target(target.config, head.name, target.name)
    ours, theirs = head.inventory(), model_tensors(target.tensors(), target.config, target.name)
    embedding_name, output_name = table_names(target.config)
    embedding = theirs.get(embedding_name) or theirs.get(output_name)  # If they are tied, either name may hold both.
    output_layer = theirs.get(output_name) or embedding

    def differs(name: str, original: Stored | None) -> bool:
        return name in ours and not (original and _is_copy(ours[name], original, head.config.mask_token_id))

    config = _as_stored(head.config, ours, head.name)
    if keys := corrected_keys(head.config, config):
        logger.warning("config.json of %s disagrees with its tensors on %s; going by them", head.name, ", ".join(keys))
    config = config.with_tables(
        embedding=differs(EMBEDDING, embedding), output_layer=differs(OUTPUT_LAYER, output_layer)
    )
    return dataclasses.replace(head, config=config)


def load_head(head: HeadCheckpoint, target: ModelConfig, runtime: RuntimeConfig, *, progress: bool) -> Head:
    """Loads a head that `fit_head` has returned."""
    tensors = head.inventory()
    if D2T in tensors:
        tokens = _draft_tokens(tensors[D2T])
        tensors[D2T] = Stored(tokens.shape, tokens.dtype.name, tokens.__getitem__)
    model = build_head(head.config, target, exact_runtime(runtime, tensors))
    log_rounding(tensors, model.runtime, head.name)
    fill_parameters(_parameters(model), Inspection(tensors, head.name).tensors, progress=progress)
    head.check_unchanged()
    return model


def take_head_inventory(found: Tensors, config: HeadConfig, name: str) -> Tensors:
    """Returns the tensors that the head can use, under one spelling. A missing, misshapen or unknown one raises."""
    found = {
        _plain_name(key): tensor
        for key, tensor in found.items()
        if key not in _UNUSED and not key.endswith("rotary_emb.inv_freq")
    }
    if any(tensor.dtype in ("float8_e4m3fn", "int8") or key.endswith(".qweight") for key, tensor in found.items()):
        raise InputError(f"{name} is a quantized head, which is not supported: use its original release")
    config = _as_stored(config, found, name)
    config = config.with_tables(embedding=EMBEDDING in found, output_layer=OUTPUT_LAYER in found)
    abstract = RuntimeConfig(abstract_mesh(1), "cpu", np.dtype("float32"), Backend("xla"), MatmulBackend("xla"))
    params = _parameters(build_head(config, config.layers, abstract))
    expected: Expected = {piece.name: (piece.stored_shape, FLOATS) for _, pieces in params for piece in pieces}
    if config.reduced_vocab or D2T in found:
        expected[D2T] = ((config.draft_vocab_size,), ("int64", "int32"))

    layer = "midlayer." if any(key.startswith("midlayer.") for key in found) else "layers.0."
    spelling = {key: key.replace("layers.0.", layer) for key in expected}
    check_tensors(found, {spelling[key]: wanted for key, wanted in expected.items()}, name)
    if D2T in found:
        _check_d2t(found[D2T], config, name)
    return {key: found[spelling[key]] for key in expected}


def _plain_name(stored: str) -> str:
    """Early SpecForge files nest the Markov and confidence heads, and z-lab's modules hold codebooks as embeddings."""
    return stored.removeprefix("logit_head.").replace("_codebook.weight", "_codebook")


def _as_stored(config: HeadConfig, tensors: Tensors, name: str) -> HeadConfig:
    return with_stored_sizes(config, tensors, name) if config.algorithm == "EAGLE3" else config


def _draft_tokens(d2t: Stored) -> np.ndarray:
    return np.arange(d2t.shape[0]) + d2t.read(d2t.whole)


def _check_d2t(d2t: Stored, config: HeadConfig, name: str) -> None:
    tokens, vocab = _draft_tokens(d2t), config.layers.vocab_size
    if tokens.min() < 0 or tokens.max() >= vocab or len(np.unique(tokens)) < len(tokens):
        raise InputError(f"d2t in {name} must hold offsets, so that i + d2t[i] are distinct tokens below {vocab}")
    if not config.reduced_vocab and (tokens != np.arange(vocab)).any():
        raise InputError(f"d2t in {name} reorders the whole vocabulary, which is not supported")


def _is_copy(copy: Stored, original: Stored, mask_token: int) -> bool:
    """Compares a sample of rows. It includes the mask token's, since a head may have trained that one alone."""
    if copy.shape != original.shape or original.dtype not in FLOATS:
        return False
    rows, columns = copy.whole
    for start in (mask_token, *np.linspace(0, max(0, rows.stop - _BAND_ROWS), _BANDS, dtype=int).tolist()):
        band = (slice(start, min(start + _BAND_ROWS, rows.stop)), columns)
        ours = copy.read(band)
        if not np.array_equal(ours, original.read(band).astype(np.float32).astype(ours.dtype)):
            return False
    return True
