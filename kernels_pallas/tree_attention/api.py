"""The op's entry points and input checks. Shapes are named in `batch.py`."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from kernels_pallas.kernel import XLA, Kernel
from kernels_pallas.merge_splits.api import merge_splits
from kernels_pallas.tree_attention import cpu, splits, xla
from kernels_pallas.tree_attention.batch import Tiles, pack_queries, unpack_rows

_KERNEL_HEAD_SIZES = (64, 128)
_KERNEL_PAGE_SIZES = (16, 32, 64, 128, 256)
_GPU_ROWS = 128  # of a tile; more would spill registers
_TPU_BUFFER_BYTES = 2 << 20  # of one block of every KV head, in VMEM
_TPU_FP8_SUBLANES = 32
_GPU_KEY_BYTES = 16 << 10  # of one block; bounds shared memory

Name = Literal["xla", "cpu", "tpu", "triton", "hopper"]


@dataclasses.dataclass(frozen=True)
class Backend:
    """An implementation of the op. One that can't take its inputs raises; none falls back to another."""

    name: Name
    interpret: Any = False  # True, or a Pallas interpreter's parameters, to run a kernel on the CPU
    block_slots: int | None = None  # of KV, absorbed at a time by a kernel; None is its default
    converts_fp8: bool = True  # whether the card has an instruction to widen FP8
    whole_tiles: bool = False  # whether the TPU's kernel computes all of a tile's rows, even for a decode

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_slots}" if self.block_slots else ""
        return self.name + blocks + (", on whole tiles" if self.whole_tiles else "")

    def check(
        self, head_dim: int, page_size: int, dtype: DTypeLike | None = None, kv_dtype: DTypeLike | None = None
    ) -> None:
        """Raises ValueError if this back end has no kernel for these sizes."""
        if dtype is not None and jnp.dtype(dtype) not in (jnp.float32, jnp.bfloat16):
            raise ValueError(f"attention takes float32 or bfloat16, not {jnp.dtype(dtype)}")
        if kv_dtype is not None and kv_dtype not in (dtype, jnp.float8_e4m3fn):
            raise ValueError(f"{dtype} queries take a cache of the same or of FP8, not of {kv_dtype}")
        if self.name == "cpu" and (
            head_dim % cpu.HEAD_UNIT or any(t not in (None, jnp.float32) for t in (dtype, kv_dtype))
        ):
            raise ValueError(f"the cpu kernel takes float32 only, and head sizes that are multiples of {cpu.HEAD_UNIT}")
        if self.name in ("xla", "cpu"):
            return
        if self.name == "tpu" and kv_dtype == jnp.float8_e4m3fn and page_size < _TPU_FP8_SUBLANES:
            raise ValueError(f"the tpu kernel takes FP8 in pages of {_TPU_FP8_SUBLANES} or more, not {page_size}")
        if self.name == "hopper" and dtype is not None and jnp.dtype(dtype) == jnp.float32:
            raise ValueError("the hopper kernel takes bfloat16 only: wgmma has no exact float32 product")
        if head_dim not in _KERNEL_HEAD_SIZES:
            raise ValueError(f"the {self.name} kernel takes head sizes {_KERNEL_HEAD_SIZES}, not {head_dim}")
        if page_size not in _KERNEL_PAGE_SIZES:
            raise ValueError(f"the {self.name} kernel takes page sizes {_KERNEL_PAGE_SIZES}, not {page_size}")
        if self.block_slots is not None and self.block_slots not in (blocks := _blocks(self.name, page_size)):
            raise ValueError(
                f"with pages of {page_size}, the {self.name} kernel takes blocks of {blocks}, not {self.block_slots}"
            )

    def tile_size(self, nodes: int, sequences: int, heads: int, kv_heads: int) -> int:
        """Returns the nodes in a tile: enough for a verify or a good part of a prefill, within on-chip memory."""
        wanted = min(nodes, 64, max(8, 4 * nodes // sequences))
        gpu = _GPU_ROWS * kv_heads // heads
        fits = {"xla": wanted, "cpu": wanted, "tpu": 1024 // heads, "triton": gpu, "hopper": gpu}[self.name]
        return max(1, min(wanted, fits))

    def rows(self, tiles: Tiles, group: int) -> int:
        """Returns the rows of a tile's packed queries: its nodes' heads, padded to what the back end multiplies."""
        rows = tiles.nodes.shape[1] * group
        if self.name == "triton":
            return max(16, 1 << (rows - 1).bit_length())
        unit = {"xla": 1, "cpu": 1, "tpu": 16, "hopper": 8}[self.name]
        return -(-rows // unit) * unit


def _blocks(name: Name, page_size: int) -> list[int]:
    """Lists a kernel's block sizes: whole pages on a TPU, part of one page in Triton, and wgmma's on Hopper."""
    smallest, largest = {"tpu": (page_size, 1024), "triton": (16, page_size), "hopper": (64, 128)}[name]
    return [1 << bits for bits in range(11) if smallest <= 1 << bits <= largest]


def candidates(
    name: Name, head_dim: int, page_size: int, kv_heads: int, dtype: DTypeLike, fp8_kv: bool = False
) -> list[Backend]:
    """Returns a back end at each block size worth timing, the default first, or none if it can't take these sizes.

    `kv_heads` counts those on one device.
    """
    try:
        Backend(name).check(head_dim, page_size, dtype)
    except ValueError:
        return []
    if name in ("xla", "cpu"):
        return [Backend(name)]
    key_bytes = head_dim * jnp.dtype(dtype).itemsize
    if name == "tpu":
        fits = _TPU_BUFFER_BYTES // (kv_heads * 2 * key_bytes)
        wanted = [min(fits, 512), min(fits, 1024), min(fits, 512) // 2]  # At 2048 the scores overflow a v5e's VMEM.
    elif name == "triton":
        fits = min(page_size, _GPU_KEY_BYTES // key_bytes)
        wanted = [fits, fits // 2]
    else:
        fits = _GPU_KEY_BYTES // key_bytes
        wanted = [fits, 64] if fp8_kv else [fits, 64, 128]  # Each warpgroup widens a block of FP8 in shared memory.
    taken = _blocks(name, page_size)
    blocks = [max((block for block in taken if block <= slots), default=taken[0]) for slots in wanted]
    return [Backend(name, block_slots=block) for block in dict.fromkeys(blocks)]


def tree_attention(queries: Array, cache: Array, tiles: Tiles, backend: Backend, merge: Kernel = XLA) -> Array:
    """Attends `queries [T, H, D]` to the positions that each node sees, and returns `[T, H, D]`.

    The step's own keys and values must be in `cache` already. No page past the last position that a sequence's nodes
    see is read. Padding nodes give zeros, and so do nodes that see nothing. `merge` serves the GPU back ends.

    Up to that position, a masked key may hold anything, but values must be finite, as `rope_and_store` leaves them.
    """
    heads, kv_heads = queries.shape[1], cache.shape[1]
    if heads % kv_heads:
        raise ValueError(f"queries {queries.shape} do not fit a cache of {cache.shape}")
    packed = pack_queries(queries, tiles, kv_heads, backend.rows(tiles, heads // kv_heads))
    return attend_packed(packed, heads // kv_heads, cache, tiles, backend, merge)


def attend_packed(packed: Array, group: int, cache: Array, tiles: Tiles, backend: Backend, merge: Kernel) -> Array:
    """Runs `tree_attention` on queries that are packed in `backend.rows`. Rows without a node may hold anything."""
    _, kv_heads, page_size, width = cache.shape
    head_dim = width // 2
    if packed.shape != (len(tiles.nodes), kv_heads, backend.rows(tiles, group), head_dim):
        raise ValueError(f"queries {packed.shape} do not fit a cache of {cache.shape}")
    backend.check(head_dim, page_size, packed.dtype, cache.dtype)
    block = backend.block_slots or candidates(backend.name, head_dim, page_size, kv_heads, packed.dtype)[0].block_slots
    if backend.name == "cpu":
        return unpack_rows(cpu.attend(packed, cache, tiles), tiles, kv_heads * group)
    if backend.name == "xla" or block is None:
        return unpack_rows(xla.attend(packed, group, cache, tiles), tiles, kv_heads * group)
    # Imported on use: each Pallas back end is slow to load, and a process needs at most one.
    if backend.name == "tpu":
        from kernels_pallas.tree_attention import tpu

        attended = tpu.attend(packed, group, cache, tiles, block, backend.whole_tiles, backend.interpret)
        return unpack_rows(attended, tiles, kv_heads * group)
    plan = splits.plan(tiles, kv_heads, page_size, block)
    if backend.name == "hopper":
        from kernels_pallas.tree_attention import hopper

        states = hopper.attend(packed, group, cache, tiles, plan, block, backend.interpret)
    else:
        from kernels_pallas.tree_attention import triton

        as_bits = cache.dtype != packed.dtype and not backend.converts_fp8
        states = triton.attend(packed, group, cache, tiles, plan, block, backend.interpret, as_bits)
    merged = merge_splits(states, *splits.locate(tiles, plan, group, states.peaks.shape), packed.dtype, merge)
    return merged.reshape(-1, kv_heads * group, head_dim)
