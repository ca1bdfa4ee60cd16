"""Writes a target of Qwen3-8B's shape, a drafter of Qwen3-0.6B's, and prompts, to time a server with no download.

The weights are random, so every step costs what a real one does, but the acceptance rate is set and not measured. Each
model's output layer is its embedding, moved down a row, and its layers add too little to drown that. So the target
answers token t with t + 1. The drafter does too, except for a random share of the tokens, where it is sure and wrong.
No two answers share a token, so n-gram lookup finds nothing.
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

_PROMPTS = 512  # That leaves room for answers of 296 tokens.
_TOP_LOGIT = 24
_UPDATE_SIZE = 0.05  # of what a layer adds, against the embedding
_QUANTILES = np.array([statistics.NormalDist().inv_cdf((index + 0.5) / 256) for index in range(256)])


def _normal(rng: np.random.Generator, shape: tuple[int, int], scale: float) -> np.ndarray:
    """Draws normal values from 256 quantiles, which is several times as fast as drawing floats."""
    return (_QUANTILES * scale).astype(ml_dtypes.bfloat16)[rng.integers(0, 256, shape, np.uint8)]


def _layer(config: dict[str, Any], index: int) -> dict[str, np.ndarray]:
    rng, hidden, width = np.random.default_rng(index), config["hidden_size"], config["intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    matrices = {
        "self_attn.q_proj": ((queries, hidden), 1.0),
        "self_attn.k_proj": ((keys, hidden), 1.0),
        "self_attn.v_proj": ((keys, hidden), 1.0),
        "self_attn.o_proj": ((hidden, queries), _UPDATE_SIZE),
        "mlp.gate_proj": ((width, hidden), 1.0),
        "mlp.up_proj": ((width, hidden), 1.0),
        "mlp.down_proj": ((hidden, width), _UPDATE_SIZE),
    }
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), hidden)
    norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config["head_dim"])
    tensors = {name: _normal(rng, shape, gain * shape[1] ** -0.5) for name, (shape, gain) in matrices.items()}
    tensors |= {name: np.ones(size, ml_dtypes.bfloat16) for name, size in norms.items()}
    return {f"model.layers.{index}.{name}.weight": tensor for name, tensor in tensors.items()}


def _tables(config: dict[str, Any], acceptance: float) -> dict[str, np.ndarray]:
    rng, hidden = np.random.default_rng(VOCABULARY), config["hidden_size"]
    embedding = _normal(rng, (VOCABULARY, hidden), 1.0)
    predecessors = np.roll(np.arange(VOCABULARY), 1)
    wrong = np.flatnonzero(rng.random(VOCABULARY) >= acceptance)
    predecessors[wrong] = predecessors[rng.permutation(wrong)]
    return {
        "model.embed_tokens.weight": embedding,
        "model.norm.weight": np.full(hidden, _TOP_LOGIT / hidden, ml_dtypes.bfloat16),
        "lm_head.weight": embedding[predecessors],
    }


def write_model(folder: Path, config: dict[str, Any], acceptance: float = 1.0) -> None:
    """Writes a checkpoint of random weights, in which token t is the word `w<t>`."""

    def write_shard(index: int) -> dict[str, str]:
        tensors = _layer(config, index - 1) if index else _tables(config, acceptance)
        name = f"model-{index:05}.safetensors"
        safetensors.numpy.save_file(tensors, folder / name, {"format": "pt"})
        return dict.fromkeys(tensors, name)

    folder.mkdir(parents=True)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        shards = list(pool.map(write_shard, range(1 + config["num_hidden_layers"])))
    weight_map = {tensor: name for shard in shards for tensor, name in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_prompts(path: Path, length: int) -> None:
    prompts = np.random.default_rng(0).integers(0, VOCABULARY, (_PROMPTS, length))
    prompts[:, -1] = np.arange(_PROMPTS) * (VOCABULARY // _PROMPTS)
    path.write_text("".join(" ".join(f"w{token}" for token in prompt) + "\n" for prompt in prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="gets target/, drafter/ and prompts.txt: 18 GB")
    parser.add_argument("--acceptance", type=float, default=0.75, help="the share of the drafter's tokens that hold")
    parser.add_argument("--prompt-tokens", type=int, default=256)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} exists already")
    write_model(args.folder / "target", TARGET)
    write_model(args.folder / "drafter", DRAFTER, args.acceptance)
    write_prompts(args.folder / "prompts.txt", args.prompt_tokens)


if __name__ == "__main__":
    main()
