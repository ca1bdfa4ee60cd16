"""What we ask of XLA, on each platform."""

import functools
from typing import Any

import jax

from spectre_jax.layers.runtime_config import RuntimeConfig

# XLA's older CPU emitters compile these in about half the time, and the code is as fast. With layers it is the reverse.
_OF_MANY_SMALL_KERNELS = ("embed", "prepare", "select", "penalize", "sample", "logprobs", "guess", "update")


def compiler_options(runtime: RuntimeConfig, program: str) -> dict[str, Any]:
    if runtime.platform == "tpu":
        # For tpu7x, XLA would build a SparseCore program for every all-reduce and large gather. That takes most of the
        # compile time, and frees the TensorCore for nothing: whatever comes next in a step needs their result.
        return {
            "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "false",
            "xla_tpu_offload_gather_to_sparsecore": "false",
        }
    if runtime.platform == "cpu":
        return _for_cpu(program)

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


def _for_cpu(program: str) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": 1}  # We compile on every core anyway.
    if program in _OF_MANY_SMALL_KERNELS and jax.__version_info__ < (0, 11):  # Later releases may lack the option.
        options["xla_cpu_use_fusion_emitters"] = False
    if program == "embed":  # It does so little that LLVM's passes gain nothing.
        options["xla_backend_optimization_level"] = 0
    return options
