"""How a GPU's programs share a product. Each takes a tile, a block of outputs and a share of the depth."""

import dataclasses
import math
from typing import Self

from jax import Array, lax

_PROGRAMS_PER_CORE = 2  # so that one loads while the other multiplies
_STAGE_BYTES = 32 << 10  # of inputs and weights; three stages fit the shared memory of any card since Ampere
_BAND_TILES = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    tiles: int
    rows: int  # in a tile
    width: int  # rows of an expert's weights
    block: int  # of those, for a program
    step: int  # of the depth, in a stage
    steps: int
    splits: int  # of the depth. Their sums are added afterwards, in a fixed order.

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],  # of the weights
        *,
        tiles: int,
        rows: int,
        live_tiles: float,
        block: int,  # at most, unless a tile has more rows
        unbroken: int,  # columns that share a scale
        itemsizes: tuple[int, int],  # of inputs and weights
        cores: int,  # to fill; with 0 the depth is never split
    ) -> Self:
        _, width, depth = shape
        block = math.gcd(width, max(block, rows))
        fits = _STAGE_BYTES // (rows * itemsizes[0] + block * itemsizes[1])
        step = math.gcd(unbroken, 1 << (max(16, fits).bit_length() - 1))
        wanted = math.ceil(_PROGRAMS_PER_CORE * cores / (live_tiles * (width // block)))
        return cls(tiles, rows, width, block, step, depth // step, splits=max(1, min(wanted, depth // step)))

    @property
    def grid(self) -> tuple[int, int, int]:
        """Programs start in the order of the first axis. A band of tiles meets every block while both are in L2."""
        band = min(self.tiles, _BAND_TILES)
        return band, self.width // self.block * self.splits, -(-self.tiles // band)

    def locate(self, in_band: Array, part: Array, band: Array) -> tuple[Array, Array, Array]:
        """Returns the tile, block and split of the program at this place in the grid. The tile may be past the last."""
        return band * self.grid[0] + in_band, lax.div(part, self.splits), lax.rem(part, self.splits)

    def first_step(self, split: Array) -> Array:
        return lax.div(split * self.steps, self.splits)
