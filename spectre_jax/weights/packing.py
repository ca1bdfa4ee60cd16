"""Lays matrices out for the CPU's matmul kernel, as `kernels_pallas.packed_matmul.api` describes."""

import numpy as np

from kernels_pallas.packed_matmul.api import PANEL


def pack_into(packed: np.ndarray, matrices: np.ndarray) -> None:
    """Fills zeroed `packed [E, panels, words, 16]` from bfloat16 or int8 `matrices [E, out, in]`."""
    count, outputs, inputs = matrices.shape
    padding = ((0, 0), (0, -outputs % PANEL), (0, -inputs % (4 // matrices.itemsize)))
    if np.any(padding):
        matrices = np.pad(matrices, padding)
    panels = matrices.view(np.uint32).reshape(count, -1, PANEL, packed.shape[2])
    packed[:, : panels.shape[1]] = panels.swapaxes(2, 3)
