"""Compiles every program ahead of time. Serving calls only these executables, so it cannot compile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.mesh import sharding
from spectre_jax.runtime import packing
from spectre_jax.runtime.device_state import apply_updates, state_spec, update_layout
from spectre_jax.runtime.draft_selection import no_drafts, proposal_layout, select_drafts
from spectre_jax.runtime.local_draft import draft_locally
from spectre_jax.runtime.local_extend import extend_head, extend_model, local_state_spec
from spectre_jax.runtime.local_inputs import extend_layout, local_draft_layout, pack_next_token
from spectre_jax.runtime.local_model import LocalModel
from spectre_jax.runtime.programs import Programs
from spectre_jax.runtime.step_inputs import Rows, prepare_step, step_layout
from spectre_jax.sampling.masks import apply_masks, pack_masks
from spectre_jax.sampling.penalties import LOAD_SIZE

Key = tuple[str, int]  # a program's name and bucket

_COMPILER_FLAGS = {
    # Once arguments pass 80% of a GPU, as our weights and KV do, XLA would recompute values to save memory in vain.
    "gpu": {"xla_disable_hlo_passes": "rematerialization"},
    # For tpu7x, XLA would build a SparseCore program for every all-reduce and large gather. That takes most of the
    # compile time, and frees the TensorCore for nothing: whatever comes next in a step needs their result.
    "tpu": {
        "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "false",
        "xla_tpu_offload_gather_to_sparsecore": "false",
    },
}


def compile_programs(
    model: Decoder, config: SchedulerConfig, local: LocalModel | None = None, *, progress: bool
) -> dict[Key, Any]:
    work = lowerings_for(model, config, local).items()
    bar = tqdm(work, desc="Warming up", unit="program", leave=False, disable=not progress)
    return {key: lower().compile() for key, lower in bar}


def lowerings_for(
    model: Decoder, config: SchedulerConfig, local: LocalModel | None = None
) -> dict[Key, Callable[[], Any]]:
    """For each program, a function that lowers it. The models' parameters may be abstract."""
    weights, structure = jax.tree.flatten(model)
    feature_layers = () if local is None or isinstance(local, Decoder) else local.feature_layers
    programs = Programs(structure, model.placement, config, feature_layers)
    everywhere = sharding(model.placement.mesh)
    by_vocab = sharding(model.placement.mesh, None, "vocab")
    flags = _COMPILER_FLAGS.get(model.placement.platform)
    lowerings: dict[Key, Callable[[], Any]] = {}

    def replicated(like: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=everywhere)

    def ints(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.int32)

    def add(key: Key, function: Callable[..., Any], *args: Any, returns: Any, donates: tuple[int, ...] = ()) -> None:
        args = jax.tree.map(lambda leaf: replicated(leaf) if isinstance(leaf, np.ndarray) else leaf, args)
        jitted = jax.jit(function, out_shardings=returns, donate_argnums=donates, compiler_options=flags)
        lowerings[key] = functools.partial(jitted.lower, *args)

    requests, penalties, caches = state = state_spec(model, config)
    _, as_penalties, as_caches = jax.tree.map(lambda leaf: leaf.sharding, state)
    drafts = jax.tree.map(replicated, jax.eval_shape(functools.partial(no_drafts, config.max_running)))
    hidden = replicated(jax.ShapeDtypeStruct((config.scored_rows, model.config.hidden_size), model.placement.dtype))
    rows = ints(len(Rows._fields), config.verified_rows)

    add(("update", 0), apply_updates, requests, update_layout().empty(), returns=everywhere, donates=(0,))
    add(("load_penalties", 0), programs.load_penalties, penalties, ints(LOAD_SIZE), returns=as_penalties, donates=(0,))
    for trees in config.candidate_shapes if config.draft_tokens > 1 else ():
        select = functools.partial(select_drafts, trees, config)
        add(("select", trees), select, requests, proposal_layout(trees, config).empty(), returns=everywhere)

    for size in config.buckets:
        prepare = functools.partial(prepare_step, size, config)
        add(("prepare", size), prepare, requests, drafts, step_layout(size, config).empty(), returns=everywhere)
        forward = functools.partial(programs.forward, size)
        buffer = packing.forward_layout(size, config).empty()
        returns = (everywhere, everywhere, as_caches)
        add(("forward", size), forward, weights, caches, buffer, returns=returns, donates=(1,))
        if size > config.scored_rows:
            continue

        add(("logits", size), functools.partial(programs.logits, size), weights, hidden, returns=by_vocab)
        logits = jax.ShapeDtypeStruct((size, model.split.vocab_size), jnp.float32, sharding=by_vocab)
        if size <= config.verified_rows:
            arguments = (logits, penalties, requests, rows)
            add(("penalize", size), programs.penalize, *arguments, returns=(by_vocab, as_penalties), donates=(0, 1))
            masks = pack_masks([], size, config.vocab_size)
            add(("mask", size), apply_masks, logits, masks, returns=by_vocab, donates=(0,))
            add(("sample", size), programs.sample, logits, requests, rows, returns=everywhere, donates=(1,))
            add(("logprobs", size), programs.logprobs, logits, ints(1 + len(rows), size), returns=everywhere)
        if config.draft_tokens > 1 or config.drafts:
            add(("compact", size), programs.compact, caches, ints(2 * size), returns=as_caches, donates=(0,))
        if config.drafts:
            guess = functools.partial(programs.guess, size)
            add(("guess", size), guess, logits, packing.guess_layout(size).empty(), returns=everywhere)
        if config.drafts and size <= config.bucket(config.max_running):
            draft = functools.partial(programs.draft, size)
            buffer = packing.draft_layout(size, config).empty()
            add(("draft", size), draft, weights, caches, buffer, returns=(everywhere, as_caches), donates=(1,))
    if local is not None:
        _add_local_programs(add, model, local, config, (requests, drafts, rows))
    return lowerings


def _add_local_programs(
    add: Callable[..., None], model: Decoder, local: LocalModel, config: SchedulerConfig, specs: tuple[Any, Any, Any]
) -> None:
    """Each takes both models' weights, and then the local source's state. XLA drops the weights that it doesn't use."""
    (weights, structure), (requests, drafts, rows) = jax.tree.flatten((model, local)), specs
    state, everywhere = local_state_spec(local, config), sharding(model.placement.mesh)
    as_state = jax.tree.map(lambda leaf: leaf.sharding, state)

    def add_program(key: Key, function: Callable[..., Any], *args: Any, returns: Any = as_state) -> None:
        def program(weights: list[jax.Array], *others: Any) -> Any:
            return function(*jax.tree.unflatten(structure, weights), *others)

        program.__name__ = key[0]
        add(key, program, weights, state, requests, *args, returns=returns, donates=(1,))

    for count in config.local_buckets:
        draft, buffer = functools.partial(draft_locally, count, config), local_draft_layout(count).empty()
        add_program(("local_draft", count), draft, drafts, buffer, returns=(everywhere, as_state))
    for size in config.buckets:
        if isinstance(local, Decoder):
            extend = functools.partial(extend_model, size, config)
            add_program(("local_extend", size), extend, extend_layout(size, config).empty())
        else:
            shape = (size, len(local.feature_layers) * model.config.hidden_size)
            features = jax.ShapeDtypeStruct(shape, model.placement.dtype, sharding=everywhere)
            step = (features, packing.forward_layout(size, config).empty(), rows)
            add_program(("local_extend", size), functools.partial(extend_head, config), step, pack_next_token(()))
