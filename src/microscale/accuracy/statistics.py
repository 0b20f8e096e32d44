"""What calibration learns of a weight's inputs, and how far it trusts that."""

import math

import torch
from torch import Tensor

from ..formats import Format
from ..ops.codec import dequantize, quantize

_STRIP = 256
_LEAST_DAMPING = 0.03  # as a share of the mean of the Hessian's diagonal
_LARGEST_FIT = 0.4  # of the size of the rounding error
_FIT_CAUTION = 4  # a fit follows noise more readily than rounding does


class Moments:
    """Sums over the rows of a weight's inputs."""

    def __init__(self, like: Tensor) -> None:
        self._lower = like.new_zeros(like.shape[-1], like.shape[-1])
        self._energy = self._squared_energy = 0.0

    def add(self, x: Tensor) -> "Moments":
        for first in range(0, x.shape[1], _STRIP):  # xᵀx is symmetric, so half of it is enough
            end = first + _STRIP
            self._lower[first:end, :end].addmm_(x[:, first:end].T, x[:, :end])
        energies = x.norm(dim=1).double().square()
        self._energy += float(energies.sum())
        self._squared_energy += float(energies.square().sum())
        return self

    @property
    def mean_energy(self) -> float:
        """The mean of the diagonal of xᵀx."""
        return self._energy / len(self._lower)

    def hessian(self, caution: float = 1.0) -> Tensor:
        """xᵀx over the mean of its diagonal, damped so that it holds on other text too.

        Few rows leave directions unseen, which GPTQ would fill with error, and a few large rows
        are as bad as few. With no rows at all, every direction counts alike.
        """
        width = len(self._lower)
        identity = torch.eye(width, dtype=self._lower.dtype, device=self._lower.device)
        if self._energy == 0:
            return identity
        if not self._lower.isfinite().all():
            raise ValueError("the model gives a NaN or an infinity on the calibration text")
        effective_rows = self._energy**2 / self._squared_energy
        damping = _LEAST_DAMPING + caution * width / effective_rows
        whole = self._lower.tril() + self._lower.tril(-1).T
        return whole / self.mean_energy + damping * identity


class Fit:
    """Ridge regression of what a projection's output falls short by, on its inputs."""

    def __init__(self, weights: Tensor, format: Format) -> None:
        self._cross, self._squares, self._count = torch.zeros_like(weights), 0.0, 0
        rounded = dequantize(quantize(weights, format.name))
        self._rounding_error = float(rounded.sub_(weights).square_().mean())

    def add(self, x: Tensor, shortfall: Tensor) -> "Fit":
        self._cross.addmm_(shortfall.T, x)
        self._squares += float(shortfall.norm(dim=1).square().sum())
        self._count += shortfall.numel()
        return self

    def change(self, moments: Moments) -> Tensor:
        """For the weights. It is kept well under their rounding error.

        Otherwise an expert that is nearly silent on this text would explain the shortfall with
        huge weights, and ruin the text on which it speaks up.
        """
        if moments.mean_energy == 0 or self._rounding_error == 0:
            return torch.zeros_like(self._cross)
        damped = moments.hessian(_FIT_CAUTION).double() * moments.mean_energy
        damped.diagonal().add_(self._squares / self._count / self._rounding_error)
        change = torch.cholesky_solve(
            self._cross.T.double(), torch.linalg.cholesky(damped)
        ).T.float()
        size = math.sqrt(float(change.square().mean()) / self._rounding_error)
        return change / max(size / _LARGEST_FIT, 1)
