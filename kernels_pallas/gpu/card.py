"""The instructions that each generation of NVIDIA's cards has. It doesn't import Mosaic GPU, which is slow to load."""

import dataclasses
from typing import Literal

OLDEST_JAX = (0, 11, 2)  # whose Mosaic GPU has all that the kernels need
_AMPERE = 8.0

Product = Literal["mma", "wgmma", "tcgen05"]


@dataclasses.dataclass(frozen=True)
class Card:
    """A card, and the one of its matrix instructions that a kernel uses."""

    capability: float
    product: Product

    @property
    def has_tma(self) -> bool:
        """Without TMA, each thread copies its part of a tile by `cp.async`."""
        return self.capability >= 9

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 8.9

    @property
    def shared_bytes(self) -> int:
        """Returns the shared memory of an SM, from the table of compute capabilities in CUDA's programming guide."""
        if self.capability in (8.0, 8.7):
            return 164 << 10
        return (228 if 9 <= self.capability < 12 else 100) << 10

    def room(self, programs: int) -> int:
        """Returns the shared memory for a program's buffers, if so many programs are to share an SM."""
        return self.shared_bytes // programs - (2 << 10)  # CUDA takes 1 KiB, and barriers and padding some more.


def cards_for(capability: float) -> list[Card]:
    """Returns a card with each matrix instruction that it has, the fastest first. Those before Ampere have none."""
    own: dict[int, list[Product]] = {9: ["wgmma"], 10: ["tcgen05"]}
    products: list[Product] = [*own.get(int(capability), []), "mma"]
    return [Card(capability, product) for product in products if capability >= _AMPERE]
