"""The candidates and cases of the gated delta rule."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.gated_delta import reference
from kernels_pallas.gated_delta.api import (
    DeltaKernel,
    Sizes,
    State,
    Weights,
    check_sizes,
    gated_delta,
    make_plan,
    move_log,
    state_shapes,
)
from kernels_pallas.gated_delta.batch import Runs
from kernels_pallas.tree_attention.batch import RaggedBatch
from spectre_jax.config.model import ModelConfig
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.platform.kernel_cases.case import AutotuneJob, Gpu, KernelCase, normal

_EPS = 1e-6
_START = 61  # the position of each case's first node, from which its log's ring wraps
# A chain's two ends take 63 nodes by token on average, and steps of up to twice this are mostly decodes and verifies.
_LONG_CHAIN = 256
_PREFILL = 4 * _LONG_CHAIN - 2  # With its tail and the padding, it fills a bucket.
_FLOAT32 = jnp.dtype("float32")


def delta_jobs(
    config: ModelConfig, runtime: RuntimeConfig, gpu: Gpu | None, *, interpret: bool
) -> dict[str, AutotuneJob]:
    """Raises Unsupported if no kernel takes these sizes."""
    net, kernel = config.delta_net, DeltaKernel("gpu" if gpu else "tpu", interpret)
    assert net
    heads = runtime.sharded_sizes(config).key_heads // runtime.mesh.size
    sizes = Sizes(heads, net.value_heads // net.key_heads, net.key_dim, net.value_dim, net.conv_taps)
    check_sizes(sizes, kernel)
    kernels = [kernel]
    # Chunks keep 16 bits of each operand, which is too few for a float32 model.
    if gpu and int(gpu.capability) == 9 and sizes.key_dim >= 64 and runtime.dtype != _FLOAT32:
        kernels.insert(0, dataclasses.replace(kernel, long_chain=_LONG_CHAIN))
    return {"delta": AutotuneJob("gated delta rule", DeltaSizes(sizes, runtime.dtype), kernels)}


@dataclasses.dataclass(frozen=True)
class DeltaSizes:
    sizes: Sizes
    dtype: np.dtype

    def cases(self, *, small: bool) -> list[KernelCase]:
        if small:
            return [self._case("verify", 2, [-1, 0, 0], 0)]
        tree = [-1, 0, 0, 1, 2, 4, 3, 5]
        shapes = {"decode": (16, [-1], 0), "verify": (8, tree, 0), "prefill": (1, [-1], _PREFILL)}
        return [self._case(name, *shape) for name, shape in shapes.items()]

    def _case(self, name: str, sequences: int, tree: list[int], chain: int) -> KernelCase:
        """Each sequence has a `chain` of so many nodes, and then a tree with these parents. One row is padding."""
        sizes, shape = self.sizes, _Shape(sequences, chain, tree)
        nodes, slots = sequences * shape.each + 1, sequences + 1
        like = state_shapes(sizes, self.dtype, slots, sequences, len(tree))
        state = jax.tree.map(lambda each: normal(each.shape, each.dtype, 0.1), like)
        weights = Weights(
            normal((sizes.key_heads, sizes.taps, sizes.channels), self.dtype, 0.5),
            normal(sizes[:2], _FLOAT32, seed=1) - 3,
            normal(sizes[:2], _FLOAT32, seed=2),
            1 + normal((sizes.value_dim,), self.dtype, 0.3),
        )
        qkvz = normal((nodes, sizes.key_heads, sizes.channels + sizes.values), self.dtype, seed=3)
        ba = normal((nodes, sizes.key_heads, 2 * sizes.group), self.dtype, seed=4)
        args = qkvz, state.matrices, state._replace(matrices=None), ba, weights, *shape.step(1)
        return _TwoSteps(name, _step, _expected, args, sequences * state.matrices[0].nbytes, True, shape=shape)


class _Shape(NamedTuple):
    sequences: int
    chain: int
    tree: list[int]

    @property
    def each(self) -> int:
        return self.chain + len(self.tree)

    def path(self, node: int) -> list[int]:
        return [*self.path(self.tree[node]), node] if node >= 0 else []

    @property
    def accepted(self) -> list[int]:
        return self.path(len(self.tree) - 1)

    @property
    def unsettled(self) -> int:
        """Returns how many accepted tokens the second step leaves in the log, as a drafter's step may."""
        return int(len(self.accepted) > 1)

    def step(self, turn: int) -> tuple[RaggedBatch, Runs]:
        """Returns the first step or the second. Slots are in reverse order, and a chain's middle node is saved."""
        row, node = np.arange(self.sequences + 1), np.arange(self.sequences * self.each + 1)
        start = _START + turn * (self.chain + len(self.accepted))
        folded, settled = _START + turn * self.chain, start + self.chain - turn * self.unsettled
        masks = [0] * self.chain + [sum(1 << each for each in self.path(own)) for own in range(len(self.tree))]
        sequence, index = np.divmod(node, self.each)
        counts, slot = self.each * (row < self.sequences), row[::-1]
        ragged = counts, row[:, None], start + np.minimum(index + 1, self.chain), np.array(masks)[index]
        saves = np.where(index + 1 == self.chain // 2, len(row) + sequence, -1)
        runs = slot, slot, *(np.full_like(row, each) for each in (folded, settled, start)), saves
        as_int32 = functools.partial(jnp.asarray, dtype=jnp.int32)
        return RaggedBatch(*map(as_int32, ragged)), Runs(*map(as_int32, runs))

    def moves(self) -> np.ndarray:
        """Returns the moves `[2, any]` between the steps."""
        cells = (_START + self.chain + np.array([self.accepted, range(len(self.accepted))])) % len(self.tree)
        slots = np.arange(1, self.sequences + 1)[:, None]
        return (slots * len(self.tree) + cells[:, None]).reshape(2, -1).astype(np.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TwoSteps(KernelCase):
    """Only a step's successor shows whether its log is right. So the check runs two, with the same inputs."""

    shape: _Shape

    @functools.cached_property
    def _expected(self) -> Any:
        return self.reference(self.shape, *jax.device_get(self.args[:-2]))

    def result(self, backend: Any) -> Any:
        (qkvz, _, _, ba, weights, *_), moves = self.args, self.shape.moves()
        step = self.compiler(self.op.lower(backend, *self.args))
        matrices, rest, first = step(*self.args[:-2], *self.shape.step(0))
        (rest,) = self.compiler(_move_log.lower([rest], *moves, backend))([rest], *moves)
        matrices, rest, second = step(qkvz, matrices, rest, ba, weights, *self.shape.step(1))
        return matrices, rest.windows, first, second


_move_log = jax.jit(move_log, static_argnums=3)


@functools.partial(jax.jit, static_argnums=0)
def _step(
    kernel: DeltaKernel,
    qkvz: Array,
    matrices: Array,
    rest: State,
    ba: Array,
    weights: Weights,
    ragged: RaggedBatch,
    runs: Runs,
) -> tuple[Array, State, Array]:
    state, plan = rest._replace(matrices=matrices), make_plan(ragged, runs, kernel)
    out, state = gated_delta(qkvz, ba, weights, state, plan, eps=_EPS, kernel=kernel)
    return state.matrices, state._replace(matrices=None), out


def _expected(shape: _Shape, qkvz: Any, matrices: Any, rest: State, ba: Any, weights: Weights) -> Any:
    """Returns the states, the windows and the two steps' outputs, by the reference."""
    matrices, windows = matrices.copy(), rest.windows.astype(np.float32)
    outputs = np.zeros((2, *qkvz.shape[:2], qkvz.shape[2] - windows.shape[3]), np.float32)
    for sequence in range(shape.sequences):
        slot, snapshot, first = shape.sequences - sequence, shape.sequences + 1 + sequence, sequence * shape.each
        path = [reference.Past(jnp.array(matrices[slot]), jnp.array(windows[slot]))]
        for out in outputs:
            for node in range(first, first + shape.chain):
                out[node], past = reference.step(path[-1], qkvz[node], ba[node], weights, _EPS)
                path = [past]
                if node - first + 1 == shape.chain // 2:
                    matrices[snapshot], windows[snapshot] = past
            pasts, settled = {-1: path[-1]}, path[max(len(path) - 1 - shape.unsettled, 0)]
            for index, parent in enumerate(shape.tree):
                node = first + shape.chain + index
                out[node], pasts[index] = reference.step(pasts[parent], qkvz[node], ba[node], weights, _EPS)
            path += [pasts[each] for each in shape.accepted]
        matrices[slot], windows[slot] = settled
    return matrices, windows, *outputs
