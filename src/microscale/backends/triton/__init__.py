"""The GPU backend, in Triton. Its kernels never sync with the host, so CUDA graphs capture them."""

import torch

from ..primitives import Primitives
from ..reference.token_dispatch import find_route, gather_rows, sort_choices
from . import program
from .codec import dequantize, quantize
from .heuristics import supports
from .layout import LAYOUTS, prepare
from .matmul import matmul, moe
from .runtime import INTERPRETED, target_of

__all__ = [
    "LAYOUTS",
    "dequantize",
    "describe",
    "find_route",
    "gather_rows",
    "matmul",
    "moe",
    "prepare",
    "quantize",
    "runs_on",
    "sort_choices",
    "supports",
]

PRIMITIVES: Primitives = program
FITS_CUDA_GRAPHS = True


def runs_on(device: torch.device) -> bool:
    if INTERPRETED:
        return device.type == "cpu"
    return device.type == "cuda" and target_of(device).is_supported


def describe(device: torch.device) -> str:
    return f"triton {target_of(device).name}{', interpreted' if INTERPRETED else ''}"
