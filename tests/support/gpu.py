"""`pytest --gpu`: the kernels' tests run their kernels on the card, where they would otherwise interpret them."""

import os

import numpy as np
import pytest


def use_gpu():
    """Call it before JAX starts. Workers and their subprocesses share the card, so none takes its memory up front."""
    os.environ.update(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jax.experimental.pallas import triton as pltriton

    jax.config.update("jax_platforms", "cuda")
    pallas_call, mosaic_kernel = pl.pallas_call, plgpu.kernel

    def triton_call(*args, **options):
        if not isinstance(options.get("compiler_params"), pltriton.CompilerParams):
            pytest.skip("a TPU's kernel")
        return pallas_call(*args, **options | dict(interpret=False))

    def mosaic_call(*args, **options):
        if jax.devices()[0].compute_capability != "9.0":
            pytest.skip("a kernel for Hopper")
        return mosaic_kernel(*args, **options | dict(interpret=False))

    pl.pallas_call, plgpu.kernel = triton_call, mosaic_call


def runs_wgmma():
    """Mosaic GPU's interpreter does from jax 0.12.1."""
    import jax

    return jax.__version_info__ >= (0, 12, 1) or jax.default_backend() == "gpu"


def wgmma_fp8_sums(left, right):
    """The sums of `left * right` over the last axis, for FP8 values, as Hopper's tensor cores add them.

    They take 32 products at a time, and cut those and the running sum to 13 bits below the largest exponent. The
    interpreter adds in float32 instead.
    """

    def exponent(values, least):
        return np.where(values == 0, -200, np.maximum(np.frexp(values)[1] - 1, least))

    def cut(values, exponents):
        return np.ldexp(np.trunc(np.ldexp(values, 13 - exponents)), exponents - 13)

    total = np.zeros(np.broadcast_shapes(left.shape, right.shape)[:-1])
    for start in range(0, left.shape[-1], 32):
        first, second = (each[..., start : start + 32].astype(float) for each in (left, right))
        top = np.maximum((exponent(first, -6) + exponent(second, -6)).max(axis=-1), exponent(total, -200))
        total = cut(first * second, top[..., None]).sum(axis=-1) + cut(total, top)
        total = cut(total, exponent(total, -200))
    return total
