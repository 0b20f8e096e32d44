"""Loads an operand's tile for one step of the main loop.

`rows` holds a pointer to each row, `k` is the step's first column, and `k_end` is K. Triton
prefetches only loads of four bytes or more, so byte scales come four to a word where they can.
"""

import triton
import triton.language as tl


@triton.jit
def step_column(counter: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Hides the loop's counter from LLVM, which would widen it and its comparisons to 64 bits."""
    if PLAN.use_ptx:
        counter = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [counter], tl.int32, True, 1)
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    return tl.multiple_of(counter, BLOCK_K)


@triton.jit
def load_columns(
    rows: tl.tensor,
    first: tl.tensor,
    COUNT: tl.constexpr,
    end: tl.tensor,
    EVEN_K: tl.constexpr,
    live: tl.tensor = None,
) -> tl.tensor:
    """Loads [rows, COUNT] from column `first`. Columns from `end` on are zero, as are dead rows."""
    at = tl.multiple_of(first, COUNT) + tl.arange(0, COUNT)[None, :]
    mask = tl.full([1, 1], True, tl.int1) if live is None else live[:, None]
    return tl.load(rows[:, None] + at, mask if EVEN_K else mask & (at < end), 0.0)


@triton.jit
def load_packed(
    rows: tl.tensor,
    k: tl.tensor,
    k_end: tl.tensor,
    COUNT: tl.constexpr,
    FORMAT: tl.constexpr,
    PLAN: tl.constexpr,
    live: tl.tensor = None,
) -> tl.tensor:
    """Loads the bytes of COUNT 4-bit or 8-bit codes, or the low nibbles of reordered 6-bit codes.

    Nibbles are loaded up to the end of the last block, whose padding may hold any finite value.
    """
    if FORMAT.element.bits == 8:
        packed = load_columns(rows, k, COUNT, k_end, PLAN.even_k, live)
    else:
        end = (k_end + (FORMAT.block - 1)) // FORMAT.block * (FORMAT.block // 2)
        packed = load_columns(rows, k >> 1, COUNT // 2, end, PLAN.even_k, live)
    return packed


@triton.jit
def load_in_slab(
    rows: tl.tensor, stride: tl.tensor, k: tl.tensor, COUNT: tl.constexpr, PER_ITEM: tl.constexpr
) -> tl.tensor:
    """Loads COUNT columns from k, where each item that `rows` points to holds PER_ITEM."""
    ITEMS: tl.constexpr = COUNT // PER_ITEM
    first = (k.to(tl.uint32) >> 7).to(tl.int32) * stride
    if COUNT < 128:
        first += (k & 127) // PER_ITEM
    first = tl.multiple_of(first, 128 // rows.dtype.element_ty.primitive_bitwidth)  # 16 bytes
    return tl.load(rows[:, None] + (first + tl.arange(0, ITEMS)[None, :]))


@triton.jit
def load_nibbles(
    w: tl.tuple, k: tl.tensor, k_end: tl.tensor, COUNT: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Loads the bytes of COUNT 4-bit weights."""
    W: tl.constexpr = PLAN.w_format
    if PLAN.slabs:
        packed = load_in_slab(w[0], w[3], k, COUNT, 2)
    else:
        packed = load_packed(w[0], k, k_end, COUNT, W, PLAN)
    return packed


@triton.jit
def load_words(w: tl.tuple, k: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Loads the words of COUNT codes, as fragments or as pairs, which are always in slabs."""
    return load_in_slab(w[0], w[3], k, COUNT, 8)


@triton.jit
def load_row_scales(rows: tl.tensor, stride: tl.tensor, k_end: tl.tensor) -> tl.tensor:
    """Loads the float32 that follows each row's scales, where the codes are in fragment order."""
    return tl.load(rows + tl.cdiv(k_end, 128) * stride).to(tl.float32, bitcast=True)


@triton.jit
def load_scale(
    rows: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    k_end: tl.tensor,
    SPAN: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Loads each row's scale, or word of scales, for SPAN columns. Past K, it is the last one."""
    if PLAN.tile.block_k > SPAN and not PLAN.even_k:
        k = tl.minimum(k, k_end - 1)
    return tl.load(rows + (k.to(tl.uint32) // SPAN).to(tl.int32) * stride)


@triton.jit
def load_scale_word(
    rows: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    k_end: tl.tensor,
    FORMAT: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Loads up to four byte scales of each row, with that of column k in the low byte."""
    word = load_scale(rows, stride, k, k_end, 4 * FORMAT.block, PLAN)
    if PLAN.tile.block_k < 4 * FORMAT.block:
        word >>= k // FORMAT.block % 4 * 8
    return word


@triton.jit
def load_scales(
    rows: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    k_end: tl.tensor,
    FORMAT: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Loads the stored scales [rows, blocks] of a step. Blocks past K get some scale of the row."""
    BLOCKS: tl.constexpr = PLAN.tile.block_k // FORMAT.block
    if rows.dtype.element_ty == tl.int32:
        words = load_scale_word(rows, stride, k, k_end, FORMAT, PLAN)
        if BLOCKS == 8:
            more = load_scale_word(rows, stride, k + 4 * FORMAT.block, k_end, FORMAT, PLAN)
            words = tl.join(words, more)
        if BLOCKS > 2:
            words = tl.join(words, words >> 16)
        scales = tl.reshape(tl.join(words, words >> 8), [rows.shape[0], BLOCKS]).to(tl.uint8)
    else:
        block = k // FORMAT.block + tl.arange(0, BLOCKS)[None, :]
        if not PLAN.even_k:
            block = tl.minimum(block, (k_end - 1) // FORMAT.block)
        scales = tl.load(rows[:, None] + block * stride)
    return scales
