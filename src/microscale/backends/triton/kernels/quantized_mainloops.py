"""The GEMM main loops for quantized activations, on FP8 and on block-scaled tensor cores."""

import triton
import triton.language as tl

from . import nibbles
from .loads import load_packed, load_scale, load_scales
from .numbers import assert_element, scale_values


@triton.jit
def _quarters(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    parts = tl.reshape(tile, [tile.shape[0], 2, 2, tile.shape[1] // 4])
    even, odd = tl.split(tl.permute(parts, [0, 3, 1, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _fp8_dot(packed: tl.tensor, x: tl.tensor, k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Multiplies unscaled elements. With FP4 weights, the caller must multiply the result by 64."""
    X: tl.constexpr = PLAN.x_format
    if PLAN.w_format.element.bits == 4:
        low, high = nibbles.to_e4m3(packed, PLAN.use_ptx)
        packed = nibbles.interleave(low, high, PLAN.halves)
    values = load_packed(x, k, packed.shape[1], X, PLAN)
    return tl.dot(
        packed.to(tl.float8e4nv, bitcast=True), tl.trans(values.to(tl.float8e4nv, bitcast=True))
    )


@triton.jit
def fp8_mainloop(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    scale_stride: tl.tensor,
    first_k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Multiplies E4M3 or E2M1 weights by fp8_g128 activations.

    FP8 tensor cores accumulate in less than float32, so each dot covers at most one block. Scales
    multiply the dot's result in float32, so they need not be powers of two.
    """
    W: tl.constexpr = PLAN.w_format
    X: tl.constexpr = PLAN.x_format
    assert_element(W)
    tl.static_assert(W.element.largest == (6 if W.element.bits == 4 else 448), "needs E2M1 or E4M3")
    tl.static_assert(W.scale == "float32" or (W.scale == "e8m0" and W.block == 32))
    tl.static_assert(W.block == 32 or W.block == 128)
    tl.static_assert(X.name == "fp8_g128" and PLAN.tile.block_k == 128)
    acc = tl.zeros([w.shape[0], x.shape[0]], tl.float32)
    for step in tl.range(PLAN.steps, num_stages=PLAN.tile.stages):
        k = tl.multiple_of(first_k + step * 128, 128)
        packed = load_packed(w, k, 128, W, PLAN)
        # Load each scale twice. With fewer loads than threads, Triton 3.6 makes every thread load
        # all the scales that its accumulators need, and the pointers spill.
        twice = x_scales[:, None] + tl.zeros([1, 2], tl.int32)
        x_scale, _ = tl.split(load_scale(twice, 1, k, X, PLAN))
        x_scale = x_scale[None, :]
        if W.block == 128:
            w_scale = load_scale(w_scales, scale_stride, k, W, PLAN)[:, None]
            acc += _fp8_dot(packed, x, k, PLAN) * (w_scale * x_scale)
        else:
            quarters, step_acc = _quarters(packed), tl.zeros_like(acc)
            scales = _quarters(load_scales(w_scales, scale_stride, k, W, PLAN))
            for i in tl.static_range(4):
                step_acc += _fp8_dot(quarters[i], x, k + 32 * i, PLAN) * scale_values(scales[i], W)
            acc += step_acc * x_scale
    return acc * 64.0 if W.element.bits == 4 else acc


@triton.jit
def block_scaled_mainloop(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    scale_stride: tl.tensor,
    first_k: tl.tensor,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Runs the K loop for MXFP8 or MXFP4 weights and activations, on block-scaled tensor cores.

    The weights are the left operand, because the MMA needs 128 rows there and tokens may be few.
    """
    W: tl.constexpr = PLAN.w_format
    X: tl.constexpr = PLAN.x_format
    W_TYPE: tl.constexpr = PLAN.w_type
    X_TYPE: tl.constexpr = PLAN.x_type
    BLOCK_K: tl.constexpr = PLAN.tile.block_k
    tl.static_assert(W.scale == "e8m0" and X.scale == "e8m0" and W.block == 32 and X.block == 32)
    acc = tl.zeros([w.shape[0], x.shape[0]], tl.float32)
    for step in tl.range(PLAN.steps, num_stages=PLAN.tile.stages):
        k = tl.multiple_of(first_k + step * BLOCK_K, BLOCK_K)
        acc = tl.dot_scaled(
            load_packed(w, k, BLOCK_K, W, PLAN),
            load_scales(w_scales, scale_stride, k, W, PLAN),
            W_TYPE,
            tl.trans(load_packed(x, k, BLOCK_K, X, PLAN)),
            load_scales(x_scales, 1, k, X, PLAN),
            X_TYPE,
            acc,
        )
    return acc
