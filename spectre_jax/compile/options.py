"""What we ask of XLA, on each platform."""

import functools
import logging
import re
import threading
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import AbstractMesh

from spectre_jax.compile.dumps import compile_with_dumps
from spectre_jax.core.errors import first_line
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.parallel.mesh import mesh_of, sharding

logger = logging.getLogger(__name__)

# XLA's older CPU emitters compile a program of many small kernels in half the time. With layers it is the reverse.
# Releases from 0.11 on may lack the option.
SMALL_KERNELS: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
TRIVIAL_KERNELS = SMALL_KERNELS | {"xla_backend_optimization_level": 0}  # LLVM's passes would gain nothing.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}  # for integer arithmetic, where a CPU has them


# For tpu7x, XLA would build a SparseCore program for every all-reduce and large gather. That takes most of the compile
# time, and frees the TensorCore for nothing: whatever comes next in a step needs their result.
_ON_TPUS = {
    "xla_tpu_enable_sparse_core_collective_offload_all_reduce": "false",
    "xla_tpu_offload_gather_to_sparsecore": "false",
}
_PROBING = threading.Lock()  # Every compiling thread asks for the options first, and libtpu must not compile on two.


def compiler_options(runtime: RuntimeConfig, on_cpu: Mapping[str, Any]) -> dict[str, Any]:
    """A compiler refuses a whole program for an option that it lacks, so they are tried first."""
    if runtime.platform == "cpu":
        return {"xla_cpu_parallel_codegen_split_count": 1, **on_cpu}  # We compile on every core anyway.
    wanted = _ON_TPUS if runtime.platform == "tpu" else _on_gpus(runtime)
    if isinstance(runtime.mesh, AbstractMesh):
        return wanted
    with _PROBING:
        return _known(_own_device(runtime), tuple(wanted.items())).copy()


def _on_gpus(runtime: RuntimeConfig) -> dict[str, Any]:
    options: dict[str, Any] = {
        # XLA would hand a kernel the address of a slice, and Mosaic GPU refuses one that isn't aligned.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # Once arguments pass 80% of a GPU, as our weights and KV do, XLA would recompute values to save memory in vain.
        "xla_disable_hlo_passes": "rematerialization",
        # XLA would leave a run of fewer than 5 commands out of graphs. A conditional in it would make the host wait.
        "xla_gpu_graph_min_graph_size": 1,
        # Otherwise a profile would show launches and waits that serving doesn't have.
        "xla_enable_command_buffers_during_profiling": True,
    }
    if jax.process_count() > 1:
        # Hosts would share out the autotuning, so each would have to compile every program, and in the same order.
        options["xla_gpu_shard_autotuning"] = False
    if runtime.graph_collectives:
        captured = _captured_already(_own_device(runtime))
        options["xla_gpu_enable_command_buffer"] = ",".join(sorted({*captured, "COLLECTIVES"}))
    return options


def _own_device(runtime: RuntimeConfig) -> Any:
    return next(each for each in runtime.mesh.devices.flat if each.process_index == jax.process_index())


def _empty_program(device: Any) -> jax.stages.Lowered:
    return jax.jit(lambda: 0, out_shardings=sharding(mesh_of([device]))).lower()


@functools.cache
def _known(device: Any, options: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    """Tries them together, and one by one only if the compiler refuses that."""
    try:
        _empty_program(device).compile(dict(options))
    except jax.errors.JaxRuntimeError as error:
        if len(options) > 1:
            return {name: value for name, value in options if _known(device, ((name, value),))}
        logger.warning("this compiler refuses the option %s, so it is left out: %s", options[0][0], first_line(error))
        return {}
    return dict(options)


@functools.cache
def _captured_already(device: Any) -> tuple[str, ...]:
    """Returns the kinds of command that graphs capture, by XLA's defaults and the user's XLA_FLAGS.

    A program's option can only replace that list, and only a dump shows what it holds.
    """
    _, (config,) = compile_with_dumps(_empty_program(device), "config.pbtxt")
    return tuple(re.findall(r"\bxla_gpu_enable_command_buffer: (\w+)", config))
