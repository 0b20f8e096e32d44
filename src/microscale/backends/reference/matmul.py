"""The products, as plain sums over dequantized operands."""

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
    values, rounding = _as_floats(x, activation_format)
    values, out = values.reshape(rows, x.shape[-1]), out.view(rows, out.shape[-1])
    for group, (first, end) in enumerate(groups.row_ranges(rows)):
        if first < end:
            matrix = w[group] if len(w.shape) == 3 else w
            out[first:end] = _product(values[first:end], matrix, bias, rounding)


def moe(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: Format | None,
    out: Tensor,
) -> None:
    values, rounding = _as_floats(x, activation_format)
    wide = _widest_dtype(x.device)
    totals = torch.zeros(x.shape, dtype=wide, device=x.device)
    for expert in range(len(experts.down)):
        tokens, slots = torch.nonzero(expert_ids == expert, as_tuple=True)
        if len(tokens) == 0:
            continue
        gate_up_bias, down_bias = experts.biases(expert)
        both = _product(values[tokens], experts.gate_up[expert], gate_up_bias, rounding)
        inner = apply_gate(both.to(wide), experts.gate).float()
        results = _product(inner, experts.down[expert], down_bias, activation_format)
        totals.index_add_(0, tokens, results.to(wide) * expert_weights[tokens, slots, None])
    out.copy_(totals.float())


def _widest_dtype(device: torch.device) -> torch.dtype:
    # Wide sums hide the order in which PyTorch adds, and are safe from TF32.
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def _as_floats(x: Operand, activation_format: Format | None) -> tuple[Tensor, Format | None]:
    """The values of `x`, and the format that they have yet to be rounded to."""
    if isinstance(x, Tensor):
        return x, activation_format
    already_rounded = format_of(x) == activation_format
    return dequantize(x, torch.float32), None if already_rounded else activation_format


def _product(
    rows: Tensor, matrix: QuantizedTensor, bias: Tensor | None, rounding: Format | None
) -> Tensor:
    if rounding is not None:  # each row is a matrix of its own, and so has its own global scale
        rows = dequantize(quantize(rows[:, None], rounding, rounding.default_rule), torch.float32)
        rows = rows[:, 0]
    rows = rows.to(_widest_dtype(rows.device))
    sums = rows.new_empty(len(rows), len(matrix))
    for columns, slab in row_chunks(matrix):
        sums[:, columns] = rows @ dequantize(slab, torch.float32).to(rows.dtype).T
    return (sums if bias is None else sums + bias).float()
