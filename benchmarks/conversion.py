"""The peak memory and speed of `spectre convert` on synthetic checkpoints: `python -m benchmarks.conversion`."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import tokenizers
from safetensors.numpy import save_file

_HIDDEN, _MLP, _VOCAB, _HEADS, _KV_HEADS = 4096, 12_288, 151_936, 32, 8  # Qwen3-8B's
_LAYER = {
    "input_layernorm": (_HIDDEN,),
    "post_attention_layernorm": (_HIDDEN,),
    "self_attn.q_norm": (128,),
    "self_attn.k_norm": (128,),
    "self_attn.q_proj": (_HEADS * 128, _HIDDEN),
    "self_attn.k_proj": (_KV_HEADS * 128, _HIDDEN),
    "self_attn.v_proj": (_KV_HEADS * 128, _HIDDEN),
    "self_attn.o_proj": (_HIDDEN, _HEADS * 128),
    "mlp.gate_proj": (_MLP, _HIDDEN),
    "mlp.up_proj": (_MLP, _HIDDEN),
    "mlp.down_proj": (_HIDDEN, _MLP),
}
_OUTSIDE = {"model.embed_tokens": (_VOCAB, _HIDDEN), "lm_head": (_VOCAB, _HIDDEN), "model.norm": (_HIDDEN,)}
# A process's peak starts from its parent's, so a small one in between takes the reading.
_METER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def _write_source(folder: Path, layers: int) -> None:
    folder.mkdir()
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(ml_dtypes.bfloat16)
    shards = [{f"model.layers.{layer}.{name}": shape for name, shape in _LAYER.items()} for layer in range(layers)]
    weight_map: dict[str, str] = {}
    for number, shapes in enumerate([_OUTSIDE, *shards]):
        tensors = {f"{name}.weight": np.resize(noise, shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"model-{number:05}.safetensors")
        weight_map |= dict.fromkeys(tensors, f"model-{number:05}.safetensors")
    sizes = {"hidden_size": _HIDDEN, "intermediate_size": _MLP, "vocab_size": _VOCAB, "max_position_embeddings": 4096}
    heads = {"num_attention_heads": _HEADS, "num_key_value_heads": _KV_HEADS}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3", "num_hidden_layers": layers} | sizes | heads)
    )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "tokenizer.json"))


def _measure(source: Path, destination: Path, *command: str) -> tuple[float, int]:
    """Returns the seconds from a cold source to a destination that is on disk, and the peak of resident bytes."""
    os.sync()
    for file in source.iterdir():
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.monotonic()
    kibibytes = subprocess.check_output([sys.executable, "-c", _METER, *command, source, destination])
    os.sync()
    seconds = time.monotonic() - start
    shutil.rmtree(destination)
    return seconds, 1024 * int(kibibytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[6, 24], help="24 make 11.7 GB (default: 6 24)")
    parser.add_argument("--folder", help="with room for two copies (default: the temporary one)")
    args = parser.parse_args()
    largest = 2 * math.prod(_OUTSIDE["lm_head"])
    print(f"The largest array is {largest / 1e9:.2f} GB, so the bound is {(2 * largest + 1.5e9) / 1e9:.2f} GB.")
    for layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.folder) as work:
            source, destination = Path(work, "source"), Path(work, "destination")
            _write_source(source, layers)
            size = sum(file.stat().st_size for file in source.iterdir())
            copying, _ = _measure(source, destination, "cp", "-r", "--reflink=never")
            converting, peak = _measure(source, destination, sys.executable, "-m", "launch", "convert")
        print(
            f"{layers} layers, {size / 1e9:.1f} GB: peak memory {peak / 1e9:.2f} GB; {converting:.1f} s, "
            f"or {converting / copying:.2f}x the {copying:.1f} s of a copy",
            flush=True,
        )


if __name__ == "__main__":
    main()
