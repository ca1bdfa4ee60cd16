"""Compiles every program ahead of time. Serving calls only these executables, so it cannot compile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from spectre_jax.core.batch import SchedulerConfig
from spectre_jax.models.decoder import CACHE_AXES, Decoder
from spectre_jax.parallel.mesh import sharding
from spectre_jax.runtime import packing
from spectre_jax.runtime.programs import Programs
from spectre_jax.sampling.masks import apply_masks, pack_masks
from spectre_jax.sampling.penalties import apply_penalties, pack_edits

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


def cache_shape(model: Decoder, config: SchedulerConfig) -> jax.ShapeDtypeStruct:
    """Of one layer's KV."""
    shape = (config.num_pages, model.split.kv_heads, config.page_size, 2 * model.config.head_dim)
    return jax.ShapeDtypeStruct(shape, model.placement.dtype, sharding=sharding(model.placement.mesh, *CACHE_AXES))


def compile_programs(model: Decoder, config: SchedulerConfig, *, progress: bool) -> dict[Key, Any]:
    work = lowerings_for(model, config).items()
    bar = tqdm(work, desc="Warming up", unit="program", leave=False, disable=not progress)
    return {key: lower().compile() for key, lower in bar}


def lowerings_for(model: Decoder, config: SchedulerConfig) -> dict[Key, Callable[[], Any]]:
    """For each program, a function that lowers it. The model's parameters may be abstract."""
    weights, structure = jax.tree.flatten(model)
    programs, mesh = Programs(structure, model.placement, config), model.placement.mesh
    everywhere, by_vocab = sharding(mesh), sharding(mesh, None, "vocab")
    caches = [cache_shape(model, config)] * model.config.num_layers
    as_caches = [cache.sharding for cache in caches]
    most_rows = config.scored_rows
    hidden = jax.ShapeDtypeStruct((most_rows, model.config.hidden_size), model.placement.dtype, sharding=everywhere)
    flags = _COMPILER_FLAGS.get(model.placement.platform)
    lowerings: dict[Key, Callable[[], Any]] = {}

    def add(key: Key, function: Callable[..., Any], *args: Any, returns: Any, donates: tuple[int, ...] = ()) -> None:
        def from_host(leaf: Any) -> Any:
            is_host = isinstance(leaf, np.ndarray)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=everywhere) if is_host else leaf

        jitted = jax.jit(function, out_shardings=returns, donate_argnums=donates, compiler_options=flags)
        lowerings[key] = functools.partial(jitted.lower, *jax.tree.map(from_host, args))

    for size in config.buckets:
        forward, buffer = (functools.partial(programs.forward, size), packing.forward_layout(size, config).empty())
        add(("forward", size), forward, weights, caches, buffer, returns=(everywhere, as_caches), donates=(1,))
        logits = jax.ShapeDtypeStruct((size, model.split.vocab_size), jnp.float32, sharding=by_vocab)
        if size <= most_rows:
            add(("logits", size), functools.partial(programs.logits, size), weights, hidden, returns=by_vocab)
        if size <= config.verified_rows:
            verify, buffer = functools.partial(programs.verify, size), packing.sample_layout(size).empty()
            add(("edit", size), apply_penalties, logits, pack_edits(np.zeros((0, 4))), returns=by_vocab, donates=(0,))
            masks = pack_masks([], size, config.vocab_size)
            add(("mask", size), apply_masks, logits, masks, returns=by_vocab, donates=(0,))
            add(("verify", size), verify, logits, buffer, returns=everywhere)
            add(("logprobs", size), programs.logprobs, logits, np.zeros(size, np.int32), returns=everywhere)
        if config.drafts and size <= most_rows:
            guess, buffer = functools.partial(programs.guess, size), packing.guess_layout(size).empty()
            add(("guess", size), guess, logits, buffer, returns=everywhere)
        if config.drafts and size <= config.bucket(config.max_running):
            draft, buffer = (functools.partial(programs.draft, size), packing.draft_layout(size, config).empty())
            add(("draft", size), draft, weights, caches, buffer, returns=(everywhere, as_caches), donates=(1,))
    if config.draft_tokens > 1 or config.drafts:
        key, moves = ("compact", packing.moves_per_call(config)), packing.pack_moves([], config)
        add(key, programs.compact, caches, moves, returns=as_caches, donates=(0,))
    return lowerings
