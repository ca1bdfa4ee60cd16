"""Says which parts of which Hugging Face tensors make up each parameter. Whatever no part covers is padding.

The model's family gives the tensors' names. How they are cut follows from our layers, and is the same for all families.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from spectre_jax.config.model import DeltaNet, ModelConfig
from spectre_jax.models.families import family_named
from spectre_jax.parallel.sharded_sizes import ShardedSizes

SCALES = "_scale_inv"  # follows a weight's name, as in Qwen's FP8 releases. Despite the name, it multiplies.
MTP_PREFIX = "mtp."  # of the tensors of a draft head that comes with its model
_MTP_LAYERS = f"{MTP_PREFIX}layers"
_QKVZ = "blocks.delta_net.qkvz"


class Piece(NamedTuple):
    """A box cut from a stored tensor, and its place in a parameter, which may have more axes."""

    name: str
    stored_shape: tuple[int, ...]
    box: tuple[range, ...]
    corner: tuple[int, ...]
    placed: tuple[int, ...] = ()  # `axes`, unless they are the parameter's last
    added: int = 0  # to every value, in the parameter's type

    @property
    def axes(self) -> tuple[int, ...]:
        """The parameter's axis for each of the stored tensor's."""
        return self.placed or tuple(range(len(self.corner) - len(self.box), len(self.corner)))


def whole(name: str, shape: tuple[int, ...], corner: tuple[int, ...] | None = None) -> Piece:
    return Piece(name, shape, tuple(map(range, shape)), corner or (0,) * len(shape))


def _run(start: int, count: int) -> range:
    return range(start, start + count)


def _heads(sharded: ShardedSizes) -> Iterator[tuple[int, range, range]]:
    """Yields each of our KV heads, with its rows of the stored queries, and of the stored keys and values."""
    size = sharded.config.head_dim
    for index, (kv_head, heads) in enumerate(sharded.head_sources()):
        yield index, range(heads.start * size, heads.stop * size), range(kv_head * size, (kv_head + 1) * size)


def _qkv(sharded: ShardedSizes, query: str, key: str, value: str, inputs: int = 0) -> Iterator[Piece]:
    """Cuts `[KV heads, queries + key + value + gates, inputs]`. `inputs` is the hidden size unless it is given."""
    config, size = sharded.config, sharded.config.head_dim
    inputs, group = inputs or config.hidden_size, sharded.group * size
    for index, queries, keys in _heads(sharded):
        if config.output_gate:  # Each head's query is stored before its gate.
            for first, (offset, row) in itertools.product(queries[::size], ((0, 0), (size, group + 2 * size))):
                box = (_run(2 * first + offset, size), range(inputs))
                yield Piece(query, (2 * config.num_heads * size, inputs), box, (index, row + first - queries.start, 0))
        else:
            yield Piece(query, (config.num_heads * size, inputs), (queries, range(inputs)), (index, 0, 0))
        for name, row in ((key, group), (value, group + size)):
            yield Piece(name, (config.num_kv_heads * size, inputs), (keys, range(inputs)), (index, row, 0))


def _attention_out(sharded: ShardedSizes, name: str) -> Iterator[Piece]:
    hidden, size = sharded.config.hidden_size, sharded.config.head_dim
    shape = (hidden, sharded.config.num_heads * size)
    for index, queries, _ in _heads(sharded):
        yield Piece(name, shape, (range(hidden), queries), (0, index * sharded.group * size))


def _gate_up(sharded: ShardedSizes, *names: str) -> Iterator[Piece]:
    for index, name in enumerate(names):
        yield whole(name, (sharded.config.intermediate_size, sharded.config.hidden_size), (index, 0, 0))


def _router(sharded: ShardedSizes, name: str) -> Iterator[Piece]:
    assert sharded.config.mixture
    yield whole(name, (sharded.config.mixture.num_experts, sharded.config.hidden_size))


def _expert_parts(sharded: ShardedSizes) -> Iterator[tuple[int, range, int]]:
    """Yields each expert with each device's part of its width, and that part's place in the parameter's stack."""
    assert sharded.config.mixture
    for expert, cut in itertools.product(range(sharded.config.mixture.num_experts), range(sharded.expert_cuts)):
        group, index = divmod(expert, sharded.experts_here)
        place = (group * sharded.expert_cuts + cut) * sharded.experts_here + index
        yield expert, range(cut * sharded.expert_width, (cut + 1) * sharded.expert_width), place


def _experts_gate_up(sharded: ShardedSizes, gate: str, up: str) -> Iterator[Piece]:
    width, hidden = sharded.expert_width * sharded.expert_cuts, sharded.config.hidden_size
    for expert, part, place in _expert_parts(sharded):
        for name, row in ((gate, 0), (up, len(part))):
            yield Piece(name.format(expert=expert), (width, hidden), (part, range(hidden)), (place, row, 0))


