"""The op's back ends, and which of them are worth timing on a device."""

import dataclasses
from typing import Any, Literal

from kernels_pallas.gpu.card import Card, cards_for
from kernels_pallas.kernel import Unsupported

Name = Literal["xla", "tpu", "gpu"]

# Outputs in a block, the default first. Narrow blocks spread a decode's few tiles over a GPU's many cores.
_BLOCKS = {"tpu": (512, 256, 1024), "gpu": (64, 128)}
_FEWEST_ROWS = 16  # of a TPU's bfloat16 tile, and of a GPU's copy at any depth
_GPU_WIDTH_UNIT, _GPU_DEPTH_UNIT = 64, 32  # a product's rows, and the bytes of the narrowest tile in shared memory
_UNSORTED_TOKENS = 32  # Up to so many, a GPU would rather multiply them all by each live expert than sort them.


@dataclasses.dataclass(frozen=True)
class MatmulBackend:
    """An implementation of the op. One that can't take its inputs raises; none falls back to another."""

    name: Name
    interpret: Any = False  # True, or a Pallas interpreter's parameters, to run a kernel on the CPU
    block_outputs: int | None = None  # None is the kernel's default
    card: Card | None = None  # for the GPU's kernel
    cores: int = 0  # a GPU's SMs, which it fills by splitting the depth; with 0 it never does
    # Whether inputs are rounded to FP8, if the weights are FP8. It holds for steps of every size, or else a token's
    # logits would depend on how many drafts were verified beside it.
    fp8_products: bool = False
    static: bool = False  # whether XLA's loop has a fixed length, so that the host needn't wait to learn it

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_outputs}" if self.block_outputs else ""
        split = f", split for {self.cores} SMs" if self.cores else ""
        name = self.card.product if self.card else self.name
        return name + blocks + split + (", FP8 products" if self.fp8_products else "")

    @property
    def block(self) -> int:
        return self.block_outputs or _BLOCKS[self.name][0]

    def check(self, width: int, depth: int, dtype: Any) -> None:
        """Raises Unsupported if this back end has no kernel for such a matrix. `depth` columns share a scale."""
        if self.name != "gpu":
            return
        if width % _GPU_WIDTH_UNIT or depth % _GPU_DEPTH_UNIT:
            raise Unsupported(
                f"the gpu kernel takes multiples of {_GPU_WIDTH_UNIT} outputs and of {_GPU_DEPTH_UNIT} inputs, "
                f"not {width} and {depth}"
            )
        if dtype == "float32" and not self.interpret:
            raise Unsupported("the gpu kernel takes bfloat16 only: tensor cores have no exact float32 product")

    def tile_rows(self, tokens: int, share: float) -> int:
        """Returns a tile height at which most experts fill only one tile, if each expects `share` of `tokens`."""
        is_unsorted = self.name == "gpu" and tokens <= _UNSORTED_TOKENS
        wanted = tokens if is_unsorted else int(min(tokens, max(4, 2 * tokens * share)))
        fewest = 1 if self.name == "xla" and not self.static else _FEWEST_ROWS
        return max(fewest, min(1 << (wanted - 1).bit_length(), 128))


def tpu_candidates() -> list[MatmulBackend]:
    """Returns the TPU back ends that are worth timing, the default first."""
    return [MatmulBackend("tpu", block_outputs=block) for block in _BLOCKS["tpu"]]


def gpu_candidates(capability: float, cores: int, *, rounds: bool) -> list[MatmulBackend]:
    """Returns the GPU back ends that are worth timing, the default first.

    All round alike, so that no timing decides that for a model. `rounds` asks for FP8 inputs beside FP8 weights in
    blocks of 128, if the card has FP8 instructions.
    """
    split = [
        MatmulBackend("gpu", block_outputs=block, card=card, cores=cores, fp8_products=rounds and card.has_fp8)
        for index, card in enumerate(cards_for(capability))
        for block in _BLOCKS["gpu"][: 1 if index else None]
    ]
    return [*split, *(dataclasses.replace(each, cores=0) for each in split[:1])]
