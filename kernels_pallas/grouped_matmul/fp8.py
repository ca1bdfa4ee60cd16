"""FP8 (e4m3) arithmetic that the back ends share. It works inside a kernel and outside."""

import jax.numpy as jnp
from jax import Array, lax

FP8 = jnp.float8_e4m3fn
LARGEST = 448.0
_NAN_CODE = 0x7F
_LEAST_PEAK = 1e-10  # keeps a block of zeros from dividing by zero


def scales_for(blocks: Array) -> Array:
    """Returns the scales `[...]` that take the largest value in each of float32 `blocks [..., block]` to FP8's."""
    return jnp.maximum(jnp.abs(blocks).max(axis=-1), _LEAST_PEAK) / LARGEST


def widen_bits(bits: Array) -> Array:
    """Widens finite FP8 codes, given as int8, to float32 on a card that has no instruction for it."""
    # Moved to the top of a float16, whose exponent has one more bit, the code reads as 1/256 of its value.
    half = (bits.astype(jnp.int16) << 7) & ~0x4000
    return lax.bitcast_convert_type(half, jnp.float16).astype(jnp.float32) * 256


def narrow_to_bits(values: Array) -> Array:
    """Returns the int8 codes of the FP8 numbers nearest to `values`, or of NaN. Any card can compute them."""
    wide = values.astype(jnp.float32)
    size = jnp.minimum(jnp.abs(wide), LARGEST)
    bits = lax.bitcast_convert_type(size, jnp.int32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # Drops 20 bits, with ties to even.
    # Near 2 ** 14, float32's steps are those of FP8's subnormal numbers, so the addition does the rounding.
    subnormal = lax.bitcast_convert_type(size + 2.0**14, jnp.int32) & 0xF
    sign = (lax.bitcast_convert_type(wide, jnp.int32) >> 24) & ~0x7F
    codes = sign | jnp.where(size < 2.0**-6, subnormal, normal)
    return jnp.where(jnp.abs(wide) <= jnp.inf, codes, _NAN_CODE).astype(jnp.int8)
