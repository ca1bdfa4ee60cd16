"""The target's forward pass, its logits, and the commit of accepted tokens to its layers' state.

A pass is one program, `forward`, or several: `embed`, then `layers` for each run of layers, then `final_norm`. Runs
that are alike share their compiled code, so the compiler sees a few layers and not all. That saves most on a CPU,
where XLA writes each layer's kernels anew. It costs the host a dozen or so calls in place of one.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from spectre_jax.compile.options import TRIVIAL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Move
from spectre_jax.layers.attention import AttentionMetadata
from spectre_jax.layers.state import TokenMixer, commit_layers
from spectre_jax.models.decoder import Block, Decoder, Stream, run_blocks
from spectre_jax.runner.programs.inputs import INPUTS, unpack_inputs
from spectre_jax.runner.programs.program import Context, Operand, Program, Register, program

# JAX makes the host wait once 32 calls are queued. An accelerator has two steps in flight, and a CPU mostly one.
_MOST_RUNS, _MOST_RUNS_ON_CPU = 10, 16
_MOST_COMMITS = 5
# Up to here an accelerator's step may take so little time that the host's calls would count.
_LARGEST_WHOLE_BUCKET = 512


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
MOVES = Register(lambda context, bucket: context.array((2 * bucket,)))  # KV slots: all sources, then all destinations
_STREAM = Register(lambda context, bucket: (context.hidden(bucket),) * 2)
_METADATA = Register(_metadata_spec)
_OUTPUTS = (HIDDEN, _EVERY_HIDDEN, FEATURES)


def _forward(context: Context, bucket: int, model: Decoder, states: list[Any], inputs: Array) -> tuple[Any, ...]:
    batch, _ = unpack_inputs(inputs, bucket, context.config)
    hidden, features, states = model(batch, states, feature_layers=context.feature_layers)
    return *_outputs(context, bucket, hidden, features, inputs), states


def _embed(context: Context, bucket: int, model: Decoder, inputs: Array) -> tuple[Stream, AttentionMetadata]:
    return model.embed(unpack_inputs(inputs, bucket, context.config)[0])


def _layers(
    context: Context, _bucket: int, blocks: list[Block], states: list[Any], stream: Stream, metadata: AttentionMetadata
) -> tuple[Any, ...]:
    stream, entering, states = run_blocks(blocks, stream, states, metadata)
    return stream, entering if context.feature_layers else [], states


def _final_norm(
    context: Context, bucket: int, model: Decoder, stream: Stream, features: list[Array], inputs: Array
) -> tuple[Any, ...]:
    return _outputs(context, bucket, model.final_norm(stream), features, inputs)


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


def pass_programs(context: Context, states: list[Register | None]) -> Iterator[Program]:
    """Yields the programs of a pass, in order. Each bucket has either `forward` or all of the others."""
    config, model = context.config, context.model
    if context.runtime.platform == "cpu":
        in_runs = list(config.buckets) if model.config.num_layers > _MOST_RUNS else []
    else:
        in_runs = [size for size in config.buckets if size > max(_LARGEST_WHOLE_BUCKET, config.verified_rows)]
    whole = [size for size in config.buckets if size not in in_runs]

    # There is no room for the last step's hidden states beside a large pass.
    yield Program(
        "forward",
        _forward,
        lambda _: whole,
        reads=(TARGET, states, INPUTS),
        writes=(*_OUTPUTS, states),
        donates=(states,),
        clears=(_EVERY_HIDDEN,),
        result=HIDDEN,
        sizes_pool=not in_runs,
    )
    part = functools.partial(Program, buckets=lambda _: in_runs)
    yield part(
        "embed",
        _embed,
        reads=(TARGET, INPUTS),
        writes=(_STREAM, _METADATA),
        clears=(_EVERY_HIDDEN,),
        cpu_options=TRIVIAL_KERNELS,
    )
    taps = {layer: Register(lambda context, bucket: context.hidden(bucket)) for layer in context.feature_layers}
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
    features: Operand = [taps[layer] for layer in context.feature_layers]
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
    padded = np.full((2, size), config.no_kv_slot, np.int32)
    padded[:, : len(moves)] = list(zip(*moves, strict=True)) or 0
    return padded.ravel()


def _move_buckets(config: SchedulerConfig) -> Sequence[int]:
    return config.coarse_buckets_for(config.most_moves) if config.has_trees else [config.most_moves]


set_moves = Program(
    "set_moves", None, _move_buckets, writes=(MOVES,), idle=lambda config, size: pack_moves((), size, config)
)


def _commit(mixers: list[TokenMixer], _context: Context, _size: int, states: list[Any], moves: Array) -> list[Any]:
    return commit_layers(mixers, states, moves.reshape(2, -1))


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
