"""How vLLM, SGLang and vllm-ascend want a quantized matrix, read from their sources."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoints.engines import SGLANG_PACKED_EXPERTS
from ..checkpoints.folders.layouts.compressed_tensors import inverse_scale
from ..formats import Format
from ..tensor import (
    QuantizedTensor,
    format_of,
    unprepared,
)


class Spelling(NamedTuple):
    """What is put after a weight's name for its codes and for its scales."""

    codes: str
    scales: str
    scale_rule: str | None = None  # the receiver's own, where that is not the format's default
    pairs_scales: bool = False  # a row's scales are padded with zeros to an even number
    any_width: bool = False  # else a row must be whole blocks
    label: str = ""  # in Ascend's description


_BLOCK_FP8 = Spelling("", "_scale_inv", any_width=True)
_PACKED = Spelling("_packed", "_scale")
TARGETS = {
    "vllm": {
        "mxfp8_e4m3": Spelling("", "_scale"),
        "fp8_b128": _BLOCK_FP8,
        "mxfp4": _PACKED,
        "nvfp4": _PACKED,
    },
    "sglang": {
        "mxfp8_e4m3": Spelling("", "_scale_inv"),
        "fp8_b128": _BLOCK_FP8,
        "mxfp4": _PACKED,
        "nvfp4": _PACKED,
    },
    "ascend": {
        "mxfp8_e4m3": Spelling("", "_scale", "floor", True, True, "W8A8_MXFP8"),
        "mxfp4": Spelling("", "_scale", "floor", label="W4A8_MXFP"),
    },
}
_GLOBAL = "_global_scale"  # holds the inverse of ours
SUFFIXES = (_GLOBAL, "_packed", "_scale", "_scale_inv")
CODE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


def for_experts(target: str, format: str, model_type: str) -> Spelling:
    spelling = TARGETS[target][format]
    if (target, format) == ("sglang", "mxfp4") and model_type not in SGLANG_PACKED_EXPERTS:
        return spelling._replace(codes="")
    return spelling


def encode(key: str, q: QuantizedTensor, spelling: Spelling) -> list[tuple[str, Tensor]]:
    q = unprepared(q)
    codes, scales = q.codes, q.scales
    if format_of(q).element.bits == 8:
        codes = codes[:, : q.shape[1]].view(torch.float8_e4m3fn)
    if spelling.pairs_scales:
        scales = torch.nn.functional.pad(scales, (0, scales.shape[1] % 2))
    more = []
    if q.global_scale is not None:
        inverse = inverse_scale(key, q.global_scale)
        scales, more = scales.view(torch.float8_e4m3fn), [(key + _GLOBAL, inverse)]
    parts = [(key + spelling.codes, codes), (key + spelling.scales, scales), *more]
    return [(name, part.contiguous()) for name, part in parts]


def decode(
    key: str, parts: Mapping[str, Tensor], format: Format, shape: tuple[int, ...]
) -> QuantizedTensor | None:
    """From any target's parts, by their suffixes. None while some have yet to come."""
    codes = parts.get("", parts.get("_packed"))
    scales = parts.get("_scale", parts.get("_scale_inv"))
    if codes is None or scales is None or (format.has_global_scale and _GLOBAL not in parts):
        return None
    # Bytes alone would not tell one format from another of the same width.
    code_dtype = torch.float8_e4m3fn if format.element.bits == 8 else torch.uint8
    scale_dtype = {"e8m0": torch.uint8, "e4m3": torch.float8_e4m3fn}.get(format.scale, torch.float)
    is_known = any(format.name in spellings for spellings in TARGETS.values())
    if not is_known or (codes.dtype, scales.dtype) != (code_dtype, scale_dtype):
        raise ValueError(
            f"{key} has codes of {codes.dtype} and scales of {scales.dtype}, "
            f"but the recipe has {format.name}"
        )
    blocks = format.blocks(shape[-1])
    if scales.shape[-1:] == (blocks + blocks % 2,):
        scales = scales[..., :blocks]
    scales = scales if format.scale == "float32" else scales.view(torch.uint8)
    global_scale = 1 / parts[_GLOBAL] if _GLOBAL in parts else None
    try:
        return QuantizedTensor(format.name, codes.view(torch.uint8), scales, shape, global_scale)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} is misshapen: {error}") from None
