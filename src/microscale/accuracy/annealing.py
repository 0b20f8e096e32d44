"""Rounds all of a matrix's weights together, for a low tr(Dᵀ G D H), where D is the error.

H is the Hessian of the inputs, and G that of the loss's gradient at the outputs. Each weight moves
freely between its two neighbouring elements, with momentum, down the objective's gradient. A force
that grows with time pushes it to one of the two, so the others compensate while it decides. This is
ballistic simulated bifurcation (Goto et al., 2021). A sweep of coordinate descent follows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import Format
from ..ops.codec import quantize
from ..ops.matmul import linear
from ..tensor import QuantizedTensor
from .rounding import PANEL, Rounder, inverse, neighbours, sweep

_STEPS = 60  # Five times as many would gain about 1%.
_RESCALING_STEPS = (12, 24)  # Here scales and neighbours are chosen again, for the moved weights.
_FIRST_FORCE = 0.3  # At 1, where it ends, a weight has no stable place but at an element.
_MOMENTUM = 0.97
_RATE = 3.3  # in units of one over the largest eigenvalue; it is stable under 2 × (1 + momentum)
_POWER_STEPS = 100  # Fewer can miss a lone eigenvalue, and the rate is then unstable.
_COARSE_FIRST = 0.3  # The force grows as this power of the step, so that fine steps decide last.
_SLAB_ROWS = 4096  # Taller matrices go in slabs, since a step costs the square of the rows.
_INPUT_CAP, _OUTPUT_CAP = 10.0, 6.0
# The last sweep restores this share of what H's cap cut off. That is enough for an attention sink,
# and more would fit the calibration text too closely.
_RESTORED = 0.1


def anneal(
    weights: Tensor,
    hessians: Tensor,
    output_hessians: Tensor | None,
    format: Format,
    global_scale: Tensor | None = None,
) -> QuantizedTensor:
    """Quantizes weights [E, N, K], given H [E, K, K] and G [E, N, N]. None is the identity."""
    rounder, results = Rounder(weights, format, global_scale), []
    for e, hessian in enumerate(rounder.padded(hessians)):
        shared = None if rounder.global_scale is None else rounder.global_scale[e, None]
        inputs, slabs = _capped(hessian, _INPUT_CAP), []
        for first in range(0, weights.shape[1], _SLAB_ROWS):
            rows = slice(first, first + _SLAB_ROWS)
            slab = Rounder(weights[e, None, rows], format, shared)
            if output_hessians is None:
                outputs = torch.eye(slab.shape[1], device=weights.device)
            else:
                outputs = output_hessians[e, rows, rows]
            slabs.append(_Annealer(slab, hessian, inputs, _capped(outputs, _OUTPUT_CAP)).run())
        results.append([torch.cat(parts, 1) for parts in zip(*slabs, strict=True)])
    return rounder.pack(*map(torch.stack, zip(*results, strict=True)))


class _Capped(NamedTuple):
    """A Hessian whose large eigenvalues are cut down, as diag(units) × matrix × diag(units)."""

    units: Tensor
    matrix: Tensor  # Its diagonal is 1.
    largest_eigenvalue: Tensor


def _capped(hessian: Tensor, cap: float) -> _Capped:
    """Maps each eigenvalue e to 1 / (1 / e + 1 / cap), since the largest would limit the rate.

    It does so twice, because an attention sink dominates the diagonal that scales the first pass.
    """
    units = hessian.diagonal().sqrt()
    matrix, identity = hessian / units.outer(units), torch.eye(len(units), device=units.device)
    for _ in range(2):
        matrix = identity - torch.cholesky_inverse(torch.linalg.cholesky(matrix / cap + identity))
        roots = matrix.diagonal().sqrt()
        matrix /= roots.outer(roots)
        units *= roots * cap**0.5
    vector = torch.randn(len(units), generator=torch.Generator().manual_seed(0)).to(units.device)
    for _ in range(_POWER_STEPS):
        vector = matrix @ (vector / vector.norm())
    return _Capped(units, matrix.contiguous(), vector.norm())


class _Annealer:
    """One matrix, as [K, N]. Errors are in units that give each weight a curvature of 1."""

    def __init__(
        self, rounder: Rounder, hessian: Tensor, inputs: _Capped, outputs: _Capped
    ) -> None:
        self._rounder, self._hessian, self._inputs = rounder, hessian, inputs
        self._rate = _RATE / float(inputs.largest_eigenvalue * outputs.largest_eigenvalue)
        self._units = inputs.units.outer(outputs.units)
        self._weights = rounder.columns[0] * self._units
        self._sides = [quantize(side.matrix, "mxint8") for side in (outputs, inputs)]

    def _gradient(self, errors: Tensor) -> Tensor:
        """Returns H D G. Each GEMM transposes its result, and mxint8 makes it fast on any CPU."""
        for side in self._sides:
            errors = linear(side, quantize(errors, "mxint8"), out_dtype=torch.float32)
        return errors

    def _scales_for(self, wanted: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the best scales for these values, and each weight's factor."""
        rounder, size = self._rounder, self._rounder.format.block
        blocks = (wanted / self._units).unflatten(0, (-1, size))
        scales = rounder.best_scales(blocks, self._inputs.units.square().view(-1, size, 1))
        return scales[:, 0], rounder.factors(scales).expand_as(blocks).flatten(0, 1) * self._units

    def run(self) -> tuple[Tensor, Tensor]:
        """Returns the elements and the scales."""
        weights, element = self._weights, self._rounder.format.element
        errors, before, spare = (torch.zeros_like(weights) for _ in range(3))
        for step in range(_STEPS):
            gradient = self._gradient(errors)
            if step == 0 or step in _RESCALING_STEPS:
                values = weights + errors
                scales, factors = self._scales_for(values - gradient)
                # A weight that rests on an element gets the neighbour that it is pushed towards.
                lower, upper = neighbours((values - 1e-3 * gradient) * inverse(factors), element)
                low, high = lower * factors - weights, upper * factors - weights
                middle, force = (low + high) / 2, (upper - lower).pow_(_COARSE_FIRST)
                force /= force.mean()
                before.clamp_(low, high)
                errors.clamp_(low, high)
            strength = _FIRST_FORCE ** (1 - step / (_STEPS - 1))
            gradient.addcmul_(torch.sub(errors, middle, out=spare), force, value=-strength)
            before.lerp_(errors, 1 + _MOMENTUM).sub_(gradient, alpha=self._rate).clamp_(low, high)
            errors, before = before, errors
        elements = torch.where(errors > middle, upper, lower)
        self._descend(elements, factors)
        return elements, scales

    def _descend(self, elements: Tensor, factors: Tensor) -> None:
        """Rounds each column again, given the others. Few weights change, so rows go at once."""
        units, capped, _ = self._inputs
        hessian = capped.lerp(self._hessian / units.outer(units), _RESTORED)
        curvature, values = hessian.diagonal()[:, None], elements * factors
        errors = values - self._weights
        wanted = values - (self._gradient(errors) + (hessian - capped) @ errors) / curvature
        pull, changes = hessian / curvature, errors
        for first in range(0, len(values), PANEL):
            span = slice(first, first + PANEL)
            panel = torch.addmm(wanted[span], pull[span, :first], changes[:first])
            own = (t[None, span] for t in (factors, values, elements, changes))
            sweep(self._rounder.format.element, panel[None], pull[None, span, span], *own)
