"""MSLK's MXFP8 by MXFP4 GEMMs, and the blocked scale layout that Blackwell's kernels read.

That layout pads rows to a multiple of 128 and columns to a multiple of 4, with zeros. Its 128 by 4
tiles are row-major, and within a tile, (r, c) is at (r % 32) * 16 + (r // 32) * 4 + c.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import INDEX_DTYPES, check_device, check_rank, check_shape, check_tensor
from ..ops.codec import quantize
from ..ops.matmul import grouped_linear, linear
from ..tensor import QuantizedTensor
from ._tensors import blocked_scales, is_readable, wrap
from ._weight_cache import prepared

__all__ = ["from_blocked", "mx8mx4bf16", "mx8mx4bf16_grouped_mm", "to_blocked", "to_mxfp8"]

_SCALE_DTYPES = (torch.float8_e8m0fnu, torch.uint8, torch.int8)
_BLOCK = 32
_TILE_ROWS, _TILE_BYTES = 128, 512
_NAN = 255  # E8M0's


def mx8mx4bf16(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, output: Tensor | None = None
) -> Tensor:
    """Returns XQ @ WQ.T as bfloat16 [M, N].

    XQ is float8_e4m3fn [M, K], and WQ is float4_e2m1fn_x2 [N, K / 2]. Scales are blocked E8M0.
    """
    _check(XQ, WQ, x_scale, w_scale, ("N", "K / 2"))
    scales = _unblock("x_scale", x_scale, (), XQ.shape[0], XQ.shape[1] // _BLOCK)
    x = wrap("mxfp8_e4m3", XQ.view(torch.uint8), scales, XQ.shape)
    return linear(x, _weights(WQ, w_scale), out=output, out_dtype=torch.bfloat16)


def mx8mx4bf16_grouped_mm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
) -> Tensor:
    """Multiplies each group of rows of XQ [M, K] by its matrix in WQ [G, K / 2, N].

    It returns bfloat16 [M, N]. `offsets` [G] holds each group's end row. Both scales hold one
    blocked layout for each group, end to end. Rows past the last group are zero in a fresh output,
    and untouched in `output`.
    """
    _check(XQ, WQ, x_scale, w_scale, ("G", "K / 2", "N"))
    check_tensor("offsets", offsets, INDEX_DTYPES)
    check_shape("offsets", offsets.shape, WQ.shape[:1], "for the groups of WQ")
    check_device("offsets", offsets.device, "XQ", XQ.device)
    offsets = offsets.long()
    scales = _unblock_groups(x_scale, offsets, XQ.shape[0], XQ.shape[1] // _BLOCK)
    x, w = wrap("mxfp8_e4m3", XQ.view(torch.uint8), scales, XQ.shape), _weights(WQ.mT, w_scale)
    return grouped_linear(x, w, offsets, out=output, out_dtype=torch.bfloat16)


def to_mxfp8(x: Tensor, block_size: int = _BLOCK) -> tuple[Tensor, Tensor]:
    """Returns unblocked float8_e8m0fnu scales [..., K / 32] and float8_e4m3fn data [..., K]."""
    if block_size != _BLOCK:
        raise ValueError(f"block_size is {block_size}, but MXFP8 has blocks of {_BLOCK}")
    q = quantize(x, "mxfp8")
    data = q.codes[..., : x.shape[-1]].contiguous()
    return q.scales.view(torch.float8_e8m0fnu), data.view(torch.float8_e4m3fn)


def to_blocked(scales: Tensor) -> Tensor:
    """Converts row-major scales [rows, columns] to the flat blocked layout, in the same dtype."""
    check_tensor("scales", scales, (*_SCALE_DTYPES, torch.float8_e4m3fn))
    check_rank("scales", scales.shape, ("rows", "columns"))
    return blocked_scales(scales.view(torch.uint8)).flatten().view(scales.dtype)


def from_blocked(blocked: Tensor, rows: int, columns: int) -> Tensor:
    """Converts scales in the flat blocked layout back to row-major [rows, columns]."""
    check_tensor("blocked", blocked, (*_SCALE_DTYPES, torch.float8_e4m3fn))
    return _unblock("blocked", blocked, (), rows, columns).view(blocked.dtype)


def _check(XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, axes: tuple[str, ...]) -> None:
    check_tensor("XQ", XQ, (torch.float8_e4m3fn,))
    check_tensor("WQ", WQ, (torch.float4_e2m1fn_x2, torch.uint8))
    check_tensor("x_scale", x_scale, _SCALE_DTYPES)
    check_tensor("w_scale", w_scale, _SCALE_DTYPES)
    check_rank("XQ", XQ.shape, "MK")
    check_rank("WQ", WQ.shape, axes)
    if XQ.shape[1] % _BLOCK or XQ.shape[1] != 2 * WQ.shape[1]:
        raise ValueError(
            f"XQ has shape {list(XQ.shape)} and WQ has shape {list(WQ.shape)}, "
            f"but they must be [M, K] and [{', '.join(axes)}] with K a multiple of {_BLOCK}"
        )


def _weights(data: Tensor, blocked: Tensor) -> QuantizedTensor:
    def unprepared() -> QuantizedTensor:
        *stack, rows, width = data.shape
        scales = _unblock("w_scale", blocked, tuple(stack), rows, 2 * width // _BLOCK)
        return QuantizedTensor("mxfp4", data.view(torch.uint8), scales)

    return prepared(data, blocked, "mslk", unprepared)


def _unblock(name: str, blocked: Tensor, stack: tuple[int, ...], rows: int, columns: int) -> Tensor:
    """Returns uint8 [*stack, rows, columns], from one blocked layout for each matrix."""
    down, across = (rows + _TILE_ROWS - 1) // _TILE_ROWS, (columns + 3) // 4
    size = math.prod(stack) * down * across * _TILE_BYTES
    if blocked.numel() != size:
        raise ValueError(
            f"{name} has {blocked.numel()} bytes, but {[*stack, rows, columns]} scales take "
            f"{size} in the blocked layout; to_blocked makes it"
        )
    blocked = blocked.view(torch.uint8)
    if not stack and 0 < rows <= 32:  # A decode step's rows are a small part of one band of tiles.
        plain = blocked.reshape(across, 32, 16)[:, :rows, :4].transpose(0, 1).reshape(rows, -1)
    else:
        tiles = blocked.reshape(*stack, down, across, 32, 4, 4).transpose(-4, -2)
        plain = tiles.reshape(*stack, down * _TILE_ROWS, across * 4)
    if plain.shape[-2:] != (rows, columns):
        plain = plain[..., :rows, :columns]
    return plain.contiguous()


def _unblock_groups(blocked: Tensor, ends: Tensor, rows: int, columns: int) -> Tensor:
    """Returns uint8 [rows, columns]. Each group starts a new band of 128 rows in `blocked`."""
    across, blocked = (columns + 3) // 4, blocked.view(torch.uint8)
    if not (rows and columns and ends.shape[0]):
        return blocked.new_zeros(rows, columns)
    band_bytes = across * _TILE_BYTES
    bands, rest = blocked.numel() // band_bytes, blocked.numel() % band_bytes
    # The arithmetic is the same in both libraries, and NumPy's takes a third of the time.
    readable = is_readable(ends)
    library: Any = np if readable else torch
    arange: Any = np.arange if readable else functools.partial(torch.arange, device=ends.device)
    stops: Any = np.array(ends.tolist()) if readable else ends
    sizes = stops - library.concatenate([0 * stops[:1], stops[:-1]])
    gaps = -sizes % _TILE_ROWS
    if readable and (sizes.min() < 0 or stops[-1] > rows):
        raise ValueError(f"offsets is {ends.tolist()}, but must rise from 0 to at most {rows}")
    if rest or (readable and bands * _TILE_ROWS < stops[-1] + gaps.sum()):
        raise ValueError(
            f"x_scale has {blocked.numel()} bytes, but must have {band_bytes} for each "
            f"{_TILE_ROWS} rows of each group, rounded up; join each group's to_blocked"
        )
    if not bands:
        return blocked.new_full((rows, columns), _NAN)

    row = arange(rows)
    row = row + (gaps.cumsum(0) - gaps)[library.searchsorted(stops[:-1], row, side="right")]
    band = row // _TILE_ROWS
    # A tile holds four bytes for each of its rows, so these indices count fours.
    first = band.clip(max=bands - 1) * across * _TILE_ROWS + row % 32 * 4 + row // 32 % 4
    index = first[:, None] + _TILE_ROWS * arange(across)
    index = torch.from_numpy(index.reshape(-1)) if readable else index.reshape(-1)
    plain = blocked.reshape(-1, 4).index_select(0, index).view(rows, 4 * across)
    plain = plain[:, :columns] if columns % 4 else plain
    # Offsets on a GPU are not read back, so a row that has no scales gives NaN.
    return plain if readable else plain.where(band[:, None] < bands, _NAN)
