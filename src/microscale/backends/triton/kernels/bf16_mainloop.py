"""The GPU GEMM's inner loop for MXFP4 or any other weights, on bfloat16 tensor cores.

It takes bfloat16, float16 or float32 activations. Quantized activations that no loop in
quantized_mainloops.py handles are dequantized first, and also run here.

No operand is rounded. An element times a power of two is exact in bfloat16, so that part of a scale
goes into the weights, and the rest multiplies the dot's result. float16 and float32 activations
are split into sums of two and three bfloat16 values. Only bits under 2^-133 are lost.
"""

import triton
import triton.language as tl

from . import nibbles
from .loads import load_columns, load_packed, load_scale, load_scales
from .numbers import (
    INFINITY_BITS,
    INTERPRETED,
    as_bits,
    as_float,
    assert_element,
    bfloat16_bits,
    load_codes,
    load_floats,
    scale_values,
    with_specials,
)


@triton.jit
def _as_bf16(bits: tl.tensor) -> tl.tensor:
    """Reads bits as bfloat16. The interpreter cannot compute in bfloat16, so it gets float32."""
    if INTERPRETED:
        values = as_float(bits.to(tl.int32) << 16)
    else:
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def _to_bf16(values: tl.tensor) -> tl.tensor:
    return _as_bf16(bfloat16_bits(values)) if INTERPRETED else values.to(tl.bfloat16)


