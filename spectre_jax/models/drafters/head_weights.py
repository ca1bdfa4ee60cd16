"""Holds a draft head's tensors against its config, and loads them."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from flax import nnx

from spectre_jax.config.model import ModelConfig
from spectre_jax.core.errors import InputError
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.drafters.block import BlockHead
from spectre_jax.models.drafters.eagle3 import Eagle3Head
from spectre_jax.models.drafters.head_config import HeadConfig, parse_head_config
from spectre_jax.parallel.sharded_sizes import ShardedSizes
from spectre_jax.weights import name_map
from spectre_jax.weights.checkpoint import (
    Checkpoint,
    CheckpointFiles,
    read_manifest,
)
from spectre_jax.weights.inventory import FLOATS, Expected, Inspection, check_tensors, sizing_runtime
from spectre_jax.weights.loader import exact_runtime, fill_parameters, log_rounding
from spectre_jax.weights.name_map import Piece, attention_pieces, block_pieces, finish_pieces, whole
from spectre_jax.weights.snapshot import Snapshot
from spectre_jax.weights.stored import Stored, Tensors
from spectre_jax.weights.text_files import read_json

Head = BlockHead | Eagle3Head

EMBEDDING, OUTPUT_LAYER, D2T = "embed_tokens.weight", "lm_head.weight", "d2t"

# Training needs these, and some checkpoints keep them.
_UNUSED = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")
_BANDS, _BAND_ROWS = 8, 16  # of a table, compared with the target's


def build_head(config: HeadConfig, target: ModelConfig, runtime: RuntimeConfig) -> Head:
    """With abstract parameters, which `weights` fills in."""
    return (Eagle3Head if config.algorithm == "EAGLE3" else BlockHead)(config, target, runtime)


def head_parameters(head: Head) -> list[tuple[nnx.Param, list[Piece]]]:
    nodes = [([*map(str, path)], node) for path, node in nnx.iter_graph(head) if isinstance(node, nnx.Param)]
    return [(node, _pieces(path, head.config, head.sharded)) for path, node in nodes]


def _pieces(path: list[str], config: HeadConfig, sharded: ShardedSizes) -> list[Piece]:
    """`path` locates a parameter in the head, as in ["blocks", "3", "mlp", "down", "weight"]."""
    if path == ["draft_tokens"]:
        return [whole(D2T, (config.draft_vocab_size,))]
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
        pieces = block_pieces(name, sharded)
    return finish_pieces(pieces, f"layers.{layer}.", kind)


def _projection_pieces(module: str, sharded: ShardedSizes, inputs: int) -> Iterator[Piece]:
    """A decoder's fused matrix, cut after each group's queries."""
    queries = sharded.group * sharded.config.head_dim
    for piece in attention_pieces("attention.qkv", sharded, inputs):
        kv_head, row, _ = piece.corner
        if (row < queries) == (module == "attention.q"):
            yield dataclasses.replace(piece, corner=(kv_head, row if row < queries else row - queries, 0))


@dataclasses.dataclass(frozen=True)
class HeadCheckpoint(CheckpointFiles):
    """A head whose config has been accepted. It has no tokenizer, and its weights may not be downloaded yet."""

    config: HeadConfig


def open_head(name: str, snapshot: Snapshot) -> HeadCheckpoint:
    manifest, raw = read_manifest(snapshot.folder, name), read_json(snapshot.folder / "config.json")
    return HeadCheckpoint(name, snapshot, raw, manifest, parse_head_config(raw))


def fit_head(head: HeadCheckpoint, target: Checkpoint) -> HeadCheckpoint:
    """The head with tables of its own only where it stores one that differs from the target's."""
    head.config.check_target(target.config, head.name, target.name)
    ours, theirs = take_head_inventory(head.tensors(), head.config, head.name), target.tensors()
    # Under tied embeddings, either name may hold both.
    embedding = theirs.get(name_map.EMBEDDING) or theirs.get(name_map.HEAD)
    output_layer = theirs.get(name_map.HEAD) or embedding

    def differs(name: str, original: Stored | None) -> bool:
        return name in ours and not (original and _is_copy(ours[name], original, head.config.mask_token_id))

    config = head.config.with_tables(
        embedding=differs(EMBEDDING, embedding), output_layer=differs(OUTPUT_LAYER, output_layer)
    )
    return dataclasses.replace(head, config=config)


