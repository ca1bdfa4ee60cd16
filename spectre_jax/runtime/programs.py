"""The functions that get compiled.

A step is `forward`, `logits` and `verify`, queued on the device without a wait between them. They are apart
so that the decoder compiles once for each count of nodes, and not again for each count of sampled rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.tree_attention.api import move_kv
from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.core.batch import SchedulerConfig
from spectre_jax.core.messages import MAX_DRAFT_STEPS
from spectre_jax.core.tree import MAX_FAN
from spectre_jax.models.decoder import CACHE_AXES, Decoder, Nodes
from spectre_jax.models.layers import Placement
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.runtime import packing
from spectre_jax.sampling.acceptance import accepted_rows
from spectre_jax.sampling.logprobs import logprob_table
from spectre_jax.sampling.sampler import guesses, sample

Arrays = list[Array]


@dataclasses.dataclass(frozen=True)
class Programs:
    """`weights` is always the flattened decoder: flattening a module on every call would cost milliseconds."""

    structure: Any  # the decoder's treedef
    placement: Placement
    scheduler_config: SchedulerConfig

    def forward(self, nodes: int, weights: Arrays, caches: Arrays, buffer: Array) -> tuple[Array, Arrays]:
        """Returns the hidden states of the nodes to sample from, in a shape that all buckets share."""
        parts = packing.forward_layout(nodes, self.scheduler_config).split(buffer)
        hidden, caches = self._model(weights)(packing.unpack_nodes(parts), caches)
        return hidden[parts["sampled_nodes"]], caches

    def logits(self, rows: int, weights: Arrays, hidden: Array) -> Array:
        return self._model(weights).logits(hidden[:rows])

    def verify(self, rows: int, logits: Array, buffer: Array) -> Array:
        """Returns `[R]`: the token sampled after each row on an accepted path, and -1 for the other rows."""
        parts = packing.sample_layout(rows).split(buffer)
        sampled = self._by_vocab(sample, logits, parts["positions"], packing.unpack_settings(parts["settings"]))
        return jnp.where(accepted_rows(sampled, parts["tokens"], parts["parents"]), sampled, -1)

    def guess(self, rows: int, logits: Array, buffer: Array) -> Array:
        """Returns `[2, R, MAX_FAN]`: the tokens likeliest to follow each row, and the bits of their chances."""
        parts = packing.guess_layout(rows).split(buffer)
        settings = packing.unpack_settings(parts["settings"])
        sharpness = lax.bitcast_convert_type(parts["sharpness"], jnp.float32)
        best = functools.partial(guesses, count=MAX_FAN)
        tokens, chances = self._by_vocab(best, logits, parts["positions"], settings, sharpness)
        return jnp.stack([tokens, lax.bitcast_convert_type(chances, jnp.int32)])

    def logprobs(self, logits: Array, chosen: Array) -> Array:
        return self._by_vocab(logprob_table, logits, chosen)

    def compact(self, caches: Arrays, moves: Array) -> Arrays:
        """Moves accepted nodes' KV to where plain decoding would have put it. `moves` is R sources, R ends."""
        cache_spec = spec(*CACHE_AXES)
        move = jax.shard_map(
            move_kv, mesh=self.placement.mesh, in_specs=(cache_spec, spec(), spec()), out_specs=cache_spec
        )
        return [move(cache, *moves.reshape(2, -1)) for cache in caches]

    def draft(self, rows: int, weights: Arrays, caches: Arrays, buffer: Array) -> tuple[Array, Arrays]:
        """All the steps of chains in one loop, returning `[MAX_DRAFT_STEPS, R]`. Longest jobs come first."""
        parts = packing.draft_layout(rows, self.scheduler_config).split(buffer)
        model, page_size = self._model(weights), self.scheduler_config.page_size
        settings, page_table = packing.unpack_settings(parts["settings"]), parts["page_table"]

        def step(index: Array, state: tuple[Array, Array, Arrays]) -> tuple[Array, Array, Arrays]:
            tokens, drafted, caches = state
            positions, live = parts["positions"] + index, index < parts["steps"]
            pages = page_table[jnp.arange(rows), positions // page_size]
            slot_mapping = jnp.where(
                live, pages * page_size + positions % page_size, packing.nowhere(self.scheduler_config)
            )
            batch = RaggedBatch(live.astype(jnp.int32), page_table, positions + 1, jnp.zeros_like(positions))
            hidden, caches = model(Nodes(tokens, positions, slot_mapping, batch), caches, decode_only=True)
            tokens = self._by_vocab(sample, model.logits(hidden), positions + 1 + parts["skipped"], settings)
            return tokens, drafted.at[index].set(tokens), caches

        start = (parts["tokens"], jnp.zeros((MAX_DRAFT_STEPS, rows), jnp.int32), caches)
        _, drafted, caches = lax.fori_loop(0, parts["steps"][0], step, start)
        return drafted, caches

    def _by_vocab(self, function: Callable[..., Any], logits: Array, *others: Any) -> Any:
        return jax.shard_map(
            functools.partial(function, axis=TENSOR),
            mesh=self.placement.mesh,
            in_specs=(spec(None, "vocab"), *[spec()] * len(others)),
            out_specs=spec(),
            check_vma=False,
        )(logits, *others)

    def _model(self, weights: Arrays) -> Decoder:
        return jax.tree.unflatten(self.structure, weights)
