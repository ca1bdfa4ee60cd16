"""The list of programs that an engine needs, with the shapes and shardings of their arguments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from spectre_jax.compile.options import compiler_options
from spectre_jax.config.scheduler import SchedulerConfig
from spectre_jax.core.params import MAX_LISTED_LOGPROBS
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.drafters.loading import LocalModel, feature_layers
from spectre_jax.parallel.mesh import sharding
from spectre_jax.runner import packing
from spectre_jax.runner.device_state import apply_updates, state_spec, update_layout
from spectre_jax.runner.draft_selection import no_drafts, proposal_layout, select_drafts
from spectre_jax.runner.layer_runs import is_in_runs, layers_per_move, runs_of
from spectre_jax.runner.local_draft import draft_locally
from spectre_jax.runner.local_extend import compact_local, extend_head, extend_model, local_state_spec
from spectre_jax.runner.local_inputs import extend_layout, local_draft_layout, pack_next_token
from spectre_jax.runner.programs import Hidden, Programs
from spectre_jax.runner.step_inputs import LogitRows, prepare_step, step_layout
from spectre_jax.sampling.masks import apply_masks, pack_masks
from spectre_jax.sampling.penalties import LOAD_SIZE

Key = tuple[str, int]  # a program's name and bucket

_ANY_POOL_TOKENS = 1 << 22  # more than most pools hold, and few enough that a slot times a count of heads is an int32


@dataclasses.dataclass(frozen=True)
class Lowering:
    """Call it to lower a program."""

    func: Callable[..., Any]
    given: tuple[Any, ...]  # abstract arguments. One that takes tracing to know is given as a function that returns it.
    options: dict[str, Any]  # the compiler's

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(each() if callable(each) else each for each in self.given)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the arguments that are known without tracing. They hold the pool's size if the program uses the pool."""
        return sorted({leaf.shape for leaf in jax.tree.leaves(self.given) if not callable(leaf)})

    def __call__(self) -> Any:
        return self.func(*self.args)