def _experts_down(sharded: ShardedSizes, name: str) -> Iterator[Piece]:
    width, hidden = sharded.expert_width * sharded.expert_cuts, sharded.config.hidden_size
    for expert, part, place in _expert_parts(sharded):
        yield Piece(name.format(expert=expert), (hidden, width), (range(hidden), part), (place, 0, 0))


def _shared_parts(sharded: ShardedSizes) -> Iterator[tuple[int, range, int]]:
    """Yields each device that has a part of the shared expert's width, that part, and the whole width."""
    assert sharded.config.mixture
    width = sharded.config.mixture.shared_width
    for device, start in enumerate(range(0, width, sharded.shared_width)):
        yield device, range(start, min(start + sharded.shared_width, width)), width


def _shared_gate_up(sharded: ShardedSizes, gate: str, up: str) -> Iterator[Piece]:
    hidden = sharded.config.hidden_size
    for device, part, width in _shared_parts(sharded):
        for name, row in ((gate, 0), (up, sharded.shared_width)):
            yield Piece(name, (width, hidden), (part, range(hidden)), (device, row, 0))


def _shared_down(sharded: ShardedSizes, name: str) -> Iterator[Piece]:
    hidden = sharded.config.hidden_size
    for device, part, width in _shared_parts(sharded):
        yield Piece(name, (hidden, width), (range(hidden), part), (device, 0, 0))


def _shared_gate(sharded: ShardedSizes, name: str) -> list[Piece]:
    return [whole(name, (1, sharded.config.hidden_size), (device, 0)) for device, _, _ in _shared_parts(sharded)]


def _delta_sizes(sharded: ShardedSizes) -> tuple[DeltaNet, int, list[int]]:
    """Returns a DeltaNet, its value heads for each key head, and the sizes of a key head's query, key and values."""
    net = sharded.config.delta_net
    assert net
    group = net.value_heads // net.key_heads
    return net, group, [net.key_dim, net.key_dim, group * net.value_dim]


def _by_key_head(heads: int, tensors: dict[str, list[int]]) -> Iterator[tuple[str, int, range, int, int]]:
    """Regroups tensors that hold one part of every key head, then the next part. `tensors` has the parts' sizes.

    Yields a tensor, its number of rows, a run of them, their key head, and their place among that head's rows.
    """
    place = 0
    for name, sizes in tensors.items():
        for before, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
            for head in range(heads):
                yield name, heads * sum(sizes), _run(heads * before + head * size, size), head, place + before
        place += sum(sizes)


def _delta_matrix(sharded: ShardedSizes, names: Sequence[str], parts: list[list[int]]) -> Iterator[Piece]:
    """Cuts `[key heads, rows, hidden]`. A family with one name for all the `parts` stores them in this order."""
    (net, _, _), hidden = _delta_sizes(sharded), sharded.config.hidden_size
    tensors = {names[0]: [sum(map(sum, parts))]} if len(names) == 1 else dict(zip(names, parts, strict=True))
    for name, count, rows, head, place in _by_key_head(net.key_heads, tensors):
        yield Piece(name, (count, hidden), (rows, range(hidden)), (head, place, 0))


def _delta_qkvz(sharded: ShardedSizes, *names: str) -> Iterator[Piece]:
    _, _, qkv = _delta_sizes(sharded)
    return _delta_matrix(sharded, names, [qkv, qkv[2:]])


def _delta_ba(sharded: ShardedSizes, *names: str) -> Iterator[Piece]:
    _, group, _ = _delta_sizes(sharded)
    return _delta_matrix(sharded, names, [[group], [group]])


def _after_qkvz(sharded: ShardedSizes, pieces: list[Piece]) -> list[Piece]:
    """Moves pieces to the rows after each key head's z. Unless it is quantized, that matrix holds b and a too."""
    _, _, qkv = _delta_sizes(sharded)
    return [each._replace(corner=(each.corner[0], sum(qkv) + qkv[2] + each.corner[1], 0)) for each in pieces]


def _delta_conv(sharded: ShardedSizes, name: str) -> Iterator[Piece]:
    """Cuts `[key heads, taps, channels]` from `[all channels, 1, taps]`."""
    net, _, qkv = _delta_sizes(sharded)
    for _, count, rows, head, place in _by_key_head(net.key_heads, {name: qkv}):
        yield Piece(
            name, (count, 1, net.conv_taps), (rows, range(1), range(net.conv_taps)), (head, 0, place), (2, 0, 1)
        )


def _delta_scalars(sharded: ShardedSizes, name: str) -> list[Piece]:
    net, group, _ = _delta_sizes(sharded)
    return [Piece(name, (net.value_heads,), (_run(head * group, group),), (head, 0)) for head in range(net.key_heads)]


