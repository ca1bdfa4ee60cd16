"""The target's forward pass, its logits, and the commit of accepted tokens to its layers' state.

A pass is one program, `forward`, or several: `embed`, then `layers` for each run of layers, then `final_norm`. Runs
that are alike share their compiled code, so the compiler sees a few layers and not all. That saves most on a CPU,
where XLA writes each layer's kernels anew. It costs the host a dozen or so calls in place of one.

In a *short* step the host's calls count, so its one program also does the work of `prepare` and `logits`. A *wide* pass
is for a step of few sequences: attention then takes larger tiles, and so reads each context less often.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.gated_delta.batch import Runs
from kernels_pallas.tree_attention.batch import few_sequences
from spectre_jax.compile.options import TRIVIAL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Move
from spectre_jax.layers.attention import AttentionMetadata
from spectre_jax.layers.state import TokenMixer, commit_layers
from spectre_jax.models.decoder import Block, Decoder, Stream, run_blocks
from spectre_jax.runner.programs.inputs import INPUTS, prepare, unpack_inputs
from spectre_jax.runner.programs.program import Context, Operand, Program, Register, fuse, program

# JAX makes the host wait once 32 calls are queued. An accelerator has two steps in flight, and a CPU mostly one.
_MOST_RUNS, _MOST_RUNS_ON_CPU = 10, 16
_MOST_COMMITS = 5
# Up to here an accelerator's step may take so little time that the host's calls would count.
_LARGEST_WHOLE_BUCKET = 512
_LONGEST_SHORT_STEP = 32  # A short prefill computes logits for all its tokens, and up to here those are nearly free.


def _kept_spec(context: Context, bucket: int) -> Any:
    return context.hidden(context.config.kept_nodes(bucket)) if context.config.serves else None


def _features_spec(context: Context, bucket: int) -> Any:
    return context.hidden(bucket, len(context.feature_layers)) if context.feature_layers else None


def _logits_spec(context: Context, bucket: int) -> Any:
    return context.array((bucket, context.model.sharded.vocab_size), jnp.float32, (None, "vocab"))


def _metadata_spec(context: Context, bucket: int) -> AttentionMetadata:
    traced = jax.eval_shape(functools.partial(_embed, context, bucket), context.model, INPUTS.spec(context, bucket))[1]
    return jax.tree.map(lambda like: context.array(like.shape, like.dtype), traced)


TARGET = Register(lambda context, _: context.model, weights=True)
# The final hidden states, padded to sizes that several buckets share.
HIDDEN = Register(lambda context, _: context.hidden(context.config.scored_rows))  # for the logit rows
_EVERY_HIDDEN = Register(_kept_spec)  # for prompt logprobs: every token's, from the last one back
FEATURES = Register(_features_spec)  # what a local drafter reads
LOGITS = Register(_logits_spec)
MOVES = Register(lambda context, bucket: context.array((len(context.config.no_move) * bucket,)))  # a row for each part
_STREAM = Register(lambda context, bucket: (context.hidden(bucket),) * 2)
_METADATA = Register(_metadata_spec)
_OUTPUTS = (HIDDEN, _EVERY_HIDDEN, FEATURES)


def _forward(
    context: Context, bucket: int, model: Decoder, states: list[Any], inputs: Array, *, wide: bool = False
) -> tuple[Any, ...]:
    batch, _ = unpack_inputs(inputs, bucket, context.config)
    if wide:
        counts, page_table = (part[: few_sequences(bucket)] for part in batch.ragged[:2])
        batch = batch._replace(ragged=batch.ragged._replace(node_counts=counts, page_table=page_table))
        if runs := batch.runs:
            batch = batch._replace(runs=Runs._make([*(part[: len(counts)] for part in runs[:-1]), runs.saves]))
    hidden, features, states = model(batch, states, feature_layers=context.feature_layers)
    return *_outputs(context, bucket, hidden, features, inputs), states


def _embed(context: Context, bucket: int, model: Decoder, inputs: Array) -> tuple[Stream, AttentionMetadata]:
    return model.embed(unpack_inputs(inputs, bucket, context.config)[0])


def _layers(
    context: Context, _bucket: int, blocks: list[Block], states: list[Any], stream: Stream, metadata: AttentionMetadata
) -> tuple[Any, ...]:
    stream, entering, states = run_blocks(blocks, stream, states, metadata)
    return stream, entering if _tapped_layers(context) else [], states


def _final_norm(
    context: Context, bucket: int, model: Decoder, stream: Stream, features: list[Array], inputs: Array
) -> tuple[Any, ...]:
    hidden = model.final_norm(stream)
    by_layer = dict(zip(_tapped_layers(context), features, strict=True))
    return _outputs(context, bucket, hidden, [by_layer.get(layer, hidden) for layer in context.feature_layers], inputs)


def _tapped_layers(context: Context) -> list[int]:
    """Lists the layers whose inputs a drafter reads. The one after the last stands for the final hidden states."""
    return [layer for layer in context.feature_layers if layer < context.model.config.num_layers]


def _outputs(context: Context, bucket: int, hidden: Array, features: list[Array], inputs: Array) -> tuple[Any, ...]:
    config = context.config
    batch, sampled = unpack_inputs(inputs, bucket, config)
    last_first = jnp.maximum(batch.ragged.node_counts.sum() - 1 - jnp.arange(config.kept_nodes(bucket)), 0)
    joined = jnp.concatenate(features, axis=1) if features else None
    return hidden[sampled], hidden[last_first] if config.serves else None, joined


def state_register(mixer: TokenMixer) -> Register:
    return Register(lambda context, _: mixer.state_spec(context.pool), persistent=True)


def _weights_register(layers: range) -> Register:
    return Register(lambda context, _: [context.model.blocks[layer] for layer in layers], weights=True)


def longest_short_step(model: Decoder) -> int:
    return 0 if _is_always_in_runs(model) else _LONGEST_SHORT_STEP


def _is_always_in_runs(model: Decoder) -> bool:
    return model.runtime.platform == "cpu" and model.config.num_layers > _MOST_RUNS


def _has_wider_tiles(context: Context, size: int) -> bool:
    """Only a Pallas kernel reads the context once for each tile. Powers of two keep the variants few."""
    backend, sharded, shards = context.runtime.attention, context.model.sharded, context.runtime.mesh.size
    tile = functools.partial(
        backend.tile_size, size, heads=sharded.heads // shards, kv_heads=sharded.kv_heads // shards
    )
    is_wider = tile(few_sequences(size)) > tile(min(size, context.config.max_running))
    return is_wider and backend.name not in ("xla", "cpu") and size.bit_count() == 1


def _whole_passes(context: Context, states: list[Register | None], sizes: list[int], *, wide: bool) -> list[Program]:
    config, suffix = context.config, "_wide" * wide
    forward = Program(
        f"forward{suffix}",
        functools.partial(_forward, wide=wide),
        lambda _: [size for size in sizes if not config.is_short(size)],
        reads=(TARGET, states, INPUTS),
        writes=(*_OUTPUTS, states),
        donates=(states,),
        clears=(_EVERY_HIDDEN,),  # There is no room for the last step's hidden states beside a large pass.
        result=HIDDEN,
        sizes_pool=not wide and config.step_nodes in sizes,
    )
    parts, short = [forward, logits] if config.drafts else [prepare, forward, logits], [*filter(config.is_short, sizes)]
    sizes_pool = not wide and config.step_nodes in short
    return [
        fuse(f"forward_short{suffix}", parts, buckets=lambda _: short, result=HIDDEN, sizes_pool=sizes_pool),
        forward,
    ]


def wide_programs(context: Context, states: list[Register | None]) -> list[Program]:
    sizes = [size for size in _whole_buckets(context) if _has_wider_tiles(context, size)]
    return _whole_passes(context, states, sizes, wide=True)


def _whole_buckets(context: Context) -> list[int]:
    config = context.config
    largest = (
        config.step_nodes if context.runtime.platform == "cpu" else max(_LARGEST_WHOLE_BUCKET, config.verified_rows)
    )
    largest = config.longest_short_step if _is_always_in_runs(context.model) else largest
    return [size for size in config.buckets if size <= largest]


def pass_programs(context: Context, states: list[Register | None]) -> Iterator[Program]:
    """Yields the programs of a pass, in order. Each bucket has either one that is whole, or all of the others."""
    model, whole = context.model, _whole_buckets(context)
    in_runs = [size for size in context.config.buckets if size not in whole]
    yield from _whole_passes(context, states, whole, wide=False)
    part = functools.partial(Program, buckets=lambda _: in_runs)
    yield part(
        "embed",
        _embed,
        reads=(TARGET, INPUTS),
        writes=(_STREAM, _METADATA),
        clears=(_EVERY_HIDDEN,),
        cpu_options=TRIVIAL_KERNELS,
    )
    taps = {layer: Register(lambda context, bucket: context.hidden(bucket)) for layer in _tapped_layers(context)}
    first_of_kind: dict[Any, str] = {}
    for run in _runs(context) if in_runs else ():
        name, blocks = f"layers_{run.start}", [model.blocks[layer] for layer in run]
        first = first_of_kind.setdefault(jax.tree.structure(blocks), name)
        own, tapped = states[run.start : run.stop], [taps.get(layer) for layer in run if taps]
        yield part(
            name,
            _layers,
            reads=(_weights_register(run), own, _STREAM, _METADATA),
            writes=(_STREAM, tapped, own),
            donates=(own, _STREAM),
            sizes_pool=True,
            executable=None if first == name else first,
            repeats=first != name and not any(tapped),
        )
    features: Operand = [taps[layer] for layer in _tapped_layers(context)]
    yield part(
        "final_norm",
        _final_norm,
        reads=(TARGET, _STREAM, features, INPUTS),
        writes=_OUTPUTS,
        clears=(_STREAM, _METADATA, features),
        result=HIDDEN,
    )


def _runs(context: Context) -> list[range]:
    """Prefers a length that divides the layers evenly, if it is at most 1.5 times the shortest allowed."""
    layers = context.model.config.num_layers
    shortest = -(-layers // (_MOST_RUNS_ON_CPU if context.runtime.platform == "cpu" else _MOST_RUNS))
    length = next((length for length in range(shortest, shortest * 3 // 2 + 1) if not layers % length), shortest)
    return [range(layers)[start : start + length] for start in range(0, layers, length)]


@program(
    buckets=lambda config: sorted({config.scored_rows, config.step_nodes}) if config.serves else (),
    reads=(_EVERY_HIDDEN,),
    writes=(HIDDEN,),
    idle=lambda config, _: np.zeros(config.scored_rows, np.int32),
)
def pick(_context: Context, _bucket: int, every_hidden: Array, from_last: Array) -> Array:
    """Makes some prompt tokens the logit rows, for their logprobs."""
    return every_hidden[from_last]


@program(buckets=lambda config: config.coarse_buckets_for(config.scored_rows), reads=(TARGET, HIDDEN), writes=(LOGITS,))
def logits(_context: Context, rows: int, model: Decoder, hidden: Array) -> Array:
    return model.logits(hidden[:rows])


def pack_moves(moves: Sequence[Move], size: int, config: SchedulerConfig) -> np.ndarray:
    padded = np.tile(np.array(config.no_move, np.int32)[:, None], size)
    padded[:, : len(moves)] = list(zip(*moves, strict=True)) or 0
    return padded.ravel()


def _move_buckets(config: SchedulerConfig) -> Sequence[int]:
    return config.coarse_buckets_for(config.most_moves) if config.has_trees else [config.most_moves]


set_moves = Program(
    "set_moves", None, _move_buckets, writes=(MOVES,), idle=lambda config, size: pack_moves((), size, config)
)


def _commit(mixers: list[TokenMixer], _context: Context, size: int, states: list[Any], moves: Array) -> list[Any]:
    return commit_layers(mixers, states, moves.reshape(-1, size))


def commit_programs(context: Context, states: list[Register | None]) -> Iterator[Program]:
    """Yields the programs that make the `MOVES` in every layer.

    A CPU's compiler spends as long on each layer as on the first, so there a deep model's layers go in equal groups.
    """
    mixers, layers = context.model.mixers, len(states)
    groups = 1
    if context.runtime.platform == "cpu" and layers > _MOST_RUNS:
        groups = max(count for count in range(1, _MOST_COMMITS + 1) if not layers % count)
    first_of_kind: dict[Any, str] = {}
    for start in range(0, layers, layers // groups):
        name, own = f"compact_{start}" if start else "compact", slice(start, start + layers // groups)
        first = first_of_kind.setdefault(tuple(map(type, mixers[own])), name)
        yield Program(
            name,
            functools.partial(_commit, mixers[own]),
            _move_buckets,
            reads=(states[own], MOVES),
            writes=(states[own],),
            donates=(states[own],),
            executable=None if first == name else first,
        )
