"""Gradients of the products for their float inputs, in float32, on any backend.

The weights are frozen, and are expanded a slab at a time. Rounding by `activation_format=` counts
as the identity (a straight-through estimate).
"""

import math

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.interface import Experts, Groups, Operand
from ..formats import get_activation_format
from ..numerics.gates import Gate, apply_gate
from ..tensor import QuantizedTensor, row_chunks


def product_gradient(gradient: Tensor, w: QuantizedTensor, groups: Groups) -> Tensor:
    rows = math.prod(gradient.shape[:-1])
    incoming = gradient.reshape(rows, gradient.shape[-1]).float()
    result = incoming.new_zeros(rows, w.shape[-1])
    backend = backend_for(w.device)
    for group, (first, end) in enumerate(groups.row_ranges(rows)):
        if first < end:
            for columns, slab in row_chunks(w[group] if len(w.shape) == 3 else w):
                weights = backend.dequantize(slab, torch.float32)
                result[first:end].addmm_(incoming[first:end, columns], weights)
    return result.view(*gradient.shape[:-1], w.shape[-1])


def zero_moe_gradients(x: Operand, experts: Experts, expert_ids: Tensor) -> tuple[Tensor, ...]:
    """For x, gate_up_bias, down_bias and expert_weights."""
    shapes = (x.shape, experts.gate_up.shape[:2], experts.down.shape[:2], expert_ids.shape)
    return tuple(torch.zeros(shape, dtype=torch.float32, device=x.device) for shape in shapes)


def moe_gradients(
    x: Operand,
    experts: Experts,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation_format: str | None,
    gradient: Tensor,
) -> tuple[Tensor, ...]:
    """Runs each expert again, since keeping its inner values would take more memory than x."""
    for_x, for_gate_up_bias, for_down_bias, for_weights = zero_moe_gradients(x, experts, expert_ids)
    backend, rounding = backend_for(x.device), get_activation_format(activation_format)

    def forward(rows: Operand, matrix: QuantizedTensor, bias: Tensor | None) -> Tensor:
        out = for_x.new_empty(len(rows), len(matrix))
        backend.matmul(rows, matrix, Groups(), bias, rounding, out)
        return out

    for expert in range(len(experts.down)):
        tokens, slots = torch.nonzero(expert_ids == expert, as_tuple=True)
        if len(tokens) == 0:
            continue
        gate_up, down = experts.gate_up[expert], experts.down[expert]
        gate_up_bias, down_bias = experts.biases(expert)
        both = forward(x[tokens], gate_up, gate_up_bias)
        results = forward(apply_gate(both, experts.gate), down, down_bias)

        incoming = gradient[tokens].float()
        for_weights[tokens, slots] = (incoming * results).sum(-1)
        for_results = incoming * expert_weights[tokens, slots, None]
        for_both = _gate_gradient(product_gradient(for_results, down, Groups()), both, experts.gate)
        for_down_bias[expert], for_gate_up_bias[expert] = for_results.sum(0), for_both.sum(0)
        for_x.index_add_(0, tokens, product_gradient(for_both, gate_up, Groups()))
    return for_x, for_gate_up_bias, for_down_bias, for_weights


def _gate_gradient(gradient: Tensor, both: Tensor, gate: Gate) -> Tensor:
    # Written out, because autograd does not run inside an operator. Each gate is g * p(g) * up.
    g, up = both.tensor_split(2, dim=-1)
    g_passes: Tensor | bool = True
    up_passes: Tensor | bool = True
    alpha = 1.0
    if gate.name == "clamped_swiglu":
        g_passes, up_passes, alpha = g <= gate.limit, up.abs() <= gate.limit, gate.alpha
        g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit) + 1
    if gate.name == "gelu":
        p, slope = torch.special.ndtr(g), torch.exp(-g * g / 2) / math.sqrt(2 * math.pi)
    else:
        p = torch.sigmoid(alpha * g)
        slope = alpha * p * (1 - p)
    return torch.cat([gradient * up * (p + g * slope) * g_passes, gradient * g * p * up_passes], -1)
