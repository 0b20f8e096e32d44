"""The GPU backend, in Triton. Nothing here reads a value back, so calls fit in a CUDA graph."""

import torch

from .codec import dequantize, quantize
from .layout import LAYOUTS, prepare
from .products import moe, multiply
from .runtime import INTERPRETED, target_of

__all__ = ["LAYOUTS", "dequantize", "describe", "moe", "multiply", "prepare", "quantize", "runs_on"]


def runs_on(device: torch.device) -> bool:
    if INTERPRETED:
        return device.type == "cpu"
    return device.type == "cuda" and target_of(device).is_supported


def describe(device: torch.device) -> str:
    return f"triton {target_of(device).name}{', interpreted' if INTERPRETED else ''}"
