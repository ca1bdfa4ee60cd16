"""A model's sizes, padded so that every device gets an equal part. Padding holds zeros, and changes no result."""

import dataclasses
import functools
import itertools
import math
from typing import Self

from spectre_jax.config.model import Mixture, ModelConfig
from spectre_jax.core.errors import InputError

# What the grouped matmul needs of a device's width: whole lanes on a TPU, and a side of a product elsewhere.
_TPU_LANES, _SMALLEST_SIDE = 128, 16
_GPU_SIDE = 32  # A GPU leaves other widths to XLA.
_TILE_ROWS = 16  # the fewest that an expert's tokens are padded to


@dataclasses.dataclass(frozen=True)
class ShardedSizes:
    """With fewer KV heads than devices, each KV head is copied, and its query heads are divided among the copies."""

    config: ModelConfig
    copies: int  # of each KV head
    kv_heads: int  # with their copies
    group: int  # query heads for each of `kv_heads`
    mlp_width: int
    mlp_cuts: int  # devices that each hold a part of a dense MLP's width: all of them, or 1 if each has a copy
    expert_cuts: int  # devices that hold the same experts, each a part of their width. They are neighbours.
    experts_here: int  # on each device
    expert_width: int  # on each device
    shared_width: int  # of the shared expert, on each device
    vocab_size: int
    key_heads: int  # of a Gated DeltaNet layer. Each stays with its value heads.

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        shards: int,
        ep_size: int | None = None,
        max_running: int = 1,
        platform: str = "cpu",
        *,
        copies_mlps: bool = False,
    ) -> Self:
        def padded(size: int, unit: int = shards) -> int:
            return -(-size // unit) * unit

        mlp_cuts = 1 if copies_mlps else shards
        copies = max(1, shards // config.num_kv_heads)
        mixture = config.mixture
        groups = choose_ep_size(config, shards, platform, ep_size, max_running) if mixture else shards
        return cls(
            config,
            copies,
            kv_heads=padded(config.num_kv_heads * copies),
            group=-(-config.num_heads // (config.num_kv_heads * copies)),
            # No shard ends inside a scale's block.
            mlp_width=padded(config.intermediate_size, mlp_cuts * config.scale_block),
            mlp_cuts=mlp_cuts,
            expert_cuts=shards // groups,
            experts_here=-(-mixture.num_experts // groups) if mixture else 0,
            expert_width=mixture.width * groups // shards if mixture else 0,
            shared_width=padded(mixture.shared_width, shards * _width_unit(config, platform)) // shards
            if mixture
            else 0,
            vocab_size=padded(config.vocab_size),
            key_heads=padded(config.delta_net.key_heads) if config.delta_net else 0,
        )

    @property
    def heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def gates(self) -> int:
        """Counts the output gates for each of `kv_heads`, each as wide as a head."""
        return self.group if self.config.output_gate else 0

    def head_sources(self) -> list[tuple[int, range]]:
        """Returns, for each of our KV heads that isn't padding, the checkpoint's KV head and its query heads."""
        group = self.config.num_heads // self.config.num_kv_heads
        return [
            (head, range(head * group, (head + 1) * group)[copy * self.group : (copy + 1) * self.group])
            for head in range(self.config.num_kv_heads)
            for copy in range(self.copies)
        ]


def _width_unit(config: ModelConfig, platform: str) -> int:
    """Returns what a device's part of the shared expert is a multiple of, so that an 8-bit one fits the kernels."""
    side = {"tpu": _TPU_LANES, "gpu": _GPU_SIDE}.get(platform, 1)
    return math.lcm(config.scale_block, side) if config.quantization else 1


def choose_ep_size(config: ModelConfig, shards: int, platform: str, asked: int | None, max_running: int) -> int:
    """Returns the size `asked` for, or raises InputError. With None, the cheapest for batches up to `max_running`."""
    mixture = config.mixture
    assert mixture
    unit = math.lcm(config.scale_block, _TPU_LANES if platform == "tpu" else _SMALLEST_SIDE)
    divisors = [size for size in range(1, shards + 1) if shards % size == 0]
    possible = [size for size in divisors if size == shards or mixture.width % (shards // size * unit) == 0]
    if asked is None:
        batches = [1 << power for power in range(max_running.bit_length())]
        if platform == "gpu":
            possible = [
                size for size in possible if size == shards or mixture.width % (shards // size * _GPU_SIDE) == 0
            ]
        return min(possible, key=lambda size: math.prod(layer_cost(config, shards, size, n) for n in batches))
    if asked in possible:
        return asked
    if asked not in divisors:
        raise InputError(f"ep_size ({asked}) must divide the number of devices ({shards})")
    reason = "the 8-bit weights' blocks" if unit == config.scale_block else "the kernels"
    raise InputError(
        f"ep_size {asked} cuts each expert's width of {mixture.width} over {shards // asked} devices, and {reason} "
        f"need parts that are multiples of {unit}: use --ep-size {' or '.join(map(str, possible))}, or leave it out"
    )


def layer_cost(config: ModelConfig, shards: int, ep_size: int, tokens: int) -> float:
    """Estimates the bytes that the busiest device moves in a decode step, in units of one whole expert."""
    mixture = config.mixture
    assert mixture
    experts = busiest_experts(mixture, ep_size, tokens)
    rows = max(experts * _TILE_ROWS, tokens * mixture.per_token / ep_size)
    # A row is read, written and combined at the full hidden size, however narrow the device's part of its expert is.
    # An expert is three matrices of that size by its width.
    row_cost = (2 if config.quantization else 1) / mixture.width
    return experts * ep_size / shards + rows * row_cost


@functools.lru_cache(maxsize=4096)
def busiest_experts(mixture: Mixture, ep_size: int, tokens: int) -> float:
    """Returns the mean number of experts with a token in the busiest group of devices, under uniform routing.

    Experts are taken to be chosen independently, which is within 3% even for a single token.
    """
    held = -(-mixture.num_experts // ep_size)
    unchosen = (1 - mixture.per_token / mixture.num_experts) ** tokens
    probs = [1.0]  # of each count in one group
    for _ in range(held):
        probs = [same * unchosen + fewer * (1 - unchosen) for fewer, same in itertools.pairwise([0, *probs, 0])]
    return sum(1 - at_most**ep_size for at_most in itertools.accumulate(probs[:-1]))
