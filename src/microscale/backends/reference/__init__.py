"""The reference backend: plain PyTorch on any device. Every other backend is tested against it."""

import torch

from ...tensor import QuantizedTensor
from .codec import dequantize, quantize
from .products import moe, multiply

__all__ = ["dequantize", "describe", "moe", "multiply", "prepare", "quantize"]


def describe(device: torch.device) -> str:
    return "reference (plain PyTorch)"


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if over is not None:
        return q._public()._copied_over(over)
    if q._is_prepared or q._layout is not None:
        return q
    return q._with_storage(q.codes.clone(), q.scales.clone(), None)
