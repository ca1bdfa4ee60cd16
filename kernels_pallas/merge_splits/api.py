"""The op's entry point."""

from jax import Array
from jax.typing import DTypeLike

from kernels_pallas.kernel import Kernel
from kernels_pallas.merge_splits.reference import States, reference_merge


def merge_splits(states: States, rows: Array, counts: Array, dtype: DTypeLike, kernel: Kernel) -> Array:
    """Returns `[R, D]`, where output `i` merges the flattened row `rows[i]` of the first `counts[i]` splits.

    No other state is read. An output with no split, or none that saw a key, is zeros.
    """
    if kernel.name == "xla":
        return reference_merge(states, rows, counts).astype(dtype)
    if kernel.name != "triton":
        raise ValueError(f"the merge has no {kernel} kernel")
    from kernels_pallas.merge_splits import triton

    return triton.merge(states, rows, counts, dtype, kernel.interpret)
