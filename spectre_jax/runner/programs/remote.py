"""The programs with which an engine drafts for remote targets.

Their requests have no index on the device, so the host lays out each pass itself.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from spectre_jax.compile.options import SMALL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.batch import Expansion
from spectre_jax.core.draft_messages import MAX_DRAFT_STEPS
from spectre_jax.core.request import PagedSequence
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.layers.batch import forward_batch
from spectre_jax.models.decoder import Decoder
from spectre_jax.runner.buffers import Layout, as_bits, as_float
from spectre_jax.runner.programs.inputs import INPUTS, pack_inputs, unpack_inputs
from spectre_jax.runner.programs.passes import LOGITS, TARGET
from spectre_jax.runner.programs.program import Context, Program, Register, program
from spectre_jax.sampling import sampler
from spectre_jax.sampling.sampler import by_vocab, unpack_settings

_DRAFTED = Register(lambda context, rows: None)  # Only the host reads it.


def _pack(
    counts: dict[PagedSequence, int], size: int, config: SchedulerConfig, *, sampled: int = 0, **per_token: Any
) -> np.ndarray:
    """Returns a value for `INPUTS`. `per_token` has the arguments of `forward_batch`, without padding."""

    def padded(values: Any, rows: int) -> np.ndarray:
        table = np.zeros((rows, *getattr(values, "shape", ())[1:]), np.int32)
        table[: len(values)] = values
        return table

    page_table = np.zeros((min(size, config.max_running), config.pages_per_sequence), np.int32)
    for row, sequence in zip(page_table, counts, strict=False):
        row[: len(sequence.pages)] = sequence.pages
    columns = {name: padded(values, size) for name, values in per_token.items()}
    batch = forward_batch(config, page_table, padded(list(counts.values()), len(page_table)), **columns)
    return pack_inputs(batch, np.arange(sampled), config)


def pack_prefill(chunks: dict[PagedSequence, int], size: int, config: SchedulerConfig) -> np.ndarray:
    """Lays out so many of each sequence's uncomputed tokens. None gets a logit row."""
    tokens: list[int] = []
    positions: list[int] = []
    for sequence, count in chunks.items():
        tokens += sequence.tokens[sequence.computed : sequence.computed + count]
        positions += range(sequence.computed, sequence.computed + count)
    return _pack(chunks, size, config, tokens=tokens, kv_positions=positions)


