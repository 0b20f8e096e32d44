"""The GPU GEMM's inner loop for MXFP4 or any other weights, on bfloat16 tensor cores.

It takes bfloat16, float16 or float32 activations. Quantized activations that no loop in
quantized_mainloops.py handles are dequantized first, and also run here.

No operand is rounded. An element times a power of two is exact in bfloat16, so that part of a scale
goes into the weights, and the rest multiplies the dot's result. float16 and float32 activations
are split into sums of two and three bfloat16 values. Only bits under 2^-133 are lost.
"""

import triton
import triton.language as tl

from . import fragments, nibbles
from .loads import (
    load_columns,
    load_in_slab,
    load_nibbles,
    load_packed,
    load_row_scales,
    load_scale,
    load_scale_word,
    load_scales,
    load_words,
    step_column,
)
from .numbers import (
    INTERPRETED,
    as_bf16,
    as_bits,
    as_float,
    assert_element,
    load_codes,
    load_floats,
    scale_values,
    split_scale,
    to_bf16,
    with_specials,
)


@triton.jit
def _load_codes(rows: tl.tensor, k: tl.tensor, k_end: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Loads one step's 6-bit or 8-bit weight codes, as int32."""
    FORMAT: tl.constexpr = PLAN.w_format
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    if FORMAT.element.bits == 8:
        codes = load_packed(rows, k, k_end, BLOCK_K, FORMAT, PLAN).to(tl.int32)
    elif PLAN.order == "halves":
        blocks = (k_end + 31) // 32
        packed = load_packed(rows, k, k_end, BLOCK_K, FORMAT, PLAN)
        tops = load_columns(rows + blocks * 16, k >> 2, BLOCK_K // 4, blocks * 8, PLAN.even_k)
        tops = tl.reshape(tops, [rows.shape[0], BLOCK_K // 32, 8]).to(tl.int32)
        tops = tl.join(tl.join(tops, tops >> 4), tl.join(tops >> 2, tops >> 6))
        tops = tl.reshape(tl.permute(tops, [0, 1, 3, 4, 2]), [rows.shape[0], BLOCK_K])
        codes = nibbles.interleave(packed & 15, packed >> 4, True).to(tl.int32) | (tops & 3) << 4
    else:
        at = (k >> 2) + tl.arange(0, BLOCK_K // 4)[None, :]
        codes = load_codes(rows[:, None], at, at < (k_end + 3) >> 2, 6)
        codes = tl.reshape(codes, [rows.shape[0], BLOCK_K])
    return codes


@triton.jit
def _load_elements(w: tl.tuple, k: tl.tensor, k_end: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = PLAN.w_format
    ELEMENT: tl.constexpr = FORMAT.element
    if ELEMENT.is_integer:
        if ELEMENT.bits == 4:  # In the high half of a byte, an int4 is the int8 of equal value.
            packed = load_nibbles(w, k, k_end, PLAN.tile.block_k, PLAN)
            packed = nibbles.interleave(packed << 4, packed & 0xF0, PLAN.order == "halves")
        else:
            packed = load_packed(w[0], k, k_end, PLAN.tile.block_k, FORMAT, PLAN)
        elements = to_bf16(packed.to(tl.int8, bitcast=True).to(tl.float32) * (1 / 64))
    elif ELEMENT.largest == 448 and PLAN.is_hopper and not INTERPRETED:  # Hopper converts E4M3.
        rows = w[0].to(tl.pointer_type(tl.float8e4nv))
        elements = load_packed(rows, k, k_end, PLAN.tile.block_k, FORMAT, PLAN).to(tl.bfloat16)
    else:
        # Move the code's fields into a bfloat16, then multiply to correct the exponent bias.
        if ELEMENT.bits == 4:
            tl.static_assert(ELEMENT.mantissa_bits == 1, "needs E2M1")
            packed = load_nibbles(w, k, k_end, PLAN.tile.block_k, PLAN)
            bits = nibbles.to_bfloat16(packed, PLAN.order == "halves", PLAN.use_ptx)
        elif PLAN.order == "pairs":
            words = load_words(w, k, PLAN.tile.block_k)
            rows = (w[0] + 16).to(tl.pointer_type(tl.uint16))
            tops = load_in_slab(rows, 2 * w[3], k, PLAN.tile.block_k, 8)
            bits = fragments.pairs_to_bfloat16(words, tops, ELEMENT.mantissa_bits, PLAN.use_ptx)
        else:
            codes = _load_codes(w[0], k, k_end, PLAN)
            magnitude = codes & ((1 << (ELEMENT.bits - 1)) - 1)
            bits = with_specials(magnitude << (7 - ELEMENT.mantissa_bits), magnitude, 16, ELEMENT)
            bits |= codes >> (ELEMENT.bits - 1) << 15
        elements = as_bf16(bits) * 2.0 ** (126 + ELEMENT.min_exponent)
    return elements


@triton.jit
def _accumulate(
    weights: tl.tensor,
    x: tl.tuple,
    k: tl.tensor,
    k_end: tl.tensor,
    factor: tl.tensor,
    acc: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Adds factor * (weights @ x.T) to `acc`. The factor is 1 unless the scales are float32.

    If nothing in the step reads a dot's result, Triton 3.6 leaves Hopper's wgmma in flight while
    the next step reuses its registers. So an fma reads it, or else a move that costs nothing.
    Several dots into one accumulator are also reported to go wrong on Blackwell.
    """
    factors = tl.broadcast_to(factor[:, None], acc.shape)
    rows, live = x
    if rows.dtype.element_ty == tl.bfloat16 and not INTERPRETED:
        values = tl.trans(load_columns(rows, k, PLAN.tile.block_k, k_end, PLAN.even_k, live))
        if PLAN.is_hopper and PLAN.w_format.scale != "float32":
            acc = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [tl.dot(weights, values, acc)], tl.float32, True, 1
            )
        else:
            acc = tl.fma(tl.dot(weights, values), factors, acc)
    else:
        at = k + tl.arange(0, PLAN.tile.block_k)[None, :]
        rest = load_floats(rows[:, None] + at, live[:, None] & (at < k_end))
        # Splitting off every term before the first dot lets them share one barrier.
        TERMS: tl.constexpr = PLAN.terms
        terms: tl.tuple = ()
        for _ in tl.static_range(TERMS - 1):
            top = as_bits(rest) >> 16
            terms += (as_bf16(top),)
            taken = as_float(top << 16)
            rest = tl.where(rest == taken, 0.0, rest - taken)  # Avoid inf - inf, which is NaN.
        terms += (as_bf16(as_bits(rest) >> 16),)
        for i in tl.static_range(TERMS):
            acc = tl.fma(tl.dot(weights, tl.trans(terms[i])), factors, acc)
    return acc


@triton.jit
def _load_scaled(
    w: tl.tuple, row_scales: tl.tensor, k: tl.tensor, k_end: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Loads one step's weights times their byte scales."""
    FORMAT: tl.constexpr = PLAN.w_format
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    codes, scales, stride, _ = w
    if PLAN.order == "fragments":
        words = load_words(w, k, BLOCK_K)
        word = load_scale_word(scales, stride, k, k_end, FORMAT, PLAN)
        weights = fragments.to_bfloat16(words, word, row_scales, PLAN.use_ptx)
    else:
        elements = _load_elements(w, k, k_end, PLAN)
        stored = load_scales(scales, stride, k, k_end, FORMAT, PLAN)
        if FORMAT.scale == "e4m3" and PLAN.is_hopper and not INTERPRETED:
            values = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32)
        else:
            values = scale_values(stored, FORMAT)
        if FORMAT.scale == "e4m3":
            values *= row_scales[:, None]
        blocks = tl.reshape(elements, [codes.shape[0], BLOCK_K // FORMAT.block, FORMAT.block])
        weights = tl.reshape(to_bf16(blocks * to_bf16(values)[:, :, None]), elements.shape)
    if PLAN.k_unit % FORMAT.block != 0:  # Scaled padding could overflow, and inf * 0 is NaN.
        inside = k + tl.arange(0, BLOCK_K)[None, :] < k_end
        weights = tl.where(inside, weights, tl.zeros_like(weights))
    return weights


@triton.jit
def bf16_mainloop(
    x: tl.tuple,
    w: tl.tuple,
    row_scales: tl.tensor,
    span: tl.tuple,
    STAGES: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """`w` and `span` are as in quantized_mainloops.py, and so is `x`, but it has no scales.

    `row_scales` is the power of two in NVFP4's global scale. Fragments bring their own.
    """
    FORMAT: tl.constexpr = PLAN.w_format
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    assert_element(FORMAT)
    # An element times an E4M3 scale must fit the seven mantissa bits of a bfloat16.
    tl.static_assert(FORMAT.scale != "e4m3" or FORMAT.element.mantissa_bits <= 3)
    tl.static_assert(
        (FORMAT.block % BLOCK_K if FORMAT.scale == "float32" else BLOCK_K % FORMAT.block) == 0
    )
    codes, scales, stride, _ = w
    first_k, last_k, k_end = span
    if PLAN.order == "fragments":
        row_scales = load_row_scales(scales, stride, k_end)
    acc = tl.zeros([codes.shape[0], x[0].shape[0]], tl.float32)
    for counter in tl.range(first_k, last_k, BLOCK_K, num_stages=STAGES):
        k = step_column(counter, PLAN)
        if FORMAT.scale == "float32":
            power, rest = split_scale(load_scale(scales, stride, k, k_end, FORMAT.block, PLAN))
            weights = to_bf16(_load_elements(w, k, k_end, PLAN) * to_bf16(power)[:, None])
        else:
            weights = _load_scaled(w, row_scales, k, k_end, PLAN)
            rest = tl.full(codes.shape, 1.0, tl.float32)
        acc = _accumulate(weights, x, k, k_end, rest, acc, PLAN)
    if PLAN.order == "fragments":  # The sign bit marks a row with a NaN scale.
        acc = tl.where(as_bits(row_scales)[:, None] < 0, float("nan"), acc)
    return acc
