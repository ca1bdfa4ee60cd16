"""Where and how a model runs: its devices, its dtypes, and the back end of each op."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from kernels_pallas.gated_delta.api import XLA_DELTA, DeltaKernel
from kernels_pallas.grouped_matmul.api import MatmulBackend
from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.tree_attention.api import Backend
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers import nnx
from spectre_jax.parallel.mesh import sharding
from spectre_jax.parallel.sharded_sizes import ShardedSizes

# The fields of `RuntimeConfig` that the check at start-up fills in.
KERNEL_TYPES = {"attention": Backend, "matmul": MatmulBackend, "delta": DeltaKernel} | dict.fromkeys(
    ("rope", "merge", "norm", "routing"), Kernel
)
ROUNDING_FIELDS = ("int8_layers", "int8_output")
_SMALLEST_BUCKET = 8  # on an accelerator


@dataclasses.dataclass(frozen=True)
class RuntimeConfig:
    mesh: Mesh | AbstractMesh  # An abstract one is enough to size a model.
    platform: str
    dtype: np.dtype
    attention: Backend
    matmul: MatmulBackend  # for experts, and for quantized weights
    widens: bool = False  # whether quantized weights become `dtype` as they load
    rope: Kernel = XLA  # the q and k norms, RoPE, and every write to the KV cache
    merge: Kernel = XLA  # of attention's splits
    norm: Kernel = XLA  # the residual's addition, with the norm that follows it
    routing: Kernel = XLA  # of tokens to experts
    delta: DeltaKernel = XLA_DELTA  # the gated delta rule
    fp8_kv: bool = False
    ep_size: int | None = None  # None picks the fastest for the model, at up to `max_running` requests
    max_running: int = 1
    speculates: bool = False  # whether most steps verify drafts
    graph_collectives: bool = False  # whether CUDA graphs capture all-reduces too
    copies_mlps: bool = False  # whether each device holds whole dense MLPs, which then need no all-reduce
    packs_bfloat16: bool = False  # whether unquantized matrices stay bfloat16, packed for the CPU's kernel
    packs_int8: bool = False  # the same, for int8 ones
    # The kernels by which a drafter's matrices, and its output layer, are rounded to int8. None leaves them.
    int8_layers: MatmulBackend | None = None
    int8_output: MatmulBackend | None = None

    @property
    def packs(self) -> bool:
        return self.packs_bfloat16 or self.packs_int8

    @property
    def kv_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float8_e4m3fn) if self.fp8_kv else self.dtype

    def sharded_sizes(self, config: ModelConfig) -> ShardedSizes:
        choices = (self.ep_size, self.max_running, self.platform)
        return ShardedSizes.of(config, self.mesh.size, *choices, copies_mlps=self.copies_mlps)

    def likely_tokens(self, bucket: int) -> int:
        """Guesses how many of a step's rows are not padding.

        The smallest bucket mostly serves a single request, which fills it only if it has drafts.
        """
        return 1 if bucket <= _SMALLEST_BUCKET and not self.speculates else bucket

    def on_each_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Returns `function` as a `shard_map`: it sees one device's shards, and makes its own collectives."""
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def param(self, shape: tuple[int, ...], *axes: str | None, dtype: str | None = None) -> nnx.Param:
        kind = self.dtype if dtype is None else jnp.dtype(dtype)
        return nnx.Param(jax.ShapeDtypeStruct(shape, kind, sharding=sharding(self.mesh, *axes)))
