"""The GEMM main loops for quantized activations, on FP8 and on block-scaled tensor cores.

Each takes `x` as pointers to its rows' codes and scales, and which rows to load; `w` as pointers
to the same, and the strides of the scales along K and of the slabs; and `span` as its first
column, the column to stop at, and K.
"""

import triton
import triton.language as tl

from . import fragments, nibbles
from .loads import (
    load_nibbles,
    load_packed,
    load_row_scales,
    load_scale,
    load_scales,
    load_words,
    step_column,
)
from .numbers import assert_element, scale_values


@triton.jit
def _quarters(values: tl.tensor) -> tuple[tl.tensor, ...]:
    """Splits the columns in four."""
    parts = tl.reshape(values, [values.shape[0], 2, 2, values.shape[1] // 4])
    even, odd = tl.split(tl.permute(parts, [0, 3, 1, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _fp8_dot(
    weights: tl.tensor, x: tl.tuple, k: tl.tensor, k_end: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    X: tl.constexpr = PLAN.x_format
    # A bitcast after the load would send the values through shared memory a second time.
    rows = x[0].to(tl.pointer_type(tl.float8e4nv))
    values = load_packed(rows, k, k_end, weights.shape[1], X, PLAN, x[2])
    return tl.dot(weights.to(tl.float8e4nv, bitcast=True), tl.trans(values))


@triton.jit
def _load_e4m3(
    w: tl.tuple, k: tl.tensor, k_end: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Loads the unscaled weights of each block in a step. FP4 comes as a 64th of its value."""
    W: tl.constexpr = PLAN.w_format
    blocks: tl.tuple = ()
    if W.element.bits == 4 and W.block == 32 and PLAN.is_hopper:
        # A block is only half a sector, so one load takes all four. On other GPUs, Triton 3.6 would
        # split them through shared memory.
        parts = _quarters(load_nibbles(w, k, k_end, 128, PLAN))
        for i in tl.static_range(4):
            blocks += (nibbles.to_e4m3(parts[i], PLAN.order == "halves", PLAN.use_ptx),)
    elif W.element.bits == 4:
        for i in tl.static_range(128 // W.block):
            packed = load_nibbles(w, k + i * W.block, k_end, W.block, PLAN)
            blocks += (nibbles.to_e4m3(packed, PLAN.order == "halves", PLAN.use_ptx),)
    else:
        rows = w[0].to(tl.pointer_type(tl.float8e4nv))
        for i in tl.static_range(128 // W.block):
            blocks += (load_packed(rows, k + i * W.block, k_end, W.block, W, PLAN),)
    return blocks


@triton.jit
def _load_x_scales(
    rows: tl.tensor, k: tl.tensor, k_end: tl.tensor, PLAN: tl.constexpr
) -> tl.tensor:
    """Returns [1, rows]. Each scale is loaded several times, so that 128 threads load one each.

    With fewer loads than threads, Triton 3.6 makes every thread load all the scales that its
    accumulators need, and the pointers spill.
    """
    ROWS: tl.constexpr = rows.shape[0]
    copies = rows[None, :] + tl.zeros([128 // ROWS, 1], tl.int32)
    scales = tl.trans(load_scale(copies, 1, k, k_end, 128, PLAN))
    for _ in tl.static_range(3):
        if scales.shape[1] > 1:
            scales = tl.split(tl.reshape(scales, [ROWS, scales.shape[1] // 2, 2]))[0]
    return tl.reshape(scales, [1, ROWS])


@triton.jit
def fp8_mainloop(
    x: tl.tuple, w: tl.tuple, span: tl.tuple, STAGES: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Multiplies E4M3 or E2M1 weights by fp8_g128 activations.

    FP8 tensor cores accumulate in less than float32, so each dot covers at most one block. Scales
    multiply the dot's result in float32, so they need not be powers of two.
    """
    W: tl.constexpr = PLAN.w_format
    assert_element(W)
    tl.static_assert(W.element.largest == (6 if W.element.bits == 4 else 448), "needs E2M1 or E4M3")
    tl.static_assert(W.scale == "float32" or (W.scale == "e8m0" and W.block == 32))
    tl.static_assert(W.block == 32 or W.block == 128)
    tl.static_assert(PLAN.x_format.name == "fp8_g128" and PLAN.tile.block_k == 128)
    x_codes, x_scales, _ = x
    w_codes, w_scales, stride, _ = w
    first_k, last_k, k_end = span
    acc = tl.zeros([w_codes.shape[0], x_codes.shape[0]], tl.float32)
    for counter in tl.range(first_k, last_k, 128, num_stages=STAGES):
        k = step_column(counter, PLAN)
        blocks = _load_e4m3(w, k, k_end, PLAN)
        if W.block == 128:
            sums = _fp8_dot(blocks[0], x, k, k_end, PLAN)
            w_scale = load_scale(w_scales, stride, k, k_end, 128, PLAN)[:, None]
            acc += sums * (w_scale * _load_x_scales(x_scales, k, k_end, PLAN))
        else:
            step_acc = tl.zeros_like(acc)
            scales = _quarters(load_scales(w_scales, stride, k, k_end, W, PLAN))
            for i in tl.static_range(4):
                sums = _fp8_dot(blocks[i], x, k + 32 * i, k_end, PLAN)
                step_acc += sums * scale_values(scales[i], W)
            acc += step_acc * _load_x_scales(x_scales, k, k_end, PLAN)
    return acc * 64.0 if W.element.bits == 4 else acc


@triton.jit
def folded_mainloop(
    x: tl.tuple, w: tl.tuple, span: tl.tuple, STAGES: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """Multiplies MXFP4 fragments by fp8_g128 activations, with one dot for four blocks.

    Each block's scale is folded into its E4M3 values, relative to the row's scale. The result is
    exact wherever it is finite: a row that E4M3 cannot hold has a row scale of NaN (layout.py).
    """
    tl.static_assert(PLAN.x_format.name == "fp8_g128" and PLAN.tile.block_k == 128)
    x_codes, x_scales, _ = x
    w_codes, w_scales, stride, _ = w
    first_k, last_k, k_end = span
    row_scales = load_row_scales(w_scales, stride, k_end)
    acc = tl.zeros([w_codes.shape[0], x_codes.shape[0]], tl.float32)
    for counter in tl.range(first_k, last_k, 128, num_stages=STAGES):
        k = step_column(counter, PLAN)
        words = load_words(w, k, 128)
        scales = load_scale(w_scales, stride, k, k_end, 128, PLAN)
        weights = fragments.to_scaled_e4m3(words, scales, row_scales, PLAN.use_ptx)
        sums = _fp8_dot(weights, x, k, k_end, PLAN)
        acc += sums * _load_x_scales(x_scales, k, k_end, PLAN)
    return acc * row_scales[:, None]


@triton.jit
def unfolded_mainloop(x: tl.tuple, w: tl.tuple, span: tl.tuple, PLAN: tl.constexpr) -> tl.tensor:
    """Does the work of `folded_mainloop` for any scales, one block at a time."""
    W: tl.constexpr = PLAN.w_format
    x_codes, x_scales, _ = x
    w_codes, w_scales, stride, _ = w
    first_k, last_k, k_end = span
    acc = tl.zeros([w_codes.shape[0], x_codes.shape[0]], tl.float32)
    for block in tl.range(first_k // 32, tl.cdiv(last_k, 32), num_stages=3):
        k = block * 32
        words = load_words(w, k // 64 * 64, 64)
        stored = load_scale(w_scales, stride, k, k_end, 128, PLAN) >> (block % 4 * 8) & 255
        sums = _fp8_dot(fragments.block_to_e4m3(words, block % 2), x, k, k_end, PLAN)
        acc += sums * scale_values(stored, W)[:, None] * _load_x_scales(x_scales, k, k_end, PLAN)
    return acc * 64.0


@triton.jit
def block_scaled_mainloop(
    x: tl.tuple, w: tl.tuple, span: tl.tuple, STAGES: tl.constexpr, PLAN: tl.constexpr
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
    x_codes, x_scales, live = x
    w_codes, w_scales, stride, _ = w
    first_k, last_k, k_end = span
    acc = tl.zeros([w_codes.shape[0], x_codes.shape[0]], tl.float32)
    for counter in tl.range(first_k, last_k, BLOCK_K, num_stages=STAGES):
        k = step_column(counter, PLAN)
        acc = tl.dot_scaled(
            load_packed(w_codes, k, k_end, BLOCK_K, W, PLAN),
            load_scales(w_scales, stride, k, k_end, W, PLAN),
            W_TYPE,
            tl.trans(load_packed(x_codes, k, k_end, BLOCK_K, X, PLAN, live)),
            load_scales(x_scales, 1, k, k_end, X, PLAN),
            X_TYPE,
            acc,
        )
    return acc
