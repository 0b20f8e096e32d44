"""Converts between the ways to store a scale: float32, an E8M0 byte, and four bytes in an int32."""

import torch
from torch import Tensor

from ...numerics.scales import as_e8m0
from .._tensors import is_readable

_SIGN_AND_MANTISSA = ~(0xFF << 23)


def to_bytes(scales: Tensor, name: str | None) -> Tensor:
    """Returns float32 scales as E8M0 bytes. Zero becomes byte 0, as in DeepGEMM.

    A scale that is no power of two is an error that names `name`. It becomes the NaN byte instead
    if `name` is None, since padding rows may hold anything, or if the values are not readable.
    """
    bits, readable = scales.view(torch.int32), is_readable(scales)
    if readable and not (bits & _SIGN_AND_MANTISSA).any():
        return (bits >> 23).to(torch.uint8)
    exponents, exact = as_e8m0(scales.where(scales != 0, 2.0**-127))
    if name is not None and readable and not exact.all():
        found = scales[~exact][0].item()
        raise ValueError(f"{name} must be powers of two, but one is {found:g}; use use_ue8m0=True")
    return exponents


def repeat_rows(scales: Tensor, tile_rows: int, rows: int) -> Tensor:
    """Gives each of `rows` rows its own copy of the scales that `tile_rows` rows share."""
    return scales if tile_rows == 1 else scales.repeat_interleave(tile_rows, -2)[..., :rows, :]
