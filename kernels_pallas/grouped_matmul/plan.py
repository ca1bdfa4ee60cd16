"""How a GPU's programs share a product. Each takes a tile, a block of outputs and a share of the depth."""

import dataclasses
import math
from typing import Self

from jax import Array, lax

from kernels_pallas.grouped_matmul.backend import MatmulBackend

_PROGRAMS_PER_CORE = 2  # so that one loads while the other multiplies
_STAGE_BYTES = 32 << 10  # of inputs and weights; three stages fit the shared memory of any card since Ampere
_LONGEST_STEP = 128  # A longer one would spill registers.
_MOST_STAGES = 4
_BAND_TILES = 8


@dataclasses.dataclass(frozen=True)
class Plan:
    tiles: int
    rows: int  # of a tile that are multiplied
    width: int  # rows of an expert's weights
    block: int  # of those, for a program
    step: int  # of the depth, in a stage
    steps: int
    stages: int
    splits: int  # of the depth. Their sums are added afterwards, in a fixed order.

    @classmethod
    def of(
        cls,
        shape: tuple[int, ...],  # of the weights
        backend: MatmulBackend,
        *,
        tiles: int,
        rows: int,
        live_tiles: float,
        gated: bool,
        unbroken: int,  # columns that share a scale
        itemsizes: tuple[int, int],  # of inputs and weights
        is_staged: bool,  # whether the weights pass through shared memory once more, widened
    ) -> Self:
        assert backend.card
        _, width, depth = shape
        # A tall tile needs the reuse of a wide block, and only a wide block holds a gate with its up projection.
        block = math.gcd(width, 128 if rows > 64 or gated else backend.block)
        column_bytes = rows * itemsizes[0] + block * itemsizes[1]
        # mma holds a step of both operands in registers.
        is_long = _LONGEST_STEP * column_bytes <= _STAGE_BYTES and (backend.card.product != "mma" or rows <= 64)
        step = math.gcd(unbroken, _LONGEST_STEP if is_long else _LONGEST_STEP // 2)

        staged_bytes = is_staged * block * step * itemsizes[0]
        shared, alone = ((backend.card.room(programs) - staged_bytes) // (step * column_bytes) for programs in (2, 1))
        stages = max(2, min(_MOST_STAGES, shared if shared >= 3 else alone))
        wanted = math.ceil(_PROGRAMS_PER_CORE * backend.cores / (live_tiles * (width // block)))
        return cls(tiles, rows, width, block, step, depth // step, stages, splits=max(1, min(wanted, depth // step)))

    @property
    def grid(self) -> tuple[int, int, int]:
        """Programs start in the order of the last axis. A band of tiles meets every block while both are in L2."""
        band = min(self.tiles, _BAND_TILES)
        return -(-self.tiles // band), self.width // self.block * self.splits, band

    def locate(self, band: Array, part: Array, in_band: Array) -> tuple[Array, Array, Array]:
        """Returns the tile, block and split of the program at this place in the grid. The tile may be past the last."""
        return band * self.grid[2] + in_band, lax.div(part, self.splits), lax.rem(part, self.splits)

    def first_step(self, split: Array) -> Array:
        return lax.div(split * self.steps, self.splits)
