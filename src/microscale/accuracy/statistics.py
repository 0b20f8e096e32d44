"""What calibration learns of a weight's inputs, and how far it trusts that."""

import torch
from torch import Tensor

_STRIP = 256
_LEAST_DAMPING = 0.03  # as a share of the mean of the Hessian's diagonal
_FIT_CAUTION = 6  # a fit follows noise more readily than rounding does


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

    def hessian(self, caution: float = 1.0) -> Tensor:
        """xᵀx over the mean of its diagonal, damped so that it holds on other text too.

        Few rows leave directions unseen, which GPTQ would fill with error, and a few large rows
        are as bad as few. With no rows at all, every direction counts alike.
        """
        width = len(self._lower)
        identity = torch.eye(width, device=self._lower.device)
        if self._energy == 0:
            return identity
        if not self._lower.isfinite().all():
            raise ValueError("the model gives a NaN or an infinity on the calibration text")
        effective_rows = self._energy**2 / self._squared_energy
        damping = _LEAST_DAMPING + caution * width / effective_rows
        whole = self._lower.tril() + self._lower.tril(-1).T
        return whole * (width / self._energy) + damping * identity

    def correction(self, cross: Tensor) -> Tensor:
        """The change of weights [N, K] that explains a shortfall r, by ridge regression on rᵀx."""
        if self._energy == 0:
            return torch.zeros_like(cross)
        factor = torch.linalg.cholesky(self.hessian(_FIT_CAUTION))
        return torch.cholesky_solve(cross.T * (len(factor) / self._energy), factor).T
