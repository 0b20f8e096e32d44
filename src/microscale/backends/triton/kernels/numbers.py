"""Converts elements and scales with integer operations, which give the same bits everywhere."""

import triton
import triton.language as tl

from ....formats import E4M3 as E4M3_RECORD
from .. import runtime

# The compiler needs globals wrapped in tl.constexpr, but the interpreter cannot unwrap a dataclass.
E4M3 = E4M3_RECORD if runtime.INTERPRETED else tl.constexpr(E4M3_RECORD)
INTERPRETED = tl.constexpr(runtime.INTERPRETED)
INFINITY_BITS = tl.constexpr(0x7F800000)  # This is also the mask of the exponent field.
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def as_float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int32, bitcast=True)


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """Returns 2^exponent, for exponents from -127 (a subnormal) to 127."""
    return as_float(tl.maximum((exponent + 127) << 23, 1 << 22))


@triton.jit
def split_scale(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Factors a float32 scale into a normal power of two and a remainder."""
    power = tl.minimum(tl.maximum(as_bits(scale) & INFINITY_BITS, 1 << 23), 253 << 23)
    return as_float(power), scale * as_float((254 << 23) - power)


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if pointers.dtype.element_ty == tl.bfloat16:  # The interpreter's own cast loses subnormals.
        words = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask, 0)
        values = as_float(words.to(tl.int32) << 16)
    else:
        values = tl.load(pointers, mask, 0.0).to(tl.float32)
    return values


@triton.jit
def bfloat16_bits(values: tl.tensor) -> tl.tensor:
    """Returns bfloat16 bits, rounded to nearest even, unlike the interpreter's own cast."""
    bits = as_bits(values)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return tl.where(values == values, rounded, NAN_BITS >> 16).to(tl.int16)


@triton.jit
def as_bf16(bits: tl.tensor) -> tl.tensor:
    """Reads bits as bfloat16. The interpreter cannot compute in bfloat16, so it gets float32."""
    if INTERPRETED:
        values = as_float(bits.to(tl.int32) << 16)
    else:
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def to_bf16(values: tl.tensor) -> tl.tensor:
    return as_bf16(bfloat16_bits(values)) if INTERPRETED else values.to(tl.bfloat16)


@triton.jit
def store_floats(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        tl.store(pointers.to(tl.pointer_type(tl.int16)), bfloat16_bits(values), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)


@triton.jit
def assert_element(FORMAT: tl.constexpr) -> None:
    """Refuses an element whose sign, width or special codes the kernels would get wrong."""
    ELEMENT: tl.constexpr = FORMAT.element
    if ELEMENT.is_integer:
        tl.static_assert(ELEMENT.bits == 4 or ELEMENT.bits == 8, "needs 4 or 8 bits")
        tl.static_assert(ELEMENT.mantissa_bits == ELEMENT.bits - 2, "needs integers within 2")
    elif ELEMENT.bits == 8:
        tl.static_assert(ELEMENT.mantissa_bits == 3 - ELEMENT.has_infinity, "needs E4M3 or E5M2")
        tl.static_assert(
            ELEMENT.largest == (57344 if ELEMENT.has_infinity else 448), "needs OCP FP8"
        )
    else:
        tl.static_assert(ELEMENT.bits == 4 or ELEMENT.bits == 6, "needs 4, 6 or 8 bits")
        # The largest code must be finite, with every exponent and mantissa bit set.
        EXPONENTS: tl.constexpr = 1 << (ELEMENT.bits - 1 - ELEMENT.mantissa_bits)
        TOP: tl.constexpr = 2.0 ** (ELEMENT.min_exponent + EXPONENTS - 2)
        tl.static_assert(ELEMENT.largest == (2 - 0.5**ELEMENT.mantissa_bits) * TOP, "needs no NaN")


@triton.jit
def to_codes(values: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Encodes float32 values as int32 codes. Rounds to nearest, ties to even, and saturates."""
    SMALLEST_NORMAL: tl.constexpr = (ELEMENT.min_exponent + 127) << 23
    DROPPED_BITS: tl.constexpr = 23 - ELEMENT.mantissa_bits
    magnitude = tl.minimum(tl.abs(values), ELEMENT.largest)
    binade = tl.maximum(as_bits(magnitude) & INFINITY_BITS, SMALLEST_NORMAL)
    # One ulp of `anchor` is the element's step in this binade, so the addition does the rounding.
    anchor = binade + (DROPPED_BITS << 23)
    steps = as_bits(magnitude + as_float(anchor)) - anchor
    negative = as_bits(values) >> 31
    if ELEMENT.is_integer:
        codes = ((steps ^ negative) - negative) & ((1 << ELEMENT.bits) - 1)
    else:
        codes = steps + ((binade - SMALLEST_NORMAL) >> DROPPED_BITS)
        codes |= negative & (1 << (ELEMENT.bits - 1))
    return codes


@triton.jit
def with_specials(
    bits: tl.tensor, magnitude: tl.tensor, SHIFT: tl.constexpr, ELEMENT: tl.constexpr
) -> tl.tensor:
    """Sets FP8's NaNs and infinities in `bits`, which are float32 bits shifted right by SHIFT."""
    if ELEMENT.has_infinity:
        special = tl.where(magnitude == 0x7C, INFINITY_BITS >> SHIFT, NAN_BITS >> SHIFT)
        bits = tl.where(magnitude >= 0x7C, special, bits)
    elif ELEMENT.bits == 8:
        bits = tl.where(magnitude == 0x7F, NAN_BITS >> SHIFT, bits)
    return bits


@triton.jit
def from_codes(codes: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Decodes int32 codes to float32 values."""
    STEP: tl.constexpr = 2.0 ** (ELEMENT.min_exponent - ELEMENT.mantissa_bits)
    if ELEMENT.is_integer:
        values = (codes << (32 - ELEMENT.bits) >> (32 - ELEMENT.bits)).to(tl.float32) * STEP
    else:
        magnitude = codes & ((1 << (ELEMENT.bits - 1)) - 1)
        subnormal = as_bits(magnitude.to(tl.float32) * STEP)
        normal = (magnitude << (23 - ELEMENT.mantissa_bits)) + ((ELEMENT.min_exponent + 126) << 23)
        bits = tl.where(magnitude < (1 << ELEMENT.mantissa_bits), subnormal, normal)
        bits = with_specials(bits, magnitude, 0, ELEMENT)
        values = as_float(bits | (codes >> (ELEMENT.bits - 1) << 31))
    return values


@triton.jit
def scale_values(scales: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.scale == "e8m0":
        bits = tl.maximum(scales.to(tl.int32) << 23, 1 << 22)
        values = as_float(tl.where(bits == INFINITY_BITS, NAN_BITS, bits))
    elif FORMAT.scale == "e4m3":
        values = from_codes(scales.to(tl.int32), E4M3)
    else:
        values = scales
    return values


@triton.jit
def load_codes(stream: tl.tensor, at: tl.tensor, mask: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Loads int32 codes from the public bit stream, in order along new last axes.

    `at` counts the smallest units of whole bytes: one 8-bit code, two of 4 bits or four of 6.
    """
    if BITS == 6:
        word = tl.load(stream + 3 * at, mask, 0).to(tl.int32)
        word |= tl.load(stream + 3 * at + 1, mask, 0).to(tl.int32) << 8
        word |= tl.load(stream + 3 * at + 2, mask, 0).to(tl.int32) << 16
        pairs = tl.join(word, word >> 12)
        codes = tl.join(pairs, pairs >> 6) & 63
    else:
        codes = tl.load(stream + at, mask, 0).to(tl.int32)
        if BITS == 4:
            codes = tl.join(codes & 15, codes >> 4)
    return codes
