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
_PANEL = 32
# Two-sided rounding takes the rows in this many groups, each of which costs a loop over columns.
_ROW_GROUPS = 8
# A row moves by at most this share of a rounding error to compensate for other rows. G and H are
# not independent, so a row that moves far for the sake of a few tokens is ruined for the others.
_MAX_SHIFT = 0.6


def nearest(values: Tensor, element: Element) -> Tensor:
    """Rounds float32 values to the nearest element, and returns them as floats."""
    values = values.clamp(-element.largest, element.largest)
    binade = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    # One ulp of `anchor` equals the element's step in this binade, so adding it rounds.
    anchor = binade.clamp_(min=2.0**element.min_exponent)
    anchor *= 1.5 * 2.0 ** (23 - element.mantissa_bits)
    return values.add_(anchor).sub_(anchor)


class _Rounder:
    """Holds transposed weights [E, K, N], and chooses scales [E, K / block, N] for them."""

    def __init__(self, weights: Tensor, format: Format, global_scale: Tensor | None) -> None:
        self.format, self.shape = format, tuple(weights.shape)
        self.padding = format.padded(self.shape[-1]) - self.shape[-1]
        self.columns = pad(weights.float(), (0, self.padding)).mT.contiguous()
        self.global_scale = global_scale
        if format.has_global_scale and global_scale is None:
            amax = self.columns.abs().amax((1, 2), keepdim=True)
            self.global_scale = rules.choose_global_scale(amax, format.element, "search")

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
    scales = rounder.every_scale(rounder.columns, pad(importance, (0, rounder.padding)))
    blocks = rounder.columns.unflatten(1, (-1, format.block))
    scaled = blocks * _inverse(rounder.factors(scales))[:, :, None]
    return rounder.pack(nearest(scaled, format.element).flatten(1, 2), scales)


def gptq(
    weights: Tensor, hessians: Tensor, format: Format, global_scale: Tensor | None = None
) -> QuantizedTensor:
    """Rounds a column at a time, and updates the later columns to compensate for its error.

    `hessians` [E, K, K] are the inputs' second moments, and must be positive definite.
    """
    rounder = _Rounder(weights, format, global_scale)
    elements, scales, _ = _ColumnSolver(rounder, hessians, refines=False).round(rounder.columns)
    return rounder.pack(elements, scales)


