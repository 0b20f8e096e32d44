"""The products: settle the operands' form, plan, and launch."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ...formats import Format
from ...numerics.gates import apply_gate
from ...tensor import (
    QuantizedTensor,
    format_of,
    materialized,
    storage,
    unprepared,
)
from ..interface import Experts, Groups, Operand
from . import autotune, runtime
from .codec import dequantize, quantize
from .heuristics import Problem, choose_path
from .kernels.product import product_kernel, sum_kernel
from .layout import Rows
from .plan import Grouping, Path, Plan, Tile

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_SUM_WIDTH = 512


class _Routes(NamedTuple):
    """For each row of the product, the row of x that it reads and the row of out that it writes."""

    sources: Tensor | None = None
    targets: Tensor | None = None
    most_rows: int | None = None  # that a group is likely to have


def matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    _matmul(_rounded(x, activation_format), w, groups, bias, _Routes(), out)


def matmul_with_dot_scaled(x: QuantizedTensor, w: QuantizedTensor, out: Tensor) -> None:
    """A baseline for benchmarks: `tl.dot_scaled`, also where it is emulated. `w` is unprepared."""
    _matmul(x, w, Groups(), None, _Routes(), out, "block_scaled")


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    (tokens, top_k), (count, hidden, inner) = expert_ids.shape, experts.down.shape
    if 0 in (out.numel(), top_k, count):
        out.zero_()
        return
    # Choices that name no expert are sorted to the end, past every group.
    ids = expert_ids.contiguous().flatten()
    keys, order = ids.where((ids >= 0) & (ids < count), count).sort(stable=True)
    groups = Groups(
        ends=torch.searchsorted(keys, torch.arange(count, device=ids.device), right=True)
    )

    both = out.new_empty(len(ids), 2 * inner, dtype=torch.float32)
    gather = _Routes(sources=order // top_k, most_rows=tokens)
    _matmul(
        _rounded(x, activation_format), experts.gate_up, groups, experts.gate_up_bias, gather, both
    )
    gated = _rounded(apply_gate(both, experts.gate), activation_format)
    results = out.new_empty(len(ids), hidden, dtype=torch.float32)
    scatter = _Routes(targets=order, most_rows=tokens)
    _matmul(gated, experts.down, groups, experts.down_bias, scatter, results)
    _sum(results.view(tokens, top_k, hidden), out, ids, expert_weights.contiguous(), count)


def _rounded(x: Operand, format: Format | None) -> Operand:
    if format is None or (isinstance(x, QuantizedTensor) and format_of(x) == format):
        return x
    values = x if isinstance(x, Tensor) else dequantize(x, torch.float32)
    # Each row is a matrix of its own, and so has its own global scale.
    return quantize(values.unsqueeze(-2), format, format.default_rule)


def _sum(
    parts: Tensor,
    out: Tensor,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    experts: int = 0,
) -> None:
    rows, count, columns = parts.shape
    runtime.launch(
        sum_kernel,
        (rows, triton.cdiv(columns, _SUM_WIDTH)),
        *(parts, ids, weights, out, columns, parts.stride(0), parts.stride(1), experts),
        PARTS=count,
        ROUTED=ids is not None,
        WIDTH=_SUM_WIDTH,
        enable_fp_fusion=True,
    )


def _matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    routes: _Routes,
    out: Tensor,
    path: Path | None = None,
) -> None:
    count, (columns, depth) = math.prod(w.shape[:-2]), w.shape[-2:]
    if out.numel() == 0 or count == 0:
        return
    rows, target = out.numel() // columns, runtime.target_of(out.device)
    layout = storage(w).layout
    halves = isinstance(layout, Rows) and layout.halves
    w = layout.stored(w) if isinstance(layout, Rows) else unprepared(w)

    x_format = None if isinstance(x, Tensor) else format_of(x)
    path = path or choose_path(target, x_format, format_of(w), halves, depth)
    if path == "wide" and isinstance(x, QuantizedTensor):
        # An MX value is a bfloat16; a float32 scale fills more bits.
        x = dequantize(x, torch.bfloat16 if format_of(x).scale == "e8m0" else torch.float32)
        x_format = None
    x_parts: tuple[Tensor, Tensor | None]
    if isinstance(x, Tensor):
        x_parts, terms = (materialized(x).contiguous(), None), _TERMS[x.dtype]
    else:
        x = unprepared(x)
        x_parts, terms = (x.codes.contiguous(), x.scales.contiguous()), 1

    grouping: Grouping = "none"
    bounds, most_rows = None, rows
    if groups.ends is not None:
        grouping, bounds, most_rows = "ends", groups.ends.contiguous(), routes.most_rows or rows
    elif groups.counts is not None:
        grouping, bounds, most_rows = "counts", groups.counts.contiguous(), rows // count

    scales = w.scales if len(w.shape) == 3 else w.scales[None]
    whole = w.global_scale
    whole_strides = (0, 0) if whole is None else whole.expand(count, columns, 1).stride()[:2]
    weights = (w.codes.contiguous(), scales, whole, None if bias is None else bias.contiguous())

    def run(tile: Tile) -> None:
        plan = Plan(
            path=path,
            tile=tile,
            depth=depth,
            format=format_of(w),
            halves=halves,
            x_format=x_format,
            terms=terms,
            grouping=grouping,
            group_slots=max(triton.next_power_of_2(count), 32) if grouping == "ends" else 1,
            has_bias=bias is not None,
            gathers=routes.sources is not None,
            scatters=routes.targets is not None,
            use_ptx=target.capability > 0 and not runtime.INTERPRETED,
        )
        if grouping == "ends":  # each group that has rows may end in a tile that is not full
            row_tiles = rows // tile.rows + min(count, rows)
        else:
            row_tiles = count * triton.cdiv(most_rows, tile.rows)
        sums = (
            out
            if tile.splits == 1
            else out.new_empty(tile.splits, rows, columns, dtype=torch.float32)
        )
        runtime.launch(
            product_kernel,
            (row_tiles * triton.cdiv(columns, tile.columns), tile.splits),
            *(*x_parts, *weights, sums, bounds, routes.sources, routes.targets),
            *(rows, columns, count, *scales.stride(), *whole_strides),
            PLAN=plan,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )
        if tile.splits > 1:
            _sum(sums.transpose(0, 1), out)

    problem = Problem(
        target, path, format_of(w), terms, bounds is not None, most_rows, columns, depth
    )
    run(autotune.find_tile(problem, out.device, run))
