"""The reference matmuls, which dequantize their operands and sum in float64."""

import math

import torch
from torch import Tensor

from ...formats import Format
from ...numerics.gates import apply_gate
from ...tensor import (
    QuantizedTensor,
    format_of,
    row_chunks,
)
from ..interface import Experts, Groups, Operand
from .codec import dequantize, quantize


def matmul(
    x: Operand,
    w: QuantizedTensor,
    groups: Groups,
    bias: Tensor | None,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    rows = math.prod(x.shape[:-1])
    values, pending_format = _as_floats(x, activation_format)
    values, out = values.reshape(rows, x.shape[-1]), out.view(rows, out.shape[-1])
    for group, (first, end) in enumerate(groups.row_ranges(rows)):
        if first < end:
            matrix = w[group] if len(w.shape) == 3 else w
            out[first:end] = _matmul(values[first:end], matrix, bias, pending_format)


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    values, pending_format = _as_floats(x, activation_format)
    wide = _widest_dtype(x.device)
    totals = torch.zeros(x.shape, dtype=wide, device=x.device)
    for expert in range(len(experts.down)):
        tokens, slots = torch.nonzero(expert_ids == expert, as_tuple=True)
        if len(tokens) == 0:
            continue
        gate_up_bias, down_bias = experts.biases(expert)
        both = _matmul(values[tokens], experts.gate_up[expert], gate_up_bias, pending_format)
        inner = apply_gate(both.to(wide), experts.gate).float()
        results = _matmul(inner, experts.down[expert], down_bias, activation_format)
        totals.index_add_(0, tokens, results.to(wide) * expert_weights[tokens, slots, None])
    out.copy_(totals.float())


def _widest_dtype(device: torch.device) -> torch.dtype:
    # Summing in float64 hides the order in which PyTorch adds, and rules out TF32.
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def _as_floats(x: Operand, activation_format: Format | None) -> tuple[Tensor, Format | None]:
    """Returns `x` as floats, and the format that they must still be rounded to, if any."""
    if isinstance(x, Tensor):
        return x, activation_format
    already_rounded = format_of(x) == activation_format
    return dequantize(x, torch.float32), None if already_rounded else activation_format


def _matmul(
    rows: Tensor, matrix: QuantizedTensor, bias: Tensor | None, pending_format: Format | None
) -> Tensor:
    if pending_format is not None:  # Each row is quantized alone, to get its own global scale.
        rows = dequantize(
            quantize(rows[:, None], pending_format, pending_format.default_rule), torch.float32
        )
        rows = rows[:, 0]
    rows = rows.to(_widest_dtype(rows.device))
    sums = rows.new_empty(len(rows), len(matrix))
    for columns, chunk in row_chunks(matrix):
        sums[:, columns] = rows @ dequantize(chunk, torch.float32).to(rows.dtype).T
    return (sums if bias is None else sums + bias).float()
