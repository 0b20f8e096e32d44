"""The products, as plain sums over dequantized operands."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ...formats import Format
from ...tensor import QuantizedTensor
from ..interface import Experts, Gate, Groups, Operand
from .codec import dequantize, quantize

_SLAB_ELEMENTS = 1 << 21


def slabs(matrix: QuantizedTensor) -> Iterator[tuple[slice, QuantizedTensor]]:
    """A matrix in runs of rows, so that no more than a few megabytes are ever expanded."""
    rows, columns = matrix.shape
    step = max(_SLAB_ELEMENTS // max(columns, 1), 1)
    for first in range(0, rows, step):
        yield slice(first, first + step), matrix[first : first + step]


def apply_gate(both: Tensor, gate: Gate) -> Tensor:
    g, up = both.tensor_split(2, dim=-1)
    if gate.name == "clamped_swiglu":
        g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
        return g * torch.sigmoid(gate.alpha * g) * (up + 1)
    if gate.name == "gelu":  # by erfc, since 1 + erf cancels where g is negative
        return g * 0.5 * torch.erfc(g * -math.sqrt(0.5)) * up
    return functional.silu(g) * up


def multiply(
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
    already_rounded = x._format == activation_format
    return dequantize(x, torch.float32), None if already_rounded else activation_format


def _product(
    rows: Tensor, matrix: QuantizedTensor, bias: Tensor | None, rounding: Format | None
) -> Tensor:
    if rounding is not None:  # each row is a matrix of its own, and so has its own global scale
        rows = dequantize(quantize(rows[:, None], rounding, rounding.default_rule), torch.float32)
        rows = rows[:, 0]
    rows = rows.to(_widest_dtype(rows.device))
    sums = rows.new_empty(len(rows), len(matrix))
    for columns, slab in slabs(matrix):
        sums[:, columns] = rows @ dequantize(slab, torch.float32).to(rows.dtype).T
    return (sums if bias is None else sums + bias).float()