def _delta_norm(sharded: ShardedSizes, name: str) -> list[Piece]:
    return [whole(name, (_delta_sizes(sharded)[0].value_dim,))]


def _delta_out(sharded: ShardedSizes, name: str) -> list[Piece]:
    net, _, _ = _delta_sizes(sharded)
    return [whole(name, (sharded.config.hidden_size, net.value_heads * net.value_dim))]


def _norm(size: str) -> Callable[[ShardedSizes, str], list[Piece]]:
    """Returns the cut of an RMSNorm's weight, whose length is this field of the config."""
    return lambda sharded, name: [
        whole(name, (getattr(sharded.config, size),))._replace(added=sharded.config.norm_offset)
    ]


def _uncut(*sizes: str) -> Callable[[ShardedSizes, str], list[Piece]]:
    """Returns the cut of a tensor that is copied whole. Its shape is these fields of the config."""
    return lambda sharded, name: [whole(name, tuple(getattr(sharded.config, size) for size in sizes))]


class _Layout(NamedTuple):
    """How one module of the decoder holds its tensors."""

    cut: Callable[..., Iterator[Piece] | list[Piece]]  # takes the sharded sizes, and then the family's names
    is_projection: bool = False  # whether a quantized model keeps it in 8 bits
    bias: str | None = None  # the field of the config that says whether it has one
    is_bare: bool = False  # whether it is a parameter and not a module, and so has its tensor's full name


_LAYOUTS = {
    "embedding": _Layout(_uncut("vocab_size", "hidden_size")),
    "blocks.attention_norm": _Layout(_norm("hidden_size")),
    "blocks.attention.qkv": _Layout(_qkv, is_projection=True, bias="qkv_bias"),
    "blocks.attention.q_norm": _Layout(_norm("head_dim")),
    "blocks.attention.k_norm": _Layout(_norm("head_dim")),
    "blocks.attention.out": _Layout(_attention_out, is_projection=True, bias="out_bias"),
    "blocks.mlp_norm": _Layout(_norm("hidden_size")),
    "blocks.mlp.gate_up": _Layout(_gate_up, is_projection=True, bias="mlp_bias"),
    "blocks.mlp.down": _Layout(_uncut("hidden_size", "intermediate_size"), is_projection=True, bias="mlp_bias"),
    "blocks.experts.router": _Layout(_router),
    "blocks.experts.gate_up": _Layout(_experts_gate_up, is_projection=True),
    "blocks.experts.down": _Layout(_experts_down, is_projection=True),
    "blocks.experts.shared.gate_up": _Layout(_shared_gate_up, is_projection=True),
    "blocks.experts.shared.down": _Layout(_shared_down, is_projection=True),
    "blocks.experts.shared.gate": _Layout(_shared_gate, is_bare=True),
    _QKVZ: _Layout(_delta_qkvz, is_projection=True),
    "blocks.delta_net.ba": _Layout(_delta_ba),
    "blocks.delta_net.conv": _Layout(_delta_conv, is_bare=True),
    "blocks.delta_net.a_log": _Layout(_delta_scalars, is_bare=True),
    "blocks.delta_net.dt_bias": _Layout(_delta_scalars, is_bare=True),
    "blocks.delta_net.norm": _Layout(_delta_norm, is_bare=True),
    "blocks.delta_net.out": _Layout(_delta_out, is_projection=True),
    "norm": _Layout(_norm("hidden_size")),
    "head": _Layout(_uncut("vocab_size", "hidden_size")),
}


def weight_map(sharded: ShardedSizes) -> dict[str, list[Piece]]:
    """Returns the pieces of each parameter of a decoder, by its path, such as "blocks.3.mlp.down.weight"."""
    config, result = sharded.config, {}
    cuts = {module: module_pieces(module, sharded) for module in _weights(config) if _is_used(module, config)}
    if config.delta_net and not config.at(_QKVZ).quantization:
        cuts[_QKVZ] += _after_qkvz(sharded, cuts.pop("blocks.delta_net.ba"))
    for path, module, prefix in _modules(config, sorted(cuts)):
        layout = _LAYOUTS[module]
        if layout.is_bare:
            result[path] = [piece._replace(name=prefix + piece.name) for piece in cuts[module]]
            continue
        if layout.bias and getattr(config, layout.bias):
            result[f"{path}.bias"] = finish_pieces(cuts[module], prefix, "bias")
        result[f"{path}.weight"] = finish_pieces(cuts[module], prefix, "weight")
        if layout.is_projection and config.at(module).quantization:
            columns_at = int(module.startswith("blocks.experts."))
            result[f"{path}.scales"] = [_scales_of(p, config.scale_block, columns_at) for p in result[f"{path}.weight"]]
    return result


