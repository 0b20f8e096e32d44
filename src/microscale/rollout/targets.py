"""How vLLM, SGLang and vllm-ascend expect a quantized matrix, according to their sources."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoints.folders.layouts import part_dtypes, to_parts
from ..formats import Format
from ..tensor import QuantizedTensor, unprepared


class EngineLayout(NamedTuple):
    """One engine's layout of a format. `codes` and `scales` are suffixes of the weight's name."""

    codes: str
    scales: str
    scale_rule: str | None = None  # The engine's own scale rule, if it is not our default.
    any_width: bool = False  # If False, the width must be a multiple of the block size.
    label: str = ""  # The format's name in vllm-ascend's quant_model_description.json.


_VLLM = {
    "mxfp8_e4m3": EngineLayout("", "_scale"),
    "fp8_b128": EngineLayout("", "_scale_inv", any_width=True),
    "mxfp4": EngineLayout("_packed", "_scale"),
    "nvfp4": EngineLayout("_packed", "_scale"),
}
TARGETS = {
    "vllm": _VLLM,
    "sglang": _VLLM | {"mxfp8_e4m3": EngineLayout("", "_scale_inv")},
    "ascend": {
        "mxfp8_e4m3": EngineLayout("", "_scale", "floor", True, "W8A8_MXFP8"),
        "mxfp4": EngineLayout("", "_scale", "floor", label="W4A8_MXFP"),
    },
}
_GLOBAL = "_global_scale"  # The suffix of the tensor that holds 1 / our global scale.
SUFFIXES = (_GLOBAL, "_packed", "_scale", "_scale_inv")
CODE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


def encode(key: str, q: QuantizedTensor, layout: EngineLayout) -> list[tuple[str, Tensor]]:
    parts = to_parts(key, unprepared(q), layout.codes, layout.scales)
    return [(name, part.contiguous()) for name, part in parts.items()]


def decode(
    key: str, parts: Mapping[str, Tensor], format: Format, shape: tuple[int, ...]
) -> QuantizedTensor | None:
    """Builds a packed tensor from its parts, keyed by suffix. Returns None if one is missing."""
    codes = parts.get("", parts.get("_packed"))
    scales = parts.get("_scale", parts.get("_scale_inv"))
    if codes is None or scales is None or (format.has_global_scale and _GLOBAL not in parts):
        return None
    # Check the dtypes, since the bytes alone cannot tell two formats of one width apart.
    is_known = any(format.name in layouts for layouts in TARGETS.values())
    if not is_known or (codes.dtype, scales.dtype) != part_dtypes(format):
        raise ValueError(
            f"{key} has codes of {codes.dtype} and scales of {scales.dtype}, "
            f"but the recipe has {format.name}"
        )
    blocks = format.blocks(shape[-1])
    if scales.shape[-1:] == (blocks + blocks % 2,):  # A sender may pad rows to an even length.
        scales = scales[..., :blocks]
    scales = scales if format.scale == "float32" else scales.view(torch.uint8)
    global_scale = 1 / parts[_GLOBAL] if _GLOBAL in parts else None
    try:
        return QuantizedTensor(format.name, codes.view(torch.uint8), scales, shape, global_scale)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key} is misshapen: {error}") from None
