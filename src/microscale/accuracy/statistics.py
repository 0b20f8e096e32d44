"""Calibration statistics: the damped Hessian of a weight's inputs, and a regression on them."""

import math

import torch
from torch import Tensor

from ..formats import Format
from ..ops.codec import dequantize, quantize

_STRIP = 256
_MIN_DAMPING = 0.03  # as a fraction of the mean of the Hessian's diagonal
_MAX_FIT = 0.4  # the largest change that a fit makes, as a fraction of the RMS rounding error
_FIT_DAMPING = 4  # a regression overfits more readily than rounding does, so it is damped more


class Moments:
    """Accumulates the second moment xᵀx of a weight's inputs x [rows, K]."""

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

    def hessian(self, damping_factor: float = 1.0) -> Tensor:
        """Returns xᵀx divided by its mean diagonal, and damped to generalize to other text.

        The damping grows as the effective number of rows falls, because GPTQ would push error into
        directions that no row covers. With no rows, the result is the identity.
        """
        width = len(self._lower)
        identity = torch.eye(width, dtype=self._lower.dtype, device=self._lower.device)
        if self._energy == 0:
            return identity
        if not self._lower.isfinite().all():
            raise ValueError("the model gives a NaN or an infinity on the calibration text")
        effective_rows = self._energy**2 / self._squared_energy
        damping = _MIN_DAMPING + damping_factor * width / effective_rows
        symmetric = self._lower.tril() + self._lower.tril(-1).T
        return symmetric / self.mean_energy + damping * identity


class Fit:
    """Ridge regression of a projection's output error on its inputs."""

    def __init__(self, weights: Tensor, format: Format) -> None:
        self._cross, self._squares, self._count = torch.zeros_like(weights), 0.0, 0
        rounded = dequantize(quantize(weights, format.name))
        self._rounding_error = float(rounded.sub_(weights).square_().mean())

    def add(self, x: Tensor, error: Tensor) -> "Fit":
        self._cross.addmm_(error.T, x)
        self._squares += float(error.norm(dim=1).square().sum())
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
