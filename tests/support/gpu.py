"""`pytest --gpu`: the kernels' tests run their kernels on the card, where they would otherwise interpret them."""

import os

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
