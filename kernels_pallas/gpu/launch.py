"""Launches a kernel. A *program* is one CUDA block, made of warpgroups of 128 threads."""

from collections.abc import Callable, Mapping
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

WARPGROUP = "warpgroup"  # the axis that numbers a program's warpgroups


def launch(
    name: str,
    kernel: Callable[..., None],
    outputs: Any,
    grid: Mapping[str, int],
    interpret: Any,
    *,
    warpgroups: int = 1,
    scratch: Any = (),
    **compiler_params: Any,
) -> Callable[..., Any]:
    """Returns a function of the inputs. The `kernel` takes them, the `outputs` and the `scratch`, all as references.

    Programs start in the order of the `grid`'s last axis, and only that axis may be longer than 65,535.
    """
    return plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=warpgroups,
        thread_name=WARPGROUP,
        # With these semantics we state each array's layout in registers, which then can't change with JAX's version.
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, **compiler_params),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret is True else interpret or None,
        kernel_name=name,
    )


def with_buffers(body: Callable[..., Any], *buffers: Any) -> Any:
    """Calls `body` with buffers that all warpgroups share. A later call reuses their memory."""
    return pl.run_scoped(body, *buffers, collective_axes=WARPGROUP)


def meet(barrier: Any) -> None:
    """Waits until every thread of every warpgroup has come this far."""
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
