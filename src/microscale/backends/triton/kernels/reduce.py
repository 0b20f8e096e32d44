"""The sums that follow a GEMM: over its splits of K, and over a token's experts."""

import triton
import triton.language as tl

from .gates import apply_gate
from .numbers import load_floats, store_floats


@triton.jit
def _sum_splits(
    at: tl.tensor, split_stride: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr
) -> tl.tensor:
    total = tl.load(at, mask, 0.0)
    for _ in tl.static_range(SPLITS - 1):
        at += split_stride
        total += tl.load(at, mask, 0.0)
    return total


@triton.jit(do_not_specialize=["groups"])
def split_k_kernel(
    parts: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    groups: tl.tensor,
    SPLITS: tl.constexpr,
    GROUPING: tl.constexpr,
    GROUP_SLOTS: tl.constexpr,
    GATE: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sums `parts` [SPLITS, rows, N] in order, and applies any gate. Skips rows in no group."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    if GROUPING == "ends":
        slot = tl.arange(0, GROUP_SLOTS)
        in_group = row < tl.max(tl.load(bounds + slot, slot < groups, 0), 0)
    elif GROUPING == "counts":
        in_group = row % (rows // groups) < tl.load(bounds + row // (rows // groups))
    else:
        in_group = row < rows
    if in_group:
        column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
        n = columns
        if GATE is not None and GATE.is_gated:
            n *= 2
        at, mask = parts + row * n + column, column < columns
        total = _sum_splits(at, rows * n, mask, SPLITS)
        if GATE is not None:
            up = _sum_splits(at + columns, rows * n, mask, SPLITS) if GATE.is_gated else total
            total = apply_gate(total, up, GATE)
        store_floats(out + row * columns + column, total, mask)


_STRIDES = ["id_row_stride", "id_stride", "weight_row_stride", "weight_stride"]


@triton.jit(do_not_specialize=["experts", *_STRIDES])
def combine_kernel(
    parts: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    experts: tl.tensor,
    id_row_stride: tl.tensor,
    id_stride: tl.tensor,
    weight_row_stride: tl.tensor,
    weight_stride: tl.tensor,
    SPLITS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Sums a token's expert outputs `parts` [SPLITS, tokens, TOP_K, columns] times its weights."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    split_stride = tl.num_programs(0).to(tl.int64) * TOP_K * columns
    ids += token * id_row_stride
    weights += token * weight_row_stride
    total = tl.zeros([WIDTH], tl.float32)
    for choice in tl.static_range(TOP_K):
        expert = tl.load(ids).to(tl.int64)
        # An id out of range masks its output and its weight, since both may be garbage.
        is_chosen = (expert >= 0) & (expert < experts)
        at = parts + (token * TOP_K + choice) * columns + column
        output = _sum_splits(at, split_stride, column < tl.where(is_chosen, columns, 0), SPLITS)
        total += output * load_floats(weights, is_chosen)
        ids += id_stride
        weights += weight_stride
    store_floats(out + token * columns + column, total, column < columns)
