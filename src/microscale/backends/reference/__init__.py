"""The reference backend: plain PyTorch on any device. Every other backend is tested against it."""

import torch

from ...formats import Format
from ...tensor import QuantizedTensor, copy_over, prepared_in, storage, unprepared
from .codec import dequantize, quantize
from .matmul import matmul, moe
from .token_dispatch import find_route, gather_rows, sort_choices

__all__ = [
    "dequantize",
    "describe",
    "find_route",
    "gather_rows",
    "matmul",
    "moe",
    "prepare",
    "quantize",
    "sort_choices",
    "supports",
]

PRIMITIVES = None
FITS_CUDA_GRAPHS = False


def supports(format: Format) -> bool:
    return True


def describe(device: torch.device) -> str:
    return "reference (plain PyTorch)"


def prepare(q: QuantizedTensor, over: QuantizedTensor | None = None) -> QuantizedTensor:
    if over is not None:
        return copy_over(unprepared(q), over)
    if storage(q).is_prepared or storage(q).layout is not None:
        return q
    return prepared_in(q, q.codes.clone(), q.scales.clone(), None)
