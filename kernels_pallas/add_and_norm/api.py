"""The op's entry point and input checks."""

from jax import Array

from kernels_pallas.add_and_norm.reference import reference_add_and_norm
from kernels_pallas.kernel import Kernel


def add_and_norm(residual: Array, update: Array, weight: Array, eps: float, kernel: Kernel) -> tuple[Array, Array]:
    """Returns the sum of two `[T, size]` arrays, and that sum's RMSNorm under `weight [size]`."""
    if residual.shape != update.shape or residual.shape[1:] != weight.shape:
        raise ValueError(f"cannot add {residual.shape} to {update.shape}, and norm by {weight.shape}")
    if kernel.name == "xla":
        return reference_add_and_norm(residual, update, weight, eps)
    if kernel.name != "gpu":
        raise ValueError(f"the norm has no {kernel} kernel")
    from kernels_pallas.add_and_norm import gpu

    return gpu.add_and_norm(residual, update, weight, eps, kernel.interpret)
