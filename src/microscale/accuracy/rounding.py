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
_E4M3_TARGETS = (6.0, 4.0, 6.5, 5.5, 5.0, 4.5, 7.0, 3.7, 4.25, 3.0)
# GPTQ updates this many columns one by one, and then all the later ones with one matmul.
PANEL = 32


def nearest(values: Tensor, element: Element) -> Tensor:
    """Rounds float32 values to the nearest element, and returns them as floats."""
    values = values.clamp(-element.largest, element.largest)
    # One ulp of `anchor` equals the element's step in this binade, so adding it rounds.
    anchor = _binade(values, element).mul_(1.5 * 2.0 ** (23 - element.mantissa_bits))
    return values.add_(anchor).sub_(anchor)


def neighbours(values: Tensor, element: Element) -> tuple[Tensor, Tensor]:
    """Returns the elements below and above float32 values, or the last two beyond the range."""
    inside = element.largest * (1 - 2.0**-12)
    values = values.clamp(-inside, inside)
    step = _binade(values, element).mul_(2.0**-element.mantissa_bits)
    lower = values.div_(step).floor_().mul_(step)
    return lower, lower + step


def _binade(values: Tensor, element: Element) -> Tensor:
    power = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    return power.clamp_(min=2.0**element.min_exponent)


class Rounder:
    """Holds transposed weights [E, K, N], and chooses scales [E, K / block, N] for them."""

    def __init__(self, weights: Tensor, format: Format, global_scale: Tensor | None) -> None:
        self.format, self.shape = format, tuple(weights.shape)
        self.padding = format.padded(self.shape[-1]) - self.shape[-1]
        self.columns = pad(weights.float(), (0, self.padding)).mT.contiguous()
        self.global_scale = global_scale
        if format.has_global_scale and global_scale is None:
            amax = self.columns.abs().amax((1, 2), keepdim=True)
            self.global_scale = rules.choose_global_scale(amax, format.element, "search")

    def padded(self, hessians: Tensor) -> Tensor:
        """Widens Hessians [E, K, K] to the padded columns, and keeps them positive definite."""
        if self.padding:
            hessians = pad(hessians, (0, self.padding) * 2)
            hessians.diagonal(dim1=1, dim2=2)[:, -self.padding :] = 1e-6 * hessians[:, :1, 0]
        return hessians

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
            error = nearest(block * inverse(factor), element).mul_(factor).sub_(block).mul_(unit)
            errors.append(importance.mT @ error.square_())
        best = torch.cat(errors, 1).min(1, keepdim=True).indices
        return torch.cat(candidates, 1).gather(1, best)

    def every_scale(self, columns: Tensor, importance: Tensor) -> Tensor:
        """Returns the scales for columns [E, K, N], given each column's importance [E, K]."""
        blocks, weights = (t.split(self.format.block, 1) for t in (columns, importance[..., None]))
        return torch.cat(list(map(self.best_scales, blocks, weights)), 1)

    def pack(self, elements: Tensor, scales: Tensor) -> QuantizedTensor:
        """Packs rounded elements [E, K, N] with their scales."""
        element, table = self.format.element, _code_table(self.format.element, elements.device)
        codes = [
            regroup(table[matrix.bfloat16().view(torch.uint16).int()].mT, element.bits, 8)
            for matrix in elements
        ]
        scales = scales.mT.contiguous()
        return QuantizedTensor(
            self.format.name, torch.stack(codes), scales, self.shape, self.global_scale
        )


def inverse(factor: Tensor) -> Tensor:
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
    rounder = Rounder(weights, format, global_scale)
    scales = rounder.every_scale(rounder.columns, pad(importance, (0, rounder.padding)))
    blocks = rounder.columns.unflatten(1, (-1, format.block))
    scaled = blocks * inverse(rounder.factors(scales))[:, :, None]
    return rounder.pack(nearest(scaled, format.element).flatten(1, 2), scales)


def gptq(
    weights: Tensor, hessians: Tensor, format: Format, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Rounds a column at a time, and updates the later columns to compensate for its error.

    `hessians` [E, K, K] are the inputs' second moments, and must be positive definite.

    Columns go in order of importance, so power-of-two scales are fixed before any rounding. E4M3
    scales are fine enough to fit a block's very values, which compensation moves. So with those,
    blocks go in order of importance, and each gets its scale when its turn comes.
    """
    rounder, is_blockwise = Rounder(weights, format, global_scale), format.has_global_scale
    hessians = rounder.padded(hessians)
    stack = torch.arange(len(hessians), device=hessians.device)[:, None]
    size = format.block if is_blockwise else 1
    runs = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, size))
    outer = runs.sum(2).argsort(dim=1, descending=True)
    inner = runs[stack, outer].argsort(dim=2, descending=True)
    order = (outer[..., None] * size + inner).flatten(1)
    back, blocks = order.argsort(), order // format.block

    spread = torch.stack(list(map(_error_spread, hessians, order)))
    pivots = spread.diagonal(dim1=1, dim2=2).clone()
    spread /= pivots[:, None, :]
    # A column's error, after later columns compensate for it, is weighted by its squared pivot.
    importance = pivots.square()
    if is_blockwise:
        scales = torch.empty_like(rounder.columns[:, :: format.block], dtype=torch.uint8)
    else:
        scales = rounder.every_scale(rounder.columns, importance.gather(1, back))
    # A block of zeros has the least scale. Codes under it would mend nothing, and GGUF's float16
    # scales could not hold them.
    is_open = rounder.columns.unflatten(1, (-1, format.block)).any(2) | is_blockwise

    columns, size = rounder.columns[stack, order], format.block if is_blockwise else PANEL
    elements, errors = torch.empty_like(columns), torch.empty_like(columns)
    for first in range(0, columns.shape[1], size):
        span = slice(first, first + size)
        panel = torch.baddbmm(columns[:, span], spread[:, :first, span].mT, errors[:, :first])
        if is_blockwise:
            chosen = rounder.best_scales(panel, importance[:, span, None])
            scales[stack, blocks[:, first, None]] = chosen
        at = (stack, blocks[:, span])
        factors = rounder.factors(scales[at]) * is_open[at]
        own = (t[:, span] for t in (columns, elements, errors))
        sweep(format.element, panel, spread[:, span, span].mT, factors, *own)
    return rounder.pack(elements[stack, back], scales)


def sweep(
    element: Element,
    panel: Tensor,
    pull: Tensor,
    factors: Tensor,
    base: Tensor,
    elements: Tensor,
    differences: Tensor,
) -> None:
    """Fills in each column's `elements`, and its `differences`: `base` less its new values.

    Column i is rounded from panel[i] plus the sum over j < i of pull[i, j] × differences[j].
    """
    inverses = inverse(factors)
    for i in range(panel.shape[1]):
        wanted = torch.baddbmm(panel[:, i, None], pull[:, None, i, :i], differences[:, :i])
        elements[:, i] = rounded = nearest(wanted[:, 0] * inverses[:, i], element)
        differences[:, i] = torch.addcmul(base[:, i], rounded, factors[:, i], value=-1)


def _error_spread(hessian: Tensor, order: Tensor) -> Tensor:
    """Returns the upper triangular U for which U Uᵀ is the Hessian, permuted by `order`.

    Column k is best rounded from its own value plus the sum over j < k of U[j, k] / U[k, k] times
    column j's error. That is GPTQ's update, without inverting the Hessian.
    """
    backwards = order.flip(0)
    return torch.linalg.cholesky(hessian[backwards][:, backwards]).flip(0, 1)
