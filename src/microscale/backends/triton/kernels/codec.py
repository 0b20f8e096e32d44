"""The quantize and dequantize kernels. Every step matches numerics/, bit for bit.

A program handles a tile of COUNT blocks, one in each tile row. The blocks are consecutive in the
tensor, except with 2D blocks such as 128 by 128, where the tile is one 2D block.
"""

import triton
import triton.language as tl

from .numbers import (
    E4M3,
    INFINITY_BITS,
    NAN_BITS,
    as_bits,
    as_float,
    assert_element,
    from_codes,
    load_codes,
    load_floats,
    power_of_two,
    scale_values,
    store_floats,
    to_codes,
)


@triton.jit
def _locate(
    total_rows: tl.tensor,
    height: tl.tensor,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each block's flat row, index in that row, scale index, and in-bounds mask."""
    assert_element(FORMAT)
    tl.static_assert(FORMAT.block_rows == 1 or FORMAT.scale == "float32", "2D blocks need float32")
    program = tl.program_id(0).to(tl.int64)
    if FORMAT.block_rows == 1:
        scale = program * COUNT + tl.arange(0, COUNT)
        row, block = scale // BLOCKS, scale % BLOCKS
        valid = row < total_rows
    else:
        band, bands = program // BLOCKS, (height + COUNT - 1) // COUNT
        within = band % bands * COUNT + tl.arange(0, COUNT)
        scale = program + tl.zeros([COUNT], tl.int64)
        row, block = band // bands * height + within, scale % BLOCKS
        valid = within < height
    return row[:, None], block[:, None], scale[:, None], valid[:, None]


@triton.jit
def _load_blocks(
    x: tl.tensor,
    row: tl.tensor,
    block: tl.tensor,
    valid: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each block's values, amax and whether it is finite. Non-finite blocks are zeroed."""
    k = block * FORMAT.block + tl.arange(0, FORMAT.block)[None, :]
    mask = valid if COLUMNS % FORMAT.block == 0 else valid & (k < COLUMNS)
    values = load_floats(x + row * row_stride + k * column_stride, mask)
    amax = tl.max(as_bits(values) & 0x7FFFFFFF, 1, keep_dims=True)  # As bits, NaN is largest.
    if FORMAT.block_rows > 1:
        amax = tl.maximum(amax, tl.max(amax, 0, keep_dims=True))
    finite = amax < INFINITY_BITS
    return tl.where(finite, values, 0.0), as_float(tl.where(finite, amax, 0)), finite


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    return tl.math.div_rn(a, b)  # Triton's `/` is not correctly rounded.


@triton.jit
def _unscale(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(scale != 0, _divide(values, scale), values * 0.0)


@triton.jit
def _clamp(exponent: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(exponent, -127), 127 - ELEMENT.emax)


@triton.jit
def _rule_exponent(amax: tl.tensor, ELEMENT: tl.constexpr, RULE: tl.constexpr) -> tl.tensor:
    # Each rule adds an offset to the fraction, which carries exactly when the rule rounds up.
    tiny = as_bits(amax) < (1 << 23)
    bits = tl.where(tiny, as_bits(amax * 2.0**24), as_bits(amax))
    fraction = bits & 0x7FFFFF
    if RULE == "ceil":
        fraction += 0x7FFFFF
    elif RULE == "even":
        fraction += 1 << (22 - ELEMENT.mantissa_bits)
    elif RULE == "rceil":
        fraction += 0x7FFFFF - (as_bits(tl.full([1, 1], ELEMENT.largest, tl.float32)) & 0x7FFFFF)
    exponent = (bits >> 23) + (fraction >> 23) - tl.where(tiny, 127 + 24, 127)
    return _clamp(exponent - ELEMENT.emax, ELEMENT)


@triton.jit
def _squared_error(scaled: tl.tensor, unit: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    ELEMENT: tl.constexpr = FORMAT.element
    error = (scaled - from_codes(to_codes(scaled, ELEMENT), ELEMENT)) * unit
    squares = error * error
    tl.static_assert(FORMAT.block == 16 or FORMAT.block == 32, "search needs blocks of 16 or 32")
    for _ in tl.static_range(5 if FORMAT.block == 32 else 4):  # Sum in the reference's order.
        squares = tl.sum(tl.reshape(squares, [squares.shape[0], 2, squares.shape[1] // 2]), 1)
    return squares


@triton.jit
def _best_neighbour(values: tl.tensor, floor: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    ELEMENT: tl.constexpr = FORMAT.element
    best = floor
    least = _squared_error(values * power_of_two(-floor), power_of_two(floor * 0), FORMAT)
    for side in tl.static_range(2):
        candidate = _clamp(floor + (1 - 2 * side), ELEMENT)
        error = _squared_error(
            values * power_of_two(-candidate), power_of_two(candidate - floor), FORMAT
        )
        best = tl.where(error < least, candidate, best)
        least = tl.minimum(error, least)
    return best


@triton.jit
def _e4m3_error(
    values: tl.tensor, code: tl.tensor, global_scale: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    scale = from_codes(code, E4M3)
    error = _squared_error(_unscale(values, scale * global_scale), scale, FORMAT)
    return tl.where(scale * global_scale != 0, error, float("inf"))


@triton.jit
def _store_codes(to: tl.tensor, codes: tl.tensor, valid: tl.tensor, BITS: tl.constexpr) -> None:
    COUNT: tl.constexpr = codes.shape[0]
    BLOCK: tl.constexpr = codes.shape[1]
    if BITS == 8:
        tl.store(to + tl.arange(0, BLOCK)[None, :], codes.to(tl.uint8), valid)
    else:
        even, odd = tl.split(tl.reshape(codes, [COUNT, BLOCK // 2, 2]))
        pairs = even | odd << BITS
        if BITS == 4:
            tl.store(to + tl.arange(0, BLOCK // 2)[None, :], pairs.to(tl.uint8), valid)
        else:
            first, second = tl.split(tl.reshape(pairs, [COUNT, BLOCK // 4, 2]))
            words, pointers = first | second << 12, to + 3 * tl.arange(0, BLOCK // 4)[None, :]
            for byte in tl.static_range(3):
                tl.store(pointers + byte, (words >> 8 * byte).to(tl.uint8), valid)


@triton.jit(do_not_specialize=["total_rows", "height"])
def matrix_amax_kernel(
    x: tl.tensor,
    amax_bits: tl.tensor,
    total_rows: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    """Accumulates each matrix's amax over its finite blocks into `amax_bits`, as int32 bits."""
    BLOCKS: tl.constexpr = (COLUMNS + FORMAT.block - 1) // FORMAT.block
    row, block, _, valid = _locate(total_rows, height, BLOCKS, FORMAT, COUNT)
    _, amax, _ = _load_blocks(x, row, block, valid, row_stride, column_stride, COLUMNS, FORMAT)
    # Most blocks here belong to one matrix, so reduce the first matrix's blocks and update its amax
    # with one atomic. Blocks of later matrices each issue their own atomic.
    matrix, bits = row // height, as_bits(amax)
    first = tl.min(matrix)
    tl.atomic_max(amax_bits + first, tl.max(tl.where(matrix == first, bits, 0)), sem="relaxed")
    tl.atomic_max(amax_bits + matrix, bits, valid & (matrix != first), sem="relaxed")


@triton.jit(do_not_specialize=["total_rows", "height"])
def quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    total_rows: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = FORMAT.element
    BLOCKS: tl.constexpr = (COLUMNS + FORMAT.block - 1) // FORMAT.block
    row, block, scale_index, valid = _locate(total_rows, height, BLOCKS, FORMAT, COUNT)
    values, amax, finite = _load_blocks(
        x, row, block, valid, row_stride, column_stride, COLUMNS, FORMAT
    )

    if FORMAT.scale == "e8m0":
        exponent = _rule_exponent(amax, ELEMENT, RULE)
        if RULE == "search":
            exponent = _best_neighbour(values, exponent, FORMAT)
        elements = values * power_of_two(-exponent)
        stored = tl.where(finite, exponent + 127, 255).to(tl.uint8)
    elif FORMAT.scale == "e4m3":
        global_scale = tl.load(global_scales + row // height, valid, 1.0)
        code = to_codes(_divide(amax, global_scale * ELEMENT.largest), E4M3)
        if RULE == "search":
            for_four = to_codes(_divide(amax, global_scale * 4.0), E4M3)
            error = _e4m3_error(values, for_four, global_scale, FORMAT)
            better = error < _e4m3_error(values, code, global_scale, FORMAT)
            code = tl.where(better, for_four, code)
        elements = _unscale(values, from_codes(code, E4M3) * global_scale)
        stored = tl.where(finite, code, 0x7F).to(tl.uint8)
    else:
        if RULE == "amax":  # The clamp matches the one in numerics/scales.py.
            quotient = _divide(amax, tl.full([1, 1], ELEMENT.largest, tl.float32))
            scale = as_float(tl.minimum(tl.maximum(as_bits(quotient), 1 << 22), 0x7F010203))
        else:
            scale = power_of_two(_rule_exponent(amax, ELEMENT, RULE))
        elements = _divide(values, scale)
        stored = as_float(tl.where(finite, as_bits(scale), NAN_BITS))

    writes_scale = valid if FORMAT.block_rows == 1 else tl.arange(0, COUNT)[:, None] == 0
    tl.store(scales + scale_index, stored, writes_scale)
    to = codes + (row * BLOCKS + block) * (FORMAT.block * ELEMENT.bits // 8)
    _store_codes(to, to_codes(elements, ELEMENT), valid, ELEMENT.bits)


@triton.jit(do_not_specialize=["total_rows", "height", "rows_per_global_scale"])
def dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    out: tl.tensor,
    total_rows: tl.tensor,
    height: tl.tensor,
    rows_per_global_scale: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = FORMAT.element
    BLOCKS: tl.constexpr = (COLUMNS + FORMAT.block - 1) // FORMAT.block
    row, block, scale_index, valid = _locate(total_rows, height, BLOCKS, FORMAT, COUNT)
    within = tl.arange(0, FORMAT.block)[None, :]
    start = codes + (row * BLOCKS + block) * (FORMAT.block * ELEMENT.bits // 8)
    values = from_codes(load_codes(start, within, valid, ELEMENT.bits), ELEMENT)
    values *= scale_values(tl.load(scales + scale_index, valid, 0), FORMAT)
    if FORMAT.scale == "e4m3":
        values *= tl.load(global_scales + row // rows_per_global_scale, valid, 1.0)
    k = block * FORMAT.block + within
    mask = valid if COLUMNS % FORMAT.block == 0 else valid & (k < COLUMNS)
    store_floats(out + row * COLUMNS + k, values, mask)
