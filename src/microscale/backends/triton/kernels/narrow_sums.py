"""Quantized weights by quantized activations, on tensor cores that take them as they are."""

import triton
import triton.language as tl

from . import nibbles
from .numbers import scale_values
from .tiles import load_packed, load_scale, load_scales


@triton.jit
def _quarters(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    parts = tl.reshape(tile, [tile.shape[0], 2, 2, tile.shape[1] // 4])
    even, odd = tl.split(tl.permute(parts, [0, 3, 1, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _fp8_dot(packed: tl.tensor, x: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """With FP4 weights, the result is a 64th of the true one."""
    X: tl.constexpr = PLAN.x_format
    if PLAN.format.element.bits == 4:
        low, high = nibbles.to_e4m3(packed, PLAN.use_ptx)
        packed = nibbles.in_order(low, high, PLAN.halves)
    values = load_packed(x, k, packed.shape[1], X, PLAN)
    return tl.dot(
        packed.to(tl.float8e4nv, bitcast=True), tl.trans(values.to(tl.float8e4nv, bitcast=True))
    )


@triton.jit
def fp8_sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    scale_stride: tl.tensor,
    first_k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """E4M3 or E2M1 weights by activations in fp8_g128.

    Tensor cores sum one block at most, in less than float32, and the scales are applied to that.
    So nothing is folded into the elements, and any scales are exact.
    """
    W: tl.constexpr = PLAN.format
    X: tl.constexpr = PLAN.x_format
    tl.static_assert(PLAN.tile.step == 128)
    sums = tl.zeros([w.shape[0], x.shape[0]], tl.float32)
    for step in tl.range(PLAN.steps, num_stages=PLAN.tile.stages):
        k = tl.multiple_of(first_k + step * 128, 128)
        packed = load_packed(w, k, 128, W, PLAN)
        # Each scale twice. With fewer loads than threads, Triton 3.6 has every thread fetch all
        # those of its sums, and their pointers spill.
        twice = x_scales[:, None] + tl.zeros([1, 2], tl.int32)
        x_scale, _ = tl.split(load_scale(twice, 1, k, X, PLAN))
        x_scale = x_scale[None, :]
        if W.block == 128:
            w_scale = load_scale(w_scales, scale_stride, k, W, PLAN)[:, None]
            sums += _fp8_dot(packed, x, k, PLAN) * (w_scale * x_scale)
        else:
            quarters, step_sums = _quarters(packed), tl.zeros_like(sums)
            scales = _quarters(load_scales(w_scales, scale_stride, k, W, PLAN))
            for i in tl.static_range(4):
                step_sums += _fp8_dot(quarters[i], x, k + 32 * i, PLAN) * scale_values(scales[i], W)
            sums += step_sums * x_scale
    return sums * 64.0 if W.element.bits == 4 else sums


@triton.jit
def block_scaled_sums(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    scale_stride: tl.tensor,
    first_k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """MXFP8 or MXFP4 by either. The instruction wants 128 rows on its left: the weights'."""
    W: tl.constexpr = PLAN.format
    X: tl.constexpr = PLAN.x_format
    W_TYPE: tl.constexpr = PLAN.w_type
    X_TYPE: tl.constexpr = PLAN.x_type
    STEP: tl.constexpr = PLAN.tile.step
    sums = tl.zeros([w.shape[0], x.shape[0]], tl.float32)
    for step in tl.range(PLAN.steps, num_stages=PLAN.tile.stages):
        k = tl.multiple_of(first_k + step * STEP, STEP)
        sums = tl.dot_scaled(
            load_packed(w, k, STEP, W, PLAN),
            load_scales(w_scales, scale_stride, k, W, PLAN),
            W_TYPE,
            tl.trans(load_packed(x, k, STEP, X, PLAN)),
            load_scales(x_scales, 1, k, X, PLAN),
            X_TYPE,
            sums,
        )
    return sums
