"""The CPU's back end, whose kernel is `cpu.c`."""

import jax
import jax.numpy as jnp
from jax import Array

from kernels_pallas.cpu.library import InstructionSet, kernel
from kernels_pallas.tree_attention.batch import Tiles

HEAD_UNIT = 16  # The widest vector must divide a head.


def attend(packed: Array, cache: Array, tiles: Tiles, instructions: InstructionSet | None = None) -> Array:
    """Calls the kernel. The rows of a dead tile come out as anything."""
    indices = (tiles.num_live, tiles.page_table, tiles.sequence, tiles.prefix, tiles.ancestors, tiles.start)
    call = kernel("tree_attention", jax.ShapeDtypeStruct(packed.shape, packed.dtype), instructions)
    return call(packed, cache, *(each.astype(jnp.int32) for each in indices if each is not None))
