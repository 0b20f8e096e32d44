"""DeepGEMM's casts, which give its bytes and not those of `microscale.quantize`.

A block's largest magnitude is raised to 1e-4, and values are multiplied by the float32 reciprocal
of the scale. FP4 rounds ties toward zero, and has no negative zero. The one difference is that a
block with a NaN or an infinity gets a NaN scale, since FP4 would otherwise lose it in silence.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....arguments import FLOAT_DTYPES, check_shape, check_tensor
from ....formats import E2M1, E4M3, Element
from ....numerics.scales import E8M0_BIAS, from_words, power_of_two, to_words
from .. import _scales

__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]

_Pair = tuple[Tensor, Tensor]
_LEAST_AMAX = 1e-4
_FP4_DTYPES = (torch.int8, torch.uint8)
_FP4_VALUES = [E2M1.value(code) + 0.0 for code in range(16)]  # Adding 0 clears the sign of -0.
_FP4_MIDPOINTS = [(_FP4_VALUES[code] + _FP4_VALUES[code + 1]) / 2 for code in range(7)]


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    """Rounds `x` up to a multiple of `y`."""
    return y * ceil_div(x, y)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """Rounds magnitudes up to float32 powers of two, from 2^-126 to 2^127. NaN stays NaN."""
    magnitude = x.float().abs().clamp(2.0**-126, 2.0**127)
    fraction, exponent = torch.frexp(magnitude)
    return power_of_two(exponent - (fraction == 0.5).int()).where(~x.isnan(), math.nan)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Packs float32 powers of two [..., S] into int32 [..., ceil(S / 4)], padded with ones."""
    check_tensor("x", x, (torch.float32,))
    return to_words(_scales.to_bytes(x, "the scales"), E8M0_BIAS)


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    """Returns float32 [..., 4 * W]. As in DeepGEMM, byte 0 gives zero and byte 255 infinity."""
    check_tensor("packed_sf", packed_sf, (torch.int32,))
    return from_words(packed_sf).int().bitwise_left_shift(23).view(torch.float32)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> _Pair:
    """Returns float8_e4m3fn data [..., K] and float32 scales [..., ceil(K / gran_k)]."""
    values, scales = _scale_tiles(x, E4M3, (gran_k,), use_ue8m0)
    return _to_fp8(values), _stored(scales, use_ue8m0, use_packed_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> _Pair:
    """Returns float8_e4m3fn data [..., N, K], and a float32 scale for each square of `gran_k`."""
    values, scales = _scale_tiles(x, E4M3, (gran_k, gran_k), use_ue8m0)
    return _to_fp8(values), scales


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> _Pair:
    """Returns float8_e4m3fn data [..., K, N] and float32 scales [..., ceil(K / gran_k), N]."""
    values, scales = _scale_tiles(x, E4M3, (gran_k, 1), use_ue8m0)
    return _to_fp8(values), scales


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> _Pair:
    """Returns float8_e4m3fn data, and a float32 scale for each index of the axes in `dims`."""
    check_tensor("x", x, FLOAT_DTYPES)
    shared = [axis for axis in range(x.ndim) if axis not in dims]
    values, scales = _scale(x.detach(), E4M3, shared, use_ue8m0)
    return _to_fp8(values), scales.squeeze()


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> _Pair:
    """Returns int8 [..., K / 2], low nibble first, and float32 scales [..., ceil(K / gran_k)]."""
    values, scales = _scale_tiles(x, E2M1, (gran_k,), use_ue8m0)
    magnitudes = values.abs()
    codes = (values < -_FP4_MIDPOINTS[0]).to(torch.int8) * 8
    for midpoint in _FP4_MIDPOINTS:
        codes.add_(magnitudes > midpoint)
    codes = pad(codes, (0, codes.shape[-1] % 2))
    data = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
    return data, _stored(scales, use_ue8m0, use_packed_ue8m0)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """Transposes FP4 elements, from bytes [..., M, N / 2] to bytes [..., N, M / 2]."""
    check_tensor("a", a, _FP4_DTYPES)
    if a.ndim < 2 or a.shape[-2] % 2:
        raise ValueError(f"a has shape {list(a.shape)}, but must have an even number of rows")
    # Each two by two square of elements is one byte in each of two rows.
    upper, lower = a[..., ::2, :].mT, a[..., 1::2, :].mT
    even_columns, odd_columns = upper & 15 | lower << 4, upper >> 4 & 15 | lower >> 4 << 4
    return torch.stack([even_columns, odd_columns], dim=-2).flatten(-3, -2).contiguous()


def cast_back_from_fp4(
    packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> Tensor:
    """Returns the float32 values [..., K] of the result of `per_token_cast_to_fp4`."""
    check_tensor("packed", packed, _FP4_DTYPES)
    check_tensor("sf", sf, (torch.int32,) if use_packed_ue8m0 else FLOAT_DTYPES)
    codes = torch.stack([packed, packed >> 4], dim=-1).flatten(-2).int() & 15
    count = ceil_div(codes.shape[-1], gran_k * (4 if use_packed_ue8m0 else 1))
    check_shape("sf", sf.shape, (*codes.shape[:-1], count), f"for gran_k={gran_k}")
    scales = unpack_ue8m0_from_int(sf) if use_packed_ue8m0 else sf
    values = torch.tensor(_FP4_VALUES, dtype=torch.float32, device=packed.device)[codes]
    return values * scales.repeat_interleave(gran_k, -1)[..., : codes.shape[-1]]


def _scale(x: Tensor, element: Element, axes: list[int], use_ue8m0: bool) -> _Pair:
    """Returns float32 values in the element's range, and scales that are shared along `axes`."""
    amax = x.abs().amax(axes, keepdim=True).float().clamp(min=_LEAST_AMAX)
    # `/` rounds differently on a GPU, where it must also match DeepGEMM.
    scales = (amax / element.largest).where(amax < math.inf, math.nan)
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    return x.float() * scales.reciprocal(), scales


def _scale_tiles(x: Tensor, element: Element, tile: tuple[int, ...], use_ue8m0: bool) -> _Pair:
    """Applies `_scale` to tiles of the last one or two axes, which may be cut short at the edge."""
    check_tensor("x", x, FLOAT_DTYPES)
    if min(tile) < 1:
        raise ValueError(f"gran_k is {min(tile)}, but must be at least 1")
    if x.ndim < len(tile):
        raise ValueError(f"x has shape {list(x.shape)}, but needs {len(tile)} or more axes")
    stack, lengths = x.shape[: -len(tile)], x.shape[-len(tile) :]
    counts = [ceil_div(length, side) for length, side in zip(lengths, tile, strict=True)]
    padding = [
        n for axis in range(-1, -len(tile) - 1, -1) for n in (0, -x.shape[axis] % tile[axis])
    ]
    whole = pad(x.detach(), padding) if any(padding) else x.detach()
    tiles = whole.reshape(*stack, *(n for pair in zip(counts, tile, strict=True) for n in pair))
    values, scales = _scale(tiles, element, [-1, -3][: len(tile)], use_ue8m0)
    within = tuple(slice(length) for length in x.shape)
    return values.reshape(whole.shape)[within], scales.reshape(*stack, *counts).contiguous()


def _to_fp8(values: Tensor) -> Tensor:
    return values.to(torch.float8_e4m3fn, memory_format=torch.contiguous_format)


def _stored(scales: Tensor, use_ue8m0: bool, use_packed_ue8m0: bool) -> Tensor:
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0 keeps only the scales' exponents, so it needs use_ue8m0")
    return pack_ue8m0_to_int(scales) if use_packed_ue8m0 else scales
