"""Decodes MXFP4 fragments and MXFP6 pairs (orders.py), straight into the MMA's registers.

`prmt` looks up four magnitudes at once in a table of eight bytes. Each PTX routine maps words to
words, one element at a time, so it does not matter how Triton spreads them over threads.

Triton keeps the result out of shared memory only if it derives from loads and constant tensors
alone, through elementwise operations and views. So the PTX paths use no `tl.arange` and no scalar.
"""

import triton
import triton.language as tl

from .numbers import as_bf16, as_bits, power_of_two, to_bf16

# In: the words of an even and an odd pair, their two scale bytes, and the row's two tables for a
# scale byte of 0. Out: E4M3 for 16 columns apart, in the first block and then in the second.
_TO_E4M3 = tl.constexpr(
    """{
.reg .b32 scale, low0, high0, low1, high1, codes, signs, even0, even1, odd0, odd1;
prmt.b32 scale, $6, 0, $9;
mad.lo.u32 low0, scale, 0x08080800, $7;
mad.lo.u32 high0, scale, 0x08080808, $8;
add.u32 scale, $9, 1;
prmt.b32 scale, $6, 0, scale;
mad.lo.u32 low1, scale, 0x08080800, $7;
mad.lo.u32 high1, scale, 0x08080808, $8;"""
    + "".join(
        f"""
and.b32 codes, {word}, 0x77777777;
prmt.b32 {pair}0, low0, high0, codes;
lop3.b32 {pair}0, {pair}0, {word}, 0x80808080, 0xF8;
shr.u32 codes, codes, 16;
prmt.b32 {pair}1, low1, high1, codes;
shl.b32 signs, {word}, 4;
lop3.b32 {pair}1, {pair}1, signs, 0x80808080, 0xF8;"""
        for word, pair in (("$4", "even"), ("$5", "odd"))
    )
    + """
prmt.b32 $0, even0, odd0, 0x5410;
prmt.b32 $1, even0, odd0, 0x7632;
prmt.b32 $2, even1, odd1, 0x5410;
prmt.b32 $3, even1, odd1, 0x7632;
}"""
)

# Packs the bytes that start at bits $5 to $8 of the words $1 to $4, whichever four Triton groups.
# Each bit of a register's number moves along one axis of a tensor, so bits 0, 8, 16 and 24 in that
# order come from one word. ptxas then emits no instruction. tests/gpu checks both on compiled code.
_TO_BYTES = tl.constexpr(
    "{\n.reg .b32 word, turn, byte;\n.reg .pred whole;\nmov.b32 word, 0;\nsetp.eq.u32 whole, $5, 0;"
    + "".join(
        f"""
sub.u32 turn, ${5 + i}, {8 * i};
setp.eq.and.u32 whole, turn, 0, whole;
shf.r.wrap.b32 byte, ${1 + i}, ${1 + i}, turn;
lop3.b32 word, word, byte, {0xFF << 8 * i:#x}, 0xF8;"""
        for i in range(4)
    )
    + "\nselp.b32 $0, $1, word, whole;\n}"
)

# Converts the E8M0 bytes that $2 selects to two bfloat16s. Byte 0 is a subnormal.
_TO_SCALES = tl.constexpr("""{
.reg .b32 scales, least;
mov.b32 least, 0x00400040;
prmt.b32 scales, $1, 0, $2;
shl.b32 scales, scales, 7;
max.bf16x2 $0, scales, least;
}""")

# In: a word, its two scales, and the first halves of the tables of high and of low bytes.
# Out: the word's eight weights.
_TO_BFLOAT16 = tl.constexpr(
    """{
.reg .b32 codes, signs, high, low, scale, zero, pair0, pair1, pair2, pair3;
.reg .b16 scale0, scale1;
mov.b32 zero, 0;
mov.b32 {scale0, scale1}, $9;
and.b32 codes, $8, 0x77777777;
mov.b32 signs, $8;"""
    + """
shr.u32 codes, codes, 16;
shl.b32 signs, signs, 4;""".join(
        f"""
prmt.b32 high, $10, 0x40404040, codes;
prmt.b32 low, $11, 0xC0804000, codes;
lop3.b32 high, high, signs, 0x80808080, 0xF8;
prmt.b32 pair{2 * block}, low, high, 0x5140;
prmt.b32 pair{2 * block + 1}, low, high, 0x7362;
mov.b32 scale, {{scale{block}, scale{block}}};
fma.rn.bf16x2 pair{2 * block}, pair{2 * block}, scale, zero;
fma.rn.bf16x2 pair{2 * block + 1}, pair{2 * block + 1}, scale, zero;"""
        for block in range(2)
    )
    + "".join(f"\nmov.b32 {{${2 * i}, ${2 * i + 1}}}, pair{i};" for i in range(4))
    + "\n}"
)