def pack_expansions(expansions: Sequence[Expansion], size: int, config: SchedulerConfig) -> np.ndarray:
    """Lays out the nodes of trees. Each gets a logit row."""
    tokens, depths, offsets, masks = zip(*itertools.chain(*(each.nodes for each in expansions)), strict=True)
    counts = {each.sequence: len(each.nodes) for each in expansions}
    roots = np.repeat([sequence.computed for sequence in counts], list(counts.values()))
    words = np.frombuffer(b"".join(mask.to_bytes(config.tree_slots // 8, "little") for mask in masks), "<i4")
    return _pack(
        counts,
        size,
        config,
        sampled=len(tokens),
        tokens=tokens,
        kv_positions=roots + offsets,
        positions=roots + depths,
        prefix=roots,
        ancestors=words.reshape(len(tokens), -1),
    )


set_inputs = Program(
    "set_inputs",
    None,
    lambda config: config.buckets if config.drafts else (),
    writes=(INPUTS,),
    idle=lambda config, size: pack_prefill({}, size, config),
)


@functools.cache
def _sampling_layout(rows: int) -> Layout:
    per_row = dict.fromkeys(("positions", "logit_scale", "steps"), (rows,))
    return Layout({**per_row, "settings": (rows, sampler.SETTINGS_WIDTH)})


def pack_sampling(expansions: Sequence[Expansion], rows: int, steps: Sequence[int] = (), depth: int = 0) -> np.ndarray:
    """Gives each node what it needs to draw the target's noise.

    For chains, the nodes are their roots, `steps` are their lengths, and `depth` of those steps are queued already.
    """
    buffer, parts = _sampling_layout(rows).allocate()
    parts["steps"][: len(steps)] = [count - depth for count in steps]
    parts["settings"][:] = sampler.GREEDY
    first = 0
    for sequence, sampling, logit_scale, nodes in expansions:
        own = slice(first, first + len(nodes))
        parts["positions"][own] = [sequence.computed + depth + node.depth + 1 + sampling.skipped for node in nodes]
        parts["logit_scale"].view(np.float32)[own] = logit_scale
        parts["settings"][own] = sampler.pack_settings(sampling.params, sampling.seed)
        first = own.stop
    return buffer


@program(
    buckets=lambda config: config.coarse_buckets_for(config.scored_rows) if config.drafts else (),
    reads=(LOGITS,),
    writes=(_DRAFTED,),
    idle=lambda _, rows: pack_sampling((), rows),
    result=_DRAFTED,
    sizes_pool=True,
    cpu_options=SMALL_KERNELS,
)
def top_tokens(context: Context, rows: int, logits: Array, buffer: Array) -> Array:
    """Returns `[2, R, MAX_FAN]`: the tokens likeliest to follow each row, and the bits of their probabilities."""
    parts = _sampling_layout(rows).split(buffer)
    best = functools.partial(sampler.top_draft_tokens, count=MAX_FAN)
    others = (parts["positions"], unpack_settings(parts["settings"]), as_float(parts["logit_scale"]))
    tokens, probs = by_vocab(context.runtime.mesh, best, logits, *others)
    return jnp.stack([tokens, as_bits(probs)])


def _next_depth(context: Context, rows: int, logits: Array, inputs: Array, buffer: Array, depth: Any) -> Any:
    """Returns each chain's next token, and the next pass's inputs."""
    config, parts = context.config, _sampling_layout(rows).split(buffer)
    settings = unpack_settings(parts["settings"])
    tokens = by_vocab(context.runtime.mesh, sampler.sample, logits, parts["positions"] + depth, settings)
    last, sampled = unpack_inputs(inputs, rows, config)
    page_table = last.ragged.page_table
    continues = (parts["steps"][: len(page_table)] > depth + 1).astype(jnp.int32)
    batch = forward_batch(config, page_table, continues, tokens, last.positions + 1)
    return tokens, pack_inputs(batch, sampled, config)


def _draft_chains(
    context: Context, rows: int, model: Decoder, states: list[Any], inputs: Array, buffer: Array
) -> tuple[Array, list[Any]]:
    """Drafts every depth in one loop, and returns the tokens `[MAX_DRAFT_STEPS, R]`."""

    def step(depth: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        drafted, states, inputs = carry
        hidden, _, states = model(unpack_inputs(inputs, rows, context.config)[0], states, decode_only=True)
        tokens, inputs = _next_depth(context, rows, model.logits(hidden), inputs, buffer, depth)
        return drafted.at[depth].set(tokens), states, inputs

    longest = _sampling_layout(rows).split(buffer)["steps"][0]
    return lax.fori_loop(0, longest, step, (jnp.zeros((MAX_DRAFT_STEPS, rows), jnp.int32), states, inputs))[:2]


def chain_programs(
    config: SchedulerConfig, states: list[Register | None], passes: dict[int, list[Program]]
) -> tuple[Program, Program]:
    """Returns `draft_chains`, and `extend_chains` for the buckets whose pass is several programs.

    Those can't be in a loop on the device, so the host queues each depth's pass, with `extend_chains` after it.
    """
    buckets = config.coarse_buckets_for(config.max_running) if config.drafts else []
    whole = [rows for rows in buckets if len(passes[rows]) == 1]
    chains = functools.partial(Program, idle=lambda _, rows: pack_sampling((), rows), result=_DRAFTED)
    draft_chains = chains(
        "draft_chains",
        _draft_chains,
        lambda _: whole,
        reads=(TARGET, states, INPUTS),
        writes=(_DRAFTED, states),
        donates=(states,),
    )
    extend_chains = chains(
        "extend_chains",
        functools.partial(_next_depth, depth=0),
        lambda _: [rows for rows in buckets if rows not in whole],
        reads=(LOGITS, INPUTS),
        writes=(_DRAFTED, INPUTS),
        cpu_options=SMALL_KERNELS,
    )
    return draft_chains, extend_chains
