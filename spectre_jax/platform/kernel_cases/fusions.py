"""The candidates and cases of the small kernels around attention. XLA's own code is a candidate too."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.add_and_norm.api import add_and_norm
from kernels_pallas.add_and_norm.reference import reference_add_and_norm
from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.kv_cache.api import gpu_rotates, move_kv, rope_and_store
from kernels_pallas.kv_cache.reference import reference_move, reference_rope_and_store
from kernels_pallas.kv_cache.rotation import Rotation
from kernels_pallas.merge_splits.api import merge_splits
from kernels_pallas.merge_splits.reference import States, gated, reference_merge
from kernels_pallas.tree_attention.api import Backend
from kernels_pallas.tree_attention.batch import RaggedBatch, Tiles, make_tiles, unpack_rows
from spectre_jax.config.model import ModelConfig
from spectre_jax.platform.kernel_cases.attention import AttentionSizes
from spectre_jax.platform.kernel_cases.case import AutotuneJob, Gpu, KernelCase, normal

_EPS = 1e-6
_FLOAT32 = jnp.dtype("float32")


def fusion_jobs(
    config: ModelConfig, sizes: AttentionSizes, gpu: Gpu | None, *, interpret: bool
) -> dict[str, AutotuneJob]:
    kernels = [Kernel("gpu" if gpu else "tpu", interpret), XLA]
    pairs, norm_dtype = len(config.rope.frequencies), _FLOAT32 if config.norm_offset else sizes.dtype
    rope = RopeSizes(sizes, pairs, norm_dtype if config.qk_norm else None, config.output_gate)
    takes_rope = not gpu or gpu_rotates(sizes.head_dim, pairs)
    jobs = {"rope": AutotuneJob("RoPE and KV write", rope, kernels if takes_rope else [XLA])}
    if gpu:
        jobs["merge"] = AutotuneJob("merge of splits", MergeSizes(sizes, config.output_gate), kernels)
        jobs["norm"] = AutotuneJob("residual and norm", NormSizes(config.hidden_size, sizes.dtype, norm_dtype), kernels)
    return jobs


@dataclasses.dataclass(frozen=True)
class RopeSizes:
    attention: AttentionSizes
    pairs: int  # that RoPE turns
    norm_dtype: np.dtype | None  # of the weights of the q and k norms, if there are any
    output_gate: bool

    def cases(self, *, small: bool) -> list[KernelCase]:
        if small:
            return [self._store("verify", 3, 4), self._move(3)]
        return [self._store("verify", 16, 4), self._store("prefill", 2, 1024), self._move(16)]

    def _cache(self, sequences: int, nodes: int) -> tuple[Array, np.ndarray]:
        """Returns a cache, and KV slots `[sequences, nodes]` that run along scattered pages, some past a page's end."""
        sizes, rng = self.attention, np.random.default_rng(0)
        columns = -(-nodes // sizes.page_size) + 1
        table = rng.permutation(sequences * columns).reshape(sequences, columns)
        positions = np.linspace(0, sizes.page_size - 1, sequences, dtype=int)[:, None] + np.arange(nodes)
        pages, offsets = np.divmod(positions, sizes.page_size)
        cache = normal((table.size, sizes.kv_heads, sizes.page_size, 2 * sizes.head_dim), sizes.dtype)
        return cache.astype(sizes.kv_dtype), np.take_along_axis(table, pages, 1) * sizes.page_size + offsets

    def _store(self, name: str, sequences: int, each: int) -> KernelCase:
        sizes, nodes = self.attention, sequences * each
        group = sizes.heads // sizes.kv_heads
        cache, slots = self._cache(sequences, each)
        slots[-1, -1] = len(cache) * sizes.page_size  # to be skipped
        gates = group * self.output_gate
        qkv = normal((nodes, sizes.kv_heads, group + 2 + gates, sizes.head_dim), sizes.dtype, seed=1)
        angles = normal((nodes, self.pairs), _FLOAT32, 3.0)
        q_norm, k_norm = (
            (None, None) if self.norm_dtype is None else 1 + normal((2, sizes.head_dim), self.norm_dtype, 0.3)
        )
        rotation = Rotation(jnp.cos(angles), jnp.sin(angles), q_norm, k_norm, _EPS)
        zeros = jnp.zeros(nodes, jnp.int32)
        batch = RaggedBatch(jnp.full(sequences, each), zeros[:sequences, None], zeros, zeros)
        tile_size = Backend("xla").tile_size(nodes, sequences, sizes.heads, sizes.kv_heads)
        tiles = jax.jit(make_tiles, static_argnums=1)(batch, tile_size)
        return KernelCase(
            name,
            jax.jit(functools.partial(_rope_and_store, gates=gates), static_argnums=0),
            lambda qkv, *args: reference_rope_and_store(qkv[:, :, : group + 2], *args[:-1]),
            (qkv, cache, jnp.asarray(slots.ravel(), jnp.int32), rotation, tiles),
            qkv.nbytes,
            in_place=True,
            unpack=jax.jit(lambda result: (result[0], unpack_rows(result[1], tiles, sizes.heads))),
        )

    def _move(self, sequences: int) -> KernelCase:
        """Returns the moves after a verify: each accepted node takes the KV slot before its own, amid padding."""
        cache, slots = self._cache(sequences, 4)
        moves = np.full((2, sequences, 8), len(cache) * self.attention.page_size, np.int32)
        moves[:, :, 1:4] = slots[:, 1:], slots[:, :-1]
        sources, destinations = jnp.asarray(moves.reshape(2, -1))
        return KernelCase(
            "moves",
            _move_kv,
            lambda sources, cache, destinations: reference_move(cache, sources, destinations),
            (sources, cache, destinations),
            3 * sequences * cache[0, :, 0].nbytes,
            dtype=_FLOAT32,
            in_place=True,
        )


def _rope_and_store(
    kernel: Kernel, qkv: Array, cache: Array, slots: Array, rotation: Rotation, tiles: Tiles, *, gates: int
) -> tuple[Array, Array | None]:
    rows = tiles.nodes.shape[1] * (qkv.shape[2] - 2 - gates)
    return rope_and_store(qkv, cache, slots, rotation, kernel, tiles, rows, gates)


@functools.partial(jax.jit, static_argnums=0)
def _move_kv(kernel: Kernel, sources: Array, cache: Array, destinations: Array) -> Array:
    return move_kv([cache], sources, destinations, kernel)[0]


@dataclasses.dataclass(frozen=True)
class MergeSizes:
    attention: AttentionSizes
    output_gate: bool

    def cases(self, *, small: bool) -> list[KernelCase]:
        steps = {"verify": (3, 4)} if small else {"long verify": (16, 8), "decode": (3, 64), "prefill": (1, 2048)}
        return [self._case(name, splits, nodes * self.attention.kv_heads) for name, (splits, nodes) in steps.items()]

    def _case(self, name: str, splits: int, runs: int) -> KernelCase:
        """Returns a merge with NaN in every state that must not be read. A run is the heads of a GQA group."""
        sizes, rng = self.attention, np.random.default_rng(0)
        group, places, counts = sizes.heads // sizes.kv_heads, rng.permutation(runs), rng.integers(0, splits + 1, runs)
        unwritten = np.zeros((splits, runs, 1), np.float32)
        unwritten[:, places, 0] = np.where(np.arange(splits)[:, None] < counts, 0, np.nan)
        peaks, totals = normal((2, splits, runs, group), _FLOAT32) + unwritten
        weighted = normal((splits, runs, group, sizes.head_dim), _FLOAT32, seed=1) + unwritten[..., None]
        gates = normal((runs, 2 * group + 2, sizes.head_dim), sizes.dtype, seed=2) if self.output_gate else None

        def merge(kernel: Kernel, states: States, rows: Array, counts: Array, gates: Array | None) -> Array:
            return merge_splits(states, rows, counts, group, sizes.dtype, kernel, gates)

        states = States(peaks, jnp.exp(totals), weighted)
        return KernelCase(
            name,
            jax.jit(merge, static_argnums=0),
            lambda states, rows, counts, gates: gated(reference_merge(states, rows, counts, group), gates),
            (states, jnp.asarray(places * group, jnp.int32), jnp.asarray(counts, jnp.int32), gates),
            int(counts.sum()) * weighted[0, 0].nbytes,
            dtype=sizes.dtype,
        )


@dataclasses.dataclass(frozen=True)
class NormSizes:
    hidden: int
    dtype: np.dtype
    weight_dtype: np.dtype

    def cases(self, *, small: bool) -> list[KernelCase]:
        op = jax.jit(lambda kernel, x, y, weight: add_and_norm(x, y, weight, _EPS, kernel), static_argnums=0)
        reference, cases = functools.partial(reference_add_and_norm, eps=_EPS), []
        for nodes in (8,) if small else (8, 128, 2048):
            both = normal((2, nodes, self.hidden), self.dtype)
            args = (*both, 1 + normal((self.hidden,), self.weight_dtype, 0.3))
            cases.append(KernelCase(f"{nodes} tokens", op, reference, args, both.nbytes))
        return cases
