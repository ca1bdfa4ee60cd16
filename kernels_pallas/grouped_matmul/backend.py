"""The op's back ends, and which of them are worth timing on a device."""

import dataclasses
from typing import Any, Literal

Name = Literal["xla", "tpu", "triton", "hopper"]

# Outputs in a block, the default first. Narrow blocks spread a decode's few tiles over a GPU's many cores.
_BLOCKS = {"tpu": (512, 256, 1024), "triton": (64, 32, 128), "hopper": (64, 128)}
_SMALLEST_SIDE = 16  # of a Triton matmul, and of a TPU's bfloat16 tile


@dataclasses.dataclass(frozen=True)
class MatmulBackend:
    """An implementation of the op. One that can't take its inputs raises; none falls back to another.

    `hopper` is `triton` with a kernel of its own for FP8 products.
    """

    name: Name
    interpret: Any = False  # True, or a Pallas interpreter's parameters, to run a kernel on the CPU
    block_outputs: int | None = None  # None is the kernel's default
    cores: int = 0  # a GPU's SMs, which it fills by splitting the depth; with 0 it never does
    # Whether inputs are rounded to FP8, if the weights are FP8. It holds for steps of every size, or else a token's
    # logits would depend on how many drafts were verified beside it.
    fp8_products: bool = False
    converts_fp8: bool = True  # whether the card has an instruction to widen FP8

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_outputs}" if self.block_outputs else ""
        split = f", split for {self.cores} SMs" if self.cores else ""
        return self.name + blocks + split + (", FP8 products" if self.fp8_products else "")

    @property
    def on_gpu(self) -> bool:
        return self.name in ("triton", "hopper")

    @property
    def block(self) -> int:
        return self.block_outputs or _BLOCKS[self.name][0]

    def check(self, *sides: int) -> None:
        """Raises ValueError if this back end has no kernel for matrices, or blocks of scales, with these sides."""
        if self.on_gpu and any(side % _SMALLEST_SIDE for side in sides):
            raise ValueError(f"the triton kernel takes sides that are multiples of {_SMALLEST_SIDE}, not {sides}")

    def tile_rows(self, tokens: int, share: float) -> int:
        """Returns a tile height at which most experts fill only one tile, if each expects `share` of `tokens`."""
        wanted = int(min(tokens, max(4, 2 * tokens * share)))
        return max(1 if self.name == "xla" else _SMALLEST_SIDE, min(1 << (wanted - 1).bit_length(), 128))


def tpu_candidates() -> list[MatmulBackend]:
    """Returns the TPU back ends that are worth timing, the default first."""
    return [MatmulBackend("tpu", block_outputs=block) for block in _BLOCKS["tpu"]]


def gpu_candidates(capability: float, cores: int, *, rounds: bool) -> list[MatmulBackend]:
    """Returns the GPU back ends that are worth timing, the default first.

    All have the same arithmetic, so that no timing decides a model's logits. `rounds` asks for FP8 inputs beside FP8
    weights in blocks of 128, if the card has FP8 instructions.
    """
    has_fp8 = capability >= 8.9
    plain = MatmulBackend(
        "triton", block_outputs=_BLOCKS["triton"][0], fp8_products=rounds and has_fp8, converts_fp8=has_fp8
    )
    split = dataclasses.replace(plain, cores=cores)
    names: tuple[Name, ...] = ("hopper", "triton") if plain.fp8_products and capability == 9.0 else ("triton",)
    return [*(dataclasses.replace(split, name=name, block_outputs=b) for name in names for b in _BLOCKS[name]), plain]
