"""Calibrated rounding for any format with byte scales: a weighted search for scales, and GPTQ.

Weights are stacks [E, N, K]. They are transposed internally to make each column contiguous. A
`global_scale` [E, 1, 1] replaces the one that NVFP4 would compute from the weights.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import E4M3, Element, Format
from ..numerics import scales as rules
from ..numerics.elements import regroup, to_codes
from ..tensor import QuantizedTensor

# Candidate E4M3 scales map a block's amax to these values, in sixths of the largest element.
_E4M3_TARGETS = (6.0, 4.0, 6.5, 5.5, 5.0)
# GPTQ updates this many columns one by one, and then all the later ones with one matmul.
_PANEL = 32


def nearest(values: Tensor, element: Element) -> Tensor:
    """Rounds float32 values to the nearest element, and returns them as floats."""
    values = values.clamp(-element.largest, element.largest)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    # One ulp of `anchor` equals the element's step in this binade, so adding it rounds.
    anchor = binade.clamp_(min=2.0**element.min_exponent)
    anchor *= 1.5 * 2.0 ** (23 - element.mantissa_bits)
    return values.add_(anchor).sub_(anchor)


class _Rounder:
    """Holds transposed weights [E, K, N], and chooses their scales [E, K / block, N]."""

    def __init__(self, weights: Tensor, format: Format, global_scale: Tensor | None) -> None:
        self.format, self.shape = format, tuple(weights.shape)
        self.padding = format.padded(self.shape[-1]) - self.shape[-1]
        self.columns = pad(weights.float(), (0, self.padding)).mT.contiguous()
        self.global_scale = global_scale
        if format.has_global_scale and global_scale is None:
            amax = self.columns.abs().amax((1, 2), keepdim=True)
            self.global_scale = rules.choose_global_scale(amax, format.element, "search")
        blocks = format.blocks(self.shape[-1])
        self.scales = weights.new_empty(len(weights), blocks, self.shape[1], dtype=torch.uint8)

    def factors(self, scales: Tensor) -> Tensor:
        values = rules.scale_values(scales, self.format)
        return values if self.global_scale is None else values * self.global_scale

    def best_scales(self, block: Tensor, importance: Tensor) -> Tensor:
        """Returns the scales [E, 1, N] with the least weighted error for a block [E, block, N]."""
        amax, element = block.abs().amax(1, keepdim=True), self.format.element
        if self.global_scale is None:
            floor = rules.choose(block, amax, self.format, "floor", None).int()
            highest = 2 * rules.E8M0_BIAS - element.emax
            candidates = [(floor + step).clamp(0, highest).byte() for step in (0, 1, -1)]
        else:
            targets = [target * element.largest / 6 for target in _E4M3_TARGETS]
            candidates = [to_codes(amax / (t * self.global_scale), E4M3) for t in targets]
        errors, unit = [], 1 / amax.clamp(min=2.0**-126)  # Normalized errors cannot overflow.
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
        """Packs rounded elements [E, K, N] with the chosen scales."""
        element, table = self.format.element, _code_table(self.format.element, elements.device)
        codes = [
            regroup(table[matrix.bfloat16().view(torch.uint16).int()].mT, element.bits, 8)
            for matrix in elements
        ]
        scales = self.scales.mT.contiguous()
        return QuantizedTensor(
            self.format.name, torch.stack(codes), scales, self.shape, self.global_scale
        )


def _inverse(factor: Tensor) -> Tensor:
    return factor.reciprocal().nan_to_num_(posinf=0.0)


@functools.cache
def _code_table(element: Element, device: torch.device) -> Tensor:
    """Maps a bfloat16's bits to the element's code. bfloat16 holds every element exactly."""
    values = torch.arange(1 << 16, device=device).short().view(torch.bfloat16).float()
    return to_codes(values.nan_to_num(), element)


def weighted_search(
    weights: Tensor, importance: Tensor, format: Format, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Rounds to nearest, with scales that minimize squared error weighted by importance [E, K]."""
    rounder = _Rounder(weights, format, global_scale)
    rounder.choose_every_scale(pad(importance, (0, rounder.padding)))
    blocks = rounder.columns.unflatten(1, (-1, format.block))
    scaled = blocks * _inverse(rounder.factors(rounder.scales))[:, :, None]
    return rounder.pack(nearest(scaled, format.element).flatten(1, 2))


def gptq(
    weights: Tensor, hessians: Tensor, format: Format, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Rounds a column at a time, and updates the later columns to compensate for its error.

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
    # A column's error, after later columns compensate for it, is weighted by its squared pivot.
    # Scales are chosen before any rounding. Choosing them from the updated columns is no more
    # accurate, and would force the columns to be rounded block by block.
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
    """Returns the upper triangular U for which U Uᵀ is the Hessian, permuted by `order`.

    Column k is best rounded from its own value plus the sum over j < k of U[j, k] / U[k, k] times
    column j's error. That is GPTQ's update, without inverting the Hessian.
    """
    backwards = order.flip(0)
    return torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
