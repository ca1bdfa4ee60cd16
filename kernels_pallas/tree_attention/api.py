"""The op's entry points and input checks. Shapes are named in `batch.py`."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kernels_pallas.gpu.card import Card
from kernels_pallas.kernel import XLA, Kernel, Unsupported
from kernels_pallas.merge_splits.api import merge_splits
from kernels_pallas.merge_splits.reference import gated
from kernels_pallas.tree_attention import cpu, splits, xla
from kernels_pallas.tree_attention.batch import Tiles, pack_queries, unpack_rows

_KERNEL_HEAD_SIZES = (64, 128, 256)
_KERNEL_PAGE_SIZES = (16, 32, 64, 128, 256)
_TPU_FP8_SUBLANES = 32
# Of one block of every KV head, in VMEM. A large block keeps many pages in flight, and a small one starts sooner.
_TPU_BLOCK_BYTES = (16 << 20, 4 << 20, 1 << 20)
_SERIAL_BLOCK_BYTES, _SERIAL_BLOCK_SLOTS = 2 << 20, 512  # That form has only XLA's default share of VMEM.
_GPU_KEY_BYTES = 16 << 10  # of one block; bounds shared memory

Name = Literal["xla", "cpu", "tpu", "gpu"]


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation of the op. One that can't take its inputs raises; none falls back to another."""

    name: Name
    interpret: Any = False  # True, or a Pallas interpreter's parameters, to run a kernel on the CPU
    block_slots: int | None = None  # of KV, absorbed at a time by a kernel; None is its default
    card: Card | None = None  # for the GPU's kernel
    serial: bool = False  # whether the TPU's kernel has its simpler form, which takes one head after another
    whole_tiles: bool = False  # whether the TPU's kernel computes all of a tile's rows, even for a decode
    static: bool = False  # whether XLA's loop has a fixed length, so that the host needn't wait to learn it

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_slots}" if self.block_slots else ""
        name = self.card.product if self.card else "serial " * self.serial + self.name
        return name + blocks + (", on whole tiles" if self.whole_tiles else "")

    def check(
        self, head_dim: int, page_size: int, dtype: DTypeLike | None = None, kv_dtype: DTypeLike | None = None
    ) -> None:
        """Raises Unsupported if this back end has no kernel for these sizes."""
        if dtype is not None and jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
            raise Unsupported(f"attention takes float32 or bfloat16, not {jnp.dtype(dtype)}")
        if kv_dtype is not None and kv_dtype not in (dtype, jnp.float8_e4m3fn):
            raise Unsupported(f"{dtype} queries take a cache of the same or of FP8, not of {kv_dtype}")
        if self.name == "cpu" and (
            head_dim % cpu.HEAD_UNIT or any(t not in (None, jnp.float32) for t in (dtype, kv_dtype))
        ):
            raise Unsupported(
                f"the cpu kernel takes float32 only, and head sizes that are multiples of {cpu.HEAD_UNIT}"
            )
        if self.name in ("xla", "cpu"):
            return
        if self.name == "tpu" and kv_dtype == jnp.float8_e4m3fn and page_size < _TPU_FP8_SUBLANES:
            raise Unsupported(f"the tpu kernel takes FP8 in pages of {_TPU_FP8_SUBLANES} or more, not {page_size}")
        if self.name == "gpu" and dtype is not None and jnp.dtype(dtype) == jnp.float32 and not self.interpret:
            raise Unsupported("the gpu kernel takes bfloat16 only: tensor cores have no exact float32 product")
        if head_dim not in _KERNEL_HEAD_SIZES:
            raise Unsupported(f"the {self.name} kernel takes head sizes {_KERNEL_HEAD_SIZES}, not {head_dim}")
        if page_size not in _KERNEL_PAGE_SIZES:
            raise Unsupported(f"the {self.name} kernel takes page sizes {_KERNEL_PAGE_SIZES}, not {page_size}")
        if self.block_slots is not None and self.block_slots not in (blocks := self.blocks(page_size)):
            raise Unsupported(
                f"with pages of {page_size}, the {self.name} kernel takes blocks of {blocks}, not {self.block_slots}"
            )

    def blocks(self, page_size: int) -> list[int]:
        """Lists a kernel's block sizes: whole pages on a TPU, and what a GPU's matrix instruction takes."""
        if self.card:
            return [32, 64] if self.card.product == "mma" else [64, 128]
        smallest, largest = (page_size, 1024) if self.serial else (max(page_size, 128), 8192)
        return [1 << bits for bits in range(14) if smallest <= 1 << bits <= largest]

    @property
    def most_rows(self) -> int:
        """Returns the rows of a GPU's largest tile. A third warpgroup would leave each too few registers."""
        assert self.card
        return 128 if self.card.shared_bytes >= 164 << 10 else 64

    def tile_size(self, nodes: int, sequences: int, heads: int, kv_heads: int) -> int:
        """Returns the nodes in a tile: enough for a verify or a good part of a prefill, within on-chip memory."""
        wanted = min(nodes, 64, max(8, 4 * nodes // sequences))
        if self.name in ("xla", "cpu"):
            return wanted
        return max(1, min(wanted, 1024 // heads if self.name == "tpu" else self.most_rows * kv_heads // heads))

    def rows(self, tiles: Tiles, group: int) -> int:
        """Returns the rows of a tile's packed queries: its nodes' heads, padded to what the back end multiplies."""
        unit = {"xla": 1, "cpu": 1, "tpu": 16, "gpu": 8}[self.name]
        return -(-tiles.nodes.shape[1] * group // unit) * unit


def candidates(
    backend: Backend, head_dim: int, page_size: int, kv_heads: int, dtype: DTypeLike, fp8_kv: bool = False
) -> list[Backend]:
    """Returns a kernel at each block size worth timing, the default first. `kv_heads` counts those on one device."""
    key_bytes = head_dim * jnp.dtype(dtype).itemsize
    if backend.serial:
        wanted = [min(_SERIAL_BLOCK_BYTES // (kv_heads * 2 * key_bytes), _SERIAL_BLOCK_SLOTS)]
    elif backend.card is None:
        wanted = [size // (kv_heads * 2 * (head_dim if fp8_kv else key_bytes)) for size in _TPU_BLOCK_BYTES]
    elif head_dim > 128:  # Larger blocks would spill registers, or overflow shared memory.
        wanted = [32 if backend.card.product == "mma" else 64]
    elif backend.card.product == "mma":  # With the smaller, two programs fit an A100's SM.
        wanted = [32] if fp8_kv else [32, 64]  # Widening the larger would spill registers.
    else:
        fits = _GPU_KEY_BYTES // key_bytes
        wanted = [fits, 64] if fp8_kv else [fits, 64, 128]  # Each warpgroup widens a block of FP8 in shared memory.
    taken = backend.blocks(page_size)
    blocks = [max((block for block in taken if block <= slots), default=taken[0]) for slots in wanted]
    return [dataclasses.replace(backend, block_slots=block) for block in dict.fromkeys(blocks)]


def tree_attention(queries: Array, cache: Array, tiles: Tiles, backend: Backend, merge: Kernel = XLA) -> Array:
    """Attends `queries [T, H, D]` to the positions that each node sees, and returns `[T, H, D]`.

    The step's own keys and values must be in `cache` already. No page past the last position that a sequence's nodes
    see is read. Padding nodes give zeros, and so do nodes that see nothing. `merge` serves the GPU's kernel.

    Up to that position, a masked key may hold anything, but values must be finite, as `rope_and_store` leaves them.
    """
    heads, kv_heads = queries.shape[1], cache.shape[1]
    if heads % kv_heads:
        raise ValueError(f"queries {queries.shape} do not fit a cache of {cache.shape}")
    packed = pack_queries(queries, tiles, kv_heads, backend.rows(tiles, heads // kv_heads))
    return attend_packed(packed, heads // kv_heads, cache, tiles, backend, merge)


def attend_packed(
    packed: Array, group: int, cache: Array, tiles: Tiles, backend: Backend, merge: Kernel, gates: Array | None = None
) -> Array:
    """Runs `tree_attention` on queries that are packed in `backend.rows`. Rows without a node may hold anything.

    The last G of `gates [T, K, any, D]`, if they are given, multiply the output by their sigmoid.
    """
    _, kv_heads, page_size, width = cache.shape
    head_dim = width // 2
    if packed.shape != (len(tiles.nodes), kv_heads, backend.rows(tiles, group), head_dim):
        raise ValueError(f"queries {packed.shape} do not fit a cache of {cache.shape}")
    backend.check(head_dim, page_size, packed.dtype, cache.dtype)
    heads = kv_heads * group

    def finish(attended: Array) -> Array:
        by_kv_head = unpack_rows(attended, tiles, heads).reshape(-1, kv_heads, group, head_dim)
        return gated(by_kv_head, gates).reshape(-1, heads, head_dim)

    if backend.name == "cpu":
        return finish(cpu.attend(packed, cache, tiles))
    if backend.name == "xla":
        return finish(xla.attend(packed, group, cache, tiles, static=backend.static))
    block = backend.block_slots or candidates(backend, head_dim, page_size, kv_heads, packed.dtype)[0].block_slots
    assert block
    # Imported on use: each Pallas back end is slow to load, and a process needs at most one.
    if backend.card is None:
        from kernels_pallas.tree_attention import tpu

        form = {"serial": backend.serial, "whole_tiles": backend.whole_tiles, "interpret": backend.interpret}
        return finish(tpu.attend(packed, group, cache, tiles, block, **form))
    from kernels_pallas.tree_attention import gpu

    if packed.shape[2] > backend.most_rows:
        raise ValueError(f"the gpu kernel takes {backend.most_rows} rows a tile, not {packed.shape[2]}")
    plan = splits.plan(tiles, kv_heads, page_size, block)
    states = gpu.attend(packed, group, cache, tiles, plan, block, backend.card, backend.interpret)
    rows, counts = splits.locate(tiles, plan, group, states.peaks.shape)
    by_run = None if gates is None else gates.reshape(len(rows), -1, head_dim)
    return merge_splits(states, rows, counts, group, packed.dtype, merge, by_run).reshape(-1, heads, head_dim)
