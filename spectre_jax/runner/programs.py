"""The functions that get compiled.

A step is `select` if it has drafts, then `prepare`, `forward`, `logits` and `sample`, queued on the device without a
wait between them. They are apart so that the decoder compiles once for each count of nodes, and not again for each
count of candidates or of sampled rows, and so that penalties and masks can come in between. A local source
adds `local_draft` before `prepare`, and `local_extend`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.draft_messages import MAX_DRAFT_STEPS
from spectre_jax.core.tree import MAX_DRAFT, MAX_FAN
from spectre_jax.layers.attention import AttentionMetadata, ForwardBatch, move_slots
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.decoder import Decoder, Stream, run_blocks
from spectre_jax.parallel.mesh import TENSOR, spec
from spectre_jax.runner import packing
from spectre_jax.runner.buffers import as_bits, as_float
from spectre_jax.runner.device_state import RequestState, commit
from spectre_jax.runner.step_inputs import NOT_FINITE, PADDING, LogitRows
from spectre_jax.sampling import penalties
from spectre_jax.sampling.acceptance import accepted_rows
from spectre_jax.sampling.logprobs import logprob_table
from spectre_jax.sampling.penalties import PenaltyState
from spectre_jax.sampling.sampler import divisor, guesses, is_sound, sample

Arrays = list[Array]
_PENALTY_SPECS = PenaltyState._make([spec(None, "vocab"), spec(None, "vocab"), spec(), spec()])


class Hidden(NamedTuple):
    """The final hidden states that a pass keeps, in shapes that many buckets share; or the nodes that they are of."""

    sampled: Any  # [scored_rows, hidden]
    last_first: Any  # [kept_nodes, hidden], every node from the last one back; None on an engine that only drafts


@dataclasses.dataclass(frozen=True)
class Programs:
    """`weights` is always the flattened decoder: flattening a module on every call would cost milliseconds."""

    structure: Any  # the decoder's treedef
    runtime: RuntimeConfig
    scheduler_config: SchedulerConfig
    feature_layers: tuple[int, ...] = ()  # whose hidden states a head reads

    def forward(
        self, nodes: int, weights: Arrays, caches: Arrays, buffer: Array
    ) -> tuple[Hidden, Array | None, Arrays]:
        """The second result has the features for a head."""
        parts = packing.forward_layout(nodes, self.scheduler_config).split(buffer)
        model, inputs, features = self._model(weights), packing.unpack_nodes(parts), None
        if self.feature_layers:
            hidden, features, caches = model.with_features(inputs, caches, self.feature_layers)
        else:
            hidden, caches = model(inputs, caches)
        return _rows_of(hidden, self._kept(parts)), features, caches

    def embed(self, nodes: int, weights: Arrays, buffer: Array) -> tuple[Stream, AttentionMetadata, Hidden]:
        """This and the next two are `forward` in parts, for `layer_runs`."""
        parts = packing.forward_layout(nodes, self.scheduler_config).split(buffer)
        return *self._model(weights).embed(packing.unpack_nodes(parts)), self._kept(parts)

    def layers(
        self, structure: Any, weights: Arrays, caches: Arrays, stream: Stream, metadata: AttentionMetadata
    ) -> tuple[Stream, Arrays, Arrays]:
        """`structure` and `weights` are those of a list of blocks."""
        stream, entering, caches = run_blocks(jax.tree.unflatten(structure, weights), stream, caches, metadata)
        return stream, entering if self.feature_layers else [], caches

    def final_norm(
        self, weights: Arrays, stream: Stream, kept: Hidden, features: Arrays
    ) -> tuple[Hidden, Array | None]:
        hidden = self._model(weights).final_norm(stream)
        return _rows_of(hidden, kept), jnp.concatenate(features, axis=1) if features else None

    def pick(self, last_first: Array, places: Array) -> Array:
        """The hidden states of some prompt tokens, as `logits` takes them."""
        return last_first[places]

    def logits(self, rows: int, weights: Arrays, hidden: Array) -> Array:
        return self._model(weights).logits(hidden[:rows])

    def load_penalties(self, state: PenaltyState, buffer: Array) -> PenaltyState:
        load = functools.partial(penalties.load_penalties, axis=TENSOR)
        return self._sharded(load, (_PENALTY_SPECS, spec()), _PENALTY_SPECS)(state, buffer)

    def penalize(
        self, logits: Array, state: PenaltyState, requests: RequestState, table: Array
    ) -> tuple[Array, PenaltyState]:
        def on_shard(
            logits: Array, state: PenaltyState, requests: RequestState, rows: LogitRows
        ) -> tuple[Array, PenaltyState]:
            state = penalties.count_tokens(state, requests.length * requests.penalized, requests.recent, TENSOR)
            ranks = jnp.arange(MAX_DRAFT)
            first_draft_row = jnp.arange(len(logits)) - rows.rank
            draft = rows.token.at[first_draft_row[:, None] + ranks].get(mode="clip")
            paths = jnp.where(rows.mask[:, None] >> ranks & 1, draft, -1)
            applies = requests.penalized[rows.slot] > 0
            return penalties.apply_penalties(logits, state, rows.slot, applies, rows.position, paths, TENSOR), state

        specs = (spec(None, "vocab"), _PENALTY_SPECS)
        rows = LogitRows(*table[:, : len(logits)])
        return self._sharded(on_shard, (*specs, spec(), spec()), specs)(logits, state, requests, rows)

    def sample(self, logits: Array, requests: RequestState, table: Array) -> tuple[RequestState, Array, Array]:
        """Samples after every row, accepts, and commits.

        The second result is `[1 + fields, R]`: the token after each row on an accepted path and -1 for the other
        rows, above the `LogitRows` themselves. A path ends in NOT_FINITE at a row whose logits are unsound. The third
        result has the moves for `compact`.
        """
        table = table[:, : len(logits)]
        rows = LogitRows(*table)
        live = rows.sequence != PADDING
        settings = jnp.where(live[:, None], requests.settings[rows.slot], packing.GREEDY)
        sampled = self._by_vocab(sample, logits, rows.position, packing.unpack_settings(settings))
        sampled = jnp.where(self._by_vocab(is_sound, logits), sampled, NOT_FINITE)
        accepted = live & accepted_rows(sampled, rows.token, rows.parent)
        chosen = jnp.where(accepted, sampled, -1)
        misplaced = accepted & (rows.kv_slot != rows.accepted_kv_slot)
        moves = jnp.where(misplaced, jnp.stack([rows.kv_slot, rows.accepted_kv_slot]), self.scheduler_config.no_kv_slot)
        # The next step may be queued before the host has ended such a request, and any token will do for that.
        committed = jnp.where(chosen == NOT_FINITE, 0, chosen)
        return commit(requests, rows.slot, rows.position, committed), jnp.vstack([chosen, table]), moves.ravel()

    def guess(self, rows: int, logits: Array, buffer: Array) -> Array:
        """Returns `[2, R, MAX_FAN]`: the tokens likeliest to follow each row, and the bits of their chances."""
        parts = packing.guess_layout(rows).split(buffer)
        settings = packing.unpack_settings(parts["settings"])
        logit_scale = as_float(parts["logit_scale"])
        best = functools.partial(guesses, count=MAX_FAN)
        tokens, probs = self._by_vocab(best, logits, parts["positions"], settings, logit_scale)
        return jnp.stack([tokens, as_bits(probs)])

    def logprobs(self, logits: Array, requests: RequestState, result: Array, listed: Array) -> Array:
        """`listed [M, MAX_LISTED_LOGPROBS]` has each slot's `token_ids_logprob`.

        The rows of a prompt come with position 0, and are never scaled.
        """
        rows = LogitRows(*result[1:])
        scales = (requests.scales_logprobs[rows.slot] > 0) & (rows.position > 0)
        temperatures = jnp.where(scales, divisor(packing.unpack_settings(requests.settings[rows.slot])), 1.0)
        return self._by_vocab(logprob_table, logits, result[0], listed[rows.slot], temperatures)

    def compact(self, caches: Arrays, moves: Array) -> Arrays:
        """Moves accepted nodes' KV to where plain decoding would have put it. `moves` is R sources, R ends."""
        return move_slots(caches, moves.reshape(2, -1), self.runtime)

    def draft(self, rows: int, weights: Arrays, caches: Arrays, buffer: Array) -> tuple[Array, Arrays]:
        """All the steps of chains in one loop, returning `[MAX_DRAFT_STEPS, R]`. Longest jobs come first."""
        parts = packing.draft_layout(rows, self.scheduler_config).split(buffer)
        model, page_size = self._model(weights), self.scheduler_config.page_size
        settings, page_table = packing.unpack_settings(parts["settings"]), parts["page_table"]

        def step(index: Array, state: tuple[Array, Array, Arrays]) -> tuple[Array, Array, Arrays]:
            tokens, drafted, caches = state
            positions, live = parts["positions"] + index, index < parts["steps"]
            pages = page_table[jnp.arange(rows), positions // page_size]
            slot_mapping = jnp.where(live, pages * page_size + positions % page_size, self.scheduler_config.no_kv_slot)
            batch = RaggedBatch(live.astype(jnp.int32), page_table, positions + 1, jnp.zeros_like(positions))
            hidden, caches = model(ForwardBatch(tokens, positions, slot_mapping, batch), caches, decode_only=True)
            tokens = self._by_vocab(sample, model.logits(hidden), positions + 1 + parts["skipped"], settings)
            return tokens, drafted.at[index].set(tokens), caches

        start = (parts["tokens"], jnp.zeros((MAX_DRAFT_STEPS, rows), jnp.int32), caches)
        _, drafted, caches = lax.fori_loop(0, parts["steps"][0], step, start)
        return drafted, caches

    def _kept(self, parts: dict[str, Array]) -> Hidden:
        config = self.scheduler_config
        last_first = parts["node_counts"].sum() - 1 - jnp.arange(config.kept_nodes(len(parts["tokens"])))
        return Hidden(parts["sampled_nodes"], jnp.maximum(last_first, 0) if config.serves else None)

    def _by_vocab(self, function: Callable[..., Any], logits: Array, *others: Any) -> Any:
        in_specs = (spec(None, "vocab"), *[spec()] * len(others))
        return self._sharded(functools.partial(function, axis=TENSOR), in_specs, spec())(logits, *others)

    def _sharded(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        mesh = self.runtime.mesh
        return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def _model(self, weights: Arrays) -> Decoder:
        return jax.tree.unflatten(self.structure, weights)


def _rows_of(hidden: Array, nodes: Hidden) -> Hidden:
    return jax.tree.map(hidden.__getitem__, nodes)
