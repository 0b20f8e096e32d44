"""The kernel under every product: finds its tile's rows, sums by the plan's path, and stores.

Operands are swapped. Weights take the tensor cores' tall side, from registers, and tokens the
narrow one, so a small group is padded to 16 rows only.
"""

import triton
import triton.language as tl

from .narrow_sums import block_scaled_sums, fp8_sums
from .numbers import load_floats, store_floats
from .wide_sums import split_scale, wide_sums


@triton.jit
def _find_rows(
    tile: tl.tensor, bounds: tl.tensor, rows: tl.tensor, groups: tl.tensor, PLAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The tile's group, its first row, and the group's end. Any bounds give rows inside x."""
    ROWS: tl.constexpr = PLAN.tile.rows
    tile = tile.to(tl.int64)
    if PLAN.grouping == "ends":
        slot = tl.arange(0, PLAN.group_slots)
        ends = tl.minimum(tl.maximum(tl.load(bounds + slot, slot < groups, 0), 0), rows)
        starts = tl.load(bounds + slot - 1, (slot > 0) & (slot < groups), 0)
        starts = tl.minimum(tl.maximum(starts, 0), ends)
        tiles = (ends - starts + ROWS - 1) // ROWS
        before = tl.cumsum(tiles, 0) - tiles
        mine = (before <= tile) & (tile < before + tiles)
        group = tl.sum(tl.where(mine, slot, 0), 0).to(tl.int64)
        first = tl.sum(tl.where(mine, starts + (tile - before) * ROWS, 0), 0)
        end = tl.sum(tl.where(mine, ends, 0), 0)
    elif PLAN.grouping == "counts":
        capacity = rows // groups
        group = tile % groups
        first = group * capacity + tile // groups * ROWS
        end = group * capacity + tl.minimum(tl.maximum(tl.load(bounds + group), 0), capacity)
    else:
        group, first, end = tile * 0, tile * ROWS, rows.to(tl.int64)
    return group, first, end


@triton.jit
def _multiply_tile(
    operands: tl.tuple,
    weights: tl.tuple,
    places: tl.tuple,
    ROWS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    x, x_scales, out, sources, targets = operands
    w, w_scales, scale_stride, global_power, factor, bias = weights
    first, end, column, columns = places

    # Rows past the end repeat the last live one, so loads need no mask and dead rows stay unread.
    row = first + tl.arange(0, ROWS)
    source = tl.minimum(row, end - 1)
    target = tl.load(targets + source) if PLAN.scatters else source
    if PLAN.gathers:
        source = tl.load(sources + source)

    first_k = tl.program_id(1) * (PLAN.steps * PLAN.tile.step)
    x_rows = x + source * PLAN.x_row_length
    if PLAN.path == "wide":
        sums = wide_sums(x_rows, w, w_scales, scale_stride, global_power, first_k, PLAN)
    else:
        x_scale_rows = x_scales + source * ((PLAN.depth - 1) // PLAN.x_format.block + 1)
        if PLAN.path == "fp8":
            sums = fp8_sums(x_rows, x_scale_rows, w, w_scales, scale_stride, first_k, PLAN)
        else:
            sums = block_scaled_sums(x_rows, x_scale_rows, w, w_scales, scale_stride, first_k, PLAN)

    if PLAN.format.scale == "e4m3":
        sums *= factor[:, None]
    sums += bias[:, None]
    mask = (column < columns)[:, None] & (row < end)[None, :]
    store_floats(out + target[None, :] * columns + column[:, None], sums, mask)


@triton.jit(
    do_not_specialize=[
        "rows",
        "groups",
        "scale_group_stride",
        "global_group_stride",
        "global_row_stride",
    ]
)
def product_kernel(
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
    """Row r reads x[sources[r]] and writes out[targets[r]]. Each split of K has an `out`."""
    TILE: tl.constexpr = PLAN.tile
    # Row tiles vary fastest, so that those which share weights run together and meet them in L2.
    row_tiles = tl.num_programs(0) // tl.cdiv(columns, TILE.columns)
    group, first, end = _find_rows(tl.program_id(0) % row_tiles, bounds, rows, groups, PLAN)
    if first < end:
        column = tl.program_id(0) // row_tiles * TILE.columns + tl.arange(0, TILE.columns)
        n = tl.minimum(column, columns - 1).to(tl.int64)
        w_rows = w + (group * columns + n) * PLAN.w_row_length
        scale_rows = (
            w_scales + group * scale_group_stride + n // PLAN.format.block_rows * scale_row_stride
        )

        power, factor = tl.zeros(n.shape, tl.float32), tl.zeros(n.shape, tl.float32)
        if PLAN.format.scale == "e4m3":
            power, factor = split_scale(
                tl.load(global_scales + group * global_group_stride + n * global_row_stride)
            )
        added = tl.zeros(n.shape, tl.float32)
        if PLAN.has_bias:
            added = load_floats(
                bias + group * columns + n, n < tl.where(tl.program_id(1) == 0, columns, 0)
            )

        operands = (
            x,
            x_scales,
            out + tl.program_id(1).to(tl.int64) * rows * columns,
            sources,
            targets,
        )
        weights = (w_rows, scale_rows, scale_stride, power, factor, added)
        places = (first, end, column, columns)
        # Only the device knows a group's size, so both heights are compiled in.
        if TILE.few_rows == TILE.rows:  # noqa: SIM114 (the first test is made when compiling)
            _multiply_tile(operands, weights, places, TILE.rows, PLAN)
        elif end - first > TILE.few_rows:
            _multiply_tile(operands, weights, places, TILE.rows, PLAN)
        else:
            _multiply_tile(operands, weights, places, TILE.few_rows, PLAN)


@triton.jit(do_not_specialize=["experts"])
def sum_kernel(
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
    """Adds a row's parts in order: the splits of K, or a token's experts times their weights."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros([WIDTH], tl.float32)
    for part in tl.static_range(PARTS):
        at = parts + row * row_stride + tl.full([], part, tl.int64) * part_stride + column
        if ROUTED:
            expert = tl.load(ids + row * PARTS + part)
            # A choice that names no expert has no columns, whatever its part or weight holds.
            live = column < tl.where(expert >= 0, tl.where(expert < experts, columns, 0), 0)
            weight = load_floats(weights + row * PARTS + part + column * 0, live)
            total += tl.load(at, live, 0.0) * weight
        else:
            total += tl.load(at, column < columns, 0.0)
    store_floats(out + row * columns + column, total, column < columns)
