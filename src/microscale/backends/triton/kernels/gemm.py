"""The GPU GEMM kernel, which runs the inner loop for MXFP4 and all other weight formats.

Each program computes one output tile. The loop over K is in bf16_mainloop.py for float
activations. fp8_g128, MXFP8 and MXFP4 activations use quantized_mainloops.py where the GPU and
the weights allow, and are otherwise dequantized.

The operands are swapped: weights take the MMA's M side, from registers, and tokens take its
N side. A small group of tokens is therefore padded to only 16 rows.
"""

import triton
import triton.language as tl

from .bf16_mainloop import bf16_mainloop
from .gates import apply_gate
from .numbers import INFINITY_BITS, as_bits, load_floats, split_scale, store_floats
from .quantized_mainloops import (
    block_scaled_mainloop,
    folded_mainloop,
    fp8_mainloop,
    unfolded_mainloop,
)


@triton.jit
def _clamp(bound: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(bound, 0), most).to(most.dtype)


@triton.jit
def _find_tile(
    program: tl.tensor, bounds: tl.tensor, rows: tl.tensor, groups: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a program's tile of columns, its group, its first row and the group's end.

    Row tiles vary fastest, so that programs which share weights run together and hit in L2. Only
    those with rows are counted, so the grid's spare programs come last, past the last column.
    """
    BLOCK_M: tl.constexpr = PLAN.tile.block_m
    if PLAN.grouping == "none":
        row_tiles = tl.cdiv(rows, BLOCK_M)
        group, first, end = program * 0, program % row_tiles * BLOCK_M, rows
    else:
        slot = tl.arange(0, PLAN.group_slots)
        if PLAN.grouping == "ends":
            ends = _clamp(tl.load(bounds + slot, slot < groups, 0), rows)
            starts = _clamp(tl.load(bounds + slot - 1, (slot > 0) & (slot < groups), 0), ends)
        else:
            starts = tl.minimum(slot, groups) * (rows // groups)
            ends = starts + _clamp(tl.load(bounds + slot, slot < groups, 0), rows // groups)
        tiles = (ends - starts + BLOCK_M - 1) // BLOCK_M
        before, row_tiles = tl.cumsum(tiles, 0) - tiles, tl.maximum(tl.sum(tiles, 0), 1)
        index = program % row_tiles - before
        # Ends that fall and rise could overflow the sums, but each maximum stays in its range.
        mine = (index >= 0) & (index < tiles)
        group = tl.max(tl.where(mine, slot, 0), 0)
        first = tl.max(tl.where(mine, starts + index * BLOCK_M, 0), 0)
        end = tl.max(tl.where(mine, ends, 0), 0)
    return program // row_tiles, group.to(tl.int64), first, end


@triton.jit
def _row_length(k: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return (k + (FORMAT.block - 1)) // FORMAT.block * (FORMAT.block * FORMAT.element.bits // 8)


@triton.jit
def _weight_rows(first_column: tl.tensor, columns: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Returns the tile's rows of the weights. Those past the last repeat it, and need no mask.

    With a gate, eight gate rows alternate with their eight up rows, since a thread's accumulators
    are eight rows apart.
    """
    row = tl.arange(0, PLAN.tile.block_n)
    if PLAN.is_gated:
        n = tl.minimum(first_column + row // 16 * 8 + row % 8, columns - 1) + row // 8 % 2 * columns
    else:
        n = tl.minimum(first_column + row, columns - 1)
    return n.to(tl.int64)


@triton.jit
def _store_tile(
    acc: tl.tensor, output: tl.tuple, row: tl.tensor, end: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Adds the bias, applies the gate, and stores the tile's rows before `end`."""
    out, targets, bias, first_column, columns = output
    GATE: tl.constexpr = PLAN.gate
    WIDTH: tl.constexpr = PLAN.tile_columns
    if PLAN.has_bias:  # Only the first split of K adds the bias.
        n = _weight_rows(first_column, columns, PLAN)
        acc += load_floats(bias + n, n * 0 == tl.program_id(1))[:, None]
    if PLAN.is_gated:
        pairs = tl.permute(tl.reshape(acc, [WIDTH // 8, 2, 8, acc.shape[1]]), [0, 2, 3, 1])
        g, up = tl.split(pairs)
        acc = tl.reshape(apply_gate(g, up, GATE), [WIDTH, acc.shape[1]])
    elif GATE is not None:
        acc = apply_gate(acc, acc, GATE)
    target = tl.load(targets + row, row < end, 0) if PLAN.scatters else row.to(tl.int64)
    column = first_column + tl.arange(0, WIDTH)
    mask = (column < columns)[:, None] & (row < end)[None, :]
    store_floats(out + target[None, :] * columns + column[:, None], acc, mask)


@triton.jit
def _gemm_tile(
    operands: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    MAINLOOP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Computes BLOCK_M rows from `first`, and returns whether it stored them.

    Only the folded loop may not, which is when a result is not finite.
    """
    activations, w, global_scales, span, output = operands
    x, x_scales, sources = activations
    X: tl.constexpr = PLAN.x_format
    STAGES: tl.constexpr = PLAN.tile.small_stages if BLOCK_M == 16 else PLAN.tile.stages

    # Rows past the group's end point to its last row. Loading that row many times over is slower
    # than a mask, as all programs then queue for one line of L2. Only the tallest tile has no
    # registers for the mask.
    row = first + tl.arange(0, BLOCK_M)
    live = row < end if BLOCK_M <= 64 else tl.full([BLOCK_M], True, tl.int1)
    source = tl.minimum(row, end - 1).to(tl.int64)
    if PLAN.gathers:
        source = tl.load(sources + source)

    if MAINLOOP == "bf16":
        # NVFP4's global scale goes into the weights, except for what is not a power of two.
        power = tl.zeros(w[0].shape, tl.float32)
        if PLAN.w_format.scale == "e4m3":
            power, factor = split_scale(tl.load(global_scales))
        acc = bf16_mainloop((x + source * span[2], live), w, power, span, STAGES, PLAN)
        if PLAN.w_format.scale == "e4m3":
            acc *= factor[:, None]
    else:
        SPAN: tl.constexpr = X.block * (4 if x_scales.dtype.element_ty == tl.int32 else 1)
        codes = x + source * _row_length(span[2], X)
        x_rows = codes, x_scales + source * tl.cdiv(span[2], SPAN), live
        if MAINLOOP == "fp8":
            acc = fp8_mainloop(x_rows, w, span, STAGES, PLAN)
        elif MAINLOOP == "folded":
            acc = folded_mainloop(x_rows, w, span, STAGES, PLAN)
        elif MAINLOOP == "unfolded":
            acc = unfolded_mainloop(x_rows, w, span, PLAN)
        else:
            acc = block_scaled_mainloop(x_rows, w, span, STAGES, PLAN)

    is_stored = first < end
    if MAINLOOP == "folded":
        is_stored = tl.max(tl.max(as_bits(acc) & INFINITY_BITS, 1), 0) < INFINITY_BITS
        end = tl.where(is_stored, end, first)
    _store_tile(acc, output, row, end, PLAN)
    return is_stored


# These arguments vary between calls, and specializing on them would cause recompiles.
_DYNAMIC = ["rows", "k_units", "split_steps", "groups", "scale_group_stride"]
_DYNAMIC += ["global_group_stride", "global_row_stride"]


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
    k_units: tl.tensor,
    split_steps: tl.tensor,
    groups: tl.tensor,
    scale_group_stride: tl.tensor,
    scale_row_stride: tl.tensor,
    scale_stride: tl.tensor,
    global_group_stride: tl.tensor,
    global_row_stride: tl.tensor,
    PLAN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Computes one tile of `out` [splits of K, rows, columns].

    If the plan gathers, row r reads x[sources[r]]. If it scatters, row r writes out[targets[r]].
    K comes in the plan's units, from which the compiler knows how the rows are aligned.
    """
    if EARLY:
        tl.extra.cuda.gdc_wait()
    TILE: tl.constexpr = PLAN.tile
    W: tl.constexpr = PLAN.w_format
    MAINLOOP: tl.constexpr = PLAN.mainloop
    column_tile, group, first, end = _find_tile(tl.program_id(0), bounds, rows, groups, PLAN)
    if (first < end) & (column_tile < tl.cdiv(columns, PLAN.tile_columns)):
        k_end = k_units * PLAN.k_unit
        first_k = tl.program_id(1) * split_steps * TILE.block_k
        span = first_k, tl.minimum(first_k + split_steps * TILE.block_k, k_end), k_end

        first_column = column_tile * PLAN.tile_columns
        n = _weight_rows(first_column, columns, PLAN)
        height = columns * (2 if PLAN.is_gated else 1)
        group_row = group * height
        if PLAN.slabs:
            length: tl.constexpr = 128 * W.element.bits // w.dtype.element_ty.primitive_bitwidth
            w_rows = w + (group_row * tl.cdiv(k_end, 128) + n) * length
        else:
            length = _row_length(k_end, W)
            w_rows = w + (group_row + n) * length
        scale_rows = w_scales + group * scale_group_stride + n // W.block_rows * scale_row_stride
        global_rows = global_scales + group * global_group_stride + n * global_row_stride
        split_out = out + tl.program_id(1).to(tl.int64) * rows * columns
        output = split_out, targets, bias + group_row, first_column, columns
        weights = w_rows, scale_rows, scale_stride, height * length
        operands = (x, x_scales, sources), weights, global_rows, span, output

        # Only the device knows a group's size, so the kernel holds code for both tile heights.
        if TILE.small_m == TILE.block_m:  # noqa: SIM114 (this test runs at compile time)
            is_stored = _gemm_tile(operands, first, end, MAINLOOP, TILE.block_m, PLAN)
        elif end - first > TILE.small_m:
            is_stored = _gemm_tile(operands, first, end, MAINLOOP, TILE.block_m, PLAN)
        else:
            is_stored = _gemm_tile(operands, first, end, MAINLOOP, TILE.small_m, PLAN)
        if MAINLOOP == "folded":  # noqa: SIM102 (so does this one)
            if not is_stored:
                for row in range(0, tl.minimum(end - first, TILE.block_m).to(tl.int32), 16):
                    _gemm_tile(operands, first + row, end, "unfolded", 16, PLAN)
