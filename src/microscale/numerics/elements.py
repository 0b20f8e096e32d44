"""Converts between an element's values, its codes and the packed bit stream, by table."""

import functools
import math

import torch
from torch import Tensor

from ..formats import Element


@functools.cache
def _values(element: Element) -> tuple[float, ...]:
    return tuple(element.value(code) for code in range(1 << element.bits))


def to_values(codes: Tensor, element: Element) -> Tensor:
    return torch.tensor(_values(element), dtype=torch.float32, device=codes.device)[codes.int()]


def to_codes(values: Tensor, element: Element) -> Tensor:
    """Returns the code of each value, rounding to nearest with ties to even, and saturating."""
    sign_bit = 1 << (element.bits - 1)
    magnitudes = [value for value in _values(element)[:sign_bit] if math.isfinite(value)]
    ladder = torch.tensor(magnitudes, dtype=torch.float32, device=values.device)
    midpoints = (ladder[:-1] + ladder[1:]) / 2

    magnitude = values.abs().contiguous()
    below = torch.bucketize(magnitude, midpoints, out_int32=True)
    above = torch.bucketize(magnitude, midpoints, out_int32=True, right=True)
    code = torch.where(below % 2 == 0, below, above)  # The two differ only at a tie.

    negative = -code if element.is_integer else code + sign_bit
    return (torch.where(values.signbit(), negative, code) & (2 * sign_bit - 1)).to(torch.uint8)


def regroup(fields: Tensor, bits: int, new_bits: int) -> Tensor:
    """Repacks the last axis, a little-endian bit stream, from `bits` to `new_bits` a field."""
    word_bits = math.lcm(bits, new_bits)
    dtype = torch.int32 if word_bits < 32 else torch.int64
    shifts, new_shifts = (
        torch.arange(0, word_bits, width, dtype=dtype, device=fields.device)
        for width in (bits, new_bits)
    )
    groups = fields.unflatten(-1, (fields.shape[-1] // len(shifts), len(shifts))).to(dtype)
    words = (groups << shifts).sum(-1, keepdim=True, dtype=dtype)
    return ((words >> new_shifts) & ((1 << new_bits) - 1)).flatten(-2).to(torch.uint8)
