"""The settings that each platform gets where the options leave a choice."""

import dataclasses

import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.options import EngineOptions
from spectre_jax.core.tree import MAX_NODES
from spectre_jax.layers.runtime_config import RuntimeConfig

# JAX's own default of 0.75 is too little for a large model. The rest is for CUDA contexts and NCCL.
GPU_MEMORY_SHARE = 0.93


@dataclasses.dataclass(frozen=True)
class PlatformDefaults:
    dtype: str
    page_size: int
    max_running: int
    draft_tokens: int
    local_width: int
    tree_nodes: int  # the most that the tuner may verify for one request
    least_rows: int  # that a pass has room for, since they cost little more than one


_ACCELERATOR = PlatformDefaults(
    "bfloat16",
    page_size=64,
    max_running=128,
    draft_tokens=4,
    local_width=16,
    tree_nodes=MAX_NODES,
    least_rows=MAX_NODES,
)
PLATFORM_DEFAULTS = {
    "cpu": PlatformDefaults(
        "float32", page_size=16, max_running=16, draft_tokens=8, local_width=1, tree_nodes=32, least_rows=16
    ),
    "gpu": _ACCELERATOR,
    # Large pages make few, long DMAs, and keep the page table within a TPU's scalar memory.
    "tpu": dataclasses.replace(_ACCELERATOR, page_size=128),
}


def runtime_config_for(options: EngineOptions, mesh: Mesh | AbstractMesh, platform: str | None = None) -> RuntimeConfig:
    """Returns a config with XLA's back ends, which autotuning may replace. An abstract mesh needs its `platform`."""
    platform = platform or mesh.devices.flat[0].platform
    dtype = jnp.dtype(PLATFORM_DEFAULTS[platform].dtype if options.dtype == "auto" else options.dtype)
    # On a CPU, XLA takes several steps' time to widen 8-bit weights, so they are widened once, as they load.
    widens = platform == "cpu" and options.moe_runner_backend == "auto"
    return RuntimeConfig(
        mesh,
        platform,
        dtype,
        Backend("xla", static=platform != "cpu"),
        MatmulBackend("xla", static=platform != "cpu"),
        widens,
        fp8_kv=options.kv_cache_dtype == "fp8_e4m3",
        ep_size=options.ep_size,
        max_running=options.max_running_requests or PLATFORM_DEFAULTS[platform].max_running,
        speculates=options.speculation.enabled,
        graph_collectives=options.cuda_graph_collectives,
    )


def page_size_for(options: EngineOptions, platform: str) -> int:
    return options.page_size or PLATFORM_DEFAULTS[platform].page_size
