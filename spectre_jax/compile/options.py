"""What we ask of XLA, on each platform."""

import functools
from collections.abc import Mapping
from typing import Any

import jax

from spectre_jax.layers.runtime_config import RuntimeConfig

# XLA's older CPU emitters compile a program of many small kernels in half the time. With layers it is the reverse.
# Releases from 0.11 on may lack the option.
SMALL_KERNELS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
TRIVIAL_KERNELS = SMALL_KERNELS | {"xla_backend_optimization_level": 0}  # LLVM's passes would gain nothing.


def compiler_options(runtime: RuntimeConfig, on_cpu: Mapping[str, Any]) -> dict[str, Any]:
    if runtime.platform == "tpu":
        # For tpu7x, XLA would build a SparseCore program for every all-reduce and large gather. That takes most of the
        # compile time, and frees the TensorCore for nothing: whatever comes next in a step needs their result.
        return {
            "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "false",
            "xla_tpu_offload_gather_to_sparsecore": "false",
        }
    if runtime.platform == "cpu":
        return {"xla_cpu_parallel_codegen_split_count": 1, **on_cpu}  # We compile on every core anyway.

    # Once arguments pass 80% of a GPU, as our weights and KV do, XLA would recompute values to save memory in vain.
    options: dict[str, Any] = {"xla_disable_hlo_passes": "rematerialization"}
    if jax.process_count() > 1:
        # Hosts would share out the autotuning, so each would have to compile every program, and in the same order.
        options["xla_gpu_shard_autotuning"] = False
    if runtime.graph_collectives:
        options["xla_gpu_enable_command_buffer"] = _captured_with_collectives()
    return options


@functools.cache
def _captured_with_collectives() -> str:
    """A program's option replaces XLA's list, where the flag's "+COLLECTIVES" would add to it.

    A newer XLA has all-reduce kernels of its own, under a name that an older one refuses.
    """
    kinds = "FUSION,DYNAMIC_SLICE_FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,COLLECTIVES"
    newer = f"{kinds},COLLECTIVES_KERNEL"
    try:
        jax.jit(lambda: 0, compiler_options={"xla_gpu_enable_command_buffer": newer}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return kinds
    return newer
