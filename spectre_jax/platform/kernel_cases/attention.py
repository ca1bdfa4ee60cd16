"""The attention kernels' candidates and cases."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kernels_pallas.gpu.card import cards_for
from kernels_pallas.tree_attention.api import Backend, candidates, tree_attention
from kernels_pallas.tree_attention.batch import RESIDENT_PAGES, RaggedBatch, few_sequences, make_tiles, windowed
from kernels_pallas.tree_attention.reference import reference_attention
from spectre_jax.config.options import EngineOptions
from spectre_jax.config.scheduler import buckets_up_to
from spectre_jax.core.tree import MAX_GROWN
from spectre_jax.layers.runtime_config import RuntimeConfig
from spectre_jax.models.drafters.head_config import HeadConfig
from spectre_jax.models.drafters.loading import DraftConfig, layers_of
from spectre_jax.platform.defaults import page_size_for
from spectre_jax.platform.kernel_cases.case import AutotuneJob, Gpu, KernelCase, normal

_KV_BYTES = 256 << 20  # read by a decode or a verify: twice a B200's L2 cache, and five times an H100's
_MANY_TABLE_ROWS = 2048  # enough for a page table to overflow a TPU's scalar memory, as a long context's does
# A page table's width sets how many programs a GPU starts for each tile. From this many KV slots on, it is the most.
_TABLE_SLOTS = 16_384
_BUCKETS_FOR_FEW = (16, 32, 64, 128, 256, 512)  # those with a variant of the pass for `few_sequences`


def attention_jobs(sizes: "AttentionSizes", gpu: Gpu | None, *, interpret: bool) -> dict[str, AutotuneJob]:
    """Raises Unsupported if no kernel takes these sizes."""
    if gpu:
        kernels = [Backend("gpu", interpret, card=card) for card in cards_for(gpu.capability)]
    else:  # Each form is simpler than the one before, should a compiler refuse that.
        serial = Backend("tpu", interpret, serial=True)
        kernels = [Backend("tpu", interpret), serial, dataclasses.replace(serial, whole_tiles=True)]
    kernels[0].check(sizes.head_dim, sizes.page_size, sizes.dtype, sizes.kv_dtype)
    shape = (sizes.head_dim, sizes.page_size, sizes.kv_heads, sizes.dtype, sizes.fp8_kv)
    return {"attention": AutotuneJob("attention", sizes, [one for each in kernels for one in candidates(each, *shape)])}


@dataclasses.dataclass(frozen=True)
class AttentionSizes:
    """The sizes of attention on one device."""

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: np.dtype
    fp8_kv: bool = False
    max_running: int = 128
    # Each of these is more code in a kernel, and so is tried only for a model that needs it.
    has_long_table: bool = False  # whether the page table can overflow a TPU's scalar memory
    has_window: bool = False

    @classmethod
    def of(cls, model: DraftConfig, options: EngineOptions, runtime: RuntimeConfig) -> Self:
        config, page_size = layers_of(model), page_size_for(options, runtime.platform)
        sharded, shards = runtime.sharded_sizes(config), runtime.mesh.size
        columns = -(-((options.context_length or config.max_positions) + MAX_GROWN) // page_size)
        return cls(
            sharded.heads // shards,
            sharded.kv_heads // shards,
            config.head_dim,
            page_size,
            runtime.dtype,
            runtime.fp8_kv,
            runtime.max_running,
            has_long_table=runtime.platform == "tpu" and runtime.max_running * columns > RESIDENT_PAGES,
            has_window=isinstance(model, HeadConfig) and any(mask.window for mask in model.masks),
        )

    @property
    def kv_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float8_e4m3fn) if self.fp8_kv else self.dtype

    def cases(self, *, small: bool) -> list[KernelCase]:
        """Returns a step of each kind, padded as serving pads it, since the padding decides the size of its tiles."""
        if small:
            contexts = [1, self.page_size - 1, 3 * self.page_size]
            return [self.case("verify", contexts, 4, tree=True), *self._windowed(contexts, self.page_size + 9)]
        edges = [1, self.page_size - 1, self.page_size, self.page_size + 1]
        slot_bytes = self.kv_heads * 2 * self.head_dim * self.kv_dtype.itemsize
        others = max(4, min(_KV_BYTES // (4096 * slot_bytes), self.max_running - len(edges)))
        contexts = edges + np.linspace(512, 7680, others, dtype=int).tolist()
        served = functools.partial(self.case, padded=True)
        return [
            served("one request's decode", [4000], 1),
            served("decode", contexts, 1),
            served("verify", contexts, 4, tree=True),
            served("one request's verify", [4000], 32, tree=True),
            served("prefill", [0, 2000], 256),
            # A drafter's passes have tiles of one node for chains, and masks of several words for trees.
            dataclasses.replace(self.case("chains", [*edges, 2000], 1), op=attend_one_node_each),
            self.case("long branches", [1, 16_000], 72, tree=True, table_rows=_MANY_TABLE_ROWS * self.has_long_table),
            *self._windowed([*edges, 2000], 1000),
        ]

    def _windowed(self, contexts: Sequence[int], window: int) -> list[KernelCase]:
        return [self.case("sliding window", contexts, 8, window=window)] if self.has_window else []

    def padding(self, nodes: int, sequences: int) -> tuple[int, int]:
        """Returns the tokens and the sequences to which serving pads a step."""
        bucket = buckets_up_to(nodes, [8])[-1]
        if bucket in _BUCKETS_FOR_FEW and sequences <= few_sequences(bucket):
            return bucket, max(sequences, min(few_sequences(bucket), self.max_running))
        return bucket, max(sequences, min(bucket, self.max_running))

    def case(
        self,
        name: str,
        contexts: Sequence[int],
        nodes: int,
        *,
        tree: bool = False,
        padded: bool = False,
        table_rows: int = 0,
        window: int = 0,
    ) -> KernelCase:
        """Returns a step of `nodes` new nodes after each context, on scattered pages, with NaN in every unused KV slot.

        If it is `padded`, it has serving's shapes. Otherwise the page table has at least `table_rows` rows.
        """
        lengths = np.array(contexts) + nodes
        columns = -(-int(lengths.max()) // self.page_size)
        table = np.random.default_rng(0).permutation(len(lengths) * columns).reshape(-1, columns)
        used = np.zeros((table.size, self.page_size), bool)
        used[table] = np.arange(columns * self.page_size).reshape(columns, -1) < lengths[:, None, None]
        cache = normal((table.size, self.kv_heads, self.page_size, 2 * self.head_dim), self.dtype)
        cache = jnp.where(used[:, None, :, None], cache, jnp.nan).astype(self.kv_dtype)

        prefix, ancestors = np.array(contexts)[:, None] + np.arange(1, nodes + 1), [0] * nodes
        if tree:  # A binary tree, numbered as a heap.
            prefix = np.repeat(contexts, nodes)
            for node in range(nodes):
                ancestors[node] = 1 << node | ancestors[max(0, node - 1) // 2]
        size = 4 if max(ancestors) < 1 << 32 else MAX_GROWN // 8  # bytes in a target's mask, or in a drafter's
        words = np.array([np.frombuffer(mask.to_bytes(size, "little"), "<i4") for mask in ancestors])

        tokens, rows, width = len(lengths) * nodes, max(len(lengths), table_rows), columns
        if padded:
            tokens, rows = self.padding(tokens, len(lengths))
            width = max(columns, min(_TABLE_SLOTS // self.page_size, RESIDENT_PAGES // rows))
        batch = RaggedBatch(
            node_counts=_padded(np.full(len(lengths), nodes), rows),
            page_table=_padded(table, rows, width),
            prefix=_padded(prefix.ravel(), tokens),
            ancestors=_padded(np.tile(words, (len(lengths), 1)), tokens, words.shape[1]),
        )
        if window:
            batch = windowed(batch, batch.prefix - window, self.page_size)

        def reference(queries: Array, cache: Array, batch: RaggedBatch) -> Array:
            """It reads every column for every node, so it gets only those that are in use."""
            return reference_attention(queries, cache, batch._replace(page_table=batch.page_table[:, :columns]))

        # Large queries put most of the weight on a few KV slots, so that a wrong one shows in the result.
        queries = normal((tokens, self.heads, self.head_dim), self.dtype, 2.0, seed=1)
        bytes_read = cache.nbytes // used.size * int(lengths.sum())
        return KernelCase(name, attend, reference, (queries, cache, batch), bytes_read)


def _padded(values: np.ndarray, *shape: int) -> Array:
    widths = [(0, wanted - own) for wanted, own in zip(shape, values.shape, strict=True)]
    return jnp.asarray(np.pad(values, widths), jnp.int32)


@functools.partial(jax.jit, static_argnums=0)
def attend(backend: Backend, queries: Array, cache: Array, batch: RaggedBatch) -> Array:
    (nodes, heads, _), sequences = queries.shape, len(batch.node_counts)
    tile_size = backend.tile_size(nodes, sequences, heads, cache.shape[1])
    return tree_attention(queries, cache, make_tiles(batch, tile_size), backend)


@functools.partial(jax.jit, static_argnums=0)
def attend_one_node_each(backend: Backend, queries: Array, cache: Array, batch: RaggedBatch) -> Array:
    return tree_attention(queries, cache, make_tiles(batch, 1), backend)
