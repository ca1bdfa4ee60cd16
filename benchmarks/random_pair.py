"""Writes a target of Qwen3-8B's shape, a drafter of Qwen3-0.6B's, and prompts, to time a server with no download.

The weights are random, so every step costs what a real one does, but the acceptance rate is set and not measured. Each
model's output layer is its embedding, moved down a row, and its layers add too little to drown that. So the target
answers token t with t + 1. The drafter does too, except for a random share of the tokens, where it is sure and wrong.
No two answers share a token, so n-gram lookup finds nothing.

With --hybrid the shapes are Qwen3.5-27B's and Qwen3.5-0.8B's, and the target has an MTP head that errs as often.
"""

import argparse
import concurrent.futures
import json
import statistics
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

Matrices = dict[str, tuple[tuple[int, ...], float]]  # each one's shape and gain

VOCABULARY = 151_936
_QWEN3 = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_SIDES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
TARGET = _QWEN3 | dict(zip(_SIDES, (36, 4096, 12_288, 32), strict=True))
DRAFTER = _QWEN3 | dict(zip(_SIDES, (28, 1024, 3072, 16), strict=True))
_QWEN35 = _QWEN3 | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "full_attention_interval": 4,
}
_HYBRID_SIDES = (*_SIDES, "num_key_value_heads", "linear_num_value_heads", "mtp_num_hidden_layers")
HYBRID_TARGET = _QWEN35 | dict(zip(_HYBRID_SIDES, (64, 5120, 17_408, 24, 4, 48, 1), strict=True))
HYBRID_DRAFTER = _QWEN35 | dict(zip(_HYBRID_SIDES, (24, 1024, 3584, 8, 2, 16, 0), strict=True))

_PROMPTS = 512  # That leaves room for answers of 296 tokens.
_TOP_LOGIT = 24
_UPDATE_SIZE = 0.05  # of what a layer adds, against the embedding
_QUANTILES = np.array([statistics.NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])


