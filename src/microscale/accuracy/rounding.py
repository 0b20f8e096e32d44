"""Rounding that knows a matrix's inputs: a weighted search for scales, and GPTQ.

Weights are stacks [E, N, K]. Inside they are transposed, so that one column of all their rows is
contiguous. A `global_scale` [E, 1, 1] replaces the one that NVFP4 would take from the weights.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import E4M3, Element, Format
from ..numerics import scales as rules
from ..numerics.elements import regroup, to_codes
from ..tensor import QuantizedTensor

# NVFP4 tries the scales that bring a block's largest magnitude to each of these elements.
_NVFP4_TARGETS = (6.0, 4.0, 6.5, 5.5, 5.0)
# Errors reach the columns of a panel one by one, and all later columns in one product.
_PANEL = 32


def nearest(values: Tensor, element: Element) -> Tensor:
    """The nearest elements, as floats."""
    values = values.clamp(-element.largest, element.largest)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    # The last place of `anchor` is the element's step in this binade, so adding it rounds.
    anchor = binade.clamp_(min=2.0**element.min_exponent)
    anchor *= 1.5 * 2.0 ** (23 - element.mantissa_bits)
    return values.add_(anchor).sub_(anchor)


class _Rounder:
    """Holds a stack's columns [E, K, N], and its scales [E, K / block, N] as they are chosen."""

    def __init__(self, weights: Tensor, format: Format, global_scale: Tensor | None) -> None:
        self.format, self.shape = format, tuple(weights.shape)
        self.padding = format.padded(self.shape[-1]) - self.shape[-1]
        self.columns = pad(weights.float(), (0, self.padding)).mT.contiguous()
        self.whole = global_scale
        if format.has_global_scale and global_scale is None:
            amax = self.columns.abs().amax((1, 2), keepdim=True)
            self.whole = rules.global_scale(amax, format.element, "search")
        blocks = format.blocks(self.shape[-1])
        self.scales = weights.new_empty(len(weights), blocks, self.shape[1], dtype=torch.uint8)

    def factors(self, scales: Tensor) -> Tensor:
        values = rules.scale_values(scales, self.format)
        return values if self.whole is None else values * self.whole

    def best_scales(self, block: Tensor, importance: Tensor) -> Tensor:
        """[E, 1, N], for a block [E, block, N] whose squared errors count `importance` times."""
        amax, element = block.abs().amax(1, keepdim=True), self.format.element
        if self.whole is None:
            floor = rules.choose(block, amax, self.format, "floor", None).int()
            highest = 2 * rules.E8M0_BIAS - element.emax
            candidates = [(floor + step).clamp(0, highest).byte() for step in (0, 1, -1)]
        else:
            candidates = [to_codes(amax / (t * self.whole), E4M3) for t in _NVFP4_TARGETS]
        errors, unit = [], 1 / amax.clamp(min=2.0**-126)  # or the squares could overflow
        for scales in candidates:
            factor = self.factors(scales)
            error = nearest(block * _inverse(factor), element).mul_(factor).sub_(block).mul_(unit)
            errors.append(importance.mT @ error.square_())
        best = torch.cat(errors, 1).min(1, keepdim=True).indices
        return torch.cat(candidates, 1).gather(1, best)

    def choose_every_scale(self, importance: Tensor) -> None:
        for index, block in enumerate(self.columns.split(self.format.block, 1)):
            own = importance[:, index * self.format.block :][:, : self.format.block, None]
            self.scales[:, index : index + 1] = self.best_scales(block, own)

    def pack(self, elements: Tensor) -> QuantizedTensor:
        """From [E, K, N]."""
        element, table = self.format.element, _code_table(self.format.element, elements.device)
        codes = [
            regroup(table[matrix.bfloat16().view(torch.uint16).int()].mT, element.bits, 8)
            for matrix in elements
        ]
        scales = self.scales.mT.contiguous()
        return QuantizedTensor(self.format.name, torch.stack(codes), scales, self.shape, self.whole)


def _inverse(factor: Tensor) -> Tensor:
    return factor.reciprocal().nan_to_num_(posinf=0.0)


@functools.cache
def _code_table(element: Element, device: torch.device) -> Tensor:
    """By bfloat16's bits, which hold every element."""
    values = torch.arange(1 << 16, device=device).short().view(torch.bfloat16).float()
    return to_codes(values.nan_to_num(), element)


def weighted_search(
    weights: Tensor, importance: Tensor, format: Format, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Rounds to nearest, under the scales with the least error. `importance` is [E, K]."""
    rounder = _Rounder(weights, format, global_scale)
    rounder.choose_every_scale(pad(importance, (0, rounder.padding)))
    blocks = rounder.columns.unflatten(1, (-1, format.block))
    scaled = blocks * _inverse(rounder.factors(rounder.scales))[:, :, None]
    return rounder.pack(nearest(scaled, format.element).flatten(1, 2))


def gptq(
    weights: Tensor, hessians: Tensor, format: Format, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Rounds a column at a time, and moves the later ones to make up for its error.

    `hessians` [E, K, K] are the inputs' second moments, and must be positive definite.
    """
    rounder = _Rounder(weights, format, global_scale)
    if rounder.padding:
        hessians = pad(hessians, (0, rounder.padding) * 2)
        hessians.diagonal(dim1=1, dim2=2)[:, -rounder.padding :] = 1e-6 * hessians[:, :1, 0]
    order = hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True)
    spread = torch.stack([_error_spread(h, o) for h, o in zip(hessians, order, strict=True)])
    pivots = spread.diagonal(dim1=1, dim2=2).clone()
    spread /= pivots[:, None, :]
    # What is left of a column's error, once the later ones have made up for it, counts this much.
    # Choosing scales on the way, from the moved columns, was no better and constrains the order.
    rounder.choose_every_scale(torch.empty_like(pivots).scatter_(1, order, pivots.square()))

    stack = torch.arange(len(weights), device=weights.device)[:, None]
    columns = rounder.columns[stack, order]
    errors = torch.empty_like(columns)
    for first in range(0, columns.shape[1], _PANEL):
        span = slice(first, first + _PANEL)
        panel = torch.baddbmm(columns[:, span], spread[:, :first, span].mT, errors[:, :first])
        factors = rounder.factors(rounder.scales[stack, order[:, span] // format.block])
        inverses = _inverse(factors)
        for i, k in enumerate(range(first, first + panel.shape[1])):
            wanted = torch.baddbmm(
                panel[:, i, None], spread[:, None, first:k, k], errors[:, first:k]
            )
            elements = nearest(wanted[:, 0] * inverses[:, i], format.element)
            errors[:, k] = torch.addcmul(columns[:, k], elements, factors[:, i], value=-1)
            columns[:, k] = elements
    rounder.columns[stack, order] = columns
    return rounder.pack(rounder.columns)


def _error_spread(hessian: Tensor, order: Tensor) -> Tensor:
    """The upper triangular U with U Uᵀ = the Hessian in this order.

    Column k is best rounded from its own value plus the sum over j < k of U[j, k] / U[k, k] times
    column j's error. That is GPTQ, without its inverse.
    """
    backwards = order.flip(0)
    return torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
