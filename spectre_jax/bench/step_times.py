"""Times the engine's own steps on a model with random weights."""

import dataclasses
import statistics
import time

import jax
import jax.numpy as jnp

from spectre_jax.core.batch import ScheduledRequest
from spectre_jax.core.config import ModelConfig
from spectre_jax.core.options import EngineOptions
from spectre_jax.core.params import SamplingParams
from spectre_jax.core.request import SamplingMetadata
from spectre_jax.core.sequence import PagedSequence
from spectre_jax.core.tree import TokenTree
from spectre_jax.models.decoder import Decoder
from spectre_jax.models.layers import Placement
from spectre_jax.runtime import setup
from spectre_jax.runtime.kernel_trials import normal
from spectre_jax.runtime.model_runner import ModelRunner
from spectre_jax.runtime.model_worker import ModelWorker

TREE = TokenTree(tuple(range(1, 8)), (-1, -1, 0, 0, 1, 2, 5))  # With its root, 8 nodes.
_GREEDY = SamplingMetadata(SamplingParams(temperature=0), 0)
_REPEATS = 15


def random_decoder(config: ModelConfig, placement: Placement) -> Decoder:
    def fill(like: jax.ShapeDtypeStruct) -> jax.Array:
        if like.ndim == 1:
            return jnp.ones(like.shape, like.dtype, device=like.sharding)
        return jax.device_put(normal(like.shape, like.dtype, like.shape[-1] ** -0.5), like.sharding)

    return jax.tree.map(fill, Decoder(config, placement))


def step_seconds(model: Decoder, batches: tuple[int, ...], context: int) -> dict[int, tuple[float, float]]:
    """For each batch size, a plain step and a verify of `TREE`, from packing the plan to having its tokens."""
    nodes, page_size = 1 + len(TREE), setup.page_size_for(EngineOptions(), model.placement.platform)
    pages = -(-(context + nodes) // page_size)
    options = EngineOptions(
        drafter="any:1",
        speculative_num_draft_tokens=nodes,
        max_running_requests=max(batches),
        max_total_tokens=max(batches) * pages * page_size,
        context_length=context + nodes,
    )
    scheduler_config = setup.choose_scheduler_config(model, options)
    needed = {scheduler_config.bucket(batch * size) for batch in batches for size in (1, nodes)}
    runner = ModelRunner(
        ModelWorker(model, dataclasses.replace(scheduler_config, buckets=tuple(sorted(needed))), progress=True)
    )
    sequences = [
        PagedSequence([index] * context, context - 1, list(range(index * pages, (index + 1) * pages)))
        for index in range(max(batches))
    ]

    def timed(batch: int, draft: TokenTree) -> float:
        start = time.perf_counter()
        runner.run([ScheduledRequest(sequence, 1, _GREEDY, draft) for sequence in sequences[:batch]])
        return time.perf_counter() - start

    medians = {}
    for batch in batches:
        plain, verify = zip(*((timed(batch, TokenTree()), timed(batch, TREE)) for _ in range(_REPEATS)), strict=True)
        medians[batch] = statistics.median(plain), statistics.median(verify)
    return medians
