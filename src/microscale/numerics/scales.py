"""Rules that choose block scales. All arithmetic is float32, and its order is part of each rule.

Values are finite and have shape [..., rows, blocks, block]. Scales are [..., rows, blocks, 1].
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import E4M3, Element, Format
from .elements import to_codes, to_values

E8M0_BIAS = 127
_LARGEST_SCALE = float.fromhex("0x1.020406p127")  # Any larger scale times 127 / 64 overflows.
NAN_SCALES = {"e8m0": 255, "e4m3": 0x7F, "float32": math.nan}


def divide(x: Tensor, constant: float) -> Tensor:
    """Returns x / constant by true division; on a GPU, `/` would multiply by the reciprocal."""
    return x / x.new_full((), constant)


def power_of_two(exponent: Tensor) -> Tensor:
    """Returns 2^exponent as float32, for exponents from -127 (a subnormal) to 127."""
    return ((exponent.int() + E8M0_BIAS) << 23).clamp(min=1 << 22).view(torch.float32)


def _e8m0_values(scales: Tensor) -> Tensor:
    return power_of_two(scales.int() - E8M0_BIAS).where(scales != NAN_SCALES["e8m0"], math.nan)


def scale_values(scales: Tensor, format: Format) -> Tensor:
    if format.scale == "e8m0":
        return _e8m0_values(scales)
    return to_values(scales, E4M3) if format.scale == "e4m3" else scales


def as_e8m0(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns float32 scales as E8M0 bytes (NaN if not a power of two), and which are exact."""
    exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
    equal = _e8m0_values(exponents) == scales
    return exponents.where(equal, NAN_SCALES["e8m0"]), equal | scales.isnan()


def largest_in_matrix(element: Element, rule: str) -> float:
    """What a matrix's amax is divided by for its global scale."""
    # The search may multiply a block's scale by 6 / 4, which must still fit E4M3.
    return element.largest * (256.0 if rule == "search" else E4M3.largest)


def choose_global_scale(amax: Tensor, element: Element, rule: str) -> Tensor:
    return divide(amax, largest_in_matrix(element, rule)).clamp(min=2.0**-149).where(amax > 0, 1.0)


def choose(
    values: Tensor, amax: Tensor, format: Format, rule: str, global_scale: Tensor | None
) -> Tensor:
    """Returns the block scales in their stored form. Only NVFP4 has a `global_scale`."""
    element = format.element
    if global_scale is not None:
        return _choose_e4m3(values, amax, element, rule, global_scale)
    if rule == "amax":
        return divide(amax, element.largest).clamp(2.0**-E8M0_BIAS, _LARGEST_SCALE)
    exponent = _exponent(amax, element, rule)
    if rule == "search":
        exponent = _best_neighbour(values, exponent, element)
    if format.scale == "float32":
        return power_of_two(exponent)
    return (exponent + E8M0_BIAS).to(torch.uint8)


def unscale(values: Tensor, scale: Tensor) -> Tensor:
    """Divides values by their block's scale. A scale that underflowed gives signed zeros."""
    return torch.where(scale != 0, values / scale, values * 0)


def _clamp(exponent: Tensor, element: Element) -> Tensor:
    return exponent.clamp(-E8M0_BIAS, E8M0_BIAS - element.emax)


def _exponent(amax: Tensor, element: Element, rule: str) -> Tensor:
    fraction, exponent = torch.frexp(amax)
    significand, floor = 2 * fraction, exponent - 1 - element.emax
    if rule == "ceil":
        floor = floor + (significand > 1)
    elif rule == "even":
        floor = floor + (significand >= 2 - 2.0 ** -(element.mantissa_bits + 1))
    elif rule == "rceil":
        floor = floor + (significand > element.largest / 2**element.emax)
    return _clamp(floor, element).where(amax > 0, -E8M0_BIAS)


def _squared_error(values: Tensor, scale: Tensor, unit: Tensor, element: Element) -> Tensor:
    """Returns each block's squared error. `unit` puts all candidate scales in the same units."""
    scaled = unscale(values, scale)
    error = (scaled - to_values(to_codes(scaled, element), element)) * unit
    squares = error * error
    while squares.shape[-1] > 1:  # The order of additions is fixed, because it decides near ties.
        first, second = pad(squares, (0, squares.shape[-1] % 2)).chunk(2, dim=-1)
        squares = first + second
    return squares.where(scale != 0, math.inf)


def _best_neighbour(values: Tensor, floor: Tensor, element: Element) -> Tensor:
    def error(exponent: Tensor) -> Tensor:
        unit = power_of_two(exponent - floor)
        return _squared_error(values, power_of_two(exponent), unit, element)

    best, least = floor, error(floor)
    for candidate in (_clamp(floor + 1, element), _clamp(floor - 1, element)):
        candidate_error = error(candidate)
        best = torch.where(candidate_error < least, candidate, best)
        least = torch.minimum(candidate_error, least)
    return best


def _choose_e4m3(
    values: Tensor, amax: Tensor, element: Element, rule: str, global_scale: Tensor
) -> Tensor:
    def error(codes: Tensor) -> Tensor:
        scale = to_values(codes, E4M3)
        return _squared_error(values, scale * global_scale, scale, element)

    for_six = to_codes(amax / (element.largest * global_scale), E4M3)
    if rule != "search":
        return for_six
    for_four = to_codes(amax / (4 * global_scale), E4M3)
    return torch.where(error(for_four) < error(for_six), for_four, for_six)


def to_words(scales: Tensor, filler: int = 0) -> Tensor:
    """Packs bytes [..., S] into int32 [..., ceil(S / 4)], with the first in the lowest byte."""
    *leading, count = scales.shape
    words = scales.new_empty(*leading, (count + 3) // 4, 4)
    words.fill_(filler).flatten(-2)[..., :count] = scales
    return words.view(torch.int32).squeeze(-1)


def from_words(words: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Returns the bytes [..., 4 * W] of int32 [..., W], which may have any strides."""
    # `contiguous` would keep the stride of a last axis of one word, which `view` then refuses.
    return words.clone(memory_format=torch.contiguous_format).view(dtype)
