"""Launches the GEMMs: dense, grouped, masked, and the two of an MoE layer."""

import torch
import triton
from torch import Tensor

from ...formats import Format
from ...numerics.gates import GateFormula
from ...tensor import QuantizedTensor, format_of
from ..interface import Experts, Groups, Operand
from . import runtime
from .codec import dequantize, quantize
from .gemm import Gemm, RowMap
from .heuristics import Mainloop, Tile
from .kernels.reduce import combine_kernel, split_k_kernel
from .kernels.sort import sort_kernel

_REDUCE_WIDTH = 512
_SORT_WIDTH = 1024


def matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    _matmul(_quantize_input(x, activation_format), w, groups, bias, RowMap(), out)


def matmul_with_dot_scaled(x: QuantizedTensor, w: QuantizedTensor, out: Tensor) -> None:
    """Runs `tl.dot_scaled` even where emulated, as a benchmark baseline. `w` is unprepared."""
    _matmul(x, w, Groups(), None, RowMap(), out, mainloop="block_scaled")


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
    *,
    keeps_input_dtype: bool = False,
) -> None:
    """Sorts, runs two GEMMs and combines. A first GEMM that splits K takes a fifth launch.

    With a bfloat16 `x` and no `activation_format`, the values between the GEMMs are bfloat16 if
    `out` is too, or with `keeps_input_dtype`. Otherwise they are float32, which takes three dots.
    """
    (tokens, top_k), (count, hidden, inner) = expert_ids.shape, experts.down.shape
    if 0 in (out.numel(), top_k, count):
        out.zero_()
        return
    choices = tokens * top_k
    ends, sources, targets = (
        out.new_empty(n, dtype=torch.int64) for n in (count, choices, choices)
    )
    runtime.launch(
        sort_kernel,
        (count,),
        *(expert_ids, ends, sources, targets, choices, *expert_ids.stride()),
        TOP_K=top_k,
        WIDTH=_SORT_WIDTH,
    )
    groups, x = Groups(ends=ends), _quantize_input(x, activation_format)

    # float16 could overflow here, and a value that is to be quantized must not round twice.
    is_bf16 = isinstance(x, Tensor) and x.dtype == torch.bfloat16
    is_bf16 &= keeps_input_dtype or out.dtype == torch.bfloat16
    gated = out.new_empty(choices, inner, dtype=torch.bfloat16 if is_bf16 else torch.float32)
    gather = RowMap(sources=sources, max_m=tokens)
    _matmul(x, experts.gate_up, groups, experts.gate_up_bias, gather, gated, experts.gate.formula)

    def combine(parts: Tensor) -> None:
        runtime.launch(
            combine_kernel,
            (tokens, triton.cdiv(hidden, _REDUCE_WIDTH)),
            *(parts, expert_ids, expert_weights, out, hidden, count),
            *(*expert_ids.stride(), *expert_weights.stride()),
            SPLITS=len(parts),
            TOP_K=top_k,
            WIDTH=_REDUCE_WIDTH,
            **runtime.early_launch(out.device),
        )

    scatter = RowMap(targets=targets, max_m=tokens)
    x = _quantize_input(gated, activation_format)
    gemm = Gemm(x, experts.down, groups, experts.down_bias, scatter, choices)
    gemm.run(lambda tile: combine(gemm.partial_sums(tile)))


def _quantize_input(x: Operand, format: Format | None) -> Operand:
    if format is None or (isinstance(x, QuantizedTensor) and format_of(x) == format):
        return x
    values = x if isinstance(x, Tensor) else dequantize(x, torch.float32)
    # Each row is quantized as its own matrix, so that NVFP4 gets a global scale per token.
    return quantize(values.unsqueeze(-2), format, format.default_rule)


def _matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    row_map: RowMap,
    out: Tensor,
    gate: GateFormula | None = None,
    mainloop: Mainloop | None = None,
) -> None:
    if out.numel() == 0 or 0 in w.shape[:-2]:
        return
    columns = w.shape[-2] // (2 if gate and gate.is_gated else 1)
    gemm = Gemm(x, w, groups, bias, row_map, out.numel() // columns, mainloop)

    def run(tile: Tile) -> None:
        if tile.split_k == 1:
            gemm.launch(tile, out, gate)
            return
        runtime.launch(
            split_k_kernel,
            (gemm.problem.m, triton.cdiv(columns, _REDUCE_WIDTH)),
            *(gemm.partial_sums(tile), gemm.bounds, out, columns, gemm.problem.groups),
            SPLITS=tile.split_k,
            GROUPING=gemm.problem.grouping,
            GROUP_SLOTS=gemm.group_slots,
            GATE=gate,
            WIDTH=_REDUCE_WIDTH,
            **runtime.early_launch(out.device),
        )

    gemm.run(run)
