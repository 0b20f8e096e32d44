"""The quantize and dequantize kernels. Every step matches numerics/, bit for bit.

A program handles a tile of COUNT blocks, one in each tile row. The blocks are consecutive in the
tensor, except with 2D blocks such as 128 by 128, where the tile is one 2D block.

NVFP4's kernels get `matrix_tiles`, the tiles in a matrix, so that a tile finds its global scale
once. It is None if a tile may span two matrices, and each block then takes a 64-bit division.
"""

import triton
import triton.language as tl

from .numbers import (
    E4M3,
    INFINITY_BITS,
    INTERPRETED,
    NAN_BITS,
    as_bits,
    as_float,
    assert_element,
    from_codes,
    load_codes,
    load_floats,
    power_of_two,
    scale_values,
    split_scale,
    store_floats,
    to_codes,
)


@triton.jit
def _locate(
    tile: tl.tensor,
    total_rows: tl.tensor,
    height: tl.tensor,
    BLOCKS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each block's flat row, index in that row, scale index, and in-bounds mask."""
    assert_element(FORMAT)
    tl.static_assert(FORMAT.block_rows == 1 or FORMAT.scale == "float32", "2D blocks need float32")
    tile = tile.to(tl.int64)
    if FORMAT.block_rows == 1:
        scale = tile * COUNT + tl.arange(0, COUNT)
        row, block = scale // BLOCKS, scale % BLOCKS
        valid = row < total_rows
    else:
        band, bands = tile // BLOCKS, (height + COUNT - 1) // COUNT
        within = band % bands * COUNT + tl.arange(0, COUNT)
        scale = tile + tl.zeros([COUNT], tl.int64)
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
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns each block's values, amax and whether it is finite. Non-finite blocks are zeroed.

    A thread takes some of each of a block's PARTS, so that fewer threads repeat a block's work.
    """
    RUN: tl.constexpr = FORMAT.block // PARTS
    within = tl.arange(0, PARTS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    k = block[:, :, None] * FORMAT.block + within[None, :, :]
    mask = valid[:, :, None] if COLUMNS % FORMAT.block == 0 else valid[:, :, None] & (k < COLUMNS)
    values = load_floats(x + row[:, :, None] * row_stride + k * column_stride, mask)
    values = tl.reshape(values, [row.shape[0], FORMAT.block])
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
def _to_elements(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Does the work of `_unscale` with one division for each block.

    One step of refinement makes a product with the rounded reciprocal the correctly rounded
    quotient (Brisebarre, Muller and Raina, 2004). Only quotients under 2^-77 may differ, and those
    round to zero. The operands are negated so that a zero keeps its sign.
    """
    power, rest = split_scale(tl.where(scale != 0, scale, 1.0))
    unit = tl.where(scale != 0, as_float((254 << 23) - as_bits(power)), 0.0)
    negated, reciprocal = values * (unit * -1.0), _divide(tl.full([1, 1], -1, tl.float32), rest)
    quotient = negated * reciprocal
    return _fma(_fma(quotient, rest, negated), reciprocal, quotient)


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # The interpreter would round the product, which float64 holds exactly.
        return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        return tl.fma(a, tl.broadcast_to(b, a.shape), c)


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
    elif BITS == 4:
        even, odd = tl.split(tl.reshape(codes, [COUNT, BLOCK // 2, 2]))
        tl.store(to + tl.arange(0, BLOCK // 2)[None, :], (even | odd << 4).to(tl.uint8), valid)
    else:  # Sixteen codes fill three words, which neighbouring threads store.
        even, odd = tl.split(tl.reshape(codes, [COUNT, BLOCK // 2, 2]))
        even, odd = tl.split(tl.reshape(even | odd << 6, [COUNT, BLOCK // 4, 2]))
        even, odd = tl.split(tl.reshape(even | odd << 12, [COUNT, BLOCK // 16, 2, 2]))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        words = tl.join(tl.join(a | b << 24, c >> 16 | d << 8), tl.join(b >> 8 | c << 16, d))
        slot = tl.arange(0, BLOCK // 4)[None, :]
        pointers = to.to(tl.pointer_type(tl.int32)) + slot - slot // 4
        tl.store(pointers, tl.reshape(words, [COUNT, BLOCK // 4]), valid & (slot % 4 < 3))


@triton.jit(do_not_specialize=["total_rows", "height", "matrix_tiles"])
def matrix_amax_kernel(
    x: tl.tensor,
    amax_bits: tl.tensor,
    total_rows: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    matrix_tiles: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Accumulates each matrix's amax over its finite blocks into `amax_bits`, as int32 bits.

    Tiles are taken last to first, so that `quantize_kernel` finds its first ones in L2.
    """
    BLOCKS: tl.constexpr = (COLUMNS + FORMAT.block - 1) // FORMAT.block
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    row, block, _, valid = _locate(tile, total_rows, height, BLOCKS, FORMAT, COUNT)
    _, amax, _ = _load_blocks(
        x, row, block, valid, row_stride, column_stride, COLUMNS, FORMAT, PARTS
    )
    bits = as_bits(amax)
    if matrix_tiles is not None:
        tl.atomic_max(amax_bits + tile // matrix_tiles, tl.max(bits), sem="relaxed")
    else:  # The first matrix's blocks share one atomic. The others each have their own.
        matrix = row // height
        first = tl.min(matrix)
        tl.atomic_max(amax_bits + first, tl.max(tl.where(matrix == first, bits, 0)), sem="relaxed")
        tl.atomic_max(amax_bits + matrix, bits, valid & (matrix != first), sem="relaxed")


@triton.jit(do_not_specialize=["matrices"])
def global_scale_kernel(
    amax_bits: tl.tensor,
    global_scales: tl.tensor,
    matrices: tl.tensor,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Does the work of `choose_global_scale`, which would take PyTorch several launches."""
    matrix = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    bits = tl.load(amax_bits + matrix, matrix < matrices, 0)
    quotient = _divide(as_float(bits), tl.full([1], LARGEST, tl.float32))
    scale = tl.where(bits > 0, as_float(tl.maximum(as_bits(quotient), 1)), 1.0)
    tl.store(global_scales + matrix, scale, matrix < matrices)


@triton.jit(do_not_specialize=["total_rows", "height", "matrix_tiles"])
def quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    global_scales: tl.tensor,
    total_rows: tl.tensor,
    height: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    matrix_tiles: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    COUNT: tl.constexpr,
    PARTS: tl.constexpr,
    RULE: tl.constexpr,
) -> None:
    ELEMENT: tl.constexpr = FORMAT.element
    BLOCKS: tl.constexpr = (COLUMNS + FORMAT.block - 1) // FORMAT.block
    tile = tl.program_id(0)
    row, block, scale_index, valid = _locate(tile, total_rows, height, BLOCKS, FORMAT, COUNT)
    values, amax, finite = _load_blocks(
        x, row, block, valid, row_stride, column_stride, COLUMNS, FORMAT, PARTS
    )

    if FORMAT.scale == "e8m0":
        exponent = _rule_exponent(amax, ELEMENT, RULE)
        if RULE == "search":
            exponent = _best_neighbour(values, exponent, FORMAT)
        elements = values * power_of_two(-exponent)
        stored = tl.where(finite, exponent + 127, 255).to(tl.uint8)
    elif FORMAT.scale == "e4m3":
        if matrix_tiles is not None:
            global_scale = tl.load(global_scales + tile // matrix_tiles)
        else:
            global_scale = tl.load(global_scales + row // height, valid, 1.0)
        code = to_codes(_divide(amax, global_scale * ELEMENT.largest), E4M3)
        if RULE == "search":
            for_four = to_codes(_divide(amax, global_scale * 4.0), E4M3)
            error = _e4m3_error(values, for_four, global_scale, FORMAT)
            better = error < _e4m3_error(values, code, global_scale, FORMAT)
            code = tl.where(better, for_four, code)
        elements = _to_elements(values, from_codes(code, E4M3) * global_scale)
        stored = tl.where(finite, code, 0x7F).to(tl.uint8)
    else:
        if RULE == "amax":  # The clamp matches the one in numerics/scales.py.
            quotient = _divide(amax, tl.full([1, 1], ELEMENT.largest, tl.float32))
            scale = as_float(tl.minimum(tl.maximum(as_bits(quotient), 1 << 22), 0x7F010203))
            elements = _to_elements(values, scale)
        else:
            exponent = _rule_exponent(amax, ELEMENT, RULE)
            scale, elements = power_of_two(exponent), values * power_of_two(-exponent)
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
    tile = tl.program_id(0)
    row, block, scale_index, valid = _locate(tile, total_rows, height, BLOCKS, FORMAT, COUNT)
    within = tl.arange(0, FORMAT.block)[None, :]
    if ELEMENT.bits == 8:
        stored = load_codes(codes + (row * BLOCKS + block) * FORMAT.block, within, valid, 8)
    else:  # The tile's bytes are one run, and a flat load lets neighbouring threads share a sector.
        tl.static_assert(FORMAT.block_rows == 1, "2D blocks need 8 bits")
        UNITS: tl.constexpr = FORMAT.block // (2 if ELEMENT.bits == 4 else 4)
        at = tile.to(tl.int64) * (COUNT * UNITS) + tl.arange(0, COUNT * UNITS)
        stored = load_codes(
            codes, at, at < total_rows.to(tl.int64) * (BLOCKS * UNITS), ELEMENT.bits
        )
    values = from_codes(tl.reshape(stored, [COUNT, FORMAT.block]), ELEMENT)
    values *= scale_values(tl.load(scales + scale_index, valid, 0), FORMAT)
    if FORMAT.scale == "e4m3":
        values *= tl.load(global_scales + row // rows_per_global_scale, valid, 1.0)
    k = block * FORMAT.block + within
    mask = valid if COLUMNS % FORMAT.block == 0 else valid & (k < COLUMNS)
    store_floats(out + row * COLUMNS + k, values, mask)
