"""The least time that a step can take: its bytes at full bandwidth or its arithmetic at full rate, whichever is longer.

A step waits for its busiest device, and on a GPU for each launch. Routing to experts is taken to be uniform, and what
collectives spend on the wire is left out.
"""

import dataclasses

import jax

from spectre_jax.models.decoder import Decoder
from spectre_jax.parallel.sharded_sizes import busiest_experts
from spectre_jax.runner.sizing import bytes_per_device
from spectre_jax.tools.preflight.hardware import Hardware

LAUNCH_SECONDS = 2e-6  # Assumed: the card's pause between one kernel of a CUDA graph and the next.


@dataclasses.dataclass(frozen=True)
class Roofline:
    step: str
    milliseconds: float
    bound: str  # "memory" or "compute"
    launch_milliseconds: float = 0.0  # a part of `milliseconds`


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
        self._per_key = config.num_layers * model.sharded.heads * 2 * config.head_dim

    def seconds(self, *, sequences: int, nodes: int, sampled: int, context: int) -> dict[str, float]:
        """`nodes` and `sampled` count the whole batch, and `context` the tokens that each sequence attends to."""
        unread = 0.0  # the share of the device's experts that no node chooses
        if self._mixture:
            chosen = busiest_experts(self._mixture, self._shards // self._split.expert_cuts, nodes)
            unread = 1 - chosen / self._split.experts_here
        read = self._weight_bytes - unread * self._expert_bytes + sequences * context * self._kv_bytes
        multiplies = nodes * (self._per_node + context * self._per_key) + sampled * self._per_sample
        return {
            "memory": read / self._hardware.bytes_per_second,
            "compute": 2 * multiplies / self._shards / self._hardware.flops,
        }


def roofline(step: str, model: Decoder, hardware: Hardware, launches: float = 0, **sizes: int) -> Roofline:
    """The `sizes` are those of `Workload.seconds`."""
    seconds = Workload(model, hardware).seconds(**sizes)
    bound = max(seconds, key=seconds.__getitem__)
    launching = launches * LAUNCH_SECONDS
    return Roofline(step, 1e3 * (seconds[bound] + launching), bound, 1e3 * launching)


def _count(weights: object) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(weights))
