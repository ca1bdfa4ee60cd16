"""The sizes at which a machine is checked."""

import dataclasses
from typing import Any

from spectre_jax.config.model import DeltaNet, ModelConfig
from spectre_jax.models.families import parse_config

FP8_WEIGHTS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def qwen3(layers: int, hidden: int, mlp: int, heads: int, **more: Any) -> ModelConfig:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "num_attention_heads": heads}
    usual = {"vocab_size": 151_936, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40_960}
    return parse_config({"model_type": "qwen3_moe" if "num_experts" in more else "qwen3"} | usual | sizes | more)


def with_delta_net(config: ModelConfig, key_heads: int, value_heads: int) -> ModelConfig:
    return dataclasses.replace(config, delta_net=DeltaNet((0,), key_heads, value_heads, 128, 128, conv_taps=4))


@dataclasses.dataclass(frozen=True)
class Load:
    batches: tuple[int, ...]  # ascending
    context: int
    new_tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    dense: ModelConfig  # for attention and the kernels around it, and for the steps
    drafter: ModelConfig
    sparse: ModelConfig  # for routing and the grouped matmul
    quantized: ModelConfig
    hybrid: ModelConfig  # for the gated delta rule
    decode: Load  # for attention's share of the bandwidth
    steps: Load
    served: Load
    speculated: Load  # Its context is short, since a drafter has to read all of it.
    probe_bytes: int  # read to measure the bandwidth: several times any cache
    probe_side: int  # the side of the square matrices that measure the FLOP/s
    tree_sizes: tuple[int, ...] = ()  # whose verify is timed for one request, besides the usual size at every batch


def workload_for(platform: str) -> Workload:
    batches = (1, 16, 64)
    if platform == "cpu":
        return Workload(
            "Qwen3-0.6B",
            dense=qwen3(28, 1024, 3072, 16),
            drafter=qwen3(2, 256, 768, 8),
            sparse=qwen3(1, 256, 256, 8, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=128),
            quantized=qwen3(1, 256, 256, 8, quantization_config=FP8_WEIGHTS),
            hybrid=with_delta_net(qwen3(2, 256, 256, 8), key_heads=1, value_heads=2),
            decode=Load((8,), 4096),
            steps=Load((1,), 1024),
            served=Load(batches, 32, 12),
            speculated=Load((1,), 8, 32),
            probe_bytes=512 << 20,
            probe_side=1024,
        )
    return Workload(
        "Qwen3-8B",
        dense=qwen3(36, 4096, 12_288, 32),
        drafter=qwen3(28, 1024, 3072, 16),  # Qwen3-0.6B
        sparse=qwen3(1, 4096, 12_288, 64, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536),
        quantized=qwen3(1, 4096, 12_288, 32, quantization_config=FP8_WEIGHTS),
        hybrid=with_delta_net(qwen3(2, 4096, 12_288, 32), key_heads=16, value_heads=48),  # as in Qwen3.5-27B
        decode=Load((64,), 4096),
        steps=Load(batches, 1024),
        served=Load(batches, 1024, 256),
        speculated=Load((1, 16), 32, 384),
        probe_bytes=1 << 30,
        probe_side=8192,
        tree_sizes=(16, 32, 64, 128),
    )