def for_any_pool(config: SchedulerConfig) -> SchedulerConfig:
    """What programs are traced with. Its `no_kv_slot` lies past the end of the real pool, and doesn't tell its size."""
    return dataclasses.replace(config, num_pages=max(config.num_pages, _ANY_POOL_TOKENS // config.page_size))


def lowerings_for(model: Decoder, config: SchedulerConfig, local: LocalModel | None = None) -> dict[Key, Lowering]:
    """The models' parameters may be abstract. It traces none of the programs."""
    listing = _Listing(model, config, local)
    listing.add_passes()
    if config.serves:
        listing.add_serving()
    if config.drafts:
        listing.add_drafting()
    listing.add_compaction()
    if local is not None:
        listing.add_local(local, local_state_spec(local, config))
    return listing.lowerings


class _Listing:
    def __init__(self, model: Decoder, config: SchedulerConfig, local: LocalModel | None) -> None:
        self.lowerings: dict[Key, Lowering] = {}
        self.model = model
        self.config = for_any_pool(config)
        self.weights, structure = jax.tree.flatten(model)
        self.programs = Programs(structure, model.runtime, self.config, feature_layers(local))
        self.everywhere = sharding(model.runtime.mesh)
        self.by_vocab = sharding(model.runtime.mesh, None, "vocab")
        self.requests, self.penalties, self.caches = state_spec(model, config)
        self.drafts = self._replicated(jax.eval_shape(functools.partial(no_drafts, config.max_running)))
        self.rows = _ints(len(LogitRows._fields), config.verified_rows)

    def add_passes(self) -> None:
        for size in self.config.buckets:
            buffer = packing.forward_layout(size, self.config).empty()
            if is_in_runs(self.model, self.config, size):
                self._add_runs(size, buffer)
                continue
            forward = functools.partial(self.programs.forward, size)
            returns = (self.everywhere, self.everywhere, _shardings(self.caches))
            self._add(("forward", size), forward, self.weights, self.caches, buffer, returns=returns, donates=(1,))
        hidden = self._hidden(self.config.scored_rows)
        for size in self._coarse_buckets(self.config.scored_rows):
            logits = functools.partial(self.programs.logits, size)
            self._add(("logits", size), logits, self.weights, hidden, returns=self.by_vocab)

    def _add_runs(self, size: int, buffer: np.ndarray) -> None:
        embed = functools.partial(self.programs.embed, size)
        self._add(("embed", size), embed, self.weights, buffer)

        def metadata() -> Any:
            return self._replicated(jax.eval_shape(embed, self.weights, buffer)[1])

        stream = (self._hidden(size), self._hidden(size))
        for name, run in self._kinds_of_run.items():
            weights, structure = jax.tree.flatten(run.blocks)
            caches = [self.caches[layer] for layer in run.layers]
            layers = functools.partial(self.programs.layers, structure)
            returns = (self.everywhere, self.everywhere, _shardings(caches))
            self._add((name, size), layers, weights, caches, stream, metadata, returns=returns, donates=(1, 2))
        features = [self._hidden(size)] * len(self.programs.feature_layers)
        kept = Hidden(
            _ints(self.config.scored_rows), _ints(self.config.kept_nodes(size)) if self.config.serves else None
        )
        self._add(("final_norm", size), self.programs.final_norm, self.weights, stream, kept, features)

    @functools.cached_property
    def _kinds_of_run(self) -> dict[str, Any]:
        return {run.program: run for run in runs_of(self.model)}

    def add_serving(self) -> None:
        config, programs, requests, rows = self.config, self.programs, self.requests, self.rows
        as_penalties = _shardings(self.penalties)
        self._add(("update", 0), apply_updates, requests, update_layout().empty(), donates=(0,))
        loads = (self.penalties, _ints(LOAD_SIZE))
        self._add(("load_penalties", 0), programs.load_penalties, *loads, returns=as_penalties, donates=(0,))
        for trees in config.candidate_shapes if config.draft_tokens > 1 else ():
            select = functools.partial(select_drafts, trees, config)
            self._add(("select", trees), select, requests, proposal_layout(trees, config).empty())
        for size in config.buckets:
            prepare = functools.partial(prepare_step, size, config)
            self._add(("prepare", size), prepare, requests, self.drafts, step_layout(size, config).empty())
        for size in self._coarse_buckets(config.verified_rows):
            logits = self._logits(size)
            arguments, returns = (logits, self.penalties, requests, rows), (self.by_vocab, as_penalties)
            self._add(("penalize", size), programs.penalize, *arguments, returns=returns, donates=(0, 1))
            masks = pack_masks([], size, config.vocab_size)
            self._add(("mask", size), apply_masks, logits, masks, returns=self.by_vocab, donates=(0,))
            self._add(("sample", size), programs.sample, logits, requests, rows, donates=(1,))
            listed = _ints(config.max_running, MAX_LISTED_LOGPROBS)
            self._add(("logprobs", size), programs.logprobs, logits, requests, _ints(1 + len(rows), size), listed)
        for size in (config.scored_rows, config.step_nodes):
            self._add(("pick", size), programs.pick, self._hidden(size), _ints(config.scored_rows))

    def add_drafting(self) -> None:
        config = self.config
        for size in self._coarse_buckets(config.scored_rows):
            guess = functools.partial(self.programs.guess, size)
            self._add(("guess", size), guess, self._logits(size), packing.guess_layout(size).empty())
        for size in self._coarse_buckets(config.max_running):
            if is_in_runs(self.model, config, size):  # The host loops over passes then.
                continue
            draft = functools.partial(self.programs.draft, size)
            buffer = packing.draft_layout(size, config).empty()
            returns = (self.everywhere, _shardings(self.caches))
            self._add(("draft", size), draft, self.weights, self.caches, buffer, returns=returns, donates=(1,))

    def add_compaction(self) -> None:
        caches = self.caches[: layers_per_move(self.model)]
        most = self.config.most_moves
        for size in self._coarse_buckets(most) if self.config.has_trees else [most]:
            arguments, returns = (caches, _ints(2 * size)), _shardings(caches)
            self._add(("compact", size), self.programs.compact, *arguments, returns=returns, donates=(0,))

    def add_local(self, local: LocalModel, state: Any) -> None:
        """Each takes both models' weights, and then the local source's state. XLA drops the weights it doesn't use."""
        config, as_state = self.config, _shardings(state)
        weights, structure = jax.tree.flatten((self.model, local))

        def add(key: Key, function: Callable[..., Any], *args: Any, returns: Any = as_state) -> None:
            def program(weights: list[jax.Array], *others: Any) -> Any:
                return function(*jax.tree.unflatten(structure, weights), *others)

            program.__name__ = key[0]
            self._add(key, program, weights, state, self.requests, *args, returns=returns, donates=(1,))

        for count in config.local_buckets:
            draft, buffer = functools.partial(draft_locally, count, config), local_draft_layout(count).empty()
            add(("local_draft", count), draft, self.drafts, buffer, returns=(self.everywhere, as_state))
        arguments, returns = (state.caches, _ints(2 * config.most_moves)), _shardings(state.caches)
        compact = functools.partial(compact_local, local.runtime)
        self._add(("local_compact", config.most_moves), compact, *arguments, returns=returns, donates=(0,))
        if isinstance(local, Decoder):
            for size in config.coarse_buckets:
                extend = functools.partial(extend_model, size, config)
                add(("local_extend", size), extend, extend_layout(size, config).empty())
            return
        for size in config.buckets:
            features = self._hidden(size, copies=len(local.feature_layers))
            step = (features, packing.forward_layout(size, config).empty(), self.rows)
            add(("local_extend", size), functools.partial(extend_head, config), step, pack_next_token(()))

    def _add(
        self, key: Key, function: Callable[..., Any], *args: Any, returns: Any = None, donates: tuple[int, ...] = ()
    ) -> None:
        """Unless `returns` has their shardings, the results are on every device."""
        args = jax.tree.map(lambda leaf: self._replicated(leaf) if isinstance(leaf, np.ndarray) else leaf, args)
        returns, options = returns or self.everywhere, compiler_options(self.model.runtime, key[0])
        jitted = jax.jit(function, out_shardings=returns, donate_argnums=donates, compiler_options=options)
        self.lowerings[key] = Lowering(jitted.lower, args, options)

    def _coarse_buckets(self, rows: int) -> list[int]:
        return [size for size in self.config.coarse_buckets if size <= self.config.coarse_bucket(rows)]

    def _replicated(self, arrays: Any) -> Any:
        return jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=self.everywhere), arrays)

    def _hidden(self, rows: int, copies: int = 1) -> jax.ShapeDtypeStruct:
        shape = (rows, copies * self.model.config.hidden_size)
        return jax.ShapeDtypeStruct(shape, self.model.runtime.dtype, sharding=self.everywhere)

    def _logits(self, rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, self.model.sharded.vocab_size), jnp.float32, sharding=self.by_vocab)


def _ints(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.int32)


def _shardings(arrays: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, arrays)
