"""What `--kv-cache-dtype fp8_e4m3` costs in accuracy, beside what a cache of the model's own dtype does.

Each is compared with `transformers` in float32, over one text.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.script import run
from convert.verify import TEXT, Comparison, reference_logits
from spectre_jax.config.options import EngineOptions
from spectre_jax.models.decoder import prompt_logits
from spectre_jax.parallel.mesh import make_mesh
from spectre_jax.platform.defaults import runtime_config_for
from spectre_jax.tools.bench.datasets import read_dataset
from spectre_jax.weights.checkpoint import open_checkpoint
from spectre_jax.weights.loader import load_decoder
from spectre_jax.weights.tokenizer import Tokenizer


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=Path, help="a dataset to join into the text (default: a short one of ours)")
    parser.add_argument("--tokens", type=int, default=1024, help="at most")
    args = parser.parse_args()
    source = open_checkpoint(args.model)
    text = "\n\n".join(example.text for example in read_dataset(args.prompts)) if args.prompts else TEXT
    tokens = Tokenizer(source).encode(text)[: min(args.tokens, source.config.max_positions)]
    expected = reference_logits(source, tokens)
    for dtype, kv_cache_dtype in (("bfloat16", "auto"), ("bfloat16", "fp8_e4m3"), ("float32", "fp8_e4m3")):
        runtime = runtime_config_for(EngineOptions(dtype=dtype, kv_cache_dtype=kv_cache_dtype), make_mesh(1))
        logits = np.asarray(prompt_logits(load_decoder(source, runtime, progress=False), np.array(tokens)))
        print(f"{dtype}, with KV in {runtime.kv_dtype}. {Comparison.of(logits, expected)}", flush=True)
    return True


if __name__ == "__main__":
    run(main)
