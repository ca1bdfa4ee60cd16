"""The sizes of real models, from Qwen's config.json files."""

import json

_QWEN3 = dict(head_dim=128, vocab_size=151936, max_position_embeddings=40960, rope_theta=1e6, num_attention_heads=64)
QWEN3_32B = _QWEN3 | dict(
    architectures=["Qwen3ForCausalLM"],
    num_hidden_layers=64,
    hidden_size=5120,
    intermediate_size=25600,
    num_key_value_heads=8,
)
QWEN3_06B = QWEN3_32B | dict(
    num_hidden_layers=28, hidden_size=1024, intermediate_size=3072, num_attention_heads=16, tie_word_embeddings=True
)
QWEN3_235B = _QWEN3 | dict(
    architectures=["Qwen3MoeForCausalLM"],
    num_hidden_layers=94,
    hidden_size=4096,
    intermediate_size=12288,
    num_key_value_heads=4,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=1536,
    norm_topk_prob=True,
)
_QWEN35 = dict(head_dim=256, vocab_size=248320, max_position_embeddings=262144, rope_theta=1e7, mtp_num_hidden_layers=1)
QWEN35_27B = _QWEN35 | dict(
    architectures=["Qwen3_5ForCausalLM"],
    num_hidden_layers=64,
    hidden_size=5120,
    intermediate_size=17408,
    num_attention_heads=24,
    num_key_value_heads=4,
    linear_num_value_heads=48,
)
QWEN35_397B = _QWEN35 | dict(
    architectures=["Qwen3_5MoeForCausalLM"],
    num_hidden_layers=60,
    hidden_size=4096,
    num_attention_heads=32,
    num_key_value_heads=2,
    linear_num_value_heads=64,
    num_experts=512,
    num_experts_per_tok=10,
    moe_intermediate_size=1024,
    shared_expert_intermediate_size=1024,
)
FP8 = dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))


def dflash_head(target, num_layers=5):
    """In z-lab's layout. Its layers have the shape of Qwen3-32B's, and it reads the target's at even spaces."""
    return QWEN3_32B | dict(
        architectures=["DFlashDraftModel"],
        num_hidden_layers=num_layers,
        num_target_layers=target["num_hidden_layers"],
        block_size=16,
        dflash_config=dict(mask_token_id=151669),
    )


def dspark_head(target, num_layers=5):
    """In DeepSpec's layout, with a Markov head and a confidence head."""
    return dflash_head(target, num_layers) | dict(
        architectures=["Qwen3DSparkModel"],
        block_size=7,
        mask_token_id=151669,
        dflash_config=None,
        markov_rank=256,
        enable_confidence_head=True,
        confidence_head_with_markov=True,
    )


def dflash2_head(target, num_layers=5):
    """With the published block, convolutions and selector."""
    settings = QWEN38_DFLASH2["dflash_config"] | dict(mask_token_id=151669, target_layer_ids=None)
    return dflash_head(target, num_layers) | dict(architectures=["DFlash2DraftModel"], dflash_config=settings)


QWEN38_DFLASH2 = dict(  # z-lab/Qwen3.8-27B-DFlash2
    architectures=["DFlash2DraftModel"],
    model_type="qwen3",
    vocab_size=248_320,
    hidden_size=5120,
    intermediate_size=17_408,
    num_hidden_layers=5,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=262_144,
    rope_parameters=dict(rope_theta=10_000_000, rope_type="default"),
    layer_types=["sliding_attention"] * 5,
    use_sliding_window=True,
    sliding_window=2048,
    is_causal=False,
    num_target_layers=64,
    dflash_config=dict(
        block_size=8,
        conv_group_size=16,
        conv_kernel_size=2,
        mask_token_id=248_070,
        selector_rank=256,
        selector_top_k=16,
        target_layer_ids=[5, 19, 33, 47, 61],
    ),
)
EAGLE3_HEAD = QWEN3_32B | dict(architectures=["Eagle3LlamaForCausalLM"], num_hidden_layers=1, draft_vocab_size=32000)


def write_config(folder, config):
    """A model folder that holds nothing else."""
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def parameter_count(config):
    """Without the norms, which are a rounding error."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"] + config["num_key_value_heads"]
    mlp = 3 * config["intermediate_size"]
    if "num_experts" in config:
        mlp = config["num_experts"] * (3 * config["moe_intermediate_size"] + 1)
    tables = 1 if config.get("tie_word_embeddings") else 2
    return hidden * (
        tables * config["vocab_size"] + config["num_hidden_layers"] * (2 * heads * config["head_dim"] + mlp)
    )
