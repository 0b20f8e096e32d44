"""Calibration statistics: the damped Hessian of a weight's inputs, and a regression on them."""

import math

import torch
from torch import Tensor

from ..formats import Format
from ..ops.codec import dequantize, quantize
from ..ops.matmul import linear

_CHUNK_ROWS = 2048
_MIN_DAMPING = 0.03  # as a fraction of the mean of the Hessian's diagonal
_MIN_OUTPUT_DAMPING = 0.1
_ROUNDING_DAMPING = 1e-4  # as a fraction of each diagonal entry; it covers float32's errors
_OUTLIERS = 0.01  # the share of rows whose energy is capped
_MAX_FIT = 0.4  # the largest change that a fit makes, as a fraction of the RMS rounding error
_MAX_ERROR = 5.0  # in units of the median; a token with a larger error is weighted down to this
_FIT_DAMPING = 4  # a regression overfits more readily than rounding does, so it is damped more


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds leftᵀ right, for [rows, N] and [rows, K], to `total` [N, K].

    The operands are rounded to mxint8, whose GEMM is several times as fast as float32's. Unlike a
    bfloat16 GEMM it does not round its result, so xᵀx stays positive semidefinite.
    """
    for first in range(0, len(left), _CHUNK_ROWS):
        rows = slice(first, first + _CHUNK_ROWS)
        q = quantize(right[rows].T, "mxint8")
        other = q if left is right else quantize(left[rows].T, "mxint8")
        total += linear(other, q, out_dtype=torch.float32)


class Moments:
    """Accumulates the second moment xᵀx of a weight's inputs x [rows, K]."""

    def __init__(self, like: Tensor) -> None:
        self._sum = like.new_zeros(like.shape[-1], like.shape[-1], dtype=torch.float32)
        self._energies = [self._sum.new_zeros(0)]

    def add(self, x: Tensor) -> "Moments":
        _add_product(self._sum, x, x)
        self._energies.append(x.norm(dim=1).float().square())
        return self

    def _capped_energies(self) -> Tensor:
        """Returns the rows' nonzero squared norms, with the largest cut down to the others'.

        An attention sink has thousands of times the energy of other tokens. It would otherwise
        set the damping, and hide them all.
        """
        energies = torch.cat(self._energies).cpu().double()
        energies = energies[energies != 0]
        return energies.clamp(max=energies.quantile(1 - _OUTLIERS)) if len(energies) else energies

    @property
    def mean_energy(self) -> float:
        """The mean of the diagonal of xᵀx, but for outliers."""
        return float(self._capped_energies().sum()) / len(self._sum)

    def hessian(self, damping_factor: float = 1.0, least: float = _MIN_DAMPING) -> Tensor:
        """Returns xᵀx divided by `mean_energy`, and damped to generalize to other text.

        The damping grows as the effective number of rows falls, because GPTQ would push error into
        directions that no row covers. With no rows, the result is the identity.
        """
        width, energies = len(self._sum), self._capped_energies()
        if not len(energies):
            return torch.eye(width, dtype=self._sum.dtype, device=self._sum.device)
        if not self._sum.isfinite().all():
            raise ValueError("the model gives a NaN or an infinity on the calibration text")
        effective_rows = float(energies.sum().square() / energies.square().sum())
        hessian = self._sum * (width / float(energies.sum()))
        diagonal = hessian.diagonal().mul_(1 + _ROUNDING_DAMPING)
        diagonal += least + damping_factor * width / effective_rows
        return hessian

    def output_hessian(self) -> Tensor:
        """As `hessian`, for rows that are gradients at a weight's outputs, and so are noisier."""
        return self.hessian(least=_MIN_OUTPUT_DAMPING)


class Fit:
    """Ridge regression of a projection's output error on its inputs."""

    def __init__(self, weights: Tensor, format: Format) -> None:
        self._cross = weights.new_zeros(weights.shape)
        self._squares, self._count = 0.0, 0
        rounded = dequantize(quantize(weights, format.name))
        self._rounding_error = float(rounded.sub_(weights).square_().mean())

    def add(self, x: Tensor, error: Tensor) -> "Fit":
        _add_product(self._cross, error, x)
        self._squares += float(error.norm(dim=1).float().square().sum())
        self._count += error.numel()
        return self

    def change(self, moments: Moments) -> Tensor:
        """Returns the update to the weights [N, K], limited to a fraction of their rounding error.

        Without the limit, an expert that is barely active on this text would fit the error with
        huge weights, and ruin the output on text where it is active.
        """
        if moments.mean_energy == 0 or self._rounding_error == 0:
            return torch.zeros_like(self._cross)
        damped = moments.hessian(_FIT_DAMPING).double() * moments.mean_energy
        damped.diagonal().add_(self._squares / self._count / self._rounding_error)
        factor = torch.linalg.cholesky(damped)
        change = torch.cholesky_solve(self._cross.T.double(), factor).T.float()
        size = math.sqrt(float(change.square().mean()) / self._rounding_error)
        return change / max(size / _MAX_FIT, 1)


def robust_weights(errors: Tensor) -> Tensor:
    """Returns a factor [rows, 1] for each row of a fit, which caps its share of the squared error.

    An attention sink's error is hundreds of times other tokens'. Plain least squares would reduce
    it at their expense. With these factors it is still corrected where that costs them little.
    """
    norms = errors.norm(dim=1, keepdim=True)
    limit = _MAX_ERROR * norms.median()
    return (limit / norms).clamp_(max=1) if limit > 0 else torch.ones_like(norms)


def token_weights(gradient: Tensor | None, x: Tensor) -> Tensor:
    """Returns a factor [rows, 1] for each row of inputs x, from the loss's gradient at its output.

    The gradient's norm is the factor in theory, but one drawn label estimates it so poorly that
    its square root does better.
    """
    if gradient is None or not gradient.any():
        return x.new_ones(len(x), 1, dtype=torch.float32)
    return gradient.norm(dim=1, keepdim=True).float().sqrt()


def gradient_rows(gradient: Tensor, x: Tensor | None) -> Tensor:
    """Scales gradients [rows, N] for an output Hessian: by x's norm and their own, both rooted."""
    own = gradient.norm(dim=1, keepdim=True).float()
    size = 1.0 if x is None else x.norm(dim=1, keepdim=True).float()
    return without_outliers(gradient * (size / own).nan_to_num_(0, 0).sqrt_().to(gradient.dtype))


def without_outliers(rows: Tensor) -> Tensor:
    """Scales the largest rows down, for an output Hessian: it is applied to all tokens alike."""
    if not len(rows):
        return rows
    norms = rows.norm(dim=1, keepdim=True).float()
    limit = norms.flatten().topk(int(_OUTLIERS * len(rows)) + 1).values[-1]
    return rows * (limit / norms).nan_to_num_(1).clamp_(max=1).to(rows.dtype)
