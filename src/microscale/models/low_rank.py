"""LoRA's term for a stack of experts, computed from its factors on the routed rows only."""

from typing import NamedTuple

import torch
from torch import Tensor

from .experts import gate_first


class LowRank(NamedTuple):
    """Adds scaling * second[e] @ first[e] to each expert's matrix [N, K] in the named stack."""

    stack: str
    first: Tensor  # [E, r, K]
    second: Tensor  # [E, N, r]
    scaling: float
    is_interleaved: bool  # If true, gate and up rows alternate in `second`.

    def matmul(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Returns float32 [M, N] in `moe`'s order. The arguments are those of `grouped_linear`."""
        rows = rows.to(self.first.dtype)
        # Gathering copies the factors once for each row, so it is kept to their own size.
        y = (self._gathered if len(rows) <= len(ends) else self._by_expert)(rows, ends)
        return (gate_first(y) if self.is_interleaved else y).float() * self.scaling

    def _gathered(self, rows: Tensor, ends: Tensor) -> Tensor:
        ids = torch.searchsorted(ends, torch.arange(len(rows), device=ends.device), right=True)
        rows, ids = rows.masked_fill((ids == len(ends))[:, None], 0), ids.clamp(max=len(ends) - 1)
        return (rows[:, None] @ self.first[ids].mT @ self.second[ids].mT)[:, 0]

    def _by_expert(self, rows: Tensor, ends: Tensor) -> Tensor:
        *groups, skipped = rows.tensor_split(ends.tolist())
        # peft's lora_B has the expert as its last axis, and a GEMM needs a unit stride.
        factors = zip(groups, self.first, self.second.contiguous(), strict=True)
        parts = [own @ first.T @ second.T for own, first, second in factors]
        return torch.cat([*parts, parts[0].new_zeros(len(skipped), self.second.shape[1])])
