"""Which parts of which stored tensors make up each parameter of a draft head."""

import dataclasses
from collections.abc import Iterator

from flax import nnx

from spectre_jax.core.head_config import HeadConfig
from spectre_jax.models.heads import Head
from spectre_jax.parallel.split import Split
from spectre_jax.weights.name_map import Piece, attention_pieces, block_pieces, finish_pieces, whole

EMBEDDING, OUTPUT_LAYER, D2T = "embed_tokens.weight", "lm_head.weight", "d2t"


def head_parameters(head: Head) -> list[tuple[nnx.Param, list[Piece]]]:
    nodes = [([*map(str, path)], node) for path, node in nnx.iter_graph(head) if isinstance(node, nnx.Param)]
    return [(node, _pieces(path, head.config, head.split)) for path, node in nodes]


def _pieces(path: list[str], config: HeadConfig, split: Split) -> list[Piece]:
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
        pieces = list(_projection_pieces(name, split, 2 * hidden if config.algorithm == "EAGLE3" else hidden))
    else:
        pieces = block_pieces(name, split)
    return finish_pieces(pieces, f"layers.{layer}.", kind)


def _projection_pieces(module: str, split: Split, inputs: int) -> Iterator[Piece]:
    """A decoder's fused matrix, cut after each group's queries."""
    queries = split.group * split.config.head_dim
    for piece in attention_pieces("attention.qkv", split, inputs):
        kv_head, row, _ = piece.corner
        if (row < queries) == (module == "attention.q"):
            yield dataclasses.replace(piece, corner=(kv_head, row if row < queries else row - queries, 0))