@triton.jit
def split_scale(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Factors a float32 scale into a normal power of two and a remainder."""
    power = tl.minimum(tl.maximum(as_bits(scale) & INFINITY_BITS, 1 << 23), 253 << 23)
    return as_float(power), scale * as_float((254 << 23) - power)


@triton.jit
def _load_codes(rows: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Loads one step's 6-bit or 8-bit weight codes, as int32."""
    FORMAT: tl.constexpr = PLAN.w_format
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    if FORMAT.element.bits == 8:
        codes = load_packed(rows, k, BLOCK_K, FORMAT, PLAN).to(tl.int32)
    elif PLAN.halves:
        PADDED: tl.constexpr = (PLAN.k + 31) // 32 * 32
        packed = load_packed(rows, k, BLOCK_K, FORMAT, PLAN)
        first = tl.multiple_of(k // 4, BLOCK_K // 4)
        tops = load_columns(rows + PADDED // 2, first, BLOCK_K // 4, PADDED // 4, PLAN.even_k)
        tops = tl.reshape(tops, [rows.shape[0], BLOCK_K // 32, 1, 8]).to(tl.int32)
        tops = tl.reshape(
            tops >> 2 * tl.arange(0, 4)[None, None, :, None], [rows.shape[0], BLOCK_K]
        )
        codes = nibbles.interleave(packed & 15, packed >> 4, True).to(tl.int32) | (tops & 3) << 4
    else:
        at = k + tl.arange(0, BLOCK_K)[None, :]
        codes = load_codes(rows[:, None], at, at < PLAN.k, 6)
    return codes


@triton.jit
def _load_elements(rows: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = PLAN.w_format
    ELEMENT: tl.constexpr = FORMAT.element
    if ELEMENT.is_integer:
        packed = load_packed(rows, k, PLAN.tile.block_k, FORMAT, PLAN)
        if ELEMENT.bits == 4:  # In the high half of a byte, an int4 is the int8 of equal value.
            packed = nibbles.interleave(packed << 4, packed & 0xF0, PLAN.halves)
        elements = _to_bf16(packed.to(tl.int8, bitcast=True).to(tl.float32) * (1 / 64))
    else:
        # Move the code's fields into a bfloat16, then multiply to correct the exponent bias.
        if ELEMENT.bits == 4:
            tl.static_assert(ELEMENT.mantissa_bits == 1, "needs E2M1")
            packed = load_packed(rows, k, PLAN.tile.block_k, FORMAT, PLAN)
            low, high = nibbles.to_bfloat16(packed, PLAN.use_ptx)
            bits = nibbles.interleave(low, high, PLAN.halves)
        else:
            codes = _load_codes(rows, k, PLAN)
            magnitude = codes & ((1 << (ELEMENT.bits - 1)) - 1)
            bits = with_specials(magnitude << (7 - ELEMENT.mantissa_bits), magnitude, 16, ELEMENT)
            bits |= codes >> (ELEMENT.bits - 1) << 15
        bias = _as_bf16(tl.full([1, 1], (253 + ELEMENT.min_exponent) << 7, tl.int16))
        elements = _as_bf16(bits) * bias
    return elements


@triton.jit
def _accumulate(
    weights: tl.tensor,
    x: tl.tensor,
    k: tl.tensor,
    factor: tl.tensor,
    acc: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Adds factor * (weights @ x.T) to `acc`, with an fma that Triton cannot fold into the dot.

    If the dot accumulates, Triton 3.6 leaves Hopper's wgmma in flight while the next step reuses
    its registers. Several dots into one accumulator are also reported to go wrong on Blackwell.
    """
    factors = tl.broadcast_to(factor[:, None], acc.shape)
    if x.dtype.element_ty == tl.bfloat16 and not INTERPRETED:
        values = load_columns(x, k, PLAN.tile.block_k, PLAN.k, PLAN.even_k)
        acc = tl.fma(tl.dot(weights, tl.trans(values)), factors, acc)
    else:
        at = k + tl.arange(0, PLAN.tile.block_k)[None, :]
        rest = load_floats(x[:, None] + at, at < PLAN.k)
        TERMS: tl.constexpr = PLAN.terms
        for _ in tl.static_range(TERMS):
            top = as_bits(rest) >> 16
            acc = tl.fma(tl.dot(weights, tl.trans(_as_bf16(top))), factors, acc)
            taken = as_float(top << 16)
            rest = tl.where(rest == taken, 0.0, rest - taken)  # Avoid inf - inf, which is NaN.
    return acc


@triton.jit
def bf16_mainloop(
    x: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    scale_stride: tl.tensor,
    global_power: tl.tensor,
    first_k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    FORMAT: tl.constexpr = PLAN.w_format
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    assert_element(FORMAT)
    # An element times an E4M3 scale must fit the seven mantissa bits of a bfloat16.
    tl.static_assert(FORMAT.scale != "e4m3" or FORMAT.element.mantissa_bits <= 3)
    tl.static_assert(
        (FORMAT.block % BLOCK_K if FORMAT.scale == "float32" else BLOCK_K % FORMAT.block) == 0
    )
    acc = tl.zeros([w.shape[0], x.shape[0]], tl.float32)
    for step in tl.range(PLAN.steps, num_stages=PLAN.tile.stages):
        k = tl.multiple_of(first_k + step * BLOCK_K, BLOCK_K)
        elements = _load_elements(w, k, PLAN)
        if FORMAT.scale == "float32":
            power, rest = split_scale(load_scale(w_scales, scale_stride, k, FORMAT, PLAN))
            weights = _to_bf16(elements * _to_bf16(power)[:, None])
        else:
            scales = scale_values(load_scales(w_scales, scale_stride, k, FORMAT, PLAN), FORMAT)
            if FORMAT.scale == "e4m3":
                scales *= global_power[:, None]
            blocks = tl.reshape(elements, [w.shape[0], BLOCK_K // FORMAT.block, FORMAT.block])
            weights = tl.reshape(_to_bf16(blocks * _to_bf16(scales)[:, :, None]), elements.shape)
            if PLAN.k % FORMAT.block != 0:  # Scaled padding could overflow, and inf * 0 is NaN.
                inside = k + tl.arange(0, BLOCK_K)[None, :] < PLAN.k
                weights = tl.where(inside, weights, tl.zeros_like(weights))
            rest = tl.full(w.shape, 1.0, tl.float32)
        acc = _accumulate(weights, x, k, rest, acc, PLAN)
    return acc
