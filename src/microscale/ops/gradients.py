"""The matmuls' gradients with respect to their float inputs, in float32, on any backend.

The weights are frozen, and are dequantized a few rows at a time. Rounding by `activation_format=`
counts as the identity (a straight-through estimator).
"""

import math

import torch
from torch import Tensor

from ..backends import backend_for
from ..backends.interface import Experts, Groups, Operand
from ..formats import get_activation_format
from ..numerics.gates import apply_gate, gate_gradient
from ..tensor import QuantizedTensor, row_chunks


def matmul_gradient(gradient: Tensor, w: QuantizedTensor, groups: Groups) -> Tensor:
    rows = math.prod(gradient.shape[:-1])
    incoming = gradient.reshape(rows, gradient.shape[-1]).float()
    result = incoming.new_zeros(rows, w.shape[-1])
    backend = backend_for(w.device, w)
    for group, (first, end) in enumerate(groups.row_ranges(rows)):
        if first < end:
            for columns, chunk in row_chunks(w[group] if len(w.shape) == 3 else w):
                weights = backend.dequantize(chunk, torch.float32)
                result[first:end].addmm_(incoming[first:end, columns], weights)
    return result.view(*gradient.shape[:-1], w.shape[-1])


def zero_moe_gradients(x: Operand, experts: Experts, expert_ids: Tensor) -> tuple[Tensor, ...]:
    """Returns zero gradients for x, gate_up_bias, down_bias and expert_weights."""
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
    """Returns the gradients for x, gate_up_bias, down_bias and expert_weights.

    Each expert's forward pass is recomputed, since saved activations would take more memory than x.
    """
    d_x, d_gate_up_bias, d_down_bias, d_weights = zero_moe_gradients(x, experts, expert_ids)
    format = get_activation_format(activation_format)
    backend = backend_for(x.device, x, experts.gate_up, experts.down, format)

    def forward(rows: Operand, matrix: QuantizedTensor, bias: Tensor | None) -> Tensor:
        out = d_x.new_empty(len(rows), len(matrix))
        backend.matmul(rows, matrix, Groups(), bias, format, out)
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
        d_weights[tokens, slots] = (incoming * results).sum(-1)
        d_results = incoming * expert_weights[tokens, slots, None]
        d_both = gate_gradient(matmul_gradient(d_results, down, Groups()), both, experts.gate)
        d_down_bias[expert], d_gate_up_bias[expert] = d_results.sum(0), d_both.sum(0)
        d_x.index_add_(0, tokens, matmul_gradient(d_both, gate_up, Groups()))
    return d_x, d_gate_up_bias, d_down_bias, d_weights
