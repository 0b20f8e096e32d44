"""torchao's MX tensors, as a peer to time against."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

MISSING = "torchao is left out: `pip install torchao` adds it."
ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn}


def installed() -> bool:
    return importlib.util.find_spec("torchao") is not None


def quantize(x: Tensor, format: str) -> Any:
    """With torchao's default rule, which is `floor`. The result has `dequantize(dtype)`."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    return MXTensor.to_mx(x, ELEMENTS[format], block_size=32)
