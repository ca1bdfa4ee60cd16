"""What a decode step would cost if it were only its matmuls: the check that plain decoding is no straw man."""

import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from spectre_jax.core.errors import InputError
from spectre_jax.layers import nnx
from spectre_jax.layers.linear import Linear
from spectre_jax.models.decoder import Decoder

_COPIED_BYTES = 1 << 30


def report_floor(model: Decoder, step_seconds: float, output_major: list[float]) -> None:
    """Prints a step's time against its bare matmuls. `output_major` was timed between steps, so both drift alike."""
    floors = {"W[out, in] @ x": statistics.mean(output_major), "x @ W[in, out]": input_major_seconds(model)}
    ratio = step_seconds / min(floors.values())
    print(f"A plain step takes {step_seconds * 1e3:.0f} ms, {ratio:.2f}x its matmuls at best:")
    print("  " + "; ".join(f"{layout} {seconds * 1e3:.0f} ms" for layout, seconds in floors.items()), flush=True)


def output_major_seconds(model: Decoder) -> float:
    """Times `W[out, in] @ x` over the model's own matrices, for a single token."""
    weights = _matrices(model)
    return _time(_output_major, weights, [jnp.ones((w.shape[-1], 1), w.dtype) for w in weights])


def input_major_seconds(model: Decoder) -> float:
    """Times `x @ W[in, out]`. That needs copies, so it is timed on a gigabyte of them, and scaled by bytes."""
    weights = _matrices(model)
    copies: list[Array] = []
    for weight in weights:
        if sum(copy.nbytes for copy in copies) < _COPIED_BYTES:
            copies.append(weight.reshape(-1, weight.shape[-1]).T)
    seconds = _time(_input_major, copies, [jnp.ones((1, len(copy)), copy.dtype) for copy in copies])
    return seconds * sum(weight.nbytes for weight in weights) / sum(copy.nbytes for copy in copies)


def _matrices(model: Decoder) -> list[Array]:
    if model.config.mixture or model.config.quantization:
        raise InputError("only a dense, unquantized model has a floor of plain matmuls")
    linears = [node for _, node in nnx.iter_graph(model.blocks) if isinstance(node, Linear)]
    return [linear.weight[...] for linear in (*linears, model.output_layer)]


@jax.jit
def _output_major(weights: list[Array], inputs: list[Array]) -> list[Array]:
    return [weight.reshape(-1, len(x)) @ x for weight, x in zip(weights, inputs, strict=True)]


@jax.jit
def _input_major(weights: list[Array], inputs: list[Array]) -> list[Array]:
    return [x @ weight for weight, x in zip(weights, inputs, strict=True)]


def _time(products: Callable[..., list[Array]], weights: list[Array], inputs: list[Array]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready(products(weights, inputs))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # The first may compile.
