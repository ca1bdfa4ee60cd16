"""How a device's memory is divided between the weights, the steps and the KV pool. Bytes are for one device."""

import math
from typing import Any, NamedTuple

import jax

from kernels_pallas.triton_offsets import MOST_ELEMENTS, is_reachable
from spectre_jax.core.scheduler_config import SchedulerConfig
from spectre_jax.models.decoder import Decoder
from spectre_jax.runtime.device_state import state_spec
from spectre_jax.runtime.local_model import LocalModel, feature_layers

_SLACK_BYTES = 768 << 20  # for the allocator's gaps, and the small programs
_TPU_SLACK = 0.03  # of a device, if that is more: a TPU keeps the programs' code there too
_POOL_BITS = 6


class Footprint(NamedTuple):
    """What a process needs of a device."""

    fixed_bytes: float
    token_bytes: float
    most_tokens: int  # that its pool has a use for

    def tokens_in(self, size: float) -> float:
        return (size - self.fixed_bytes) / self.token_bytes

    def bytes_for(self, tokens: float) -> float:
        return self.fixed_bytes + tokens * self.token_bytes


def bytes_per_device(arrays: Any) -> int:
    """Of a tree of sharded arrays, which may be abstract."""
    leaves = jax.tree.leaves(arrays)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def reserve_bytes(
    model: Decoder, config: SchedulerConfig, local: LocalModel | None, device_bytes: float, temporary_bytes: int | None
) -> int:
    """What steps need beside the weights and KV. Programs run in turn, so only the largest `temporary_bytes` count.

    Without the compiler's figure for those, it takes an estimate.
    """
    if temporary_bytes is None:
        temporary_bytes = _estimated_temporary_bytes(model, config)
    requests, penalties, _ = state_spec(model, config)
    stream = config.step_nodes * model.config.hidden_size * model.placement.dtype.itemsize
    # The last step's logits and features live until this one has its own. Features are in parts before they are joined.
    # The stream's two parts are freed by the end of a pass, and the states kept for prompt logprobs take their place.
    results = 2 * _logit_bytes(model, config) + (2 + 3 * len(feature_layers(local))) * stream
    slack = max(_SLACK_BYTES, int(_TPU_SLACK * device_bytes) if model.placement.platform == "tpu" else 0)
    return bytes_per_device((requests, penalties)) + results + temporary_bytes + slack


def rounded_pages(pages: int, needed: int) -> int:
    """At most 3% fewer, so that a small change in the memory at hand finds the same programs in the cache.

    It doesn't go below the pages that are `needed`, unless it starts there.
    """
    dropped = max(0, pages.bit_length() - _POOL_BITS)
    rounded = pages >> dropped << dropped
    return max(rounded, needed) if pages >= needed else rounded


def reachable_pages(pages: int, page_size: int, model: Decoder, local: LocalModel | None) -> int:
    """The most of these pages for which a GPU's kernels can address each layer's cache. Only FP8 can lose any."""
    placement = model.placement
    if placement.platform != "gpu":
        return pages
    splits = [each.split for each in (model, local) if each is not None]
    page_elements = [page_size * split.kv_heads * 2 * split.config.head_dim // placement.mesh.size for split in splits]
    for elements in sorted(page_elements):  # Cutting the pool for a narrow cache may bring a wider one out of reach.
        if not is_reachable(pages * elements, placement.kv_dtype.itemsize):
            pages = MOST_ELEMENTS // elements
    return pages


def _logit_bytes(model: Decoder, config: SchedulerConfig) -> int:
    return 4 * config.scored_rows * model.split.vocab_size // model.placement.mesh.size


def _estimated_temporary_bytes(model: Decoder, config: SchedulerConfig) -> int:
    """The larger of the sampler's copies of the logits, and a layer's activations."""
    shape, shards = model.config, model.placement.mesh.size
    width = 4 * shape.hidden_size + 3 * model.split.mlp_width // shards
    if shape.mixture:
        width = 4 * shape.hidden_size + shape.mixture.per_token * (2 * shape.hidden_size + 3 * shape.mixture.width)
    return max(3 * _logit_bytes(model, config), config.step_nodes * width * model.placement.dtype.itemsize)
