"""Converts E2M1 nibbles to E4M3 or bfloat16 for the tensor cores, with shifts and masks alone.

Each routine has a PTX version, in a third of the instructions. An output depends only on its own
input byte, so it does not matter which bytes Triton packs together.
"""

import triton
import triton.language as tl

_TO_E4M3 = tl.constexpr("""{
.reg .b32 bytes, magnitude, sign;
mov.b32 bytes, $2;
shl.b32 magnitude, bytes, 2;
and.b32 magnitude, magnitude, 0x1C1C1C1C;
shl.b32 sign, bytes, 4;
and.b32 sign, sign, 0x80808080;
or.b32 $0, magnitude, sign;
shr.u32 magnitude, bytes, 2;
and.b32 magnitude, magnitude, 0x1C1C1C1C;
and.b32 sign, bytes, 0x80808080;
or.b32 $1, magnitude, sign;
}""")

# Converts two packed bytes, each of which is in the high half of a 16-bit lane.
_PAIR_TO_BFLOAT16 = """
shr.u32 magnitude, {pair}, 2;
and.b32 magnitude, magnitude, 0x01C001C0;
shl.b32 sign, {pair}, 4;
and.b32 sign, sign, 0x80008000;
or.b32 {low}, magnitude, sign;
shr.u32 magnitude, {pair}, 6;
and.b32 magnitude, magnitude, 0x01C001C0;
and.b32 sign, {pair}, 0x80008000;
or.b32 {high}, magnitude, sign;"""

_TO_BFLOAT16 = tl.constexpr(
    """{
.reg .b32 first, second, magnitude, sign;
prmt.b32 first, $4, 0, 0x1404;
prmt.b32 second, $4, 0, 0x3424;"""
    + _PAIR_TO_BFLOAT16.format(pair="first", low="$0", high="$2")
    + _PAIR_TO_BFLOAT16.format(pair="second", low="$1", high="$3")
    + "\n}"
)

# In the public order, one byte fills one of the MMA's registers. A multiplication shifts it twice.
_BYTE_TO_BFLOAT16 = tl.constexpr("""{
.reg .b32 magnitudes, signs;
mad.lo.u32 magnitudes, $2, 0x00040040, 0;
mad.lo.u32 signs, $2, 0x01001000, 0;
and.b32 magnitudes, magnitudes, 0x01C001C0;
lop3.b32 magnitudes, magnitudes, signs, 0x80008000, 0xF8;
mov.b32 {$0, $1}, magnitudes;
}""")


@triton.jit
def to_e4m3(packed: tl.tensor, HALVES: tl.constexpr, USE_PTX: tl.constexpr) -> tl.tensor:
    """Returns the elements in order as E4M3 bytes, scaled by 1 / 64."""
    if USE_PTX:
        low, high = tl.inline_asm_elementwise(
            _TO_E4M3, "=r,=r,r", [packed], (tl.uint8, tl.uint8), is_pure=True, pack=4
        )
    else:
        low = (packed << 2 & 0x1C) | (packed << 4 & 0x80)
        high = (packed >> 2 & 0x1C) | (packed & 0x80)
    return interleave(low, high, HALVES)


@triton.jit
def to_bfloat16(packed: tl.tensor, HALVES: tl.constexpr, USE_PTX: tl.constexpr) -> tl.tensor:
    """Returns the elements in order as bfloat16 bits, scaled by 2^-126."""
    if USE_PTX and not HALVES:
        low, high = tl.inline_asm_elementwise(
            _BYTE_TO_BFLOAT16, "=h,=h,r", [packed.to(tl.int32)], (tl.uint16, tl.uint16), True, 1
        )
    elif USE_PTX:
        low, high = tl.inline_asm_elementwise(
            _TO_BFLOAT16, "=r,=r,=r,=r,r", [packed], (tl.uint16, tl.uint16), is_pure=True, pack=4
        )
    else:
        wide = packed.to(tl.uint16)
        low = (wide << 6 & 0x1C0) | (wide << 12 & 0x8000)
        high = (wide << 2 & 0x1C0) | (wide << 8 & 0x8000)
    return interleave(low, high, HALVES)


@triton.jit
def interleave(low: tl.tensor, high: tl.tensor, HALVES: tl.constexpr) -> tl.tensor:
    """Merges low and high nibbles in order of k. HALVES means that order of orders.py."""
    ROWS: tl.constexpr = low.shape[0]
    BYTES: tl.constexpr = low.shape[1]
    both = tl.join(low, high)
    if HALVES:
        both = tl.permute(tl.reshape(both, [ROWS, BYTES // 16, 16, 2]), [0, 1, 3, 2])
    return tl.reshape(both, [ROWS, 2 * BYTES])
