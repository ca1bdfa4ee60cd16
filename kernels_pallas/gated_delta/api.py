"""The op's entry points and input checks. Shapes are named in `batch.py`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernels_pallas.gated_delta import xla
from kernels_pallas.gated_delta.batch import Runs
from kernels_pallas.gated_delta.plan import Plan, plan_step
from kernels_pallas.gated_delta.state import LANES, Log, Sizes, State, Weights, state_shapes
from kernels_pallas.kernel import XLA, Kernel, Unsupported
from kernels_pallas.kv_cache.api import move_kv
from kernels_pallas.tree_attention.batch import RaggedBatch

__all__ = [
    "XLA_DELTA",
    "DeltaKernel",
    "Plan",
    "Sizes",
    "State",
    "Weights",
    "check_sizes",
    "gated_delta",
    "make_plan",
    "move_log",
    "state_shapes",
]


@dataclasses.dataclass(frozen=True)
class DeltaKernel(Kernel):
    """A back end of this op."""

    # If set, a Hopper card runs chains of so many nodes in chunks, in steps of over twice as many.
    long_chain: int = 0

    def __str__(self) -> str:
        return f"{self.name} with chunks" if self.long_chain else self.name


XLA_DELTA = DeltaKernel("xla")


def check_sizes(sizes: Sizes, kernel: DeltaKernel) -> None:
    """Raises `Unsupported` unless the back end takes heads of these sizes."""
    dims = sizes.key_dim, sizes.value_dim
    if kernel.name == "gpu" and not set(dims) <= {32, 64, 128}:
        raise Unsupported(f"the gpu kernel takes keys and values of 32, 64 or 128, not {dims}")
    if 0 < kernel.long_chain < 64:
        raise ValueError(f"a long chain must hold a chunk of 64 nodes, not {kernel.long_chain}")
    if kernel.long_chain and sizes.key_dim < 64:
        raise Unsupported(f"the gpu kernel's chunks take keys of 64 or 128, not {sizes.key_dim}")
    if kernel.name == "tpu" and dims != (LANES, LANES) and not kernel.interpret:
        raise Unsupported(f"the tpu kernel takes keys and values of {LANES}, not {dims}")


def make_plan(ragged: RaggedBatch, runs: Runs, kernel: Kernel) -> Plan:
    """Returns the arrays that serve every layer of the step. All back ends take the same."""
    if runs.slot.shape != ragged.node_counts.shape or runs.saves.shape != ragged.prefix.shape:
        raise ValueError(f"runs of {len(runs.slot)} sequences and {len(runs.saves)} nodes do not fit the batch")
    return plan_step(ragged, runs)


@functools.partial(jax.jit, static_argnames=("eps", "kernel"))  # so that it is traced once for all layers
def gated_delta(
    qkvz: Array, ba: Array | None, weights: Weights, state: State, plan: Plan, *, eps: float, kernel: DeltaKernel
) -> tuple[Array, State]:
    """Takes `qkvz [T, K, 2 * Dk + 2 * R * Dv]` and `ba [T, K, 2 * R]`. Returns `[T, K, R * Dv]`, normed and gated.

    If `ba` is None, one product has made both, and `qkvz` has `Sizes.joined` columns.
    """
    sizes, nodes = state.sizes, (len(plan.sequence), state.sizes.key_heads)
    expected = (
        (*nodes, sizes.joined if ba is None else sizes.projected),
        None if ba is None else (*nodes, 2 * sizes.group),
        (nodes[1], sizes.taps, sizes.channels),
    )
    ba_shape = None if ba is None else ba.shape
    dtypes = (qkvz.dtype, jnp.float32) if kernel.name == "xla" else (qkvz.dtype,)  # of the windows and logged values
    if (qkvz.shape, ba_shape, weights.conv.shape) != expected or state.windows.dtype not in dtypes:
        raise ValueError(
            f"qkvz {qkvz.dtype}{qkvz.shape}, ba {ba_shape} and a conv of {weights.conv.shape} do not fit "
            f"{nodes[0]} nodes and a {state.windows.dtype} state of {sizes}"
        )
    check_sizes(sizes, kernel)
    if kernel.name == "gpu":
        from kernels_pallas.gated_delta import gpu

        ba = qkvz if ba is None else ba  # A slice would be a launch.
        return gpu.gated_delta(qkvz, ba, weights, state, plan, eps, kernel.long_chain, kernel.interpret)
    if ba is None:
        qkvz, ba, _ = jnp.split(qkvz, [sizes.projected, sizes.projected + 2 * sizes.group], axis=2)
    if kernel.name == "tpu":
        from kernels_pallas.gated_delta import tpu

        return tpu.gated_delta(qkvz, ba, weights, state, plan, eps, kernel.interpret)
    counted, static = (functools.partial(xla.gated_delta, eps=eps, static=each) for each in (False, True))
    out, state = lax.platform_dependent(qkvz, ba, weights, state, plan, cpu=counted, tpu=counted, default=static)
    return out, state


def move_log(states: list[State], sources: Array, destinations: Array, kernel: Kernel) -> list[State]:
    """Copies cells, numbered `slot * L + cell`, within each layer's log. One past the last is padding.

    No move may read what an earlier one writes.
    """
    kernel = kernel if kernel.name == "gpu" else XLA
    moved = [
        move_kv(list(arrays), sources, destinations, kernel)
        for arrays in zip(*(each.log for each in states), strict=True)
    ]
    return [state._replace(log=Log(*arrays)) for state, *arrays in zip(states, *moved, strict=True)]