# LLVM would otherwise redo the work on a word for each of its halves.
_TO_HALVES = tl.constexpr("{mov.b32 {$0, $1}, $2;}")


@triton.jit
def _join4(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """Stacks four tensors in order, along two new axes of two."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def _in_order(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Orders by column. The axes are: row, 64 columns, RUN of 16, 16 of the 64, and column."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.numel // ROWS
    runs = tl.reshape(values, [ROWS, COLUMNS // 64, 16 // RUN, 4, RUN])
    return tl.reshape(tl.permute(runs, [0, 1, 3, 2, 4]), [ROWS, COLUMNS])


@triton.jit
def _fields(words: tl.tensor, place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the magnitude of a word's weight number `place`, and its sign as bit 7."""
    return words >> 4 * place & 7, words << place // 4 * 4 >> place % 4 * 8 & 128


@triton.jit
def _magnitudes_and_signs(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns both as [rows, blocks, 32], with the sign in bit 7."""
    place = tl.arange(0, 8)[None, None, :]
    magnitudes, signs = _fields(words[:, :, None], place)
    codes = _in_order(magnitudes | signs, 2)
    codes = tl.reshape(codes, [words.shape[0], words.shape[1] // 4, 32])
    return codes & 7, codes & 128


@triton.jit
def block_to_e4m3(words: tl.tensor, half: tl.tensor) -> tl.tensor:
    """Returns the first or the second block of eight words, unscaled but for a factor of 1 / 64."""
    magnitudes, signs = _fields(words[:, :, None], 4 * half + tl.arange(0, 4)[None, None, :])
    pairs = tl.reshape((magnitudes << 2 | signs).to(tl.uint8), [words.shape[0], 8, 2, 2])
    return tl.reshape(tl.permute(pairs, [0, 2, 1, 3]), [words.shape[0], 32])


@triton.jit
def _table_at_zero(least: tl.tensor, TABLE: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Returns TABLE - least * STEP. It wraps around, and adding scale * STEP wraps it back."""
    return tl.add(tl.mul(least, -STEP, sanitize_overflow=False), TABLE, sanitize_overflow=False)


@triton.jit
def to_scaled_e4m3(
    words: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, USE_PTX: tl.constexpr
) -> tl.tensor:
    """Returns 128 weights of each row as E4M3 bytes, divided by the row's scale.

    With d from 0 to 11, the bytes 0 and (8, 16, 20, 24, 28, 32, 36) + 8d are E2M1's magnitudes
    times 2^(d - 5). Any other d spoils the table, except for its 0.
    """
    ROWS: tl.constexpr = words.shape[0]
    least = (as_bits(row_scales) >> 23) - 5  # The scale byte whose d is 0.
    if USE_PTX:
        low = _table_at_zero(least, 0x14100800, 0x08080800)[:, None, None]
        high = _table_at_zero(least, 0x24201C18, 0x08080808)[:, None, None]
        even, odd = tl.split(tl.reshape(words, [ROWS, 2, 4, 2]))
        selectors = tl.join(tl.full([ROWS], 0x4440, tl.int32), tl.full([ROWS], 0x4442, tl.int32))
        inputs = even, odd, scales[:, None, None], low, high, selectors[:, :, None]
        a, b, c, d = tl.inline_asm_elementwise(
            _TO_E4M3, "=r,=r,=r,=r,r,r,r,r,r,r", inputs, (tl.int32,) * 4, is_pure=True, pack=1
        )
        quads = _join4(a, b, c, d)
        zero = tl.zeros_like(quads)
        shifts = _join4(zero, zero + 8, zero + 16, zero + 24)
        copies = _join4(quads, quads, quads, quads)
        values = tl.inline_asm_elementwise(
            _TO_BYTES, "=r,r,r,r,r,r,r,r,r", [copies, shifts], tl.uint8, is_pure=True, pack=4
        )
        values = _in_order(values, 4)
    else:
        magnitudes, signs = _magnitudes_and_signs(words)
        d = (scales[:, None] >> 8 * tl.arange(0, 4)[None, :] & 255) - least[:, None]
        table = tl.where(magnitudes == 1, 8, 8 + 4 * magnitudes) + 8 * d[:, :, None]
        values = (tl.where(magnitudes == 0, 0, table) | signs).to(tl.uint8)
        values = tl.reshape(values, [ROWS, 128])
    return values


@triton.jit
def to_bfloat16(
    words: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, USE_PTX: tl.constexpr
) -> tl.tensor:
    """Returns 64 or 128 scaled weights of each row. `scales` has their bytes from its low end.

    The scale byte 255 acts as an infinity. The caller must make NaN of such a row's results.
    """
    ROWS: tl.constexpr = words.shape[0]
    CHUNKS: tl.constexpr = words.shape[1] // 8
    if USE_PTX:
        zero = tl.zeros_like(scales)
        selectors = tl.join(zero + 0x4140, zero + 0x4342) if CHUNKS == 2 else zero[:, None] + 0x4140
        pairs = tl.inline_asm_elementwise(
            _TO_SCALES, "=r,r,r", [scales[:, None], selectors], tl.int32, is_pure=True, pack=1
        )
        words = tl.reshape(words, [ROWS, CHUNKS, 8])
        # ptxas would move a constant table into a register before every `prmt`, so the tables
        # include a zero that it cannot know: the last bit of the row's scale.
        unknown = (as_bits(row_scales) & 1)[:, None, None]
        v = tl.inline_asm_elementwise(
            _TO_BFLOAT16,
            "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r",
            [words, pairs[:, :, None], unknown + 0x3F3F3F00, unknown + (0xC0800000 - (1 << 32))],
            (tl.int16,) * 8,
            is_pure=True,
            pack=1,
        )
        bits = tl.join(_join4(v[0], v[2], v[4], v[6]), _join4(v[1], v[3], v[5], v[7]))
        values = as_bf16(_in_order(bits, 2))
    else:
        magnitudes, signs = _magnitudes_and_signs(words)
        elements = as_bf16(magnitudes << 6 | signs << 8).to(tl.float32) * 2.0**126
        scales = power_of_two(
            (scales[:, None] >> 8 * tl.arange(0, 2 * CHUNKS)[None, :] & 255) - 127
        )
        values = tl.reshape(to_bf16(elements * scales[:, :, None]), [ROWS, 64 * CHUNKS])
    return values


@triton.jit
def pairs_to_bfloat16(
    words: tl.tensor, tops: tl.tensor, MANTISSA_BITS: tl.constexpr, USE_PTX: tl.constexpr
) -> tl.tensor:
    """Returns 6-bit elements in order as bfloat16 bits, whose exponent bias is still their own."""
    tl.static_assert(MANTISSA_BITS == 2 or MANTISSA_BITS == 3, "needs E3M2 or E2M3")
    LOWEST: tl.constexpr = 7 - MANTISSA_BITS
    words, tops = words.to(tl.uint32), tops.to(tl.uint32)
    tops = ((tops | tops << 8) & 0x00FF00FF) * 0x101  # Each byte now fills a half.
    evens: tl.tuple = ()
    odds: tl.tuple = ()
    for i in tl.static_range(4):
        lows = words << (LOWEST - 4 * i) if i < 2 else words >> (4 * i - LOWEST)
        highs = tops << (2 * i if MANTISSA_BITS == 3 else i + (i & 2))
        pair = lows & (0x000F000F << LOWEST) | highs & (0x80008000 | 0x00100010 << LOWEST)
        if USE_PTX:
            even, odd = tl.inline_asm_elementwise(
                _TO_HALVES, "=h,=h,r", [pair], (tl.uint16, tl.uint16), is_pure=True, pack=1
            )
        else:
            even, odd = pair.to(tl.uint16), (pair >> 16).to(tl.uint16)
        evens += (even,)
        odds += (odd,)
    return _in_order(tl.join(_join4(*evens), _join4(*odds)), 2)
