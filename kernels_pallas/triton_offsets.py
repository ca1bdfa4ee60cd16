"""Guards against the one range of array sizes that Pallas's Triton back end addresses wrongly."""

import math

from jax import Array, ShapeDtypeStruct

MOST_ELEMENTS = 2**31  # that a signed 32-bit offset reaches
_WIDE_OFFSETS_ABOVE = 2**32  # bytes


def is_reachable(elements: int, itemsize: int) -> bool:
    """Tells whether a Triton kernel can address an array of this size.

    Pallas widens its offsets by an array's bytes, but they count elements and are signed. So in 2 to 4 GiB of 8-bit
    values they turn negative, and the kernel reads and writes out of bounds.
    """
    return elements <= MOST_ELEMENTS or elements * itemsize > _WIDE_OFFSETS_ABOVE


def check_reachable(*arrays: Array | ShapeDtypeStruct) -> None:
    """Raises ValueError for an array that a Triton kernel must not be given."""
    for array in arrays:
        if not is_reachable(math.prod(array.shape), array.dtype.itemsize):
            raise ValueError(f"a triton kernel can't address 2 to 4 GiB of {array.dtype}, as in {array.shape}")
