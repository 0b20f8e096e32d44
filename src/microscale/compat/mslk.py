"""MSLK's MXFP8 by MXFP4 GEMM, and the blocked scale layout that Blackwell's kernels read.

That layout pads rows to a multiple of 128 and columns to a multiple of 4, with zeros. Its 128 by 4
tiles are row-major, and within a tile, (r, c) is at (r % 32) * 16 + (r // 32) * 4 + c.
"""

import torch
from torch import Tensor

from ..arguments import check_rank, check_tensor
from ..ops.codec import quantize
from ..ops.matmul import linear
from ..tensor import QuantizedTensor

__all__ = ["from_blocked", "mx8mx4bf16", "to_blocked", "to_mxfp8"]

_SCALE_DTYPES = (torch.float8_e8m0fnu, torch.uint8)
_BLOCK = 32


def mx8mx4bf16(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, output: Tensor | None = None
) -> Tensor:
    """Returns XQ @ WQ.T as bfloat16 [M, N].

    XQ is float8_e4m3fn [M, K], and WQ is float4_e2m1fn_x2 [N, K / 2]. Scales are blocked E8M0.
    """
    check_tensor("XQ", XQ, (torch.float8_e4m3fn,))
    check_tensor("WQ", WQ, (torch.float4_e2m1fn_x2, torch.uint8))
    check_rank("XQ", XQ.shape, "MK")
    check_rank("WQ", WQ.shape, ("N", "K / 2"))
    if XQ.shape[1] % _BLOCK or XQ.shape[1] != 2 * WQ.shape[1]:
        raise ValueError(
            f"XQ has shape {list(XQ.shape)} and WQ has shape {list(WQ.shape)}, "
            f"but they must be [M, K] and [N, K / 2] with K a multiple of {_BLOCK}"
        )

    def wrap(format: str, data: Tensor, name: str, scales: Tensor) -> QuantizedTensor:
        check_tensor(name, scales, _SCALE_DTYPES)
        plain = _unblock(name, scales.view(torch.uint8), len(data), XQ.shape[1] // _BLOCK)
        return QuantizedTensor(format, data.view(torch.uint8), plain)

    x, w = wrap("mxfp8", XQ, "x_scale", x_scale), wrap("mxfp4", WQ, "w_scale", w_scale)
    return linear(x, w, out=output, out_dtype=torch.bfloat16)


def to_mxfp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns unblocked float8_e8m0fnu scales [..., K / 32] and float8_e4m3fn data [..., K]."""
    q = quantize(x, "mxfp8")
    data = q.codes[..., : x.shape[-1]].contiguous()
    return q.scales.view(torch.float8_e8m0fnu), data.view(torch.float8_e4m3fn)


def to_blocked(scales: Tensor) -> Tensor:
    """Converts row-major scales [rows, columns] to the flat blocked layout, in the same dtype."""
    check_tensor("scales", scales, (*_SCALE_DTYPES, torch.float8_e4m3fn))
    check_rank("scales", scales.shape, ("rows", "columns"))
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales.view(torch.uint8), (0, -columns % 4, 0, -rows % 128))
    tiles = padded.reshape(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
    return tiles.transpose(1, 3).flatten().view(scales.dtype)


def from_blocked(blocked: Tensor, rows: int, columns: int) -> Tensor:
    """Converts scales in the flat blocked layout back to row-major [rows, columns]."""
    check_tensor("blocked", blocked, (*_SCALE_DTYPES, torch.float8_e4m3fn))
    return _unblock("blocked", blocked.view(torch.uint8), rows, columns).view(blocked.dtype)


def _unblock(name: str, blocked: Tensor, rows: int, columns: int) -> Tensor:
    down, across = (rows + 127) // 128, (columns + 3) // 4
    if blocked.numel() != down * across * 512:
        raise ValueError(
            f"{name} has {blocked.numel()} bytes, but [{rows}, {columns}] scales take "
            f"{down * across * 512} in the blocked layout; to_blocked makes it"
        )
    tiles = blocked.reshape(down, across, 32, 4, 4).transpose(1, 3)
    return tiles.reshape(down * 128, across * 4)[:rows, :columns].contiguous()
