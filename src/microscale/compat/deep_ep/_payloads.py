"""The forms in which tokens travel. Each turns x [T, H] into its data, and its scales if any."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...arguments import FLOAT_DTYPES, check_tensor
from ...formats import E2M1, E4M3
from ...ops.codec import quantize, quantize_with_amax

_FP8_BLOCK = 128
_FP8_SMALLEST_AMAX = 1e-4  # DeepEP's floor under a block's largest magnitude
_NVFP4_BLOCK = 16
_TILE_ROWS, _TILE_COLUMNS = 128, 4  # one tile of the block scales that Blackwell's GEMMs read


def _over(constant: float, x: Tensor) -> Tensor:
    """Returns constant / x by true division; `/` would multiply by the reciprocal of x."""
    return x.new_full((), constant) / x


def fp8_blocks(x: Tensor, round_scale: bool, use_ue8m0: bool) -> list[Tensor]:
    """Returns E4M3 with a scale for each 128 values, in the float32 steps of DeepEP's kernel.

    `fp8_g128` divides by the scale where DeepEP multiplies, which changes 0.03% of the bytes.
    """
    hidden = x.shape[1]
    if use_ue8m0 and (not round_scale or hidden % (4 * _FP8_BLOCK)):
        raise ValueError("use_ue8m0 needs round_scale, and a hidden size in multiples of 512")
    padded = pad(x, (0, -hidden % _FP8_BLOCK)) if hidden % _FP8_BLOCK else x
    blocks = padded.unflatten(1, (padded.shape[1] // _FP8_BLOCK, _FP8_BLOCK))
    amax = blocks.abs().amax(2).float().clamp_(min=_FP8_SMALLEST_AMAX)
    scales = amax * (1 / E4M3.largest)
    if round_scale:  # any mantissa bit carries into the exponent, which rounds the scale up
        powers = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = powers.where(amax.isfinite(), math.nan)
    multipliers = scales.reciprocal() if round_scale else _over(E4M3.largest, amax)
    data = (blocks * multipliers[..., None]).to(torch.float8_e4m3fn).flatten(1)[:, :hidden]
    if use_ue8m0:  # four exponent bytes to an int32, the first in the lowest byte
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8)
        scales = exponents.flatten().view(torch.int32).view(len(x), hidden // (4 * _FP8_BLOCK))
    return [data, scales]


def nvfp4(x: Tensor, x_global_scale: Tensor | None) -> list[Tensor]:
    """Returns NVFP4 codes and block scales. A value is element * block scale / x_global_scale."""
    if x_global_scale is None:
        raise ValueError("use_nvfp4 needs x_global_scale")
    check_tensor("x_global_scale", x_global_scale, FLOAT_DTYPES)
    if x.shape[1] % _NVFP4_BLOCK:
        raise ValueError(f"use_nvfp4 needs a hidden size in multiples of 16, not {x.shape[1]}")
    # Engines may pass a copy for each expert, of which DeepEP reads the first.
    copies = x_global_scale.detach().flatten().float()
    amax = _over(E2M1.largest * E4M3.largest, copies[:1]).to(x.device)
    if not len(copies) or (copies.is_cpu and not _is_one_positive_value(copies, amax)):
        raise ValueError("x_global_scale must hold one positive, finite value for all experts")
    # Values beyond `amax` saturate. A NaN or an infinity is kept, and makes its block NaN.
    values = x.float()
    q = quantize_with_amax(
        values.clamp(-amax, amax).where(x.isfinite(), values), "nvfp4", None, amax
    )
    return [q.codes, q.scales]


def _is_one_positive_value(copies: Tensor, amax: Tensor) -> bool:
    return 0 < float(amax) < math.inf and bool((copies == copies[0]).all())


def empty_tiles(scales: Tensor) -> Tensor:
    """Allocates [experts, row tiles, column tiles, 32, 4, 4] for [experts, rows, blocks]."""
    experts, rows, blocks = scales.shape
    tiles = -(-rows // _TILE_ROWS), -(-blocks // _TILE_COLUMNS)
    return scales.new_empty(experts, *tiles, 32, 4, _TILE_COLUMNS)


def _per_token(dtype: torch.dtype, largest: float, x: Tensor) -> list[Tensor]:
    """Returns `dtype` with one float32 scale for each token, in the steps of the Ascend kernel."""
    amax = x.abs().amax(1, keepdim=True).float()
    # The clamp keeps the multiplier finite for a token whose largest value is about 1e-36.
    multipliers = _over(largest, amax).clamp_(max=2.0**126).masked_fill_(amax == 0, 1)
    values = x * multipliers
    if not dtype.is_floating_point:  # a token with a NaN or an infinity has it in its scale
        values = values.nan_to_num_().round_()
    return [values.to(dtype), multipliers.reciprocal()]


def _mx(format: str, dtype: torch.dtype, x: Tensor) -> list[Tensor]:
    q = quantize(x, format, "floor")
    width = (x.shape[1] + 1) // 2 if format == "mxfp4" else x.shape[1]  # without the padding
    return [q.codes[:, :width].view(dtype), q.scales.view(torch.float8_e8m0fnu)]


_ASCEND_MODES: dict[str, Callable[[Tensor], list[Tensor]]] = {
    "bf16": lambda x: [x],
    "int8": partial(_per_token, torch.int8, 127.0),
    "pertoken_fp8_e4m3": partial(_per_token, torch.float8_e4m3fn, E4M3.largest),
    "mx_fp8_e4m3": partial(_mx, "mxfp8_e4m3", torch.float8_e4m3fn),
    "mx_fp8_e5m2": partial(_mx, "mxfp8_e5m2", torch.float8_e5m2),
    "mx_fp4_e2m1": partial(_mx, "mxfp4", torch.float4_e2m1fn_x2),
}


def ascend_parts(x: Tensor, quant_mode: str) -> list[Tensor]:
    if quant_mode not in _ASCEND_MODES:
        modes = ", ".join(_ASCEND_MODES)
        raise ValueError(f"quant_mode is {quant_mode!r}, but must be one of {modes}")
    return _ASCEND_MODES[quant_mode](x if quant_mode == "bf16" else floats(x))


def floats(x: Tensor) -> Tensor:
    """Returns tokens that are fit to be quantized."""
    check_tensor("x", x, FLOAT_DTYPES)
    return x.detach()