def load_head(head: HeadCheckpoint, target: ModelConfig, runtime: RuntimeConfig, *, progress: bool) -> Head:
    """`head` comes from `fit_head`."""
    tensors = take_head_inventory(head.tensors(), head.config, head.name)
    if D2T in tensors:
        tokens = _draft_tokens(tensors[D2T])
        tensors[D2T] = Stored(tokens.shape, tokens.dtype.name, tokens.__getitem__)
    model = build_head(head.config, target, exact_runtime(runtime, tensors))
    log_rounding(tensors, model.runtime, head.name)
    fill_parameters(head_parameters(model), Inspection(tensors, head.name).tensors, progress=progress)
    head.check_unchanged()
    return model


def take_head_inventory(found: Tensors, config: HeadConfig, name: str) -> Tensors:
    """The tensors that the head can use, under one spelling. One that is missing, misshapen or unknown is an error."""
    found = {
        key.removeprefix("logit_head."): tensor  # Early SpecForge files nest the Markov and confidence heads.
        for key, tensor in found.items()
        if key not in _UNUSED and not key.endswith("rotary_emb.inv_freq")
    }
    if any(tensor.dtype in ("float8_e4m3fn", "int8") or key.endswith(".qweight") for key, tensor in found.items()):
        raise InputError(f"{name} is a quantized head, which is not supported: use its original release")
    # An EAGLE-3 head's output layer is trained with it, so the target's would not do in its place.
    output_layer = OUTPUT_LAYER in found or config.algorithm == "EAGLE3"
    config = config.with_tables(embedding=EMBEDDING in found, output_layer=output_layer)
    pieces = [
        piece for _, each in head_parameters(build_head(config, config.layers, sizing_runtime())) for piece in each
    ]
    expected: Expected = {piece.name: (piece.stored_shape, FLOATS) for piece in pieces}
    if config.reduced_vocab or D2T in found:
        expected[D2T] = ((config.draft_vocab_size,), ("int64", "int32"))

    layer = "midlayer." if any(key.startswith("midlayer.") for key in found) else "layers.0."
    spelling = {key: key.replace("layers.0.", layer) for key in expected}
    check_tensors(found, {spelling[key]: wanted for key, wanted in expected.items()}, name)
    if D2T in found:
        _check_d2t(found[D2T], config, name)
    return {key: found[spelling[key]] for key in expected}


def _draft_tokens(d2t: Stored) -> np.ndarray:
    return np.arange(d2t.shape[0]) + d2t.read(d2t.whole)


def _check_d2t(d2t: Stored, config: HeadConfig, name: str) -> None:
    tokens, vocab = _draft_tokens(d2t), config.layers.vocab_size
    if tokens.min() < 0 or tokens.max() >= vocab or len(np.unique(tokens)) < len(tokens):
        raise InputError(f"d2t in {name} must hold offsets, so that i + d2t[i] are distinct tokens below {vocab}")
    if not config.reduced_vocab and (tokens != np.arange(vocab)).any():
        raise InputError(f"d2t in {name} reorders the whole vocabulary, which is not supported")


def _is_copy(copy: Stored, original: Stored, mask_token: int) -> bool:
    """By a sample of rows, which includes the mask token's: a head may have trained that one alone."""
    if copy.shape != original.shape or original.dtype not in FLOATS:
        return False
    rows, columns = copy.whole
    for start in (mask_token, *np.linspace(0, max(0, rows.stop - _BAND_ROWS), _BANDS, dtype=int).tolist()):
        band = (slice(start, min(start + _BAND_ROWS, rows.stop)), columns)
        ours = copy.read(band)
        if not np.array_equal(ours, original.read(band).astype(np.float32).astype(ours.dtype)):
            return False
    return True