def two_sided_gptq(
    weights: Tensor,
    hessians: Tensor,
    output_hessians: Tensor | None,
    format: Format,
    global_scale: Tensor | None = None,
) -> QuantizedTensor:
    """Rounds for a low tr(Dᵀ G D H), where D is the error, H a Hessian and G an output Hessian.

    `output_hessians` [E, N, N] are the second moments of the loss's gradient at the outputs, and
    None stands for the identity. Rows are rounded in groups, the most important first. Each group
    compensates for the earlier ones' errors, as GPTQ's columns do, and is then refined.
    """
    rounder = _Rounder(weights, format, global_scale)
    solver = _ColumnSolver(rounder, hessians, refines=True)
    if output_hessians is None:
        return rounder.pack(*solver.round(rounder.columns)[:2])
    order = output_hessians.diagonal(dim1=1, dim2=2).argsort(dim=1, descending=True)
    spread = torch.stack(list(map(_error_spread, output_hessians, order)))
    columns = rounder.columns.take_along_dim(order[:, None], 2)
    errors, scales, size = torch.empty_like(columns), [], -(-order.shape[1] // _ROW_GROUPS)
    norms = columns.norm(dim=1)
    for first in range(0, order.shape[1], size):
        group = slice(first, first + size)
        shares = torch.linalg.solve_triangular(
            spread[:, group, group], spread[:, :first, group], upper=True, left=False
        )
        shift = errors[:, :, :first] @ shares
        if first:
            usual = (errors[:, :, :size].norm(dim=1) / norms[:, :size]).nan_to_num_(0, 0).mean(1)
            excess = shift.norm(dim=1) / (_MAX_SHIFT * usual[:, None] * norms[:, group])
            shift /= excess.nan_to_num_(1).clamp_(min=1)[:, None]
        columns[:, :, group], own, left = solver.round(columns[:, :, group] + shift)
        errors[:, :, group] = left - shift
        scales.append(own)
    back = order.argsort()[:, None]
    return rounder.pack(*(t.take_along_dim(back, 2) for t in (columns, torch.cat(scales, 2))))


class _ColumnSolver:
    """Factors the Hessians [E, K, K] once, and runs GPTQ on any rows of the rounder's weights.

    Columns go in order of importance, so power-of-two scales are fixed before any rounding. E4M3
    scales are fine enough to fit a block's very values, which compensation moves. So with those,
    blocks go in order of importance, and each gets its scale when its turn comes.
    """

    def __init__(self, rounder: _Rounder, hessians: Tensor, refines: bool) -> None:
        self._rounder, self._is_blockwise = rounder, rounder.format.has_global_scale
        if padding := rounder.padding:
            hessians = pad(hessians, (0, padding) * 2)
            hessians.diagonal(dim1=1, dim2=2)[:, -padding:] = 1e-6 * hessians[:, :1, 0]
        self._stack = torch.arange(len(hessians), device=hessians.device)[:, None]
        size = rounder.format.block if self._is_blockwise else 1
        runs = hessians.diagonal(dim1=1, dim2=2).unflatten(1, (-1, size))
        outer = runs.sum(2).argsort(dim=1, descending=True)
        inner = runs[self._stack, outer].argsort(dim=2, descending=True)
        self._order = order = (outer[..., None] * size + inner).flatten(1)
        self._blocks = order // rounder.format.block

        self._spread = torch.stack(list(map(_error_spread, hessians, order)))
        pivots = self._spread.diagonal(dim1=1, dim2=2).clone()
        self._spread /= pivots[:, None, :]
        # A column's error, after later columns compensate for it, is weighted by its squared pivot.
        self._importance = pivots.square()
        self._pull = None  # Row k says how far each column's error moves column k's best value.
        if refines:
            self._pull = torch.stack([h[o][:, o] for h, o in zip(hessians, order, strict=True)])
            self._pull /= self._pull.diagonal(dim1=1, dim2=2)[..., None].clone()

    def round(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the elements, the scales and the errors for columns [E, K, rows]."""
        rounder, stack, back = self._rounder, self._stack, self._order.argsort()
        block, spread = rounder.format.block, self._spread
        if self._is_blockwise:
            scales = torch.empty_like(columns[:, ::block], dtype=torch.uint8)
        else:
            scales = rounder.every_scale(columns, self._importance.gather(1, back))
        columns = columns[stack, self._order]
        elements, errors = torch.empty_like(columns), torch.empty_like(columns)
        size = block if self._is_blockwise else _PANEL
        for first in range(0, columns.shape[1], size):
            span = slice(first, first + size)
            panel = torch.baddbmm(columns[:, span], spread[:, :first, span].mT, errors[:, :first])
            if self._is_blockwise:
                chosen = rounder.best_scales(panel, self._importance[:, span, None])
                scales[stack, self._blocks[:, first, None]] = chosen
            factors = rounder.factors(scales[stack, self._blocks[:, span]])
            pull = spread[:, span, span].mT
            self._sweep(panel, pull, factors, columns[:, span], elements[:, span], errors[:, span])
        if self._pull is not None:
            self._descend(self._pull, scales, elements, errors)
        return elements[stack, back], scales, errors[stack, back]

    def _descend(self, pull: Tensor, scales: Tensor, elements: Tensor, errors: Tensor) -> None:
        """Coordinate descent: rounds each column again, now that all the others' errors are known.

        No step can raise the objective. A second sweep would gain under 0.1%.
        """
        for first in range(0, elements.shape[1], _PANEL):
            span = slice(first, first + _PANEL)
            factors = self._rounder.factors(scales[self._stack, self._blocks[:, span]])
            values = elements[:, span] * factors
            panel, changes = torch.baddbmm(values, pull[:, span], errors), torch.empty_like(values)
            self._sweep(panel, pull[:, span, span], factors, values, elements[:, span], changes)
            errors[:, span] += changes

    def _sweep(
        self,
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
        element, inverses = self._rounder.format.element, _inverse(factors)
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
