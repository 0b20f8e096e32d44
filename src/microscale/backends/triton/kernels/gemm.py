"""The GPU GEMM kernel, which runs the inner loop for MXFP4 and all other weight formats.

Each program computes one output tile. The loop over K is in bf16_mainloop.py for float
activations. fp8_g128, MXFP8 and MXFP4 activations use quantized_mainloops.py where the GPU and
the weights allow, and are otherwise dequantized.

The operands are swapped: weights take the MMA's M side, from registers, and tokens take its
N side. A small group of tokens is therefore padded to only 16 rows.
"""

import triton
import triton.language as tl

from .bf16_mainloop import bf16_mainloop, split_scale
from .numbers import load_floats, store_floats
from .quantized_mainloops import block_scaled_mainloop, fp8_mainloop


@triton.jit
def _find_rows(
    tile: tl.tensor, bounds: tl.tensor, rows: tl.tensor, groups: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the tile's group, first row and group end. Bounds are clamped to the rows of x."""
    BLOCK_M: tl.constexpr = PLAN.tile.block_m
    tile = tile.to(tl.int64)
    if PLAN.grouping == "ends":
        slot = tl.arange(0, PLAN.group_slots)
        ends = tl.minimum(tl.maximum(tl.load(bounds + slot, slot < groups, 0), 0), rows)
        starts = tl.load(bounds + slot - 1, (slot > 0) & (slot < groups), 0)
        starts = tl.minimum(tl.maximum(starts, 0), ends)
        tiles = (ends - starts + BLOCK_M - 1) // BLOCK_M
        before = tl.cumsum(tiles, 0) - tiles
        mine = (before <= tile) & (tile < before + tiles)
        group = tl.sum(tl.where(mine, slot, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(mine, starts + (tile - before) * BLOCK_M, 0), 0)
        end = tl.sum(tl.where(mine, ends, 0), 0)
    elif PLAN.grouping == "counts":
        capacity = rows // groups
        group = tile % groups
        first = group * capacity + tile // groups * BLOCK_M
        end = group * capacity + tl.minimum(tl.maximum(tl.load(bounds + group), 0), capacity)
    else:
        group, first, end = tile * 0, tile * BLOCK_M, rows.to(tl.int64)
    return group, first, end


@triton.jit
def _gemm_tile(
    operands: tl.tuple,
    weights: tl.tuple,
    extent: tl.tuple,
    BLOCK_M: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    x, x_scales, out, sources, targets = operands
    w, w_scales, scale_stride, global_power, factor, bias = weights
    first, end, column, columns = extent

    # Rows past the group's end reread its last row, so loads need no mask and stay in the group.
    row = first + tl.arange(0, BLOCK_M)
    source = tl.minimum(row, end - 1)
    target = tl.load(targets + source) if PLAN.scatters else source
    if PLAN.gathers:
        source = tl.load(sources + source)

    first_k = tl.program_id(1) * (PLAN.steps * PLAN.tile.block_k)
    x_rows = x + source * PLAN.x_row_length
    if PLAN.mainloop == "bf16":
        acc = bf16_mainloop(x_rows, w, w_scales, scale_stride, global_power, first_k, PLAN)
    else:
        x_scales = x_scales + source * ((PLAN.k - 1) // PLAN.x_format.block + 1)
        if PLAN.mainloop == "fp8":
            acc = fp8_mainloop(x_rows, x_scales, w, w_scales, scale_stride, first_k, PLAN)
        else:
            acc = block_scaled_mainloop(x_rows, x_scales, w, w_scales, scale_stride, first_k, PLAN)

    # Apply the part of NVFP4's global scale that is not a power of two, and then the bias.
    if PLAN.w_format.scale == "e4m3":
        acc *= factor[:, None]
    acc += bias[:, None]
    mask = (column < columns)[:, None] & (row < end)[None, :]
    store_floats(out + target[None, :] * columns + column[:, None], acc, mask)


# These arguments vary between calls, and specializing on them would cause recompiles.
_DYNAMIC = ["rows", "groups", "scale_group_stride", "global_group_stride", "global_row_stride"]


@triton.jit(do_not_specialize=_DYNAMIC)
def gemm_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    global_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    scale_group_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    global_group_stride: tl.tensor,
    global_row_stride: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Computes one tile of `out` [split_k, rows, columns].

    If the plan gathers, row r reads x[sources[r]]. If it scatters, row r writes out[targets[r]].
    """
    TILE: tl.constexpr = PLAN.tile
    # Row tiles vary fastest, so that programs which share weights run together and hit in L2.
    row_tiles = tl.num_programs(0) // tl.cdiv(columns, TILE.block_n)
    group, first, end = _find_rows(tl.program_id(0) % row_tiles, bounds, rows, groups, PLAN)
    if first < end:
        column = tl.program_id(0) // row_tiles * TILE.block_n + tl.arange(0, TILE.block_n)
        n = tl.minimum(column, columns - 1).to(tl.int64)
        w_rows = w + (group * columns + n) * PLAN.w_row_length
        scale_rows = w_scales + group * scale_group_stride
        scale_rows += n // PLAN.w_format.block_rows * scale_row_stride

        power, factor = tl.zeros(n.shape, tl.float32), tl.zeros(n.shape, tl.float32)
        if PLAN.w_format.scale == "e4m3":
            global_at = global_scales + group * global_group_stride + n * global_row_stride
            power, factor = split_scale(tl.load(global_at))
        bias_values = tl.zeros(n.shape, tl.float32)
        if PLAN.has_bias:  # Only the first split of K adds the bias.
            at = bias + group * columns + n
            bias_values = load_floats(at, n < tl.where(tl.program_id(1) == 0, columns, 0))

        split_out = out + tl.program_id(1).to(tl.int64) * rows * columns
        operands = (x, x_scales, split_out, sources, targets)
        weights = (w_rows, scale_rows, scale_stride, power, factor, bias_values)
        extent = (first, end, column, columns)
        # Only the device knows a group's size, so the kernel holds code for both tile heights.
        if TILE.small_m == TILE.block_m:  # noqa: SIM114 (this test runs at compile time)
            _gemm_tile(operands, weights, extent, TILE.block_m, PLAN)
        elif end - first > TILE.small_m:
            _gemm_tile(operands, weights, extent, TILE.block_m, PLAN)
        else:
            _gemm_tile(operands, weights, extent, TILE.small_m, PLAN)


@triton.jit(do_not_specialize=["experts"])
def reduce_kernel(
    parts: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    part_stride: tl.tensor,
    experts: tl.tensor,
    PARTS: tl.constexpr,
    ROUTED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Sums split-K partial results, or a token's expert outputs times its routing weights."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for part in tl.static_range(PARTS):
        at = parts + row * row_stride + tl.full([], part, tl.int64) * part_stride + column
        if ROUTED:
            expert = tl.load(ids + row * PARTS + part)
            # An id out of range masks every column, since its output and weight may be garbage.
            live = column < tl.where(expert >= 0, tl.where(expert < experts, columns, 0), 0)
            weight = load_floats(weights + row * PARTS + part + column * 0, live)
            total += tl.load(at, live, 0.0) * weight
        else:
            total += tl.load(at, column < columns, 0.0)
    store_floats(out + row * columns + column, total, column < columns)
