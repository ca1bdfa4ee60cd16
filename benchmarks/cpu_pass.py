"""A forward pass on the CPU's kernels by its rows, against `--dtype float32` and against the machine's limits.

python -m benchmarks.cpu_pass [--model M] [--quantization int8]
taskset -c 0 python -m benchmarks.cpu_pass        # on one core

Every row gets logits and is sampled, as in a verify, but none has a context to read. A real prefill is timed too.
"""

import argparse
import collections
import contextlib
import statistics
import time

import jax
import numpy as np

from benchmarks.cpu_limits import Limits
from benchmarks.script import run
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.errors import InputError
from spectre_jax.core.params import SamplingParams
from spectre_jax.engine.build import RunningEngine, build_engine
from spectre_jax.frontend.generation import stream
from spectre_jax.platform.cpu import describe_weights, kernel_threads

_BYTES = 1 << 30  # far more than any cache


def _prefill_seconds(engine: RunningEngine, tokens: int) -> float:
    engine.loop.flush_cache().result()
    prompt, start = [index % engine.model.config.vocab_size for index in range(tokens)], time.perf_counter()
    list(stream(engine, [(prompt, SamplingParams(temperature=0, max_new_tokens=1))]))
    return time.perf_counter() - start


def _matrix_sizes(wide: RunningEngine, packed: RunningEngine) -> tuple[int, int]:
    """Returns the number of weights that a token is multiplied by, and their bytes in the packed model."""
    leaves = [jax.tree.leaves((each.model.blocks, each.model.output_layer)) for each in (wide, packed)]
    return sum(leaf.size for leaf in leaves[0]), sum(leaf.nbytes for leaf in leaves[1])


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", choices=["int8"])
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:

        def deploy(dtype: str) -> RunningEngine:
            context = args.prompt_tokens + 16
            sizes = {"max_running_requests": 32, "context_length": context, "max_total_tokens": 2 * context}
            options = EngineOptions(dtype=dtype, quantization=args.quantization, **sizes)
            return stack.enter_context(contextlib.closing(build_engine(args.model, options, progress=True)))

        packed = deploy("auto")
        if not packed.model.runtime.packs or packed.model.config.mixture:
            raise InputError("this needs a dense model that runs on the CPU's kernels")
        engines, limits = {"kernels": packed, "float32": deploy("float32")}, Limits()
        memory = np.ones(_BYTES, np.uint8)
        samples = collections.defaultdict[tuple[str, int | str], list[float]](list)
        for _ in range(args.turns):
            for name, engine in engines.items():
                samples["limit", "bytes"].append(limits.bytes_per_second([memory]))
                samples["limit", "flops"].append(limits.flops_per_second())
                for rows, seconds in engine.loop.engine.runner.time_passes().items():
                    samples[name, rows].append(seconds)
                samples[name, "prefill"].append(_prefill_seconds(engine, args.prompt_tokens))
        weights, weight_bytes = _matrix_sizes(engines["float32"], packed)

    median = {key: statistics.median(values) for key, values in samples.items()}
    bandwidth, flops = median["limit", "bytes"], median["limit", "flops"]
    print(f"{describe_weights(packed.model.runtime)} on {kernel_threads()} core(s)")
    print(f"Memory gives {bandwidth / 1e9:.1f} GB/s, and arithmetic {flops / 1e9:.0f} GFLOP/s.")
    for rows in (size for size in packed.scheduler_config.coarse_buckets if ("kernels", size) in median):
        ours, padded = median["kernels", rows], engines["float32"].scheduler_config.bucket(rows)
        print(
            f"{rows:>2} rows: {ours * 1e3:.0f} ms, {ours / median['kernels', 1]:.2f}x one row | "
            f"limits: memory {weight_bytes / bandwidth * 1e3:.0f} ms, arithmetic {2e3 * rows * weights / flops:.0f} ms"
            f" | float32: {median['float32', padded] * 1e3:.0f} ms"
        )
    ours, theirs = median["kernels", "prefill"], median["float32", "prefill"]
    print(f"A prefill of {args.prompt_tokens}: {ours:.2f} s | float32: {theirs:.2f} s, {theirs / ours:.2f}x that")
    return True


if __name__ == "__main__":
    run(main)
