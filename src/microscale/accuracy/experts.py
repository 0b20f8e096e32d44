"""Calibrates one layer's experts, each on the tokens that are routed to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..checkpoints import stack
from ..formats import Format
from ..models.layers import find_gate, to_moe_order
from ..numerics.gates import apply_gate
from ..ops.codec import dequantize
from ..ops.matmul import linear
from ..tensor import QuantizedTensor
from .statistics import Fit, Moments

# Rounds a stack of weights given their Hessians; or is the whole stack, rounded already.
Rounding = Callable[[Tensor, Tensor], QuantizedTensor] | QuantizedTensor

# Experts are rounded in groups, whose Hessians take about this much.
_GROUP_BYTES = 64 << 20


class ExpertInputs(NamedTuple):
    x: Tensor  # [T, H]
    ids: Tensor  # [T, k]
    weights: Tensor  # [T, k]


def calibrate_experts(
    module: nn.Module,
    routed: ExpertInputs,
    weights: Sequence[Tensor],
    roundings: Sequence[Rounding],
    target: tuple[Tensor, Format] | None,
) -> tuple[QuantizedTensor, QuantizedTensor, Tensor]:
    """Gives gate_up, down, and their output [T, H]. `weights` and `roundings` are in that order.

    Where there is a `target` for the output, `down` is fitted to it first, for that format.
    """
    (gate_up, down), x, gate = weights, routed.x, find_gate(module)
    assert gate is not None
    biases = [getattr(module, f"{name}_proj_bias", None) for name in ("gate_up", "down")]
    if biases[0] is not None:
        biases[0] = to_moe_order(biases[0], module, "gate_up_proj_bias")
    choices = [(routed.ids == expert).nonzero().unbind(1) for expert in range(len(down))]
    tokens = [token for token, _ in choices]
    # An expert's error reaches the output times its routing weight.
    shares = [routed.weights[choice][:, None] for choice in choices]

    def first_hessian(e: int) -> Tensor:
        # The root, since the largest shares would otherwise leave too few tokens that count.
        return Moments(x).add(x[tokens[e]].mul_(shares[e].abs().sqrt())).hessian()

    first = _round(roundings[0], gate_up, first_hessian)
    # Kept narrow, because there are k of these for each token.
    inner = [
        (apply_gate(linear(x[own], first[e], _row(biases[0], e)), gate) * shares[e]).bfloat16()
        for e, own in enumerate(tokens)
    ]

    def output_of(matrix: Callable[[int], Tensor]) -> Tensor:
        total = torch.zeros_like(x)
        for e, own in enumerate(tokens):
            part = inner[e].float() @ matrix(e).T
            total.index_add_(0, own, part if biases[1] is None else part + shares[e] * biases[1][e])
        return total

    shortfall = None
    if target is not None:
        shortfall, down = target[0] - output_of(down.__getitem__), down.clone()

    def second_hessian(e: int) -> Tensor:
        """Fits this expert too. They take turns, or each of a token's would mend the same error."""
        h = inner[e].float()
        moments = Moments(h).add(h)
        if target is not None and shortfall is not None:
            change = Fit(down[e], target[1]).add(h, shortfall[tokens[e]]).change(moments)
            shortfall.index_add_(0, tokens[e], h @ change.T, alpha=-1)
            down[e] += change
        return moments.hessian()

    second = _round(roundings[1], down, second_hessian)
    return first, second, output_of(lambda e: dequantize(second[e]))


def _row(biases: Tensor | None, expert: int) -> Tensor | None:
    return None if biases is None else biases[expert]


def _round(
    rounding: Rounding, weights: Tensor, hessian: Callable[[int], Tensor]
) -> QuantizedTensor:
    if isinstance(rounding, QuantizedTensor):
        return rounding
    count, size = len(weights), max(_GROUP_BYTES // (4 * weights.shape[-1] ** 2), 1)
    groups = []
    for first in range(0, count, size):
        hessians = torch.stack([hessian(e) for e in range(first, min(first + size, count))])
        groups.append(rounding(weights[first : first + size], hessians))
    packed = stack(count, lambda e: groups[e // size][e % size])
    assert isinstance(packed, QuantizedTensor)
    return packed
