"""The least time that a step can take: its bytes at full bandwidth or its arithmetic at full rate, whichever is longer.

A step waits for its busiest device, and on a GPU for each launch. Routing to experts is taken to be uniform. A pass's
all-reduces come on top of that bound, at assumed rates, and the sampler's few small collectives are left out.
"""

import dataclasses
import math

import jax

from spectre_jax.layers.state import PoolSizes
from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.sharded_sizes import busiest_experts
from spectre_jax.platform.bandwidth import ALL_REDUCE_SECONDS, ALL_REDUCE_SECONDS_BETWEEN_GPU_HOSTS
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.tools.preflight.hardware import Hardware

LAUNCH_SECONDS = 2e-6  # Assumed: the card's pause between one kernel of a CUDA graph and the next.
# Assumed: the pause before a launch that the host makes itself. An all-reduce outside a graph needs two, since it also
# cuts the pass's graph in two.
HOST_LAUNCH_SECONDS = 5e-6

# A node multiplies a recurrent state by its key and its query, and twice more when it is folded in. Those products are
# float32, which is assumed to run at an H100's share of the bfloat16 rate.
_STATE_PRODUCTS, _FLOAT32_SLOWDOWN = 4, 15

_LINK_EFFICIENCY = 0.8  # Assumed: the share of a link's nominal rate that an all-reduce gets.
# Nominal bytes a second, in one direction. Between hosts, each GPU is assumed to have a 400 Gbit/s adapter of its own.
_NVLINK_RATES = {8: 25e9, 9: 25e9, 10: 50e9}  # of one link, by compute capability
_GPUS_IN_HOST, _ADAPTER_RATE = 8, 50e9
_TPU_RING_RATES = {"v5e": 90e9, "v6e": 180e9, "v5p": 180e9, "tpu7x": 180e9}  # Assumed: the two links of one ring.


@dataclasses.dataclass(frozen=True)
class Roofline:
    step: str
    milliseconds: float
    bound: str  # "memory" or "compute"
    launch_milliseconds: float = 0.0  # a part of `milliseconds`
    collective_milliseconds: float = 0.0  # on top of `milliseconds`


class Workload:
    """What a model's steps must read and multiply on the busiest device."""

    def __init__(self, model: Decoder, hardware: Hardware) -> None:
        config, head = model.config, model.output_layer
        stacks = [(block.experts.gate_up, block.experts.down) for block in model.blocks if block.experts is not None]
        self._hardware, self._shards = hardware, model.runtime.mesh.size
        self._mixture, self._split = config.mixture, model.sharded
        share = config.mixture.per_token / config.mixture.num_experts if config.mixture else 0.0
        self._weight_bytes, self._expert_bytes = bytes_per_device((model.blocks, head)), bytes_per_device(stacks)
        self._kv_bytes = model.kv_bytes_per_token / self._shards
        self._per_node, self._per_sample = _count(model.blocks) - (1 - share) * _count(stacks), _count(head)
        if model.runtime.matmul.fp8_products:  # They run at twice the rate.
            self._per_node /= 2
        # A sequence's recurrent state is read and written once, and a node's inputs go to its log and come back.
        self._state_bytes = 2 * model.snapshot_bytes / self._shards
        self._logged_bytes = 2 * (model.slot_bytes(PoolSizes(0, 1)) - model.snapshot_bytes) / self._shards
        self._per_node += _STATE_PRODUCTS * _FLOAT32_SLOWDOWN * model.snapshot_bytes / 4
        self._per_key = config.attention_layers * model.sharded.heads * 2 * config.head_dim
        self.all_reduces = all_reduces(model)
        self._row_bytes = config.hidden_size * model.runtime.dtype.itemsize
        self._leaves_graphs = hardware.platform == "gpu" and not model.runtime.graph_collectives

    def seconds(self, *, sequences: int, nodes: int, sampled: int, context: int) -> dict[str, float]:
        """`nodes` and `sampled` count the whole batch, and `context` the tokens that each sequence attends to."""
        unread = 0.0  # the share of the device's experts that no node chooses
        if self._mixture:
            chosen = busiest_experts(self._mixture, self._shards // self._split.expert_cuts, nodes)
            unread = 1 - chosen / self._split.experts_here
        read = self._weight_bytes - unread * self._expert_bytes + sequences * context * self._kv_bytes
        read += sequences * self._state_bytes + sampled * self._logged_bytes
        multiplies = nodes * (self._per_node + context * self._per_key) + sampled * self._per_sample
        return {
            "memory": read / self._hardware.bytes_per_second,
            "compute": 2 * multiplies / self._shards / self._hardware.flops,
        }

    def collective_seconds(self, nodes: int, count: int | None = None) -> float:
        """Returns the time of a pass's all-reduces, or of so many, with the launches that they keep out of graphs."""
        launching = 2 * HOST_LAUNCH_SECONDS * self._leaves_graphs
        each = launching + all_reduce_seconds(self._hardware, self._shards, nodes * self._row_bytes)
        return each * (self.all_reduces if count is None else count) if self._shards > 1 else 0.0


def all_reduces(model: Decoder) -> int:
    """Counts those of a pass: one after the embedding, and after each attention and MLP, whose weights are split."""
    parts = [model.embedding, *model.mixers, *((block.mlp, block.experts) for block in model.blocks)]
    return sum(any(leaf.sharding.shard_shape(leaf.shape) != leaf.shape for leaf in jax.tree.leaves(p)) for p in parts)


def all_reduce_seconds(hardware: Hardware, devices: int, size: int) -> float:
    """Returns a latency, plus the time in which a ring passes `size` bytes round twice.

    GPUs on several hosts reduce within each host, and then each passes its own part of the result between the hosts.
    Hardware that has only been measured has no known links, and is charged the latency alone.
    """

    def ring(members: int, size: float, rate: float) -> float:
        return 2 * (members - 1) / members * size / (_LINK_EFFICIENCY * rate)

    if hardware.chip is None:
        return ALL_REDUCE_SECONDS + ring(devices, size, _TPU_RING_RATES.get(hardware.name, math.inf))
    here = min(devices, _GPUS_IN_HOST)
    within = ring(here, size, hardware.chip.nvlinks * _NVLINK_RATES[hardware.chip.capability])
    if devices == here:
        return ALL_REDUCE_SECONDS + within
    return ALL_REDUCE_SECONDS_BETWEEN_GPU_HOSTS + within + ring(devices // here, size / here, _ADAPTER_RATE)


def roofline(step: str, model: Decoder, hardware: Hardware, launches: float = 0, **sizes: int) -> Roofline:
    """The `sizes` are those of `Workload.seconds`."""
    workload = Workload(model, hardware)
    seconds, reducing = workload.seconds(**sizes), workload.collective_seconds(sizes["nodes"])
    bound = max(seconds, key=seconds.__getitem__)
    launching = launches * LAUNCH_SECONDS
    return Roofline(step, 1e3 * (seconds[bound] + launching), bound, 1e3 * launching, 1e3 * reducing)


def _count(weights: object) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))
