"""The low-latency calls' flags, as the parts in which a token travels."""

import torch
from torch import Tensor

from ...ops.codec import quantize

_MX_MODES = {"mx_fp4_e2m1": "mxfp4", "mx_fp8_e4m3": "mxfp8_e4m3", "mx_fp8_e5m2": "mxfp8_e5m2"}
_CODE_DTYPES = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp8_e4m3": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}


def deepep_parts(x: Tensor, use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> list[Tensor]:
    if not use_fp8:
        return [x]
    q = quantize(x, "fp8_g128", "rceil" if round_scale else "amax")
    scales = q.scales
    if use_ue8m0:
        if not round_scale or x.shape[1] % 512:
            raise ValueError("use_ue8m0 needs round_scale, and a hidden size in multiples of 512")
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)
    return [q.codes[:, : x.shape[1]].view(torch.float8_e4m3fn), scales]


def ascend_parts(
    x: Tensor, use_fp8: bool, use_ue8m0: bool, use_mxfp4: bool, quant_mode: str | None
) -> list[Tensor]:
    if quant_mode not in (None, *_MX_MODES):
        raise ValueError(f"quant_mode is {quant_mode!r}, but must be one of {', '.join(_MX_MODES)}")
    by_flags = "mxfp4" if use_mxfp4 else "mxfp8_e4m3" if use_fp8 and use_ue8m0 else None
    if format := _MX_MODES[quant_mode] if quant_mode else by_flags:
        q = quantize(x, format, "floor")
        return [q.codes.view(_CODE_DTYPES[format]), q.scales.view(torch.float8_e8m0fnu)]
    if not use_fp8:
        return [x]
    scales = x.float().abs().amax(1, keepdim=True) / 127  # int8, with one scale for each token
    return [(x / scales).nan_to_num_().round_().clamp_(-127, 127).to(torch.int8), scales]
