"""A forward pass as several programs: `embed`, then `layers` for each run of layers, then `final_norm`.

Runs that are alike share one program, so the compiler sees a few layers and not all. That saves most on a CPU, where
XLA writes each layer's kernels anew. It costs the host a dozen or so calls in place of one.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.models.decoder import Block, Decoder
from spectre_jax.runner.programs import Hidden

# JAX makes the host wait once 32 calls are queued. An accelerator has two steps in flight, and a CPU mostly one.
_MOST_RUNS, _MOST_RUNS_ON_CPU = 10, 16
_MOST_MOVES = 5
# Up to here an accelerator's step may take so little time that the host's calls would count.
_LARGEST_WHOLE_BUCKET = 512


class Run(NamedTuple):
    program: str
    layers: range
    blocks: list[Block]


def is_in_runs(model: Decoder, config: SchedulerConfig, bucket: int) -> bool:
    if model.runtime.platform == "cpu":
        return model.config.num_layers > _MOST_RUNS
    return bucket > max(_LARGEST_WHOLE_BUCKET, config.verified_rows)


def runs_of(model: Decoder) -> list[Run]:
    """The first kind of run has the program `layers`. A shorter run, or one with other blocks, has `layers_1`."""
    blocks, length = list(model.blocks), _run_length(model)
    kinds: dict[Any, int] = {}
    runs = []
    for start in range(0, len(blocks), length):
        own = blocks[start : start + length]
        kind = kinds.setdefault(jax.tree.structure(own), len(kinds))
        runs.append(Run(f"layers_{kind}" if kind else "layers", range(start, start + len(own)), own))
    return runs


def layers_per_move(model: Decoder) -> int:
    """The layers whose KV one call of `compact` moves. A CPU's compiler spends as long on each as on the first."""
    layers = model.config.num_layers
    if model.runtime.platform != "cpu" or layers <= _MOST_RUNS:
        return layers
    return layers // max(calls for calls in range(1, _MOST_MOVES + 1) if not layers % calls)


def _run_length(model: Decoder) -> int:
    """A length that leaves no shorter run at the end is worth up to half as much again."""
    layers = model.config.num_layers
    shortest = -(-layers // (_MOST_RUNS_ON_CPU if model.runtime.platform == "cpu" else _MOST_RUNS))
    return next((length for length in range(shortest, shortest * 3 // 2 + 1) if not layers % length), shortest)


class ForwardInRuns:
    """Queues the programs of a pass. It takes and returns what `Programs.forward` does."""

    def __init__(self, model: Decoder, programs: Mapping[tuple[str, int], Any], feature_layers: Sequence[int]) -> None:
        self._programs = programs
        self._feature_layers = feature_layers
        self._runs = [(run, jax.tree.leaves(run.blocks)) for run in runs_of(model)]

    def __call__(
        self, bucket: int, weights: list[Array], caches: list[Array], buffer: Any, *, briefly: bool = False
    ) -> tuple[Hidden, Array | None, list[Array]]:
        """`briefly` is for warm-up: it runs each program, but leaves out the runs that would only repeat one."""
        stream, metadata, kept = self._programs["embed", bucket](weights, buffer)
        written, done = list(caches), set()
        tapped: dict[int, Array] = {}
        for run, own_weights in self._runs:
            taps, own = set(self._feature_layers).intersection(run.layers), slice(run.layers.start, run.layers.stop)
            if briefly and run.program in done and not taps:
                continue
            done.add(run.program)
            program = self._programs[run.program, bucket]
            stream, entering, written[own] = program(own_weights, caches[own], stream, metadata)
            tapped |= {layer: entering[layer - own.start] for layer in taps}
        parts = [tapped[layer] for layer in self._feature_layers]
        hidden, features = self._programs["final_norm", bucket](weights, stream, kept, parts)
        return hidden, features, written
