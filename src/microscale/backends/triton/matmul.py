"""Launches the GEMMs: dense, grouped, masked, and the two of an MoE layer."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from ...formats import Format
from ...numerics.gates import apply_gate
from ...tensor import QuantizedTensor, format_of, materialized, storage, unprepared
from ..interface import Experts, Groups, Operand
from . import autotune, runtime
from .codec import dequantize, quantize
from .heuristics import Grouping, Mainloop, Plan, Problem, Tile, choose_mainloop
from .kernels.gemm import gemm_kernel, reduce_kernel
from .layout import Rows

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}
_REDUCE_WIDTH = 512


class _RowMap(NamedTuple):
    """Row r of a GEMM reads x[sources[r]] and writes out[targets[r]]. None means row r."""

    sources: Tensor | None = None
    targets: Tensor | None = None
    max_m: int | None = None  # A hint for the tile size: the most rows that a group should have.


def matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    _matmul(_quantize_input(x, activation_format), w, groups, bias, _RowMap(), out)


def matmul_with_dot_scaled(x: QuantizedTensor, w: QuantizedTensor, out: Tensor) -> None:
    """Runs `tl.dot_scaled` even where emulated, as a benchmark baseline. `w` is unprepared."""
    _matmul(x, w, Groups(), None, _RowMap(), out, "block_scaled")


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    (tokens, top_k), (count, hidden, _) = expert_ids.shape, experts.down.shape
    if 0 in (out.numel(), top_k, count):
        out.zero_()
        return
    # Expert ids out of range sort to the end, past every group, so that no GEMM computes them.
    ids = expert_ids.contiguous().flatten()
    keys, order = ids.where((ids >= 0) & (ids < count), count).sort(stable=True)
    ends = torch.searchsorted(keys, torch.arange(count, device=ids.device), right=True)
    groups, x = Groups(ends=ends), _quantize_input(x, activation_format)

    gate_up = out.new_empty(len(ids), experts.gate_up.shape[1], dtype=torch.float32)
    gather = _RowMap(sources=order // top_k, max_m=tokens)
    _matmul(x, experts.gate_up, groups, experts.gate_up_bias, gather, gate_up)
    gated = _quantize_input(apply_gate(gate_up, experts.gate), activation_format)
    results = out.new_empty(len(ids), hidden, dtype=torch.float32)
    scatter = _RowMap(targets=order, max_m=tokens)
    _matmul(gated, experts.down, groups, experts.down_bias, scatter, results)
    _reduce(results.view(tokens, top_k, hidden), out, ids, expert_weights.contiguous(), count)


def _quantize_input(x: Operand, format: Format | None) -> Operand:
    if format is None or (isinstance(x, QuantizedTensor) and format_of(x) == format):
        return x
    values = x if isinstance(x, Tensor) else dequantize(x, torch.float32)
    # Each row is quantized as its own matrix, so that NVFP4 gets a global scale per token.
    return quantize(values.unsqueeze(-2), format, format.default_rule)


def _reduce(
    parts: Tensor,
    out: Tensor,
    ids: Tensor | None = None,
    weights: Tensor | None = None,
    experts: int = 0,
) -> None:
    m, count, n = parts.shape
    runtime.launch(
        reduce_kernel,
        (m, triton.cdiv(n, _REDUCE_WIDTH)),
        *(parts, ids, weights, out, n, parts.stride(0), parts.stride(1), experts),
        PARTS=count,
        ROUTED=ids is not None,
        WIDTH=_REDUCE_WIDTH,
        enable_fp_fusion=True,
    )


def _matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    row_map: _RowMap,
    out: Tensor,
    mainloop: Mainloop | None = None,
) -> None:
    count, (n, k) = math.prod(w.shape[:-2]), w.shape[-2:]
    if out.numel() == 0 or count == 0:
        return
    m, target = out.numel() // n, runtime.target_of(out.device)
    layout = storage(w).layout
    halves = isinstance(layout, Rows) and layout.halves
    w = layout.stored(w) if isinstance(layout, Rows) else unprepared(w)

    x_format = None if isinstance(x, Tensor) else format_of(x)
    mainloop = mainloop or choose_mainloop(target, x_format, format_of(w), halves, k)
    if mainloop == "bf16" and isinstance(x, QuantizedTensor):
        # bfloat16 holds an MX value exactly, but other scale types need float32.
        x = dequantize(x, torch.bfloat16 if format_of(x).scale == "e8m0" else torch.float32)
        x_format = None
    x_parts: tuple[Tensor, Tensor | None]
    if isinstance(x, Tensor):
        x_parts, terms = (materialized(x).contiguous(), None), _TERMS[x.dtype]
    else:
        x = unprepared(x)
        x_parts, terms = (x.codes.contiguous(), x.scales.contiguous()), 1

    grouping: Grouping = "none"
    bounds, max_m = None, m
    if groups.ends is not None:
        grouping, bounds, max_m = "ends", groups.ends.contiguous(), row_map.max_m or m
    elif groups.counts is not None:
        grouping, bounds, max_m = "counts", groups.counts.contiguous(), m // count

    scales = w.scales if len(w.shape) == 3 else w.scales[None]
    global_scale = w.global_scale
    global_strides = (0, 0) if global_scale is None else global_scale.expand(count, n, 1).stride()
    bias = None if bias is None else bias.contiguous()
    weights = (w.codes.contiguous(), scales, global_scale, bias)

    def run(tile: Tile) -> None:
        plan = Plan(
            mainloop=mainloop,
            tile=tile,
            k=k,
            w_format=format_of(w),
            halves=halves,
            x_format=x_format,
            terms=terms,
            grouping=grouping,
            group_slots=max(triton.next_power_of_2(count), 32) if grouping == "ends" else 1,
            has_bias=bias is not None,
            gathers=row_map.sources is not None,
            scatters=row_map.targets is not None,
            use_ptx=target.capability > 0 and not runtime.INTERPRETED,
        )
        if grouping == "ends":  # Each non-empty group may end in a partial tile.
            m_tiles = m // tile.block_m + min(count, m)
        else:
            m_tiles = count * triton.cdiv(max_m, tile.block_m)
        sums = out
        if tile.split_k > 1:
            sums = out.new_empty(tile.split_k, m, n, dtype=torch.float32)
        runtime.launch(
            gemm_kernel,
            (m_tiles * triton.cdiv(n, tile.block_n), tile.split_k),
            *(*x_parts, *weights, sums, bounds, row_map.sources, row_map.targets),
            *(m, n, count, *scales.stride(), *global_strides[:2]),
            PLAN=plan,
            num_warps=tile.warps,
            num_stages=tile.stages,
            enable_fp_fusion=True,
        )
        if tile.split_k > 1:
            _reduce(sums.transpose(0, 1), out)

    problem = Problem(target, mainloop, format_of(w), terms, bounds is not None, max_m, n, k)
    run(autotune.find_tile(problem, out.device, run))
