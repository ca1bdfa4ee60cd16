"""Which parts of which Hugging Face tensors make up each parameter. Whatever no part covers is padding."""

import dataclasses
import itertools
from collections.abc import Iterator

from flax import nnx

from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.sharded_sizes import ShardedSizes
from spectre_jax.weights.quantized import SCALES

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Piece:
    """A box cut from a stored tensor, and its place in a parameter, which may have more axes."""

    name: str
    stored_shape: tuple[int, ...]
    box: tuple[range, ...]
    corner: tuple[int, ...]
    columns_at: int = -1  # the parameter's axis for a matrix's columns. Its rows take the last one left.

    @property
    def axes(self) -> tuple[int, ...]:
        """The parameter's axis for each of the stored tensor's."""
        order = list(range(len(self.corner)))
        order.append(order.pop(self.columns_at))
        return tuple(order[-len(self.box) :])


def parameters(model: Decoder) -> list[tuple[nnx.Param, list[Piece]]]:
    nodes = nnx.iter_graph(model)
    return [(node, _pieces([*map(str, path)], model.sharded)) for path, node in nodes if isinstance(node, nnx.Param)]


def _pieces(path: list[str], sharded: ShardedSizes) -> list[Piece]:
    """`path` locates a parameter in the decoder, as in ["blocks", "3", "mlp", "down", "weight"]."""
    config = sharded.config
    if path[0] != "blocks":
        table = (config.vocab_size, config.hidden_size)
        outside = {"embedding": (EMBEDDING, table), "head": (HEAD, table), "norm": ("model.norm.weight", table[1:])}
        return [whole(*outside[path[0]])]

    _, layer, *module, kind = path
    pieces = block_pieces(".".join(module), sharded)
    if kind == "scales":
        pieces = [_scales_of(piece, config.scale_block, int(module[0] == "experts")) for piece in pieces]
    return finish_pieces(pieces, f"model.layers.{layer}.", kind)


def finish_pieces(pieces: list[Piece], prefix: str, kind: str) -> list[Piece]:
    """From pieces named by their module, those of its parameter `kind`: "weight", "bias" or "scales"."""
    if kind == "bias":
        # Cut as its matrix's rows are. A matrix that is cut by columns has the same rows in each piece.
        pieces = list(dict.fromkeys(Piece(p.name, p.stored_shape[:1], p.box[:1], p.corner[:-1]) for p in pieces))
    suffix = "weight" + SCALES if kind == "scales" else kind
    return [dataclasses.replace(piece, name=f"{prefix}{piece.name}.{suffix}") for piece in pieces]


def _scales_of(piece: Piece, block: int, columns_at: int) -> Piece:
    """The same cut of the matrix's row scales, which a parameter holds with their columns further forward."""
    (rows, columns), corner = piece.box, list(piece.corner[:-1])
    corner.insert(columns_at, piece.corner[-1] // block)
    shape = (piece.stored_shape[0], piece.stored_shape[1] // block)
    return Piece(
        piece.name, shape, (rows, range(columns.start // block, columns.stop // block)), (*corner,), columns_at
    )


def whole(name: str, shape: tuple[int, ...], corner: tuple[int, ...] | None = None) -> Piece:
    return Piece(name, shape, tuple(map(range, shape)), corner or (0,) * len(shape))


def block_pieces(module: str, sharded: ShardedSizes) -> list[Piece]:
    config = sharded.config
    hidden, width = config.hidden_size, config.intermediate_size
    if module.startswith("experts."):
        return list(_expert_pieces(module, sharded))
    if module in ("attention.qkv", "attention.out"):
        return list(attention_pieces(module, sharded, hidden))
    return {
        "attention_norm": [whole("input_layernorm", (hidden,))],
        "attention.q_norm": [whole("self_attn.q_norm", (config.head_dim,))],
        "attention.k_norm": [whole("self_attn.k_norm", (config.head_dim,))],
        "mlp_norm": [whole("post_attention_layernorm", (hidden,))],
        "mlp.gate_up": [
            whole("mlp.gate_proj", (width, hidden), (0, 0, 0)),
            whole("mlp.up_proj", (width, hidden), (1, 0, 0)),
        ],
        "mlp.down": [whole("mlp.down_proj", (hidden, width))],
    }[module]


def attention_pieces(module: str, sharded: ShardedSizes, inputs: int) -> Iterator[Piece]:
    """`inputs` is the width that queries, keys and values are projected from."""
    config, size = sharded.config, sharded.config.head_dim
    hidden, queries, keys = config.hidden_size, config.num_heads * size, config.num_kv_heads * size
    for index, (kv_head, heads) in enumerate(sharded.head_sources()):
        own_queries, own_keys = (
            range(heads.start * size, heads.stop * size),
            range(kv_head * size, (kv_head + 1) * size),
        )
        group = sharded.group * size
        if module == "attention.out":
            yield Piece("self_attn.o_proj", (hidden, queries), (range(hidden), own_queries), (0, index * group))
        else:
            yield Piece("self_attn.q_proj", (queries, inputs), (own_queries, range(inputs)), (index, 0, 0))
            yield Piece("self_attn.k_proj", (keys, inputs), (own_keys, range(inputs)), (index, group, 0))
            yield Piece("self_attn.v_proj", (keys, inputs), (own_keys, range(inputs)), (index, group + size, 0))


def _expert_pieces(module: str, sharded: ShardedSizes) -> Iterator[Piece]:
    mixture, hidden, part = sharded.config.mixture, sharded.config.hidden_size, sharded.expert_width
    assert mixture
    if module == "experts.router":
        yield whole("mlp.gate", (mixture.num_experts, hidden))
        return
    for expert, cut in itertools.product(range(mixture.num_experts), range(sharded.expert_cuts)):
        group, index = divmod(expert, sharded.experts_here)
        place = (group * sharded.expert_cuts + cut) * sharded.experts_here + index
        name, own = f"mlp.experts.{expert}", range(cut * part, (cut + 1) * part)
        if module == "experts.down":
            yield Piece(f"{name}.down_proj", (hidden, mixture.width), (range(hidden), own), (place, 0, 0))
        else:
            yield Piece(f"{name}.gate_proj", (mixture.width, hidden), (own, range(hidden)), (place, 0, 0))
            yield Piece(f"{name}.up_proj", (mixture.width, hidden), (own, range(hidden)), (place, part, 0))