def _normal(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Draws normal values from 256 quantiles, which is several times as fast as drawing floats."""
    return (_QUANTILES * scale).astype(ml_dtypes.bfloat16)[rng.integers(0, 256, shape, np.uint8)]


def _is_hybrid(config: dict[str, Any]) -> bool:
    return "linear_num_key_heads" in config


def _norm(config: dict[str, Any], size: int, scale: float = 1.0) -> np.ndarray:
    """A hybrid's norms add 1 to their weights."""
    return np.full(size, scale - _is_hybrid(config), ml_dtypes.bfloat16)


def _attention(config: dict[str, Any]) -> tuple[Matrices, dict[str, np.ndarray]]:
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    queries, keys = (config[heads] * head_dim for heads in ("num_attention_heads", "num_key_value_heads"))
    matrices: Matrices = {
        "self_attn.q_proj": ((queries * (1 + _is_hybrid(config)), hidden), 1.0),
        "self_attn.k_proj": ((keys, hidden), 1.0),
        "self_attn.v_proj": ((keys, hidden), 1.0),
        "self_attn.o_proj": ((hidden, queries), _UPDATE_SIZE),
    }
    return matrices, {f"self_attn.{name}_norm.weight": _norm(config, head_dim) for name in "qk"}


def _delta_net(config: dict[str, Any]) -> tuple[Matrices, dict[str, np.ndarray]]:
    hidden, heads, size = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
    matrices = {
        "linear_attn.in_proj_qkv": ((channels, hidden), 1.0),
        "linear_attn.in_proj_z": ((heads * size, hidden), 1.0),
        "linear_attn.in_proj_a": ((heads, hidden), 1.0),
        "linear_attn.in_proj_b": ((heads, hidden), 1.0),
        "linear_attn.conv1d": ((channels, 1, config["linear_conv_kernel_dim"]), 0.5),
        "linear_attn.out_proj": ((hidden, heads * size), _UPDATE_SIZE),
    }
    others = {"A_log": np.full(heads, -4), "dt_bias": np.zeros(heads), "norm.weight": np.ones(size)}
    return matrices, {f"linear_attn.{name}": each.astype(ml_dtypes.bfloat16) for name, each in others.items()}


def _layer(config: dict[str, Any], index: int, prefix: str) -> dict[str, np.ndarray]:
    rng, hidden, width = np.random.default_rng(index), config["hidden_size"], config["intermediate_size"]
    matrices, tensors = (_delta_net if (index + 1) % config.get("full_attention_interval", 1) else _attention)(config)
    matrices |= {
        "mlp.gate_proj": ((width, hidden), 1.0),
        "mlp.up_proj": ((width, hidden), 1.0),
        "mlp.down_proj": ((hidden, width), _UPDATE_SIZE),
    }
    for name, (shape, gain) in matrices.items():
        tensors[f"{name}.weight"] = _normal(rng, shape, gain * shape[1] ** -0.5)
    tensors |= {f"{name}_layernorm.weight": _norm(config, hidden) for name in ("input", "post_attention")}
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _tables(config: dict[str, Any], acceptance: float) -> dict[str, np.ndarray]:
    """In a model that has an MTP head, it is the head that errs."""
    vocabulary, hidden = config["vocab_size"], config["hidden_size"]
    rng = np.random.default_rng(vocabulary)
    embedding = _normal(rng, (vocabulary, hidden), 1.0)
    predecessors = np.roll(np.arange(vocabulary), 1)
    wrong = np.flatnonzero(rng.random(vocabulary) >= acceptance)
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": _norm(config, hidden, _TOP_LOGIT / hidden)}
    if config.get("mtp_num_hidden_layers"):
        embedding[:, 0] = np.isin(np.arange(vocabulary), wrong)
        tensors |= _mtp_head(config, embedding[0])
    else:
        predecessors[wrong] = predecessors[rng.permutation(wrong)]
    return tensors | {"lm_head.weight": embedding[predecessors]}


def _mtp_head(config: dict[str, Any], decoy: np.ndarray) -> dict[str, np.ndarray]:
    """It passes a token's embedding on, unless that has a 1 in its first element, which adds much of `decoy`."""
    hidden = config["hidden_size"]
    fc = np.eye(hidden, 2 * hidden, dtype=ml_dtypes.bfloat16)
    fc[:, 0] = 8 * decoy
    norms = {f"mtp.pre_fc_norm_{name}.weight": _norm(config, hidden) for name in ("embedding", "hidden")}
    ends = {"mtp.fc.weight": fc, "mtp.norm.weight": _norm(config, hidden, _TOP_LOGIT / hidden)}
    return norms | ends | _layer(config, config["full_attention_interval"] - 1, "mtp.layers.0")


def write_model(folder: Path, config: dict[str, Any], acceptance: float = 1.0) -> None:
    """Writes a checkpoint of random weights, in which token t is the word `w<t>`."""

    def write_shard(index: int) -> dict[str, str]:
        tensors = _layer(config, index - 1, f"model.layers.{index - 1}") if index else _tables(config, acceptance)
        name = f"model-{index:05}.safetensors"
        safetensors.numpy.save_file(tensors, folder / name, {"format": "pt"})
        return dict.fromkeys(tensors, name)

    folder.mkdir(parents=True)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        shards = list(pool.map(write_shard, range(1 + config["num_hidden_layers"])))
    weight_map = {tensor: name for shard in shards for tensor, name in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token}": token for token in range(config["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_prompts(path: Path, length: int) -> None:
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (_PROMPTS, length))
    prompts[:, -1] = np.arange(_PROMPTS) * (VOCABULARY // _PROMPTS)
    path.write_text("".join(" ".join(f"w{token}" for token in prompt) + "\n" for prompt in prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets target/, drafter/ and prompts.txt: 18 GB, or 58 for --hybrid")
    parser.add_argument("--hybrid", action="store_true")
    parser.add_argument("--no-target", action="store_true", help="write only the small model, as for a CPU")
    parser.add_argument("--acceptance", type=float, default=0.75, help="the share of the drafter's tokens that hold")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")
    target, drafter = (HYBRID_TARGET, HYBRID_DRAFTER) if args.hybrid else (TARGET, DRAFTER)
    if not args.no_target:
        write_model(args.folder / "target", target, args.acceptance if args.hybrid else 1.0)
    write_model(args.folder / "drafter", drafter, args.acceptance)
    write_prompts(args.folder / "prompts.txt", args.prompt_tokens)


if __name__ == "__main__":
    main()
