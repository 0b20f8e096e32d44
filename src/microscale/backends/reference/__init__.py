"""The reference backend: plain PyTorch on any device. Every other backend is tested against it."""

import torch

from ...tensor import QuantizedTensor
from .codec import dequantize, quantize
from .products import moe, multiply

__all__ = ["dequantize", "describe", "moe", "multiply", "prepare", "quantize"]


def describe(device: torch.device) -> str:
    return "reference (plain PyTorch)"


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    return q if over is None else q._public()._copied_over(over)
