"""The programs with which an engine drafts for remote targets.

Their requests have no index on the device, so the host sends all that a call needs. It queues `plant`, and then a pass
and `grow` for each step, and reads only the last result.

    T  tokens in a step        S  sequences in it
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.gated_delta.batch import Runs
from spectre_jax.compile.options import SMALL_KERNELS
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.draft_messages import MAX_WIDTH
from spectre_jax.core.grown_tree import LEAF, GrownTree, GrowthJob
from spectre_jax.core.request import PagedSequence, Run
from spectre_jax.core.tree import MAX_GROWN, MAX_SENT, ROOT, TokenTree
from spectre_jax.layers.batch import forward_batch
from spectre_jax.models.drafters.trees import DraftBatch, Nodes, Rows, attach, grown
from spectre_jax.runner.buffers import Layout, as_float
from spectre_jax.runner.programs.inputs import INPUTS, pack_inputs
from spectre_jax.runner.programs.passes import LOGITS
from spectre_jax.runner.programs.program import Context, Program, Register, program
from spectre_jax.sampling.settings import SETTINGS_WIDTH, pack_settings

_WORDS = MAX_GROWN // 32
_NODE = np.dtype([("token", "i4"), ("prob", "f4"), *[(f"field_{n}", "i4") for n in range(4)], ("mask", "V16")])


def pack_prefill(
    chunks: dict[PagedSequence, int], runs: Sequence[Run | None], size: int, config: SchedulerConfig
) -> np.ndarray:
    """Returns a value for `INPUTS`, with so many of each sequence's last computed tokens. None gets a logit row."""
    page_table = np.zeros((min(size, config.max_running), config.pages_per_sequence), np.int32)
    counts, (tokens, positions), place = np.zeros(len(page_table), np.int32), np.zeros((2, size), np.int32), 0
    states, saves = np.zeros((len(Runs._fields) - 1, len(counts)), np.int32), np.full(size, -1, np.int32)
    for row, ((sequence, count), run) in enumerate(zip(chunks.items(), runs, strict=True)):
        start = sequence.computed - count
        page_table[row, : len(sequence.pages)], counts[row] = sequence.pages, count
        tokens[place : place + count] = sequence.tokens[start : sequence.computed]
        positions[place : place + count] = range(start, sequence.computed)
        if run:
            states[:, row] = *run[:-1], start
            for point, snapshot in run.saves:
                saves[place + point - 1 - start] = snapshot
        place += count
    packed = Runs._make([*states, saves]) if config.is_hybrid else None
    return pack_inputs(forward_batch(config, page_table, counts, tokens, positions, runs=packed), np.arange(0), config)


set_inputs = Program(
    "set_inputs",
    None,
    lambda config: config.buckets if config.drafts else (),
    writes=(INPUTS,),
    idle=lambda config, size: pack_prefill({}, (), size, config),
)


@functools.cache
def _layout(size: int, config: SchedulerConfig) -> Layout:
    """The jobs and their trees, which each step rewrites. `steps` counts those that have had a node to run."""
    sequences, node = min(size, config.max_running), Nodes.width(_WORDS)
    trees = {"nodes": (sequences, MAX_SENT, node), "frontier": (sequences, min(size, MAX_WIDTH), node)}
    jobs = {"limits": (8, sequences), "floats": (3, sequences), "settings": (sequences, SETTINGS_WIDTH)}
    jobs |= {"states": (4, sequences)} if config.is_hybrid else {}
    return Layout({**trees, "steps": (sequences,), **jobs, "page_table": (sequences, config.pages_per_sequence)})


_GROWTH = Register(lambda context, size: context.array((_layout(size, context.config).size,)))


def pack_jobs(jobs: Sequence[GrowthJob], size: int, config: SchedulerConfig) -> np.ndarray:
    buffer, parts = _layout(size, config).allocate()
    nodes = parts["nodes"].view(_NODE)[..., 0]
    for row, job in enumerate(jobs):
        sequence, sampling = job.sequence, job.sampling
        own = [(*node[:-1], node[-1].to_bytes(4 * _WORDS, "little")) for node in job.tree.nodes(sequence.tokens[-1])]
        nodes[row, : len(own)] = own
        lengths = (sequence.computed, sequence.computed + 1 + sampling.skipped)
        parts["limits"][:, row] = *lengths, job.steps, job.least_steps, job.max_depth, job.width, job.room, job.fan
        parts["floats"].view(np.float32)[:, row] = job.logit_scale, job.min_prob, min(job.floor, 2)
        parts["settings"][row] = pack_settings(sampling.params, sampling.seed)
        if job.run:
            parts["states"][:, row] = job.run[:-1]
        parts["page_table"][row, : len(sequence.pages)] = sequence.pages
    return buffer


