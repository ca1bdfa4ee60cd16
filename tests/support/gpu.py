"""How the GPU kernels run in tests: in Mosaic GPU's interpreter, or with `pytest --gpu` on the card."""

import contextlib
import functools
import os
import threading
import time
from unittest import mock

import numpy as np
import pytest

from kernels_pallas.gpu.card import Card

CARDS = {
    "wgmma": Card(9.0, "wgmma"),
    "tcgen05": Card(10.0, "tcgen05"),
    "mma with TMA": Card(9.0, "mma"),
    "mma with cp.async": Card(8.0, "mma"),
}
_NEXT_IN_TURN = threading.Lock()


def use_gpu():
    """Call it before JAX starts. Workers and their subprocesses share the card, so none takes its memory up front."""
    os.environ.update(JAX_PLATFORMS="cuda", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    import jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from kernels_pallas.gpu import card, copies

    jax.config.update("jax_platforms", "cuda")
    kernel, ring = plgpu.kernel, copies.Ring.__init__

    def ring_on(self, wanted, *others, **named):
        if wanted not in card.cards_for(float(jax.devices()[0].compute_capability)):
            pytest.skip("another card's instructions")
        ring(self, wanted, *others, **named)

    pl.pallas_call = lambda *_, **__: pytest.skip("a TPU's kernel")
    plgpu.kernel = lambda *args, **options: kernel(*args, **options | dict(interpret=None))
    copies.Ring.__init__ = ring_on


def runs_gpu_kernels():
    """Mosaic GPU's interpreter has all that they need from jax 0.12.1."""
    import jax

    return jax.__version_info__ >= (0, 12, 1) or jax.default_backend() == "gpu"


def exact_dtype():
    """The type with the tightest tolerance that the kernels' products take. Only the interpreter has float32."""
    import jax

    return "bfloat16" if jax.default_backend() == "gpu" else "float32"


def on_gpu(*values, capability=9.0, **options):
    """A parameter that runs a GPU kernel."""
    return pytest.param(*values, marks=[pytest.mark.gpu_kernel(capability=capability), pytest.mark.slow], **options)


def matmul_grids(function, *args):
    """Traces a function, and returns the grid of each launch that multiplies."""
    import jax
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with mock.patch.object(plgpu, "kernel", wraps=plgpu.kernel) as kernel:
        jax.eval_shape(function, *args)
    return [call.kwargs["grid"] for call in kernel.call_args_list if "grouped_matmul" in call.kwargs["kernel_name"]]


@contextlib.contextmanager
def with_ampere_modelled():
    """Gives the interpreter the two instructions that it lacks, for the kernels that it runs in this block.

    `mma` becomes a plain product. Each `cp.async` becomes a TMA copy with a barrier of its own, and a wait for all but
    the last n of them waits for those barriers. So a wrong count shows as a race. Layouts in registers go unchecked.
    """
    import jax.numpy as jnp
    from jax import lax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from kernels_pallas.gpu.copies import Ring

    kernel, copy, real_meet, queues, depth = plgpu.kernel, plgpu.copy_gmem_to_smem, Ring.meet, [], 32

    def kernel_with_a_queue(body, *, scratch_types, **options):
        if not options["kernel_name"].endswith("_mma"):
            return kernel(body, scratch_types=scratch_types, **options)

        def with_queue(*refs):
            *own, barriers, counts = refs  # of each warpgroup's copies that were started, and that were waited for
            counts = counts.at[lax.axis_index(options["thread_name"])]
            counts[...] = jnp.zeros(2, jnp.int32)
            queues.append((barriers, counts))
            body(*own)
            queues.pop()

        queue = [plgpu.Barrier(num_arrivals=1, num_barriers=depth), plgpu.SMEM((options["num_threads"], 2), jnp.int32)]
        return kernel(with_queue, scratch_types=[*scratch_types, *queue], **options)

    def start(source, destination, barrier=None, oob_mode=None):
        if barrier is None:
            barriers, counts = queues[-1]
            barrier = barriers.at[counts[0] % depth]
            counts[0] += 1
        copy(source, destination, barrier)

    def wait(left):
        barriers, counts = queues[-1]
        pl.loop(counts[1], counts[0] - left)(lambda index: plgpu.barrier_wait(barriers.at[index % depth]))
        counts[1] = jnp.maximum(counts[1], counts[0] - left)

    def meet(ring):
        if not ring.card.has_tma:  # Unlike the TMA copy that stands for it, a cp.async needs no fence.
            plgpu.commit_smem()
        real_meet(ring)

    product = functools.partial(jnp.matmul, precision="highest", preferred_element_type=jnp.float32)
    modelled = dict(kernel=kernel_with_a_queue, copy_gmem_to_smem=start, wait_gmem_to_smem=wait)
    with (
        mock.patch.multiple(plgpu, **modelled, mma=lambda total, left, right: total + product(left, right)),
        mock.patch.object(Ring, "meet", meet),
    ):
        yield


@contextlib.contextmanager
def one_device_at_a_time():
    """Makes devices take turns in the interpreter, each as if it were alone. None of our kernels reaches another.

    Several at once spoil its global state. So does a kernel that failed, and so the state is reset afterwards.
    """
    import jax
    import jax.numpy as jnp
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, interpret_pallas_call, jaxpr_interpret

    initialize, interpret = gpu_callbacks._initialize_shared_memory, interpret_pallas_call.interpret_pallas_call

    def in_one_piece(*args, **params):
        """XLA runs a conditional's branch whole, so no device waits in an all-reduce while it has the turn."""
        always = jax.pure_callback(lambda: np.True_, jax.ShapeDtypeStruct((), bool))
        nothing = [jnp.zeros(each.shape, each.dtype) for each in params["out_avals"]]
        return jax.lax.cond(always, lambda: list(interpret(*args, **params)), lambda: nothing)

    def in_turn(**arguments):
        with _NEXT_IN_TURN:
            while gpu_callbacks._shared_memory is not None:
                time.sleep(0.001)
            return initialize(**arguments)

    with (
        mock.patch.multiple(jaxpr_interpret.DeviceInfo, device_id=0, num_devices=1),
        mock.patch.object(gpu_callbacks, "_initialize_shared_memory", in_turn),
        mock.patch.object(interpret_pallas_call, "interpret_pallas_call", in_one_piece),
    ):
        yield
    gpu_callbacks.reset_gpu_interpret_mode_state()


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
