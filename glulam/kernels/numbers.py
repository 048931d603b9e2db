"""The arithmetic of `quantization.formats`, for use inside kernels."""

import triton
import triton.language as tl

from glulam.quantization import formats

_SMALLEST = tl.constexpr(formats.SMALLEST_MAXIMUM)
_NAN_BYTE = tl.constexpr(formats.NAN_BYTE)


@triton.jit
def magnitude_bits(x):
    """|x| of float32 as int32, whose order is that of the values, with NaN above infinity."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def float_scale(maximum_bits, CODES: tl.constexpr):
    """The scale at which a block with these `magnitude_bits` just fits codes of dtype CODES."""
    maximum = maximum_bits.to(tl.float32, bitcast=True)
    maximum = tl.maximum(maximum, _SMALLEST, propagate_nan=tl.PropagateNan.ALL)
    return tl.div_rn(maximum, 127.0 if CODES == tl.int8 else 448.0)


@triton.jit
def exponent_scale(maximum_bits):
    """The E8M0 byte, as int32, for a block with these `magnitude_bits`."""
    floor = tl.full((), _SMALLEST, tl.float32).to(tl.int32, bitcast=True)
    byte = ((tl.maximum(maximum_bits, floor) + 0x1FFFFF) >> 23) - 8
    byte = tl.where(maximum_bits == 0x7F800000, _NAN_BYTE - 1, byte)
    return tl.where(maximum_bits > 0x7F800000, _NAN_BYTE, byte)


@triton.jit
def exponent_value(byte):
    """2 ** (byte - 127) as float32, and NaN for 255."""
    byte = byte.to(tl.int32)
    bits = tl.where(byte == _NAN_BYTE, 0x7FC00000, tl.maximum(byte << 23, 1 << 22))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_codes(scaled, CODES: tl.constexpr):
    """float32 values, already over their scale, rounded to nearest even and saturated."""
    if CODES == tl.int8:
        scaled = tl.clamp(tl.where(scaled == scaled, scaled, 0.0), -127.0, 127.0)
        # Adding 1.5 * 2**23 rounds to a whole number, which the low byte then holds.
        return (scaled + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return scaled.to(CODES)  # the conversion instruction saturates, and keeps NaN
