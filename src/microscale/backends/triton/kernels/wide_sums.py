"""Any weights by float activations, on bfloat16 tensor cores, with no operand rounded.

An element times a power of two is a bfloat16, so those are multiplied first. What is left of a
float32 scale multiplies the sums. float16 and float32 activations go in as two and three bfloat16
terms that add up to them. Only parts under 2^-133, where bfloat16 ends, are lost.
"""

import triton
import triton.language as tl

from . import nibbles
from .numbers import (
    INFINITY_BITS,
    INTERPRETED,
    as_bits,
    as_float,
    bfloat16_bits,
    load_codes,
    load_floats,
    scale_values,
    with_specials,
)
from .tiles import load_bytes, load_packed, load_scale, load_scales


@triton.jit
def _from_bits(bits: tl.tensor) -> tl.tensor:
    """bfloat16 values. The interpreter cannot compute in that type, so there they are float32."""
    if INTERPRETED:
        values = as_float(bits.to(tl.int32) << 16)
    else:
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def _narrow(values: tl.tensor) -> tl.tensor:
    return _from_bits(bfloat16_bits(values)) if INTERPRETED else values.to(tl.bfloat16)


@triton.jit
def split_scale(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A normal power of two, and the rest."""
    power = tl.minimum(tl.maximum(as_bits(scale) & INFINITY_BITS, 1 << 23), 253 << 23)
    return as_float(power), scale * as_float((254 << 23) - power)


@triton.jit
def _load_codes(rows: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """6-bit or 8-bit codes, as int32."""
    FORMAT: tl.constexpr = PLAN.format
    STEP: tl.constexpr = PLAN.tile.step
    if FORMAT.element.bits == 8:
        codes = load_packed(rows, k, STEP, FORMAT, PLAN).to(tl.int32)
    elif PLAN.halves:
        PADDED: tl.constexpr = (PLAN.depth + 31) // 32 * 32
        packed = load_packed(rows, k, STEP, FORMAT, PLAN)
        first = tl.multiple_of(k // 4, STEP // 4)
        tops = load_bytes(rows + PADDED // 2, first, STEP // 4, PADDED // 4, PLAN.whole_steps)
        tops = tl.reshape(tops, [rows.shape[0], STEP // 32, 1, 8]).to(tl.int32)
        tops = tl.reshape(tops >> 2 * tl.arange(0, 4)[None, None, :, None], [rows.shape[0], STEP])
        codes = nibbles.in_order(packed & 15, packed >> 4, True).to(tl.int32) | (tops & 3) << 4
    else:
        at = k + tl.arange(0, STEP)[None, :]
        codes = load_codes(rows[:, None], at, at < PLAN.depth, 6)
    return codes


@triton.jit
def _load_elements(rows: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = PLAN.format
    ELEMENT: tl.constexpr = FORMAT.element
    if ELEMENT.is_integer:
        packed = load_packed(rows, k, PLAN.tile.step, FORMAT, PLAN)
        elements = _narrow(packed.to(tl.int8, bitcast=True).to(tl.float32) * (1 / 64))
    else:
        # A code's fields, put in bfloat16's places, give its value with the wrong exponent bias.
        if ELEMENT.bits == 4:
            packed = load_packed(rows, k, PLAN.tile.step, FORMAT, PLAN)
            low, high = nibbles.to_bfloat16(packed, PLAN.use_ptx)
            bits = nibbles.in_order(low, high, PLAN.halves)
        else:
            codes = _load_codes(rows, k, PLAN)
            magnitude = codes & ((1 << (ELEMENT.bits - 1)) - 1)
            bits = with_specials(magnitude << (7 - ELEMENT.mantissa_bits), magnitude, 16, ELEMENT)
            bits |= codes >> (ELEMENT.bits - 1) << 15
        bias = _from_bits(tl.full([1, 1], (253 + ELEMENT.min_exponent) << 7, tl.int16))
        elements = _from_bits(bits) * bias
    return elements


@triton.jit
def _add_products(
    weights: tl.tensor,
    x: tl.tensor,
    k: tl.tensor,
    factor: tl.tensor,
    sums: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Each dot starts from zero and is added by fma, which Triton does not fold back into it.

    Given the running sums, Triton 3.6 leaves Hopper's dots in flight while the next step reuses
    their weights' registers, and several dots into one sum are reported to go wrong on Blackwell.
    """
    factors = tl.broadcast_to(factor[:, None], sums.shape)
    if x.dtype.element_ty == tl.bfloat16 and not INTERPRETED:
        values = load_bytes(x, k, PLAN.tile.step, PLAN.depth, PLAN.whole_steps)
        sums = tl.fma(tl.dot(weights, tl.trans(values)), factors, sums)
    else:
        at = k + tl.arange(0, PLAN.tile.step)[None, :]
        rest = load_floats(x[:, None] + at, at < PLAN.depth)
        TERMS: tl.constexpr = PLAN.terms
        for _ in tl.static_range(TERMS):
            top = as_bits(rest) >> 16
            sums = tl.fma(tl.dot(weights, tl.trans(_from_bits(top))), factors, sums)
            taken = as_float(top << 16)
            rest = tl.where(rest == taken, 0.0, rest - taken)  # infinity leaves nothing, not NaN
    return sums


@triton.jit
def wide_sums(
    x: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    scale_stride: tl.tensor,
    global_power: tl.tensor,
    first_k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    FORMAT: tl.constexpr = PLAN.format
    STEP: tl.constexpr = PLAN.tile.step
    sums = tl.zeros([w.shape[0], x.shape[0]], tl.float32)
    for step in tl.range(PLAN.steps, num_stages=PLAN.tile.stages):
        k = tl.multiple_of(first_k + step * STEP, STEP)
        elements = _load_elements(w, k, PLAN)
        if FORMAT.scale == "float32":
            tl.static_assert(STEP <= FORMAT.block)  # noqa: SIM300
            power, rest = split_scale(load_scale(w_scales, scale_stride, k, FORMAT, PLAN))
            weights = _narrow(elements * _narrow(power)[:, None])
        else:
            scales = scale_values(load_scales(w_scales, scale_stride, k, FORMAT, PLAN), FORMAT)
            if FORMAT.scale == "e4m3":
                scales *= global_power[:, None]
            blocks = tl.reshape(elements, [w.shape[0], STEP // FORMAT.block, FORMAT.block])
            weights = tl.reshape(_narrow(blocks * _narrow(scales)[:, :, None]), elements.shape)
            if PLAN.depth % FORMAT.block != 0:  # the padding might overflow
                inside = k + tl.arange(0, STEP)[None, :] < PLAN.depth
                weights = tl.where(inside, weights, tl.zeros_like(weights))
            rest = tl.full(w.shape, 1.0, tl.float32)
        sums = _add_products(weights, x, k, rest, sums, PLAN)
    return sums
