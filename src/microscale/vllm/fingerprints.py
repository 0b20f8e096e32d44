"""Lets two tensors be compared without keeping the first, for which a server has no memory."""

import torch
from torch import Tensor

from ..checkpoints import AnyTensor
from ..tensor import unprepared

_CHUNK = 1 << 22


def fingerprint(values: AnyTensor, dtype: torch.dtype) -> list[int]:
    """Hashes the codes and scales of a quantized tensor, or the values of floats in `dtype`."""
    if isinstance(values, Tensor):
        return _hashes(values, dtype)
    q = unprepared(values)
    parts = (part for part in (q.codes, q.scales, q.global_scale) if part is not None)
    return [number for part in parts for number in _hashes(part, torch.float32)]


def _hashes(values: Tensor, dtype: torch.dtype) -> list[int]:
    """Sums each chunk's bits times random factors, modulo 2**64, on the tensor's own device."""
    factors = torch.empty(min(values.numel(), _CHUNK), dtype=torch.int64, device="cpu")
    factors = factors.random_(generator=torch.Generator().manual_seed(0)).to(values.device)
    chunks = (chunk.to(dtype).float() for chunk in values.flatten().split(_CHUNK))
    return [int((chunk.view(torch.int32) * factors[: len(chunk)]).sum()) for chunk in chunks]