def mtp_map(sharded: ShardedSizes) -> dict[str, list[Piece]]:
    """Returns the same for an MTP head, given the sizes of its block."""
    (layers,), hidden = _weights(sharded.config)["blocks"], sharded.config.hidden_size
    result = {
        path: [piece._replace(name=_MTP_LAYERS + piece.name.removeprefix(layers)) for piece in pieces]
        for path, pieces in weight_map(sharded).items()
        if path.startswith("blocks.")
    }
    norms = {"embedding_norm": "pre_fc_norm_embedding", "hidden_norm": "pre_fc_norm_hidden", "norm": "norm"}
    result |= {
        f"{path}.weight": _norm("hidden_size")(sharded, f"{MTP_PREFIX}{name}.weight") for path, name in norms.items()
    }
    return result | {"fc.weight": [whole(f"{MTP_PREFIX}fc.weight", (hidden, 2 * hidden))]}


def module_pieces(module: str, sharded: ShardedSizes, **options: int) -> list[Piece]:
    """Returns the pieces of a module's weight, named as in its family's table."""
    return list(_LAYOUTS[module].cut(sharded, *_weights(sharded.config)[module], **options))


def finish_pieces(pieces: Sequence[Piece], prefix: str, kind: str) -> list[Piece]:
    """Turns the result of `module_pieces` into the pieces of the module's "weight" or "bias", with full names."""
    if kind == "bias":
        # A bias is cut as its matrix's rows are. A matrix that is cut by columns has the same rows in each piece.
        pieces = list(dict.fromkeys(Piece(p.name, p.stored_shape[:1], p.box[:1], p.corner[:-1]) for p in pieces))
    return [p._replace(name=f"{prefix}{p.name}.{kind}") for p in pieces]


def table_names(config: ModelConfig) -> tuple[str, str]:
    """Returns the stored names of the embedding and of the output layer."""
    return f"{_weights(config)['embedding'][0]}.weight", f"{_weights(config)['head'][0]}.weight"


def projection_pattern(config: ModelConfig, part: str = "blocks") -> re.Pattern[str]:
    """Returns a pattern that matches exactly the stored names of the matrices in `part` that can be quantized."""
    weights, spared = _weights(config), config.quantization.spared if config.quantization else ()
    modules = [module for module in weights if module.startswith(f"{part}.") and not module.startswith(spared)]
    modules = [module for module in modules if _LAYOUTS[module].is_projection]
    nested = weights["blocks"][0].replace("model.", family_named(config.architecture).nested_prefix)
    layers = f"({weights['blocks'][0]}|{nested}|{_MTP_LAYERS})"
    names = [f"{layers}.{{layer}}.{name}.weight" for module in modules for name in weights[module]]
    return re.compile("|".join(name.replace(".", r"\.").format(layer=r"\d+", expert=r"\d+") + "$" for name in names))


def _weights(config: ModelConfig) -> dict[str, list[str]]:
    return family_named(config.architecture).weights


def _is_used(module: str, config: ModelConfig) -> bool:
    if module == "head":
        return not config.tied_embeddings
    if module.startswith("blocks.delta_net."):
        return config.delta_net is not None
    return config.mixture is not None if module.startswith("blocks.experts.") else module != "blocks"


def _modules(config: ModelConfig, modules: list[str]) -> Iterator[tuple[str, str, str]]:
    """Yields the path of each module in a decoder, its key in the tables, and the prefix of its stored names."""
    (layers,), sparse = _weights(config)["blocks"], config.mixture.layers if config.mixture else ()
    recurrent = config.delta_net.layers if config.delta_net else ()
    for layer in range(config.num_layers):
        other_mixer = "blocks.attention." if layer in recurrent else "blocks.delta_net."
        absent = (other_mixer, "blocks.mlp." if layer in sparse else "blocks.experts.")
        for module in modules:
            if module.startswith("blocks.") and not module.startswith(absent):
                # A block holds either kind of mixer as its `attention`.
                path = module.replace("blocks", f"blocks.{layer}", 1).replace(".delta_net.", ".attention.")
                yield path, module, f"{layers}.{layer}."
    yield from ((module, module, "") for module in modules if not module.startswith("blocks."))


def _scales_of(piece: Piece, block: int, columns_at: int) -> Piece:
    """Returns the same cut of the matrix's row scales, which a parameter holds with their columns further forward."""
    (rows, columns), corner = piece.box, list(piece.corner[:-1])
    corner.insert(columns_at, piece.corner[-1] // block)
    shape = (piece.stored_shape[0], piece.stored_shape[1] // block)
    box = (rows, range(columns.start // block, columns.stop // block))
    return Piece(piece.name + SCALES, shape, box, tuple(corner), (len(corner) - 1, columns_at))
