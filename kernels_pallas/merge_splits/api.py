"""The op's entry point."""

from jax import Array
from jax.typing import DTypeLike

from kernels_pallas.kernel import Kernel
from kernels_pallas.merge_splits.reference import States, reference_merge


def merge_splits(states: States, rows: Array, counts: Array, run: int, dtype: DTypeLike, kernel: Kernel) -> Array:
    """Returns `[R, run, D]`. Run `i` merges the flattened rows from `rows[i]` on, of the first `counts[i]` splits.

    No other state is read. An output with no split, or none that saw a key, is zeros.
    """
    if kernel.name == "xla":
        return reference_merge(states, rows, counts, run).astype(dtype)
    if kernel.name != "gpu":
        raise ValueError(f"the merge has no {kernel} kernel")
    from kernels_pallas.merge_splits import gpu

    return gpu.merge(states, rows, counts, run, dtype, kernel.interpret)