def read_trees(result: np.ndarray, count: int, size: int, config: SchedulerConfig) -> list[tuple[GrownTree, int]]:
    """Returns the first `count` jobs' trees, and the steps that each had."""
    parts = _layout(size, config).split(result)
    nodes = Nodes.of(parts["nodes"][:count])
    rows, offsets = np.arange(count)[:, None], np.where(nodes.probs > 0, nodes.kv_offsets, LEAF)
    numbers = np.zeros((count, MAX_GROWN + 1), np.int32)  # by KV offset; leaves go to the last place
    numbers[rows, offsets] = np.arange(ROOT, MAX_SENT - 1)
    columns = (nodes.tokens, numbers[rows, nodes.parents], nodes.probs, offsets)
    trees = []
    for row, end in enumerate(np.count_nonzero(nodes.probs, axis=1).tolist()):
        tokens, parents, probs, kv_offsets = (tuple(column[row, 1:end].tolist()) for column in columns)
        trees.append(GrownTree(TokenTree(tokens, parents, probs), kv_offsets))
    return list(zip(trees, parts["steps"].tolist(), strict=False))


@dataclasses.dataclass
class _Growth:
    context: Context
    size: int
    parts: dict[str, Array]

    @functools.cached_property
    def batch(self) -> DraftBatch:
        parts, (roots, lengths, _, _, max_depths, _, _, fans) = self.parts, self.parts["limits"]
        logit_scales, min_probs, _ = as_float(parts["floats"])
        given = (parts["page_table"], roots, lengths, parts["settings"], logit_scales, max_depths, min_probs)
        if (states := parts.get("states")) is not None:  # The first step leaves the state in its slot, and settled.
            slots, _, _, settled = states
            states = jnp.where(parts["steps"] > 0, jnp.stack([slots, slots, settled, settled]), states)
        context, width = self.context, parts["frontier"].shape[1]
        return DraftBatch(context.config, context.runtime.mesh, width, *given, fans[:, None, None], states=states)

    def next_step(self, nodes: Nodes) -> tuple[Array, Any]:
        """Chooses a frontier, and returns the values for `_GROWTH` and `INPUTS`."""
        config, parts, taken = self.context.config, self.parts, self.parts["steps"]
        _, _, steps, least_steps, _, widths, rooms, _ = parts["limits"]
        used, floors = grown(nodes), jnp.where(taken < least_steps, 0, as_float(parts["floats"][2]))
        widths = jnp.where(taken < steps, jnp.minimum(widths, rooms - used), 0)
        frontier, nodes = self.batch.choose(nodes, used, widths, floors)
        rows = Rows.of(frontier, self.size)
        parts = parts | {"nodes": nodes.table(), "frontier": frontier.table(), "steps": taken + (rows.counts > 0)}
        inputs = pack_inputs(self.batch.inputs(rows), jnp.arange(self.size), config)
        return _layout(self.size, config).join(list(parts.values())), inputs


def _buckets(config: SchedulerConfig) -> Sequence[int]:
    return config.coarse_buckets_for(config.scored_rows) if config.drafts else ()


@program(
    buckets=_buckets,
    writes=(_GROWTH, INPUTS),
    idle=lambda config, size: pack_jobs((), size, config),
    cpu_options=SMALL_KERNELS,
)
def plant(context: Context, size: int, buffer: Array) -> tuple[Array, Array]:
    growth = _Growth(context, size, _layout(size, context.config).split(buffer))
    return growth.next_step(Nodes.of(growth.parts["nodes"]))


@program(
    buckets=_buckets,
    reads=(LOGITS, _GROWTH),
    writes=(_GROWTH, INPUTS),
    result=_GROWTH,
    sizes_pool=True,
    cpu_options=SMALL_KERNELS,
)
def grow(context: Context, size: int, logits: Array, state: Array) -> tuple[Array, Array]:
    """Gives the nodes that have just run their children, and lays out the next pass."""
    growth = _Growth(context, size, _layout(size, context.config).split(state))
    nodes, frontier = Nodes.of(growth.parts["nodes"]), Nodes.of(growth.parts["frontier"])
    children = growth.batch.children(frontier, growth.batch.rank(Rows.of(frontier, size), logits))
    return growth.next_step(attach([nodes, children], MAX_SENT, keeps_spine=True))
