"""The op's entry point."""

from jax import Array
from jax.typing import DTypeLike

from kernels_pallas.kernel import Kernel
from kernels_pallas.merge_splits.reference import States, gated, reference_merge


def merge_splits(
    states: States, rows: Array, counts: Array, run: int, dtype: DTypeLike, kernel: Kernel, gates: Array | None = None
) -> Array:
    """Returns `[R, run, D]`. Run `i` merges the flattened rows from `rows[i]` on, of the first `counts[i]` splits.

    No other state is read. An output with no split, or none that saw a key, is zeros. If there are
    `gates [R, any, D]`, it is multiplied by the sigmoid of their last `run` rows.
    """
    if kernel.name == "xla":
        return gated(reference_merge(states, rows, counts, run), gates).astype(dtype)
    if kernel.name != "gpu":
        raise ValueError(f"the merge has no {kernel} kernel")
    from kernels_pallas.merge_splits import gpu

    return gpu.merge(states, rows, counts, run, dtype, gates, kernel.interpret)
