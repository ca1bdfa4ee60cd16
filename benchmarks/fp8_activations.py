"""What FP8 products cost in accuracy: a model's logits with FP8 weights, and then with FP8 activations too.

The weights are rounded in blocks of 128 x 128, as Qwen's releases are. XLA's back end rounds the activations as the
GPU's kernel does, with float32 for everything else.
"""

import argparse
import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.script import run
from convert.verify import TEXT, Comparison, reference_logits
from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.grouped_matmul.fp8 import FP8
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.weights.checkpoint import Checkpoint, open_checkpoint
from spectre_jax.weights.loader import load_decoder
from spectre_jax.weights.name_map import projection_pattern
from spectre_jax.weights.quantized import SCALES
from spectre_jax.weights.tokenizer import Tokenizer

_BLOCK = 128


def write_fp8(source: Checkpoint, folder: Path) -> None:
    tensors = {name: tensor.read(tensor.whole).astype(np.float32) for name, tensor in source.tensors().items()}
    for name in [name for name in tensors if projection_pattern(source.config).match(name)]:
        rows, columns = tensors[name].shape
        padded = np.pad(tensors[name], ((0, -rows % _BLOCK), (0, -columns % _BLOCK)))
        blocks = padded.reshape(len(padded) // _BLOCK, _BLOCK, -1, _BLOCK)
        scales = np.abs(blocks).max(axis=(1, 3)) / np.float32(448)
        tensors[name] = (blocks / scales[:, None, :, None]).reshape(padded.shape)[:rows, :columns].astype(FP8)
        tensors[name + SCALES] = scales
    save_file(tensors, folder / "model.safetensors")
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}}
    (folder / "config.json").write_text(json.dumps(source.raw_config | settings))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = open_checkpoint(parser.parse_args().model)
    tokens = Tokenizer(source).encode(TEXT)[: source.config.max_positions]
    portable = runtime_config_for(EngineOptions(dtype="float32", moe_runner_backend="xla"), make_mesh(1))

    with tempfile.TemporaryDirectory() as folder:
        write_fp8(source, Path(folder))
        expected = reference_logits(source, tokens)
        for title, fp8_products in (("FP8 weights", False), ("FP8 weights and activations", True)):
            backend = MatmulBackend("xla", fp8_products=fp8_products)
            model = load_decoder(open_checkpoint(folder), dataclasses.replace(portable, matmul=backend), progress=False)
            logits = np.asarray(prompt_logits(model, np.array(tokens)))
            print(f"{title}. {Comparison.of(logits, expected)}", flush=True)
    return True


if __name__ == "__main__":
    run(main)
