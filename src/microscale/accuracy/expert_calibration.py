"""Quantizes the experts of one module, each on the tokens that are routed to it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..checkpoints import stack
from ..formats import Format
from ..models.layers import expert_biases, output_norm, own_gate
from ..ops.codec import dequantize
from ..ops.matmul import linear
from ..tensor import QuantizedTensor
from .statistics import Fit, Moments

# A function that quantizes a stack of weights given their Hessians, or the finished stack itself.
Quantizer = Callable[[Tensor, Tensor], QuantizedTensor] | QuantizedTensor
_GROUP_BYTES = 64 << 20  # experts are quantized in groups whose Hessians take about this much


def ends_in_down(module: nn.Module, stacks: int) -> bool:
    """Whether the module's output is a sum of down projections, so that those can be fitted."""
    return stacks > 1 and output_norm(module) is None


def calibrate_experts(
    module: nn.Module,
    routed: Sequence[Tensor],
    weights: Sequence[Tensor],
    quantizers: Sequence[Quantizer],
    target: tuple[Tensor, Format] | None,
) -> tuple[list[QuantizedTensor], Callable[[], Tensor] | None]:
    """Returns the quantized stacks, and if `ends_in_down` a function for their output [T, H].

    `routed` is the module's input: x [T, H], expert ids [T, k] and routing weights [T, k]. The last
    of several `weights` is down, and the others read x. Given a `target` output and down's format,
    down is fitted to that output before it is quantized.
    """
    x, ids, top_k_weights = routed
    # A model marks a skipped or zero-computation choice by giving some expert a weight of zero.
    ids = ids.masked_fill(top_k_weights == 0, -1)
    choices = [(ids == expert).nonzero().unbind(1) for expert in range(len(weights[0]))]
    tokens = [token for token, _ in choices]
    # An expert's error is multiplied by the routing weight, so its inputs are weighted to match.
    routing_weights = [top_k_weights[choice][:, None] for choice in choices]

    def input_hessian(e: int) -> Tensor:
        # The square root keeps a few tokens with large routing weights from dominating.
        return Moments(x).add(x[tokens[e]].mul_(routing_weights[e].abs().sqrt())).hessian()

    readers = range(max(len(weights) - 1, 1))
    packed = [_quantize_stack(quantizers[i], weights[i], input_hessian) for i in readers]
    if len(weights) == 1:
        return packed, None

    gate, (first_bias, down_bias) = own_gate(module), expert_biases(module)
    down, inner = weights[-1], []
    for e, own in enumerate(tokens):
        rows, bias = x[own], None if first_bias is None else first_bias[e]
        h = torch.cat([linear(rows, q[e], bias) for q in packed], 1)
        # Activations are kept in bfloat16 to save memory, since each token has top_k of them.
        inner.append((gate(h) * routing_weights[e]).bfloat16())

    def output_of(matrix: Callable[[int], Tensor]) -> Tensor:
        total = x.new_zeros(len(x), down.shape[1])
        for e, own in enumerate(tokens):
            part = inner[e].float() @ matrix(e).T
            part = part if down_bias is None else part + routing_weights[e] * down_bias[e]
            total.index_add_(0, own, part)
        return total

    error = None
    if target is not None:
        error, down = target[0] - output_of(down.__getitem__), down.clone()

    def down_hessian(e: int) -> Tensor:
        """Returns the Hessian of down[e]'s inputs. Given a target, first fits down[e] to it."""
        h = inner[e].float()
        moments = Moments(h).add(h)
        if target is not None and error is not None:
            change = Fit(down[e], target[1]).add(h, error[tokens[e]]).change(moments)
            # Subtract what this expert corrected, so that no other expert corrects it again.
            error.index_add_(0, tokens[e], h @ change.T, alpha=-1)
            down[e] += change
        return moments.hessian()

    q_down = _quantize_stack(quantizers[-1], down, down_hessian)
    return [*packed, q_down], lambda: output_of(lambda e: dequantize(q_down[e]))


def _quantize_stack(
    quantizer: Quantizer, weights: Tensor, hessian: Callable[[int], Tensor]
) -> QuantizedTensor:
    if isinstance(quantizer, QuantizedTensor):
        return quantizer
    count, size = len(weights), max(_GROUP_BYTES // (4 * weights.shape[-1] ** 2), 1)
    groups = []
    for first in range(0, count, size):
        hessians = torch.stack([hessian(e) for e in range(first, min(first + size, count))])
        groups.append(quantizer(weights[first : first + size], hessians))
    packed = stack(count, lambda e: groups[e // size][e % size])
    assert isinstance(packed, QuantizedTensor)
    return packed
